"""Feature maps and state-space results in format 1. Never write these files again."""

import math
from pathlib import Path

import pytest
import torch

import dubio
from dubio import inference
from tests.checks import check_close
from tests.examples import QUERY
from tests.inference.state_space.stacked import random_problem

FOLDER = Path(__file__).parent / "format-1"
pytestmark = pytest.mark.xdist_group("state_space")


def test_a_regression_on_features():
    posterior = dubio.load(FOLDER / "linear_features.dubio")
    check_close(posterior.predict(QUERY[:2]).mean, [0.48068708014449024, 1.9270297637453457])
    check_close(posterior.weights.mean[:2], [0.24836483817956737, 0.9703547852170873])
    check_close(posterior.condition([[1, 1]], [2]).log_evidence, -95.33907595141116)


def test_a_fitted_model():
    fit = dubio.load(FOLDER / "state_space_fit.dubio")
    states = inference.kalman_filter(fit.model, [1, 2.5, math.nan, 2, 4, 3.5, 6, 5], [0.2] * 7)
    check_close([states.log_likelihood, fit.log_likelihood], -11.074785170225967)


def test_a_structural_fit_and_its_forecast():
    fit = dubio.load(FOLDER / "structural_fit.dubio")
    check_close(fit.coefficients.loc["x"], [0.08979687420496063, 0.0008997661427506107], 1e-6)
    for ahead in (fit.forecast(1, [0.5]), dubio.load(FOLDER / "mixture_forecast.dubio")):
        expected = [5.307944603660813, 5.237518114090271, 5.3790526459081285]
        check_close(torch.cat([ahead.mean, *ahead.interval()]), expected, 1e-7)
        assert str(ahead.index[0].date()) == "2013-05-01"


def test_smoothed_states():
    states = dubio.load(FOLDER / "kalman_states.dubio")
    check_close([states.mean[:, 0], states.variance[:, 0]], [[0, 10], [0.4, 0.6]])
    ahead = states.forecast(1, [5])
    check_close([ahead.mean, ahead.variance], [[15], [2.6]])


def test_a_live_filter():
    check_close(dubio.load(FOLDER / "kalman_filter.dubio").step(11).mean, [11.125])


def test_a_live_filter_carries_on_exactly_from_every_step(tmp_path):
    model, y, controls = random_problem(0, varying=True, initial_cov=math.inf)
    unbroken, reopened = inference.KalmanFilter(model), inference.KalmanFilter(model)
    for reading, control in zip(y, [None, *controls], strict=True):
        reopened.save(tmp_path / "live.dubio")
        reopened = dubio.load(tmp_path / "live.dubio").step(reading, control)
        assert torch.equal(reopened.mean, unbroken.step(reading, control).mean)
    assert reopened.log_likelihood == unbroken.log_likelihood
