"""Far rows, short scales and several periods: a fit finds the signal, or says what it has left as noise."""

import numpy as np
import pytest
from gpytorch import kernels as gk

import dubio
from dubio import models
from dubio.inference.gp.hyperparameters.periods import strongest_periods
from dubio.inference.gp.hyperparameters.residuals import missed_signal
from dubio.models import kernels as k

NOISE = 0.05


def error(model, function, x, new):
    y = function(x) + NOISE * np.random.default_rng(1).normal(size=len(x))
    return np.sqrt(np.mean((dubio.fit(model, x, y).predict(new).mean.numpy() - function(new)) ** 2))


@pytest.mark.parametrize(
    ("model", "gap"),
    [
        (models.GaussianProcess(), 10_080),
        (models.GaussianProcess(), 1e9),
        (models.SparseGP(inducing=64), 10_080),
        (models.GaussianProcess(kernel=gk.ScaleKernel(gk.MaternKernel())), 10_080),
    ],
)
def test_signal_within_clusters_far_apart_is_found(model, gap):
    x = np.concatenate([np.arange(50.0), gap + np.arange(50.0)])
    assert error(model, lambda t: np.sin(t / 3), x, x + 0.5) < NOISE


def test_a_signal_fainter_than_the_noise_is_found_within_clusters():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 600) + 1e4 * rng.integers(2, size=600)
    posterior = dubio.fit(models.GaussianProcess(), x, 0.7 * np.sin(x) + rng.normal(size=600))
    assert np.sqrt(np.mean((posterior.predict(x).mean.numpy() - 0.7 * np.sin(x)) ** 2)) < 0.3  # missed, it is 0.5


@pytest.mark.parametrize("model", [models.GaussianProcess(), models.SparseGP(inducing=32)])
@pytest.mark.parametrize("far", [[9999], [1e30], [9999, -9999, 5e4, 777]])
def test_far_rows_do_not_flatten_the_rest(model, far):
    x = np.concatenate([far, np.random.default_rng(0).uniform(0, 10, 200)])
    assert error(model, np.sin, x, np.linspace(0, 10, 100)) < NOISE / 2


def test_a_far_row_on_the_trend_leaves_the_detail_of_the_rest():
    x = np.append(np.random.default_rng(0).uniform(0, 10, 200), 9999)
    assert error(models.GaussianProcess(), lambda t: t + np.sin(t), x, np.linspace(0, 10, 100)) < NOISE / 2


def test_a_far_target_that_drowns_the_rest_is_named():
    x = np.linspace(0, 10, 100)
    with pytest.warns(dubio.ConvergenceWarning, match=r"y has far values \(9999\)"):
        dubio.fit(models.GaussianProcess(), x, np.where(np.arange(100) == 40, 9999, np.sin(x)))


@pytest.mark.parametrize(
    ("inputs", "function", "most"),
    [
        (1, lambda x: 10 * np.sin(6 * x[:, 0]) + 0.5 * np.sin(200 * x[:, 0]), 0.1),
        (5, lambda x: np.sin(100 * x[:, 2]) + 2 * x[:, 0], 0.1),
        (6, lambda x: np.sin(22 * x[:, 1]) * np.sin(22 * x[:, 4]), 0.2),
    ],
    ids=["beside a long one", "in one input", "in two inputs together"],
)
def test_a_short_scale_is_found(inputs, function, most):
    x, new = np.random.default_rng(0).uniform(size=(2, 500, inputs))
    assert error(models.GaussianProcess(), function, x, new) < most  # taken for noise, it leaves 0.35 or more


def test_signal_that_the_kernel_cannot_hold_is_named_and_the_advice_mends_it():
    def function(x):
        return 0.4 * np.sin(100 * x[:, 2]) + np.sin(3 * x).sum(1)

    x, new = np.random.default_rng(0).uniform(size=(2, 400, 5))
    with pytest.warns(dubio.ConvergenceWarning, match=r"column 2 of x.*kernels.Matern\(columns=\[2\]\)"):
        assert error(models.GaussianProcess(), function, x, new) > 0.2
    assert error(models.GaussianProcess(kernel=k.Matern() + k.Matern(columns=[2])), function, x, new) < 0.1


def test_too_few_inducing_points_for_the_signal_are_named():
    x = np.random.default_rng(0).uniform(0, 200, 600)
    with pytest.warns(dubio.ConvergenceWarning, match="more inducing points"):
        assert error(models.SparseGP(inducing=8), np.sin, x, x) > 0.5


@pytest.mark.parametrize("inputs", [1, 4, 12])
def test_noise_is_rarely_taken_for_signal_whatever_its_tails_and_however_rows_repeat(inputs):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        x = rng.uniform(size=(150, inputs))
        residuals = rng.standard_t(2, 150) * (0.1 + x[:, 0]) + rng.lognormal(0, 1, 150)
        alarms += missed_signal(np.tile(x, (2, 1)), np.tile(residuals, 2)) is not None
    assert alarms <= 15  # a rate of 1% to 1.5% gives 3 to 5, and then more than 15 has a chance below 1e-4


def cycle(t, period):
    return np.sin(2 * np.pi * t / period + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: cycle(t, 7) + 2 * cycle(t, 365),
        lambda t: 0.3 * cycle(t, 7) + 5 * cycle(t, 365) + 2 * cycle(t, 182.5),
        lambda t: np.array([0, 0, 0.2, 0.1, 0.5, 2, 1.5])[t % 7] + cycle(t, 365),
    ],
    ids=["plain", "a harmonic stronger than the week", "weekends"],
)
def test_weekly_and_yearly_periods_are_both_found(function):
    rng = np.random.default_rng(0)
    days = rng.choice(730, 200, replace=False)
    model = models.GaussianProcess(kernel=k.Periodic() + k.Periodic())
    found = dubio.fit(model, days, function(days) + rng.normal(0, 0.1, 200)).hyperparameters
    periods = sorted(float(found[f"{name}.period"]) for name in ("periodic", "periodic_2"))
    np.testing.assert_allclose(periods, [7, 365], rtol=0.02)


def test_the_periodogram_sees_below_the_average_gap_and_past_a_far_row():
    rng = np.random.default_rng(0)
    times = np.append(rng.uniform(0, 1000, 200), 1e9)
    peaks = strongest_periods(times, 2 * cycle(times, 3.3) + cycle(times, 50) + rng.normal(0, 0.1, 201), 2)
    np.testing.assert_allclose([peak.period for peak in peaks], [3.3, 50], rtol=0.01)
    assert all(peak.significant for peak in peaks)
