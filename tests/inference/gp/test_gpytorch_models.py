"""Whole GPyTorch models that users write, against plain GPyTorch at the fitted parameters."""

import pickle
from dataclasses import dataclass
from typing import Any

import gpytorch
import numpy as np
import pyro
import pytest
import torch
from gpytorch import kernels, likelihoods
from torch import nn

import dubio
from dubio import inference, models
from dubio.core.isolation import exact_gpytorch, isolated
from tests.checks import check_close, double
from tests.inference.gp.cases import POINTS, check_draws, check_finds_the_minimum, surface

X, Y = map(double, surface(30))
NEW = double(POINTS)


class Module(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood=None, features=None, kernel=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood())
        self.features, self.mean = features or nn.Identity(), gpytorch.means.ConstantMean()
        self.kernel = kernel or kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=x.shape[-1]))

    def forward(self, x):
        x = self.features(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def constrained(x, y):
    likelihood = likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Interval(0.05, 0.2))
    kernel = kernels.RBFKernel(lengthscale_prior=gpytorch.priors.LogNormalPrior(0.5, 0.001))
    return Module(x, y, likelihood, kernel=kernel)


def deep(x, y):
    layers = nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2), gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)
    return Module(x, y, features=nn.Sequential(*layers))


BUILDERS = {
    "plain": Module,
    "constrained": constrained,
    "deep": deep,
    "fixed_noise": lambda x, y: Module(x, y, likelihoods.FixedNoiseGaussianLikelihood(0.01 + x[:, 0] / 50)),
}


@dataclass(frozen=True, kw_only=True)
class Named(models.GPyTorchModel):
    kernel: str = "plain"  # a name that the built-in models use for something else

    def module(self, x, y):
        return BUILDERS[self.kernel](x, y)


@dataclass(frozen=True, kw_only=True)
class Built(models.GPyTorchModel):
    build: Any

    def module(self, x, y):
        return self.build(x, y)


@pytest.mark.parametrize("name", BUILDERS)
def test_it_is_plain_gpytorch_at_the_fitted_parameters_and_survives_a_file(name, tmp_path):
    posterior = dubio.fit(Named(kernel=name, standardize=False, restarts=1), X, Y)
    fitted = {key: value for key, value in posterior.hyperparameters.items() if key != "noise_variance"}
    with isolated(), exact_gpytorch(), torch.no_grad():
        module = BUILDERS[name](X, Y)
        for key, value in fitted.items():
            path, _, own = key.rpartition(".")
            setattr(
                owner := module.get_submodule(path), own, nn.Parameter(value) if own in owner._parameters else value
            )
        check_close(posterior.log_evidence, module.likelihood(module(X)).log_prob(Y), 1e-6)
        expected = module.eval()(NEW)
        mean, covariance = expected.mean.numpy(), expected.covariance_matrix.numpy()
    posterior.save(tmp_path / "gp")
    for found in (posterior, dubio.load(tmp_path / "gp", code=Named), pickle.loads(pickle.dumps(posterior))):
        check_close(found.predict(NEW).mean, mean, atol=1e-6)
        check_close(found.predict(NEW).epistemic_variance, covariance.diagonal(), atol=1e-6)
    check_close(inference.joint(posterior, NEW).covariance, covariance, atol=1e-6)
    values = posterior.draw(3200)(NEW)
    # With no known spectrum the draws are interpolated, and only their marginals are exact.
    for group in [[i] for i in range(len(NEW))] if name == "deep" else [list(range(len(NEW)))]:
        check_draws(values[:, group], mean[group], covariance[np.ix_(group, group)])
    if name == "constrained":
        assert 0.05 <= fitted["likelihood.noise_covar.noise"] <= 0.2
        check_close(fitted["kernel.lengthscale"], [[np.exp(0.5)]], 1e-3)


@pytest.mark.parametrize("features", [None, nn.Softshrink(0)], ids=["fused", "through_forward"])
def test_it_finds_the_optimum_of_the_built_in_model_and_conditions_as_that_does(features):
    own = Built(build=lambda x, y: Module(x, y, features=features), hyperpriors=False)
    twin = models.GaussianProcess(kernel=models.kernels.RBF(), hyperpriors=False)
    x, y = surface(60, noise=0.2)
    fits = [dubio.fit(model, 100 * x[:50], 7 * y[:50]).condition(100 * x[50:], 7 * y[50:]) for model in (own, twin)]
    check_close(*(fit.log_evidence for fit in fits), atol=1e-2)
    check_close(*(fit.predict(100 * POINTS).mean for fit in fits), atol=1e-2)
    check_close(*(inference.cross_validate(fit).log_likelihood for fit in fits), atol=1e-3)


def test_a_network_that_the_user_keeps_is_left_as_it_was():
    network = nn.Linear(2, 2)
    before = network.weight.clone()
    posterior = dubio.fit(Built(build=lambda x, y: Module(x, y, features=network), restarts=1), X, Y)
    assert torch.equal(network.weight, before)
    assert not torch.allclose(posterior.hyperparameters["features.weight"].float(), before)


def test_its_program_samples_the_modules_priors():
    trace = pyro.poutine.trace(Named(kernel="constrained").program).get_trace(X, Y)
    check_close(trace.nodes["kernel.lengthscale"]["value"], [[np.exp(0.5)]], 0.01)
    assert trace.log_prob_sum().isfinite()


def test_it_drives_an_optimizer():
    check_finds_the_minimum(Named(restarts=1))


def sparse(x, y):
    likelihood = likelihoods.GaussianLikelihood()
    return Module(x, y, likelihood, kernel=kernels.InducingPointKernel(kernels.RBFKernel(), x[:5], likelihood))


def fixed(x, y, **options):
    return Module(x, y, likelihoods.FixedNoiseGaussianLikelihood(0.1 + 0 * y, **options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda x, y: models.SparseGP(task="classification").module(x, y > 0),
            "should return a gpytorch.models.ExactGP",
        ),
        (sparse, "not an exact Gaussian process"),
        (lambda x, y: Module(x, y, likelihoods.MultitaskGaussianLikelihood(2)), "each target gets its own fit"),
        (lambda x, y: Module(x, y, kernel=kernels.RBFKernel(batch_shape=torch.Size([3]))), "no batch"),
        (lambda x, y: Module(x, 2 * y), "should hold x and y"),
        (lambda x, y: Module(x, y, features=nn.Dropout()), "another process in training"),
        (lambda x, y: Module(x, y, features=nn.Linear(3, 2)), "forward fails on x, which has 2 columns"),
        (lambda x, y: Module(x, y, features=nn.Softmax(0)), "depends on the other points"),
        (fixed, "set standardize=False"),
        (lambda x, y: fixed(x, y, learn_additional_noise=True), "either learned or fixed"),
    ],
)
def test_a_module_that_cannot_work_is_refused_with_the_reason(build, message):
    with pytest.raises(dubio.InputError, match=f"Built.module.*{message}"):
        dubio.fit(Built(build=build), X, Y)
