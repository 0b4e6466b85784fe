"""Nonlinear models, filters and their results in format 1. Never write these files again."""

from pathlib import Path

import pytest
import torch

import dubio
from dubio import inference, models
from tests.checks import check_close

FOLDER = Path(__file__).parent / "format-1"
Y = [0.4, 0.9, 0.2]
MODEL = models.StateSpace(
    transition=torch.sin,
    observation=torch.tanh,
    transition_cov=0.1,
    observation_cov=0.2,
    initial_mean=0.5,
    initial_cov=1,
)


def test_a_model():
    assert dubio.load(FOLDER / "state_space.dubio", model=MODEL).observation_cov == 3


@pytest.mark.parametrize("name", ["extended_kalman_filter", "unscented_kalman_filter"])
def test_a_live_filter(name):
    live = dubio.load(FOLDER / f"{name}.dubio", model=MODEL).step(Y[2])
    expected = getattr(inference, name)(MODEL, Y)
    check_close([live.mean[0], live.log_likelihood], [expected.mean[-1, 0], expected.log_likelihood])


def test_smoothed_states():
    states = dubio.load(FOLDER / "nonlinear_states.dubio", model=MODEL)
    expected = inference.unscented_kalman_smoother(MODEL, Y)
    check_close(states.mean, expected.mean)
    check_close(states.forecast(2).variance, expected.forecast(2).variance)


def test_particles():
    live, states = (dubio.load(FOLDER / f"particle_{name}.dubio", model=MODEL) for name in ("filter", "states"))
    check_close(live.step(Y[2]).particles, states.particles)
    check_close(live.log_likelihood, states.log_likelihood)
