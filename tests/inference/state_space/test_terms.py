"""Linear Gaussian and structural models as terms of a Pyro program."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import dubio
from dubio import inference
from dubio.models import LinearGaussian, Structural
from tests.checks import check_close, check_moments
from tests.inference.state_space.stacked import random_problem

pytestmark = pytest.mark.xdist_group("state_space")
RNG = np.random.default_rng(0)
MONTHS = pd.date_range("2020-01-01", periods=33, freq="MS")
SERIES = pd.Series(20 + RNG.normal(size=30).cumsum() + RNG.normal(size=30), MONTHS[:30]).drop(MONTHS[[4, 5]])[::-1]


def level(sd):
    return LinearGaussian(transition=1, observation=1, transition_cov=sd**2, observation_cov=1)


def drifting(y):
    level(pyro.sample("sd", dist.LogNormal(0.0, 1.0))).observe("y", y)


def test_the_posterior_and_its_forecast_are_those_of_quadrature_over_the_kalman_filter(tmp_path):
    logs = np.linspace(-4, 2, 61)
    filtered = [inference.kalman_filter(level(math.exp(log)), SERIES) for log in logs]
    weights = torch.tensor([each.log_likelihood for each in filtered] + stats.norm.logpdf(logs)).softmax(0).numpy()
    trace = dubio.sample(drifting, (SERIES,))
    assert trace.compiled
    check_moments(trace["sd"].log(), mean := weights @ logs, math.sqrt(weights @ (logs - mean) ** 2))

    trace.save(tmp_path / "trace.dubio")
    ahead = dubio.load(tmp_path / "trace.dubio", model=drifting).forecast(3)
    means, sds = np.array([(one.mean, one.variance.sqrt()) for one in (f.forecast(3) for f in filtered)]).swapaxes(0, 1)
    chances = stats.norm.cdf(ahead.interval(0.9)[1].numpy(), means, sds)
    error = np.sqrt(weights @ (chances - weights @ chances) ** 2 / 100)  # of 200 draws, were only half independent
    assert (abs(weights @ chances - 0.95) < 4 * error).all()
    assert list(ahead.index) == list(MONTHS[30:])
    with pytest.raises(dubio.InputError, match="no series 'z'"):
        trace.forecast(3, site="z")


def oscillator(y, controls):
    memory, turn, push, mean, noise = pyro.sample("theta", dist.Uniform(torch.zeros(5), 0.6).to_event(1))
    model = LinearGaussian(
        transition=[[memory, turn], [-turn, memory]],
        observation=[[1, 0], [push, 1]],
        transition_cov=[noise, 1],
        observation_cov=noise,
        control=[push, 1],
        transition_offset=[mean, 0],
        initial_cov="stationary",
    )
    pyro.sample("y", model.distribution(len(y), controls), obs=y)
    return model


def seasonal(y, controls):
    noise, level, slope, season, memory = pyro.sample("theta", dist.Uniform(torch.zeros(5), 0.6).to_event(1))
    sds = {"noise_sd": noise, "level_sd": level, "slope_sd": slope, "season_sds": season, "ar_sd": noise}
    model = Structural(seasons=[4.5], damping=1 - slope, ar_coefficients=[memory, -0.2], log=True, **sds)
    model.observe("y", y[:, 0].abs(), controls)
    return model


@pytest.mark.parametrize("program", [oscillator, seasonal])
def test_the_compiled_density_is_the_kalman_filters_and_has_its_slope(program):
    y, controls = torch.tensor(random_problem(0, steps=20)[1]), torch.tensor(RNG.normal(size=20))
    density = inference.log_density(program, (y, controls))
    assert density.compiled

    def expected(z):
        theta = density.constrain(z)["theta"]
        model, jacobian = pyro.condition(program, {"theta": theta})(y, controls), (theta * (0.6 - theta) / 0.36).log()
        if program is oscillator:
            return inference.kalman_filter(model, y, controls).log_likelihood + jacobian.sum()
        logs = y[:, 0].abs().log()
        linear = inference.maximum_likelihood(model, logs.exp(), controls).states.model
        return inference.kalman_filter(linear, logs).log_likelihood - logs.nansum() + jacobian.sum()

    z, direction = torch.tensor(np.random.default_rng(1).normal(size=(2, 5)))
    value, gradient = density(z)
    check_close(value, expected(z), 1e-7)
    check_close(gradient @ direction, (expected(z + 1e-5 * direction) - expected(z - 1e-5 * direction)) / 2e-5, 1e-4)


def test_the_distribution_simulates_the_model():
    model, _, controls = random_problem(0, steps=3)
    with pyro.poutine.seed(rng_seed=0):
        draws = model.distribution(3, controls).sample((1500,))
    expected = inference.KalmanFilter(model).forecast(3, controls)
    check_moments(draws[None], expected.mean, expected.variance.sqrt())


@pytest.mark.parametrize("model", [level(1.0), Structural(level_sd=1, noise_sd=1)])
def test_a_replica_of_an_observed_series_starts_from_its_smoothed_state(model):
    with pyro.poutine.seed(rng_seed=0):
        site = pyro.poutine.trace(model.observe).get_trace("y", SERIES).nodes["y"]
        replicas = site["fn"].sample((300,))[None, :, :3]
    check_moments(replicas, inference.kalman_smoother(level(1.0), SERIES).mean[0], np.sqrt([1, 2, 3]))


def test_a_proposal_outside_the_models_range_has_no_density_and_raises_no_error():
    wild, fixed = torch.tensor(1.5, requires_grad=True), {"observation": 1, "observation_cov": 1}
    for model in (
        LinearGaussian(transition=wild, transition_cov=1, initial_cov="stationary", **fixed),
        LinearGaussian(transition=np.eye(2), transition_cov=[[1, wild], [wild, 1]], **fixed),
        Structural(noise_sd=1, level_sd=1, ar_sd=1, ar_coefficients=[wild, 0]),
    ):
        assert not model.log_prob(torch.ones(5, *model._reading_shape)).isfinite()
    with pytest.raises(dubio.InputError, match="negative variance"):
        inference.kalman_filter(LinearGaussian(transition=1, transition_cov=-wild, **fixed), [1, 2])
