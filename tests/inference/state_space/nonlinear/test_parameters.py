"""A nonlinear model as a term in a Pyro program, and under maximum likelihood."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats

import dubio
from dubio import inference, models
from dubio.inference.state_space.fits import future_draws
from tests.inference.state_space.nonlinear.examples import linear_pair, radar, track

START = {"initial_mean": 0, "initial_cov": 1}


def pendulum(gravity, noise, likelihood):
    def swing(x, push):
        friction = 0.1 * x[1].sqrt() if x[1] > 0 else 0.1 * x[1]
        return torch.stack([x[0] + 0.1 * x[1], x[1] - 0.1 * gravity * x[0].sin() - friction + push[0]])

    return models.StateSpace(
        transition=swing,
        observation=lambda x: torch.atan2(x[0].sin(), 2 + x[0].cos()),
        transition_cov=[[0, 0], [0, noise]],
        observation_cov=noise / 3,
        initial_mean=[gravity / 5, 0.3],
        initial_cov=[[noise, noise / 2], [noise / 2, noise]],
        likelihood=likelihood,
    )


@pytest.mark.parametrize("likelihood", ["extended", "unscented"])
def test_the_compiled_term_has_the_filters_likelihood_and_its_slope(likelihood):
    y, pushes = 0.3 * np.cos(0.2 * np.arange(30)), 0.05 * np.sin(np.arange(29))
    y[[0, 9]] = np.nan
    method = getattr(inference, f"{likelihood}_kalman_filter")

    def program():
        logs = pyro.sample("logs", dist.Normal(torch.zeros(2), 1).to_event(1).mask(False))
        pendulum(*logs.exp(), likelihood).observe("y", y, pushes)

    def filtered(logs):
        return pendulum(*torch.tensor(logs).exp(), likelihood).log_prob(y, pushes).item()

    density, point = inference.log_density(program), np.log([4, 0.005])
    assert density.compiled
    value, gradient = density(point)
    assert value.item() == pytest.approx(method(pendulum(4.0, 0.005, likelihood), y, pushes).log_likelihood.item())
    slopes = [(filtered(point + step) - filtered(point - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert_allclose(gradient, slopes, rtol=1e-4, atol=1e-5)
    logs = torch.tensor(point, requires_grad=True)  # and outside dubio, through autograd
    assert_allclose(torch.autograd.grad(pendulum(*logs.exp(), likelihood).log_prob(y, pushes), logs)[0], gradient)


def autoregression(memory, variance=0.25):
    return models.StateSpace(
        transition=lambda x: memory * x, observation=lambda x: x, transition_cov=variance, observation_cov=0.1, **START
    )


def as_matrices(memory, variance=0.25):
    return models.LinearGaussian(
        transition=memory, observation=1, transition_cov=variance, observation_cov=0.1, **START
    )


def test_the_posterior_and_its_forecast_are_those_of_exact_likelihoods_on_a_grid():
    y = 2 * 0.9 ** np.arange(25) + np.sin(np.arange(25)) / 2
    y[-1] = 2

    def program(y):
        autoregression(pyro.sample("memory", dist.Uniform(0, 1.5))).observe("y", y)

    grid = np.linspace(0.3, 1.4, 111)
    exact = [inference.kalman_filter(as_matrices(memory), y) for memory in grid]
    weights = torch.stack([each.log_likelihood for each in exact]).softmax(0).numpy()
    mean, sd = weights @ grid, math.sqrt(weights @ grid**2 - (weights @ grid) ** 2)
    trace = dubio.sample(program, (y,))
    found = trace.summary().loc["memory"]
    assert abs(found["mean"] - mean) < 5 * sd / math.sqrt(found["ess_bulk"])
    assert found["sd"] == pytest.approx(sd, rel=0.15)
    ahead, futures = trace.forecast(6), [each.forecast(6) for each in exact]
    means, variances = (np.array([getattr(each, name).numpy() for each in futures]) for name in ("mean", "variance"))
    for edge, share in zip(ahead.interval(0.8), (0.1, 0.9), strict=True):
        assert_allclose(weights @ stats.norm.cdf(edge.numpy(), means, np.sqrt(variances)), share, atol=0.04)


def test_a_sampled_variance_below_zero_has_no_density():
    def program():
        autoregression(0.5, pyro.sample("variance", dist.Normal(1.0, 1.0))).observe("y", [0.3, 0.1, 0.2])

    assert (
        pyro.poutine.trace(pyro.condition(program, {"variance": torch.tensor(-0.1)})).get_trace().log_prob_sum()
        == -math.inf
    )
    density = inference.log_density(program)
    assert density.compiled
    assert [density([variance])[0].isfinite() for variance in (0.1, -0.01)] == [True, False]


def test_futures_of_a_bearing_do_not_jump_at_the_cut():
    model = radar((-100.0, 0.0, 0.0, 0.0))
    paths = future_draws(model, torch.tensor([[100.0, 3.14]] * 3), None, 4, None, 200, 0)
    assert (paths[..., 1] - 3.14).abs().max() < 0.5


def test_simulated_series_have_the_models_distribution():
    linear, model, _, controls = linear_pair(np.random.default_rng(0))
    draws, expected = (
        model.distribution(3, controls[:2]).sample((300,)),
        inference.KalmanFilter(linear).forecast(3, controls[:2]),
    )
    assert ((draws.mean(0) - expected.mean).abs() < 5 * (expected.variance / 300).sqrt()).all()
    assert_allclose(draws.var(0), expected.variance, rtol=5 * math.sqrt(2 / 300))


@pytest.mark.parametrize("compiles", [True, False])
def test_maximum_likelihood_of_a_linear_function_is_that_of_its_matrices(compiles, capsys):
    rng, y = np.random.default_rng(1), [0.0]
    for shock in rng.normal(0, 0.5, 100):
        y.append(0.8 * y[-1] + shock)
    y = np.array(y) + rng.normal(0, 0.1**0.5, 101)

    def build(memory, variance):
        return autoregression(memory, variance if compiles else float(variance))

    settings = {"learn": {"memory": 0.3, "variance": 5}, "bounds": {"variance": (0, math.inf)}, "starts": 1}
    found, expected = (inference.maximum_likelihood(each, y, **settings) for each in (build, as_matrices))
    assert found.log_likelihood.item() == pytest.approx(expected.log_likelihood.item(), abs=1e-5)
    assert found.parameters["memory"].item() == pytest.approx(expected.parameters["memory"].item(), abs=1e-3)
    assert ("finite differences" not in capsys.readouterr().err) == compiles


def test_a_radars_noise_is_learned_from_nothing_or_from_the_wrong_units(tmp_path):
    model = radar(likelihood="extended")
    y = track(model, 300, np.random.default_rng(2))[1]

    def loss(logs):
        return -replace(model, observation_cov=np.exp(logs)).log_prob(y).item()

    expected = optimize.minimize(loss, np.log([0.25, 1e-4]), method="Nelder-Mead")
    for start in (None, [1e6, 1e-12]):
        fit = inference.maximum_likelihood(replace(model, observation_cov=start), y, learn="observation_cov")
        assert_allclose(fit.model.observation_cov.diagonal(), np.exp(expected.x), rtol=0.01)
    fit.save(tmp_path / "fit.dubio")
    loaded = dubio.load(tmp_path / "fit.dubio", model=model)
    assert loaded.model.observation_cov.equal(fit.model.observation_cov)


def test_what_cannot_be_learned_or_summed_out_is_named():
    with pytest.raises(dubio.InputError, match="give a function that builds the model"):
        inference.maximum_likelihood(radar(), np.ones((9, 2)), learn="transition")
    with pytest.raises(dubio.InputError, match="particle_filter takes other noise"):
        radar(observation_cov=None, observation_noise=dist.Laplace(0, 1)).log_prob(np.ones((9, 2)))
