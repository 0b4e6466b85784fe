import gpytorch
import numpy as np
import pytest
import torch

import dubio
from dubio import inference
from dubio.models import GaussianProcess, LinearRegression, LocalGP
from dubio.models import kernels as k
from tests.checks import check_close, double
from tests.inference.gp.cases import GIVEN, POINTS, check_draws, dense_posterior, surface

X, Y = surface(15)


def fitted(name):
    return dubio.fit(GaussianProcess(kernel=GIVEN[name][0], mean=0, noise_variance=0.02), X, Y)


@pytest.mark.parametrize("name", GIVEN)
def test_function_draws_have_the_prior_and_the_posterior_covariance(name):
    posterior, formula = fitted(name), GIVEN[name][1]
    check_draws(posterior.draw(1920)(POINTS), *dense_posterior(formula, X, Y, 0.02, POINTS))
    check_draws(inference.prior(posterior).draw(1920)(POINTS), 0, formula(POINTS, POINTS))
    assert torch.autograd.gradcheck(
        posterior.draw(2), double(POINTS[:2]).requires_grad_(), eps=1e-7, atol=1e-3, rtol=1e-2
    )


def test_a_periodic_draw_repeats_exactly_however_far_away():
    functions = fitted("periodic").draw(3)
    check_close(functions(POINTS + np.array([200, -300])), functions(POINTS), atol=1e-9)


def test_a_kernel_that_only_gpytorch_knows_can_be_drawn_from():
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.PiecewisePolynomialKernel(q=3))
    posterior = dubio.fit(GaussianProcess(kernel=kernel), X, Y)
    law = inference.joint(posterior, POINTS)
    check_draws(posterior.draw(3200)(POINTS), law.mean.numpy(), law.covariance.numpy())


def test_the_joint_law_and_exact_draws_are_those_of_dense_algebra():
    posterior, formula = fitted("sum_of_products"), GIVEN["sum_of_products"][1]
    mean, covariance = dense_posterior(formula, X, Y, 0.02, POINTS)
    check_close(inference.joint(posterior, POINTS).mean, mean, 1e-7)
    check_close(inference.joint(posterior, POINTS).covariance, covariance, atol=1e-9)
    check_draws(inference.ExactDraws(posterior, 6400)(POINTS), mean, covariance)
    unfitted = inference.prior(posterior.model, POINTS)
    check_draws(inference.ExactDraws(unfitted, 6400)(POINTS), 0, formula(POINTS, POINTS))
    check_close(unfitted.condition(X, Y).predict(POINTS).mean, mean, 1e-7)


@pytest.mark.parametrize("model", [GaussianProcess(), LinearRegression()], ids=["gp", "linear"])
def test_drawing_point_by_point_gives_the_same_paths_as_the_cholesky_draw(model):
    posterior = dubio.fit(model, X, Y)
    at_once, stepwise = inference.ExactDraws(posterior, 4, seed=1)(POINTS), inference.ExactDraws(posterior, 4, seed=1)
    check_close(torch.cat([stepwise(point[None]) for point in POINTS], 1), at_once, atol=1e-7)
    check_close(stepwise(POINTS[[3, 0, 3]]), at_once[:, [3, 0, 3]], atol=1e-7)


def test_exact_draws_on_a_fine_grid_stay_smooth():
    grid = np.linspace(0, 1, 300)
    draws = inference.ExactDraws(inference.prior(GaussianProcess(kernel=k.RBF(lengthscale=1, variance=1)), grid), 5)
    assert torch.cat([draws(point) for point in grid], 1).diff(2, dim=1).abs().max() < 1e-3


def test_what_has_no_joint_law_says_so():
    local = dubio.fit(LocalGP(), X, Y)
    for call in (local.draw, lambda: inference.joint(local, X), lambda: inference.ExactDraws(local)):
        with pytest.raises(dubio.InputError, match="no joint"):
            call()
