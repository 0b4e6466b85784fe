"""GPyTorch kernels and means as users really write them."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import kernels, priors

import dubio
from dubio.models import GaussianProcess, LocalGP, SparseGP
from dubio.models import kernels as k
from tests.checks import check_close

RNG = np.random.default_rng(0)
X, GRID = np.linspace(0, 1000, 60), np.linspace(50, 950, 10)  # evenly, so that no gap decides the error
Y = 10 * np.sin(X / 80) + 0.5 * RNG.normal(size=60)


def error(model):
    return np.abs(dubio.fit(model, X, Y).predict(GRID).mean.numpy() - 10 * np.sin(GRID / 80)).max()


def test_starts_in_large_raw_units_are_the_medians_of_their_priors():
    kernel = kernels.ScaleKernel(kernels.RBFKernel())
    kernel.initialize(**{"outputscale": 100.0, "base_kernel.lengthscale": 150.0})
    model = GaussianProcess(kernel=kernel, standardize=False)
    check_close(model.module(X, Y).covar_module.base_kernel.log_lengthscale_prior.loc, [[np.log(150)]], 1e-6)
    assert error(model) < 1


def test_a_start_outside_its_prior_and_a_frozen_zero_offset_are_no_obstacle():
    assert error(GaussianProcess(kernel=kernels.RBFKernel(lengthscale_prior=priors.UniformPrior(0.2, 0.5)))) < 1
    square = kernels.PolynomialKernel(2).initialize(offset=torch.zeros(1)).requires_grad_(False)
    assert error(GaussianProcess(kernel=square + kernels.RBFKernel())) < 1


class Slope(gpytorch.means.Mean):
    def forward(self, x):
        return x[:, 0]


class Bump(kernels.Kernel):
    def forward(self, a, b, diag=False, **_):
        return torch.ones(len(a)).double() if diag else (-((a[:, :1] - b[:, 0]) ** 2)).exp()


@pytest.mark.parametrize("model", [GaussianProcess, SparseGP, LocalGP])
@pytest.mark.parametrize("kernel", [None, Bump()], ids=["default", "own"])
def test_parts_written_for_one_matrix_of_rows_are_given_just_that(model, kernel):
    posterior = dubio.fit(model(kernel=kernel, mean=Slope()), X, 2 * X + Y)
    predictive = posterior.predict(GRID)
    assert np.abs(predictive.mean.numpy() - 2 * GRID).max() < 25
    if model is not LocalGP:
        spread = (predictive.epistemic_variance / 256).sqrt()
        assert ((posterior.draw(256)(GRID).mean(0) - predictive.mean).abs() < 4.5 * spread).all()


def test_a_gpytorch_mean_leaves_the_periods_search_and_the_default_kernels_units_alone():
    rng = np.random.default_rng(0)
    days = rng.uniform(0, 60, 80)
    sales = 0.2 * days + 3 * np.sin(2 * np.pi * days / 7) + 0.5 * rng.normal(size=80)
    posterior = dubio.fit(GaussianProcess(kernel=k.Periodic(), mean=gpytorch.means.LinearMean(1)), days, sales)
    check_close(posterior.hyperparameters["period"], [7], 0.01)
    fits = [dubio.fit(GaussianProcess(mean=mean), X, Y) for mean in (Y.mean(), gpytorch.means.ZeroMean())]
    check_close(*(fitted.hyperparameters["lengthscale"] for fitted in fits), 1e-3)


def test_frequencies_made_on_first_use_are_the_fitted_ones():
    model = GaussianProcess(kernel=kernels.ScaleKernel(kernels.RFFKernel(20)))
    assert torch.equal(*(dubio.fit(model, X, Y).predict([1500]).mean for _ in range(2)))


@pytest.mark.parametrize(
    "model", [GaussianProcess(kernel=kernels.RBFKernel()), SparseGP(inducing=10)], ids=lambda m: m.kind
)
def test_inference_mode_changes_nothing(model):
    with torch.inference_mode():
        inside = dubio.fit(model, torch.tensor(X), Y).log_evidence
    assert inside == dubio.fit(model, X, Y).log_evidence
