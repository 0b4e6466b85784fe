"""The extended and unscented filters, against the Kalman filter, textbook recursions and simulated truth."""

import math
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import dubio
from dubio import inference, models
from tests.inference.state_space.nonlinear.examples import linear_pair, radar, sigma_points, taylor, textbook, track

KINDS = {
    "extended": (inference.extended_kalman_filter, inference.extended_kalman_smoother, inference.ExtendedKalmanFilter),
    "unscented": (
        inference.unscented_kalman_filter,
        inference.unscented_kalman_smoother,
        inference.UnscentedKalmanFilter,
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def assert_same(found, expected, *names, tolerance=1e-8):
    for name in ("mean", "covariance", *names):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=tolerance, atol=tolerance, err_msg=name)


def scalar(transition, observation=lambda x: x, **changes):
    arrays = {"transition_cov": 0.1, "observation_cov": 0.2, "initial_mean": 0.5, "initial_cov": 0.3} | changes
    return models.StateSpace(transition=transition, observation=observation, **arrays)


@each_kind
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"transition_cov": [0, 0, 0.1], "initial_cov": 0},
        {"transition_cov": np.ones((3, 3)), "observation_cov": [0, 1]},
        {"transition_cov": np.linspace(0.1, 2, 45)[:, None, None] * np.eye(3)},
        {"observation_cov": np.linspace(0.1, 2, 45)[:, None, None] * np.eye(2)},
    ],
    ids=["plain", "known start", "exact sensor", "varying moves", "varying sensors"],
)
def test_on_linear_functions_it_is_the_kalman_filter_and_smoother(kind, changes):
    linear, model, y, controls = linear_pair(np.random.default_rng(0), **changes)
    for method, exact in zip(KINDS[kind], (inference.kalman_filter, inference.kalman_smoother), strict=False):
        found, expected = method(model, y, controls), exact(linear, y, controls)
        assert_same(found, expected, "residuals", "log_likelihood")
        assert_same(method(linear, y, controls), expected)
    ahead, expected = (states.forecast(4, controls[:4]) for states in (found, expected))
    assert_same(ahead, expected)
    assert_same(ahead.states, expected.states)


@pytest.mark.parametrize(
    ("kind", "settings"), [("extended", {}), ("unscented", {}), ("unscented", {"alpha": 0.5, "beta": 0, "kappa": 2})]
)
def test_it_follows_the_textbook_recursion_on_a_curved_model(kind, settings):
    model = radar((12.0, 6.0, 0.5, 0.5), transition=swerve)
    y = track(model, 25, np.random.default_rng(1))[1]
    filtered, smoothed, total = textbook(model, y, taylor if kind == "extended" else partial(sigma_points, **settings))
    for method, expected in zip(KINDS[kind], (filtered, smoothed), strict=False):
        found = quietly(method, model, y, **settings)
        assert_allclose(found.mean, [mean for mean, _ in expected], atol=1e-7)
        assert_allclose(found.covariance, [covariance for _, covariance in expected], atol=1e-7)
        assert found.log_likelihood.item() == pytest.approx(total, abs=1e-6)


def swerve(x):
    return torch.cat([x[:2] + x[2:], x[2:] + 0.02 * torch.sin(x[:2].flip(0))])


def quietly(method, *args, **kwargs):
    """For data that the model did not make."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dubio.ConvergenceWarning)
        return method(*args, **kwargs)


@each_kind
def test_errors_match_covariances_on_tracks_that_cross_the_cut_in_the_bearing(kind):
    rng, model, runs = np.random.default_rng(2), radar((-150.0, 10.0, 0.0, -1.0)), 200
    tracks = [track(model, 30, rng) for _ in range(runs)]
    assert sum(np.ptp(y[:, 1]) > 6 for _, y in tracks) > runs / 2
    for method in KINDS[kind][:2]:
        squares = []
        for x, y in tracks:
            states = method(model, y)
            errors = states.mean.numpy() - x
            squares.append((errors * np.linalg.solve(states.covariance, errors[..., None])[..., 0]).sum(1).mean())
        assert abs(np.mean(squares) - 4) < 5 * np.std(squares) / math.sqrt(runs)


def test_a_bearing_that_is_not_wrapped_is_warned_of():
    model = radar((-150.0, 10.0, 0.0, -1.0), initial_cov=0.01, observation_angles=[])
    with pytest.warns(dubio.ConvergenceWarning, match="times as large as the filter expects"):
        inference.extended_kalman_filter(model, [[150, math.pi * (-1) ** time] for time in range(30)])


@pytest.mark.parametrize(
    ("observation", "turn"),
    [
        (lambda x: torch.rad2deg(torch.atan2(x[1], x[0])), 360),
        (lambda x: (x[0] - x[1] + math.pi) % math.tau - math.pi, math.tau),
        (lambda x: x[0] + torch.atan2(x[1], torch.tensor(1.0)), None),
    ],
    ids=["degrees", "remainder", "saturation"],
)
def test_angles_are_recognised(observation, turn):
    model = scalar(torch.clone, observation, initial_mean=[30, 1], observation_cov=100)
    plain, turned = (inference.extended_kalman_filter(model, [1 + each]).mean for each in (0, turn or math.tau))
    assert plain.allclose(turned) == bool(turn)


def test_rounding_in_close_sigma_points_is_not_taken_for_a_fault_of_the_compiler(capsys):
    model = radar((3e5, 2e5, 1.0, 1.0))
    y = track(model, 10, np.random.default_rng(11))[1]
    found, expected = (
        inference.unscented_kalman_filter(model, y, alpha=1e-3),
        inference.extended_kalman_filter(model, y),
    )
    assert ((found.mean - expected.mean).abs() < 0.05 * expected.variance.sqrt()).all()
    assert "eagerly" not in capsys.readouterr().err


@each_kind
def test_a_heading_that_wraps_is_tracked_like_one_that_does_not(kind):
    rng = np.random.default_rng(3)
    y = 0.5 + 0.7 * np.arange(40) + rng.normal(0, 0.1**0.5, 40).cumsum() + rng.normal(0, 0.2**0.5, 40)
    expected = KINDS[kind][1](scalar(lambda x: x + 0.7), y)
    found = KINDS[kind][1](scalar(lambda x: (x + 0.7) % math.tau, observation_angles=0), y % math.tau)
    assert_allclose(torch.sin((found.mean - expected.mean) / 2), 0, atol=1e-9)
    assert_allclose(found.covariance, expected.covariance)


@pytest.mark.parametrize(("factor", "message"), [(0.02, "covariances are too small"), (100, "are too large")])
def test_noise_of_the_wrong_size_is_warned_of(factor, message):
    model = radar()
    y = track(model, 200, np.random.default_rng(4))[1]
    wrong = replace(model, observation_cov=factor * model.observation_cov)
    with pytest.warns(dubio.ConvergenceWarning, match=message):
        inference.extended_kalman_filter(wrong, y)


def test_a_short_loss_of_track_is_located_in_a_long_series_and_live():
    y = np.random.default_rng(5).normal(0, 0.2**0.5, 5000)
    y[3020:3025] += 5
    model = scalar(lambda x: 0 * x, transition_cov=0)
    with pytest.warns(dubio.ConvergenceWarning, match="in the 50 steps from 3000"):
        inference.extended_kalman_filter(model, y)
    live = inference.ExtendedKalmanFilter(model)
    with pytest.warns(dubio.ConvergenceWarning, match="in the 50 steps from 50"):
        list(map(live.step, y[2950:3050]))


@each_kind
def test_a_vague_start_and_precise_sensors_lose_nothing(kind):
    arrays = {"transition_cov": [0, 1e-10], "observation_cov": 1e-8, "initial_mean": [0, 0], "initial_cov": 1e10}
    y = 3 + 2 * np.arange(30) + np.random.default_rng(6).normal(0, 1e-4, 30)
    model = models.StateSpace(transition=lambda x: [x[0] + x[1], x[1]], observation=lambda x: x[0], **arrays)
    expected = inference.kalman_smoother(
        models.LinearGaussian(transition=[[1, 1], [0, 1]], observation=[1, 0], **arrays), y
    )
    found = KINDS[kind][1](model, y)
    assert_allclose(found.variance, expected.variance, rtol=1e-3)
    assert ((found.mean - expected.mean).abs() < 0.01 * expected.variance.sqrt()).all()


@each_kind
def test_the_smoother_is_exact_where_a_state_without_noise_dies_away(kind):
    turn = np.linalg.qr([[1.0, 2], [3, 4]])[0]
    arrays = {
        "transition_cov": np.outer(turn[:, 0], turn[:, 0]),
        "observation_cov": 1,
        "initial_mean": [0, 0],
        "initial_cov": 1,
    }
    linear = models.LinearGaussian(transition=turn * [0.9, 0.2] @ turn.T, observation=[1, 0], **arrays)
    model = models.StateSpace(transition=lambda x: linear.transition @ x, observation=lambda x: x[0], **arrays)
    y = 2 * np.sin(np.arange(60))
    assert_same(KINDS[kind][1](model, y), inference.kalman_smoother(linear, y))


def test_paths_have_the_smoothers_moments_and_the_exact_correlation_in_time():
    linear, model, y, controls = linear_pair(np.random.default_rng(7))
    states, count = inference.unscented_kalman_smoother(model, y, controls), 4000
    paths, exact = states.draw(count, seed=1), inference.kalman_smoother(linear, y, controls).draw(count)
    assert ((paths.mean(0) - states.mean).abs() < 5.5 * (states.variance / count).sqrt()).all()
    assert_allclose(paths.var(0), states.variance, rtol=5.5 * math.sqrt(2 / count))
    assert_allclose(paths.diff(dim=1).var(0), exact.diff(dim=1).var(0), rtol=5.5 * math.sqrt(4 / count))


@each_kind
def test_the_live_filter_gives_the_same_through_a_save(kind, tmp_path):
    linear, model, y, controls = linear_pair(np.random.default_rng(8))
    live, expected = KINDS[kind][2](model).step(y[0]), inference.KalmanFilter(linear).step(y[0])
    for time in range(1, len(y)):
        reading, arrays = (None, {}) if time == 5 else (y[time], {"observation_cov": 3} if time == 9 else {})
        for each in (live, expected):
            each.step(reading, controls[time - 1], **arrays)
        if time == 15:
            live.save(tmp_path / "live.dubio")
            live = dubio.load(tmp_path / "live.dubio", model=model)
    assert_same(live, expected, "log_likelihood", "steps")
    assert_same(live.state, expected.state)
    assert_same(live.forecast(2, controls[:2]), expected.forecast(2, controls[:2]))
    with pytest.raises(dubio.InputError, match="needs more than a state"):
        live.step(y[0])
    assert live.steps == len(y)
    with pytest.raises(dubio.InputError, match="holds your own code"):
        dubio.load(tmp_path / "live.dubio")


def test_states_are_saved_and_keep_their_dates(tmp_path):
    y = pd.Series([0.1, 0.4, 0.2, 0.3], pd.to_datetime(["2020-05-01", "2020-01-01", "2020-02-01", "2020-03-01"]))
    model = scalar(torch.sin)
    inference.extended_kalman_smoother(model, y).save(tmp_path / "states.dubio")
    states = dubio.load(tmp_path / "states.dubio", model=model)
    assert_same(states, inference.extended_kalman_smoother(model, [0.4, 0.2, 0.3, math.nan, 0.1]))
    assert states.forecast(2).index.month.tolist() == [6, 7]


def test_a_saved_model_keeps_its_arrays_and_notices_other_parameters_in_its_functions(tmp_path):
    def build(memory, **changes):
        return scalar(lambda x: memory * x, **changes)

    build(0.75, observation_cov=3).save(tmp_path / "model.dubio")
    assert dubio.load(tmp_path / "model.dubio", model=build(torch.tensor(0.75))).observation_cov == 3
    with pytest.warns(dubio.ConvergenceWarning, match=r"lack numbers that the saved ones had \(0.75\)"):
        dubio.load(tmp_path / "model.dubio", model=build(0.5))


def test_covariates_are_a_varying_observation():
    rng = np.random.default_rng(9)
    x, arrays = (
        rng.normal(size=(25, 2)),
        {"transition_cov": 0, "observation_cov": 1, "initial_mean": [0, 0], "initial_cov": 4},
    )
    y = x[:20] @ [1, -2] + rng.normal(size=20)
    expected = inference.kalman_filter(models.LinearGaussian(transition=1, observation=x[:, None], **arrays), y)
    model = models.StateSpace(transition=lambda w: w, observation=torch.dot, covariates=x, **arrays)
    assert_same((found := inference.extended_kalman_filter(model, y)).forecast(5), expected.forecast(5))
    live = inference.ExtendedKalmanFilter(replace(model, covariates=None))
    for row, reading in zip(x, y, strict=False):
        live.step(reading, covariates=row)
    assert_same(live, found[-1])
    with pytest.raises(dubio.InputError, match="covariates varies over 25 slots, but 26 steps need 26"):
        found.forecast(6)


def in_place(x):
    x[0] = 0.9 * torch.sin(x[0])
    return x


@each_kind
@pytest.mark.parametrize(
    ("function", "compiles"),
    [
        (in_place, True),
        (lambda x: torch.tensor([0.9 * torch.sin(x[0])]), True),
        (lambda x: 0.9 * torch.ones(1, 1, dtype=torch.float32) @ x.sin(), True),
        (lambda x: 0.5 * x.sin() + 0.4 * math.sin(x[0]), False),
        (lambda x: 0.9 * np.sin(x.detach().numpy()), False),
    ],
    ids=["in place", "list", "float32", "math", "numpy"],
)
def test_any_way_of_writing_a_function_gives_the_same(kind, function, compiles, capsys):
    y = np.sin(np.arange(8.0))
    expected = KINDS[kind][0](scalar(lambda x: 0.9 * x.sin()), y)
    assert_same(KINDS[kind][0](scalar(function), y), expected, "log_likelihood", tolerance=1e-7)
    assert ("runs eagerly" not in capsys.readouterr().err) == compiles


def piecewise(x):
    if x[0] <= 0:
        return 0.5 * x
    return x.sqrt() if x[0] > 1 else x


def checked_piecewise(x):
    assert x[0] < 1000
    return piecewise(x)


@each_kind
@pytest.mark.parametrize("function", [piecewise, checked_piecewise])
def test_branches_on_the_state_follow_the_textbook(kind, function, capsys):
    model, y = scalar(function, observation_cov=[0.2]), np.array([[-0.5], [0.5], [1.5], [2], [0.5]])
    expected = textbook(model, y, taylor if kind == "extended" else partial(sigma_points, kappa=2))[0]
    assert_allclose(quietly(KINDS[kind][0], model, y).mean, [mean for mean, _ in expected])
    assert "model runs eagerly" not in capsys.readouterr().err


def test_a_function_that_its_compiled_form_would_freeze_runs_eagerly(capsys):
    calls = []

    def counting(x):
        calls.append(1)
        return x * 0.5 + 0.01 * len(calls)

    quietly(inference.unscented_kalman_filter, scalar(counting), np.zeros(5))
    assert "compiled form disagrees" in capsys.readouterr().err


def test_compiled_code_follows_changes_in_what_a_function_closes_over():
    y, settings, gain = np.sin(np.arange(8.0)), {"memory": 0.5}, torch.ones(1)
    model = scalar(lambda x: settings["memory"] * x, lambda x: gain * x)
    for settings["memory"], gain[0] in [(0.5, 1.0), (0.9, 1.0), (0.9, 2.0), (0.9, 0.75), (0.5, 1.0)]:
        arrays = {
            name: getattr(model, name) for name in ("transition_cov", "observation_cov", "initial_mean", "initial_cov")
        }
        linear = models.LinearGaussian(transition=settings["memory"], observation=gain, **arrays)
        assert_same(quietly(inference.extended_kalman_filter, model, y), inference.kalman_filter(linear, y))


@pytest.mark.parametrize("functions", [(torch.sin, torch.cos), (torch.Tensor.sin, torch.Tensor.cos)])
def test_code_is_not_shared_between_two_of_torchs_own_functions(functions):
    for function in functions:
        found = inference.extended_kalman_filter(scalar(function), [math.nan] * 2)
        assert found.mean[1].item() == pytest.approx(function(torch.tensor(0.5)).item())


def test_many_states_agree_with_the_textbook():
    def ring(x):
        return x + 0.02 * ((x.roll(-1) - x.roll(2)) * x.roll(1) - x + 8)

    rng = np.random.default_rng(10)
    arrays = {
        "transition_cov": 0.1,
        "observation_cov": np.eye(7),
        "initial_mean": rng.normal(size=20),
        "initial_cov": 1,
    }
    model, y = models.StateSpace(transition=ring, observation=lambda x: x[::3], **arrays), rng.normal(size=(5, 7))
    expected = textbook(model, y, taylor)[0]
    assert_allclose(inference.extended_kalman_filter(model, y).covariance[-1], expected[-1][1], atol=1e-10)


@pytest.mark.parametrize(
    ("build", "y", "controls", "message"),
    [
        (partial(radar, (0, 0, 0, 0)), [[1, 1]], None, "step 0: observation has no finite Jacobian"),
        (partial(scalar, torch.log), [-5, -5, -5], None, "step 1: transition is not finite at the state"),
        (partial(scalar, lambda x: 1e60 * x), [0] + [math.nan] * 9, None, "grows without bound"),
        (partial(scalar, torch.sin, observation_cov=0, initial_cov=0), [1], None, "impossible at step 0"),
        (radar, [1, 2], None, "y has 1 number at each step, but observation returns 2"),
        (radar, [[1, math.inf]], None, "1 infinite value"),
        (radar, np.ones((3, 2)), [1, 1], "transition does not take a state and one of them"),
        (partial(radar, observation_cov=[1, 1, 1]), [[1, 1]], None, "observation returns 2 numbers"),
        (partial(radar, transition=lambda x: x[:2]), np.ones((2, 2)), None, "should return 4 numbers"),
        (partial(radar, transition_cov=[1, 1]), [], None, r"transition_cov has shape \(2,\)"),
        (partial(radar, initial_cov=math.inf), [], None, "initial_cov must be finite"),
        (partial(radar, transition_cov=-1), [], None, "negative variance"),
        (partial(radar, observation_cov=None), [[1, 1]], None, "no observation_cov"),
        (partial(radar, observation_angles=[2]), [[1, 1]], None, "the angle 2 is not one of the outputs"),
        (partial(scalar, lambda x, u: x + u), [1, 2, 3], [1], "controls has 1 row, but it should have 2"),
        (partial(scalar, lambda x: x + torch.randn(1)), [1, 2], None, "particle_filter takes other noise"),
        (partial(scalar, torch.sin, lambda x: dist.Normal(x, 1)), [1, 2], None, "particle_filter takes other noise"),
        (partial(scalar, lambda x: np.eye(1) @ x), [1, 2], None, "convert its arrays with torch.tensor"),
        (partial(scalar, np.eye(1)), [], None, "use models.LinearGaussian"),
    ],
)
def test_bad_input_is_named(build, y, controls, message):
    with pytest.raises(dubio.InputError, match=message):
        inference.extended_kalman_filter(build(), y, controls)
