"""The incomplete beta and gamma functions and their derivatives, against mpmath at 100 digits."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import stats

import dubio
from dubio.compiler.codegen.executable import Executable
from dubio.compiler.gradient import gradient
from dubio.compiler.tracing import trace
from tests.checks import check_close, double

BETA = [(2, 3, 0.2), (2, 3, 0.9), (0.5, 0.5, 0.5), (1, 1, 0.3), (1e-3, 40, 1e-8), (30, 0.02, 1 - 1e-9), (3, 7, 1e-30)]
BETA += [(800, 1200, 0.41), (800, 1200, 0.3), (5e3, 0.5, 0.999), (4, 2, 5 / 8), (1.5, 1, 0.1), (20, 50, 0.95)]
GAMMA = [(0.01, 1e-6), (0.01, 3), (1, 1), (1, 2), (2, 5), (2.5, 0.3), (7, 90), (900, 880), (900, 960), (40, 1e-3)]


def exact(function, point):
    with mpmath.workdps(100):
        point = [mpmath.mpf(number) for number in point]
        slopes = [
            mpmath.diff(function, point, order, h=mpmath.mpf(10) ** -50) for order in np.eye(len(point), dtype=int)
        ]
        return [float(number) for number in (function(*point), *slopes)]


def compiled(function, points):
    """A row of the value and the derivatives for each point."""
    (x,), (values, total), _ = trace(lambda x: [values := function(*x.T), values.sum()], [points])
    found = Executable([values, gradient(total, x)])(points.numpy().reshape(1, -1))[0]
    return np.c_[found[: len(points)], found[len(points) :].reshape(points.shape)]


def test_betainc_and_its_three_derivatives_in_torch_and_compiled():
    expected = [exact(lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True), point) for point in BETA]
    values = dubio.betainc(*(points := double(BETA).requires_grad_()).T)
    check_close(np.c_[values.detach(), torch.autograd.grad(values.sum(), points)[0]], expected, 1e-9, 0)
    check_close(compiled(dubio.betainc, points.detach()), expected, 1e-9, 0)


@pytest.mark.parametrize("upper", [False, True])
def test_the_incomplete_gamma_function_has_the_derivative_in_its_shape_that_torch_lacks(upper):
    def function(a, x):
        return mpmath.gammainc(a, *((x, mpmath.inf) if upper else (0, x)), regularized=True)

    found = compiled(torch.special.gammaincc if upper else torch.special.gammainc, double(GAMMA))
    check_close(found, [exact(function, point) for point in GAMMA], 1e-9, 1e-45)


def test_betainc_is_flat_in_its_shapes_at_the_ends_and_nan_outside_its_domain():
    points = double([(2, 1, 0), (2, 1, 1), (1, 3, 0)]).requires_grad_()
    check_close((values := dubio.betainc(*points.T)).detach(), [0, 1, 0])
    check_close(torch.autograd.grad(values.sum(), points)[0], [(0, 0, 0), (0, 0, 2), (0, 0, 3)])
    outside = double([(-1, 2, 0.5), (2, 2, 1.5), (2, math.nan, 0.5)])
    assert dubio.betainc(*outside.T).isnan().all()
    assert np.isnan(compiled(dubio.betainc, outside)[:, :3]).all()


def test_betainc_broadcasts_numbers_and_keeps_float32():
    df, t = torch.tensor([[1.0], [4.5]], requires_grad=True), torch.tensor([0.5, 1.0, 3.0])
    tail = dubio.betainc(df / 2, 0.5, df / (df + t**2)) / 2
    assert tail.dtype == torch.float32
    check_close(tail.detach(), stats.t.sf(t, [[1.0], [4.5]]), 1e-5)
    rises = stats.t.sf(t, [[1.0001], [4.5001]]) - stats.t.sf(t, [[0.9999], [4.4999]])
    check_close(torch.autograd.grad(tail.sum(), df)[0][:, 0], rises.sum(1) / 2e-4, 1e-4)
    check_close(dubio.betainc(2, 1, 0.5), 0.25)
