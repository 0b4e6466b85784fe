import json

import gpytorch
import numpy as np
import pyro
import pytest
import torch
from gpytorch import kernels
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk

import dubio
from dubio.models import GaussianProcess, LinearRegression
from tests.checks import check_close, double, python


def data(rows, inputs=2):
    rng = np.random.default_rng(rows)
    x = rng.uniform(100, 200, (rows, inputs))
    return x, 5 + 3 * np.sin(x / 15).sum(1) + 0.3 * rng.normal(size=rows)


def dense_twin(posterior, x, y):
    """scikit-learn's process at the fitted hyperparameters, and the mean to add to it."""
    h = {name: value.numpy() for name, value in posterior.hyperparameters.items()}
    kernel = sk.ConstantKernel(float(h["signal_variance"])) * sk.Matern(h["lengthscale"], nu=2.5)
    return GaussianProcessRegressor(kernel, alpha=float(h["noise_variance"]), optimizer=None).fit(x, y - h["mean"]), h[
        "mean"
    ]


def check_equals_dense_algebra(posterior, x, y):
    twin, mean = dense_twin(posterior, x, y)
    new = np.linspace(80, 220, 9)[:, None].repeat(x.shape[1], 1)
    expected, sd = twin.predict(new, return_std=True)
    check_close(posterior.predict(new).mean, expected + mean, 1e-7)
    check_close(posterior.predict(new).epistemic_variance, sd**2, 1e-6)
    check_close(posterior.log_evidence, twin.log_marginal_likelihood_value_, 1e-8)


def test_the_fit_is_a_maximum_of_gpytorchs_own_objective():
    x, y = data(60)
    h, module = dubio.fit(GaussianProcess(), x, y).hyperparameters, GaussianProcess().module(x, y)
    module.covar_module.base_kernel.lengthscale, module.covar_module.outputscale = (
        h["lengthscale"],
        h["signal_variance"],
    )
    module.likelihood.noise, module.mean_module.constant = h["noise_variance"], h["mean"]
    objective = 60 * gpytorch.mlls.ExactMarginalLogLikelihood(module.likelihood, module)(module(double(x)), double(y))
    assert max(slope.abs().max() for slope in torch.autograd.grad(objective, list(module.parameters()))) < 1e-3


def test_the_evidence_is_exact_on_both_sides_of_800_rows_whatever_has_been_imported():
    script = """
import json, sys, gpytorch, dubio
from tests.inference.gp.test_exact import data
assert "botorch" not in sys.modules
kernel = gpytorch.kernels.RBFKernel().requires_grad_(False)
models = dubio.models.GaussianProcess(), dubio.models.GaussianProcess(kernel=kernel, noise_variance=0.1)
def evidences(): return [dubio.fit(model, *data(rows)).log_evidence for rows in (799, 801) for model in models]
before = evidences()
import botorch
print(json.dumps([before, evidences()]))
"""
    finished = python("-c", script)
    assert finished.returncode == 0, finished.stderr
    before, after = json.loads(finished.stdout)
    assert before == after


@pytest.mark.parametrize("rows", [40, 799, 801])
def test_predictions_and_evidence_equal_dense_algebra(rows):
    check_equals_dense_algebra(dubio.fit(GaussianProcess(), *data(rows)), *data(rows))


def test_a_frozen_kernel_on_raw_data_is_used_as_it_is_beyond_800_rows():
    (x, y), kernel = data(801), kernels.RBFKernel().double()
    kernel.lengthscale = double(20.0)
    parts = {"kernel": kernel.requires_grad_(False), "mean": gpytorch.means.ZeroMean()}
    posterior = dubio.fit(GaussianProcess(**parts, noise_variance=0.2, standardize=False), x, y)
    check_close(posterior.log_evidence, stats.multivariate_normal(cov=sk.RBF(20)(x) + 0.2 * np.eye(801)).logpdf(y))


def test_conditioning_equals_a_rebuild_with_the_same_hyperparameters():
    x, y = data(25, 1)
    first = dubio.fit(GaussianProcess(), x, y)
    updated = first.condition([150], [9])
    assert all(torch.equal(value, first.hyperparameters[name]) for name, value in updated.hyperparameters.items())
    check_equals_dense_algebra(updated, np.r_[x, [[150]]], np.r_[y, 9])
    check_equals_dense_algebra(first, x, y)


def test_a_linear_kernel_is_linear_regression():
    (x, y), kernel = data(12), kernels.LinearKernel().double()
    kernel.variance = double(0.5)
    parts = {"kernel": kernel.requires_grad_(False), "mean": gpytorch.means.ZeroMean()}
    process = dubio.fit(GaussianProcess(**parts, noise_variance=2, standardize=False), x, y).predict(x / 2)
    line = dubio.fit(LinearRegression(prior_variance=0.5, noise_variance=2, intercept=False), x, y).predict(x / 2)
    check_close(process.mean, line.mean, 1e-7)
    check_close(process.variance, line.variance, 1e-7)


def test_without_noise_it_interpolates():
    x, y = data(15, 1)
    check_close(dubio.fit(GaussianProcess(noise_variance=0), x, y).predict(x).mean, y, atol=1e-6)


def test_a_fast_oscillation_is_not_mistaken_for_noise():
    x = np.linspace(0, 1, 80)
    assert (dubio.fit(GaussianProcess(), x, np.sin(50 * x)).predict([0.503]).mean - np.sin(50 * 0.503)).abs() < 0.02


@pytest.mark.parametrize("kernel", [None, kernels.ScaleKernel(kernels.MaternKernel(2.5))], ids=["fourier", "basis"])
def test_draws_have_the_posteriors_covariance_between_points(kernel):
    (x, y), new, count = data(20, 1), double([[120], [124], [160], [205], [215]]), 6000
    posterior = dubio.fit(GaussianProcess(kernel=kernel), x, y)
    part = posterior._parts[0]
    mean, covariance = part.belief.joint(part.scaling.x.to_model(new))
    offsets = part.scaling.y.to_model(posterior.draw(count)(new)) - mean
    products = offsets[:, :, None] * offsets[:, None]
    assert ((products.mean(0) - covariance).abs() < 4 * products.std(0) / count**0.5).all()


@pytest.mark.parametrize("kernel", [None, kernels.ScaleKernel(kernels.RBFKernel())], ids=["default", "own"])
def test_the_program_runs_in_plain_pyro_and_is_differentiable_in_its_sites(kernel):
    x, y = torch.linspace(-1, 1, 6), torch.linspace(-1, 1, 6) ** 2
    program = GaussianProcess(kernel=kernel).program
    prior = pyro.poutine.trace(program).get_trace(x)
    # At the priors' medians, because a draw from a wide prior can be so extreme that a slope underflows.
    latent = [name for name in prior.stochastic_nodes if name != "y"]
    sites = {name: prior.nodes[name]["fn"].sample((1001,)).median(0).values.requires_grad_() for name in latent}
    site = pyro.poutine.trace(pyro.condition(program, sites)).get_trace(x, y).nodes["y"]
    assert len(sites) == 4
    assert all(
        slope.abs().sum() > 0 for slope in torch.autograd.grad(site["fn"].log_prob(site["value"]), [*sites.values()])
    )
