"""The particle filter, against the Kalman filter and against the Bayes filter on a fine grid."""

import math
from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import special, stats

import dubio
from dubio import inference, models
from tests.inference.state_space.nonlinear.examples import linear_pair, radar, track

RUNS = 12


def assert_within_error(runs, expected):
    """Each run's estimates are nearly unbiased, so their mean lies within a few standard errors of the truth.

    Errors are taken in one pool, because a spread from so few runs is too rough for each value.
    """
    runs = np.array(runs).reshape(len(runs), -1)
    errors = runs.mean(0) - np.ravel(expected)
    allowed = 4 if errors.size > 1 else 8
    assert np.sqrt(np.mean(errors**2)) < allowed * np.sqrt(runs.var(0, ddof=1).mean() / len(runs))


def assert_matches(runs, mean, variance, log_likelihood):
    assert_within_error([run.mean for run in runs], mean)
    assert_within_error([run.variance for run in runs], variance)
    assert_within_error([run.log_likelihood for run in runs], log_likelihood)
    assert abs(np.mean([run.log_likelihood for run in runs]) - float(log_likelihood)) < 0.5


@pytest.mark.parametrize("form", ["matrices", "functions", "distributions", "noises"])
def test_on_a_linear_model_it_is_the_kalman_filter_within_monte_carlo_error(form):
    linear, model, y, controls = linear_pair(np.random.default_rng(0))
    moves, sensors = (dist.MultivariateNormal(0 * cov[0], cov) for cov in (model.transition_cov, model.observation_cov))
    bare, f, h = replace(model, transition_cov=None, observation_cov=None), model.transition, model.observation
    model = {
        "matrices": linear,
        "functions": model,
        "noises": replace(bare, transition_noise=moves, observation_noise=sensors),
        "distributions": replace(
            bare,
            transition=lambda x, u: dist.MultivariateNormal(f(x, u), linear.transition_cov),
            observation=lambda x: dist.MultivariateNormal(h(x), linear.observation_cov),
        ),
    }[form]
    exact = inference.kalman_filter(linear, y, controls)
    runs = [inference.particle_filter(model, y, controls, particles=3000, seed=seed) for seed in range(RUNS)]
    assert_matches(runs, exact.mean, exact.variance, exact.log_likelihood)
    ahead, expected = [run.forecast(5, controls[:5]) for run in runs], exact.forecast(5, controls[:5])
    assert_within_error([torch.stack(each.interval(0.8)) for each in ahead], torch.stack(expected.interval(0.8)))
    assert_within_error([each.states.covariance for each in ahead], expected.states.covariance)


def test_a_diffuse_start_and_varying_matrices_are_followed():
    rng = np.random.default_rng(1)
    gaps = rng.uniform(0.5, 1.5, 29)
    transition = np.eye(2) + gaps[:, None, None] * np.eye(2, k=1)
    model = models.LinearGaussian(transition=transition, observation=[1, 0], transition_cov=0.1, observation_cov=1)
    y = 1000 + np.r_[0, gaps.cumsum()] + rng.normal(size=30)
    exact, runs = inference.kalman_filter(model, y), [inference.particle_filter(model, y, seed=s) for s in range(RUNS)]
    assert_within_error([run.mean for run in runs], exact.mean)
    assert_within_error([run.log_likelihood for run in runs], exact.log_likelihood)


def on_a_grid(move, reading, y):
    """From a standard normal start. `move(next, x)` and `reading(y, x)` are densities."""
    grid = np.linspace(-12, 12, 1201)
    kernel, belief, found, total = move(grid[:, None], grid) * 0.02, stats.norm.pdf(grid) * 0.02, [], 0.0
    for time, value in enumerate(y):
        belief = (kernel @ belief if time else belief) * (1 if math.isnan(value) else reading(value, grid))
        total, belief = total + math.log(belief.sum()), belief / belief.sum()
        found.append((mean := belief @ grid, belief @ (grid - mean) ** 2))
    return *np.array(found).T, total


def ar(later, x):
    return stats.norm.pdf(later, 0.8 * x, 0.5)


CASES = {
    "heavy tails": (
        {"transition_noise": dist.Laplace(0.0, 0.5), "observation_noise": dist.StudentT(3.0, 0.0, 0.5)},
        lambda later, x: stats.laplace.pdf(later, 0.8 * x, 0.5),
        lambda y, x: stats.t.pdf(y, 3, x, 0.5),
    ),
    "volatility": (
        {"transition_cov": 0.25, "observation": lambda x: dist.Normal(0.0, (x / 2).exp())},
        ar,
        lambda y, x: stats.norm.pdf(y, 0, np.exp(x / 2)),
    ),
    "counts": (
        {"transition": lambda x: 0.8 * x + 0.5 * torch.randn(1), "observation": lambda x: dist.Poisson(x.exp())},
        ar,
        lambda y, x: stats.poisson.pmf(y, np.exp(x)),
    ),
    "one-sided": (
        {"transition_cov": 0.25, "observation_noise": dist.Gamma(3.0, 2.0)},
        ar,
        lambda y, x: stats.gamma.pdf(y - x, 3, scale=0.5),
    ),
    "not compiled": (
        {"transition_cov": 0.25, "observation": lambda x: dist.Normal(torch.special.airy_ai(x), 0.8)},
        ar,
        lambda y, x: stats.norm.pdf(y, special.airy(x)[0], 0.8),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_any_noise_gives_the_bayes_filter(case):
    settings, move, reading = CASES[case]
    plain = {"transition": lambda x: 0.8 * x, "observation": lambda x: x, "initial_mean": 0, "initial_cov": 1}
    model, y = models.StateSpace(**plain | settings), [1, 0, 2, math.nan, 1, 3, 1, 0, 0, 1]
    runs = [inference.particle_filter(model, y, particles=2000, seed=seed) for seed in range(RUNS)]
    assert_matches(runs, *on_a_grid(move, reading, y))


def test_a_bearing_that_crosses_the_cut_is_followed():
    model = radar((-100.0, 5.0, 0.0, -1.0), initial_cov=[1, 1, 0.01, 0.01])
    y = track(model, 15, np.random.default_rng(2))[1]
    assert np.ptp(y[:, 1]) > 6
    found, expected = inference.particle_filter(model, y, particles=20_000), inference.unscented_kalman_filter(model, y)
    assert ((found.mean - expected.mean) / expected.variance.sqrt()).square().mean() < 0.3**2


def test_angles_are_averaged_round_the_circle():
    arrays = {"transition_cov": 0.01, "observation_cov": 0.04, "initial_mean": 3.1, "initial_cov": 0.04}
    model = models.StateSpace(
        transition=lambda x: torch.atan2(x.sin(), x.cos()), observation=lambda x: x, observation_angles=[0], **arrays
    )
    y = np.array([3.1, 3.2, 3.1, 3.2, 3.15])
    found = inference.particle_filter(model, np.angle(np.exp(1j * y)), particles=10_000)
    exact = inference.kalman_filter(models.LinearGaussian(transition=1, observation=1, **arrays), y)
    assert_allclose(torch.sin((found.mean - exact.mean) / 2), 0, atol=0.01)
    assert_allclose(found.variance, exact.variance, rtol=0.15)


def test_the_live_filter_gives_the_same_through_a_save_and_leaves_global_randomness_alone(tmp_path):
    _, model, y, controls = linear_pair(np.random.default_rng(3))
    before, expected = torch.get_rng_state(), inference.particle_filter(model, y, controls, seed=5)
    live = inference.ParticleFilter(model, seed=5)
    for time, reading in enumerate(y):
        live.step(reading, controls[time - 1] if time else None)
        if time == 15:
            live.save(tmp_path / "live.dubio")
            live = dubio.load(tmp_path / "live.dubio", model=model)
    expected.save(tmp_path / "states.dubio")
    expected = dubio.load(tmp_path / "states.dubio", model=model)
    for name in ("particles", "weights", "log_likelihood"):
        assert getattr(live, name).equal(getattr(expected, name))
    assert live.forecast(2, controls[:2]).draws.equal(expected.forecast(2, controls[:2]).draws)
    assert not inference.particle_filter(model, y, controls, seed=6).mean.equal(expected.mean)
    assert torch.get_rng_state().equal(before)


def level(**changes):
    arrays = {"transition_cov": 1, "observation_cov": 1, "initial_mean": 0, "initial_cov": 1} | changes
    return models.StateSpace(**{"transition": torch.clone, "observation": torch.clone} | arrays)


def test_it_resamples_only_when_the_weights_are_uneven():
    y = np.sin(np.arange(30))
    vague = inference.particle_filter(level(observation_cov=300), y).effective_size
    assert 500 < vague[-1] < vague[0]
    assert inference.particle_filter(level(), y).effective_size.min() > 100
    with pytest.warns(dubio.ConvergenceWarning, match="collapsed"):
        inference.particle_filter(level(observation_cov=0.1), y, resample_below=0)


def test_a_collapse_is_warned_of():
    with pytest.warns(dubio.ConvergenceWarning, match="collapsed: at step 2"):
        inference.particle_filter(level(), [0, 0, 500])
    with pytest.warns(dubio.ConvergenceWarning, match="collapsed: at step 0"):
        inference.ParticleFilter(level()).step(500)
    constant = level(initial_mean=[0, 0], transition_cov=[1, 0], observation=lambda x: x[0])
    with pytest.warns(dubio.ConvergenceWarning, match="state 1 has at most 3 different values"):
        inference.particle_filter(constant, np.sin(np.arange(1500)), particles=100)


@pytest.mark.parametrize(
    ("changes", "y", "message"),
    [
        ({"observation_cov": 0}, [1], "not singular"),
        ({"observation": lambda x: dist.Poisson(x.exp()), "observation_cov": None}, [1, -1], "impossible at step 1"),
        ({"observation": lambda x: dist.Poisson(x.exp())}, [1], "cannot also have observation_cov"),
        ({"transition": lambda x: x * math.nan}, [1, 1], "at step 1, transition or observation is not finite"),
        ({"observation_cov": dist.Normal(0, 1)}, [1], "give a distribution as observation_noise"),
        ({"observation_cov": None, "observation_noise": dist.Normal(torch.zeros(3), 1)}, [1], r"has shape \(3,\)"),
        (
            {
                "initial_mean": [0, 0],
                "observation_cov": None,
                "observation_noise": dist.MultivariateStudentT(4.0, torch.zeros(2), torch.eye(2)),
            },
            [[1, 1], [math.nan, math.nan], [1, math.nan]],
            "step 2 has no finite density. If it is partly missing",
        ),
    ],
)
def test_bad_input_is_named(changes, y, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.particle_filter(level(**changes), y)
