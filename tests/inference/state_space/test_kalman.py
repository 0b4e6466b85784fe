import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import dubio
from dubio import inference
from dubio.inference.state_space import recursion
from dubio.models import LinearGaussian, LinearRegression
from tests.checks import check_close
from tests.inference.state_space.stacked import marginals, random_problem, stacked

pytestmark = pytest.mark.xdist_group("state_space")

PROBLEMS = {
    "plain": {},
    "varying": {"varying": True},
    "wide": {"states": 6, "sensors": 3},
    "more_sensors": {"states": 1, "sensors": 5},
    "independent_sensors": {"observation_cov": [0.5, 2.0]},
    "diffuse": {"initial_cov": math.inf, "varying": True},
    "partly_diffuse": {"initial_cov": [1, math.inf, 2]},
    "singular_noise": {"transition_cov": [0, 1, 0], "initial_cov": 0},
    "singular_transition": {"transition": np.eye(3, k=1), "transition_cov": np.ones((3, 3))},
    "perfect_sensors": {"observation_cov": 0},
    "shared_sensor_noise": {"observation_cov": np.ones((2, 2))},
}
each_problem = pytest.mark.parametrize("name", PROBLEMS)


def level(**changes):
    arrays = {"transition": 1, "observation": 1, "transition_cov": 1, "observation_cov": 1, "initial_cov": 1}
    return LinearGaussian(**arrays | changes)


def tracker(**changes):
    noise = 0.1 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2))
    arrays = {"transition_cov": noise, "observation_cov": [[1, 0.3], [0.3, 2]], "initial_cov": 10}
    return LinearGaussian(transition=np.eye(4) + np.eye(4, k=2), observation=np.eye(2, 4), **arrays | changes)


@each_problem
@pytest.mark.parametrize("seed", range(3))
def test_the_smoother_equals_conditioning_the_stacked_gaussian(name, seed):
    model, y, controls = random_problem(seed, **PROBLEMS[name])
    states, (mean, covariance, log_likelihood) = (
        inference.kalman_smoother(model, y, controls),
        stacked(model, y, controls),
    )
    check_close(states.mean, mean, atol=1e-8)
    # Rounding in a covariance scales with the two standard deviations, which a diffuse start can leave very large.
    sds = np.sqrt(abs(np.einsum("titi->ti", covariance)))
    assert (abs(states.covariance.numpy() - marginals(covariance)) <= 1e-8 + 1e-9 * sds[:, None] * sds[..., None]).all()
    check_close(states.log_likelihood, log_likelihood)


@each_problem
def test_the_filter_conditions_on_the_past_alone_and_the_live_filter_agrees(name):
    model, y, controls = random_problem(0, **PROBLEMS[name])
    states, live = inference.kalman_filter(model, y, controls), inference.KalmanFilter(model)
    for t in range(len(y)):
        live.step(y[t], controls[t - 1] if t else None)
        check_close(live.mean, states.mean[t])
        check_close(live.covariance, states.covariance[t])
        if t >= 4:
            mean, covariance, log_likelihood = stacked(model, y[: t + 1], controls)
            check_close(states[t].mean, mean[t], atol=1e-8)
            check_close(live.state.covariance, covariance[t, :, t], atol=1e-8)
            check_close(live.log_likelihood, log_likelihood)


@pytest.mark.parametrize("name", ["varying", "diffuse", "singular_noise"])
def test_paths_have_the_joint_posterior(name):
    (model, y, controls), count = random_problem(1, steps=5, **PROBLEMS[name]), 20_000
    states, (mean, covariance, _) = inference.kalman_filter(model, y, controls), stacked(model, y, controls)
    errors, covariance = (states.draw(count).numpy() - mean).reshape(count, -1), covariance.reshape(15, 15)
    variance = covariance.diagonal().clip(0)
    assert (abs(errors.mean(0)) <= 4.5 * np.sqrt(variance / count) + 1e-9).all()
    spread = np.sqrt((np.outer(variance, variance) + covariance**2) / count)
    assert (abs(errors.T @ errors / count - covariance) <= 4.5 * spread + 1e-9).all()
    assert torch.equal(states.draw(2, seed=1), states.draw(2, seed=1))
    assert not torch.equal(states.draw(2, seed=1), states.draw(2, seed=2))


@pytest.mark.parametrize("varying", [False, True])
def test_a_forecast_is_the_posterior_at_steps_with_no_readings(varying):
    model, y, controls = random_problem(2, varying=varying)
    y[6:] = np.nan
    mean, covariance, _ = stacked(model, y, controls)
    ahead = inference.kalman_smoother(model, y[:6], controls[:6]).forecast(3, controls[5:])
    check_close(ahead.states.mean, mean[6:])
    for k in range(3):
        names = "observation", "observation_offset", "observation_cov"
        matrix, offset, noise = (getattr(model, n)[6 + k] if varying else getattr(model, n) for n in names)
        check_close(ahead[k].mean, matrix.numpy() @ mean[6 + k] + offset.numpy())
        check_close(ahead[k].covariance, matrix @ torch.tensor(covariance[6 + k, :, 6 + k]) @ matrix.T + noise)
    check_close(ahead.interval(0.8), stats.norm(ahead.mean, ahead.variance.sqrt()).interval(0.8))


def test_a_flat_series_has_a_flat_forecast_and_plots_follow_one_another():
    states = inference.kalman_smoother(level(), [1, 2, 3])
    ahead = states.forecast(2)
    assert ahead.mean.shape == ahead.variance.shape == (2,)
    lines = ahead.plot(axes=states.plot()).lines
    check_close([*lines[0].get_xydata(), *lines[1].get_xydata()], np.c_[range(5), [*states.mean[:, 0], *ahead.mean]])


@pytest.mark.filterwarnings("ignore:The univariate filtering")
@pytest.mark.parametrize("diffuse", [False, True])
def test_steady_states_gaps_and_the_ends_of_stretches_agree_with_statsmodels(diffuse, monkeypatch):
    monkeypatch.setattr(recursion, "_CHUNK_ENTRIES", 36 * 400)
    model, y = (
        tracker(initial_cov=math.inf if diffuse else 10),
        np.random.default_rng(0).normal(size=(1500, 2)).cumsum(0),
    )
    y[1:3] = y[300:310] = y[600:900, 0] = y[900:905, 1] = np.nan
    arrays = {"design": model.observation, "transition": model.transition, "obs_cov": model.observation_cov}
    arrays = {name: array.numpy() for name, array in (arrays | {"state_cov": model.transition_cov}).items()}
    peer = KalmanSmoother(2, 4, selection=np.eye(4), tolerance=0, **arrays)
    peer.bind(y)
    peer.initialize_diffuse() if diffuse else peer.initialize_known(np.zeros(4), 10 * np.eye(4))
    expected, states = peer.smooth(), inference.kalman_smoother(model, y)
    check_close(states.mean, expected.smoothed_state.T, atol=1e-6)
    check_close(states.covariance, expected.smoothed_state_cov.T, 1e-5, 1e-5)
    check_close(states.log_likelihood, expected.llf)
    check_close(states.residuals[10:300], expected.standardized_forecasts_error.T[10:300], atol=1e-9)


def test_a_million_steps_stay_positive_definite_with_a_vague_start_and_sharp_sensors():
    model = tracker(observation_cov=1e-12, initial_cov=1e12)
    y = np.random.default_rng(0).normal(size=(1_000_000, 2)).cumsum(0)
    y[:200_000:7, 0] = np.nan
    covariance = inference.kalman_smoother(model, y).covariance
    assert torch.equal(covariance, covariance.mT)
    assert not torch.linalg.cholesky_ex(covariance).info.any()
    exact = inference.kalman_smoother(replace(model, initial_cov=math.inf), y[:200])
    check_close(covariance[:50].diagonal(dim1=1, dim2=2), exact.variance[:50], 1e-6, 0)


@each_problem
def test_a_change_of_each_states_units_changes_only_the_units(name):
    model, y, controls = random_problem(0, **PROBLEMS[name])
    size = torch.logspace(-9, 9, model.transition.shape[-1], dtype=torch.float64)
    factors = {"transition": size[:, None] / size, "observation": 1 / size, "control": size[:, None]}
    factors |= dict.fromkeys(["transition_cov", "initial_cov"], size[:, None] * size)
    factors |= dict.fromkeys(["transition_offset", "initial_mean"], size)
    moved = replace(model, **{name: getattr(model, name) * factor for name, factor in factors.items()})
    before, after = (inference.kalman_smoother(each, y, controls) for each in (model, moved))
    check_close(after.mean / size, before.mean, atol=1e-7)
    check_close(after.covariance / size / size[:, None], before.covariance, atol=1e-7)


def test_one_of_two_sensors_is_missing():
    states = inference.kalman_filter(level(observation=[[1], [1]]), [[2, math.nan]])
    check_close([states.mean.item(), states.covariance.item(), states.log_likelihood], [1, 0.5, -2.26551], 1e-5)


@pytest.mark.parametrize("slots", [[2], [2, 5]])
def test_slot_zero_of_the_transition_leads_to_the_second_step(slots):
    states = inference.kalman_smoother(level(transition=np.reshape(slots, (-1, 1, 1))), [1, 4])
    check_close([states.mean[:, 0], states.variance[:, 0]], [[1.25, 3.25], [0.25, 0.75]])


@pytest.mark.parametrize("controls", [[10], [10, -77]])
def test_row_zero_of_the_controls_leads_to_the_second_step(controls):
    states = inference.kalman_smoother(level(control=1), [0, 10], controls)
    check_close([states.mean[:, 0], states.variance[:, 0]], [[0, 10], [0.4, 0.6]])


def test_a_diffuse_start_is_exact_at_any_scale():
    model = level(transition_cov=1e10, observation_cov=1e10, initial_cov=math.inf)
    check_close(inference.kalman_filter(model, np.array([10, 12, 11]) * 1e5).mean[:, 0], [10e5, 34e5 / 3, 11.125e5])


def test_a_decaying_diffuse_state_stays_diffuse_through_a_long_gap():
    model = level(transition=0.5, initial_cov=math.inf)
    prompt, late = (inference.kalman_filter(model, [math.nan] * gap + [1, 2]) for gap in (0, 200))
    check_close(late.mean[-2:], prompt.mean)
    check_close(late.log_likelihood, prompt.log_likelihood + 200 * math.log(2))


def test_what_a_diffuse_start_leaves_undetermined_is_infinite_or_refused():
    model, y = tracker(initial_cov=math.inf), [[1, math.nan], [2, math.nan], [4, math.nan]]
    states = inference.kalman_filter(model, y)
    assert states.variance.isinf().tolist() == [[False, True, True, True], *[[False, True, False, True]] * 2]
    for attempt in (lambda: inference.kalman_smoother(model, y), lambda: states.forecast(1), states.draw):
        with pytest.raises(dubio.InputError, match="do not determine state 1, 3"):
            attempt()


def test_the_filter_matches_bayes_rule_on_a_grid():
    grid, y = np.linspace(-12, 12, 1201), [0.7, -1.2, 2.5]
    states, belief = inference.kalman_filter(level(transition=0.8, observation=1.5), y), stats.norm.pdf(grid)
    for t, reading in enumerate(y):
        belief = belief * stats.norm.pdf(reading - 1.5 * grid)
        belief /= belief.sum()
        check_close([states.mean[t, 0], states.variance[t, 0]], [belief @ grid, belief @ (grid - belief @ grid) ** 2])
        belief = stats.norm.pdf(grid[:, None] - 0.8 * grid) @ belief


def test_gains_tend_to_the_golden_ratio():
    for found in (inference.kalman_gains(level(), 40), inference.steady_state(level(initial_cov=math.inf))):
        check_close([found.gain.flatten()[-1], found.covariance.flatten()[-1]], (5**0.5 - 1) / 2)
    check_close(inference.kalman_gains(level(initial_cov=math.inf), 3).gain.flatten(), [1, 2 / 3, 5 / 8])


@pytest.mark.parametrize("name", ["plain", "independent_sensors", "perfect_sensors"])
def test_gains_follow_the_textbook_step_to_the_steady_state(name):
    model = random_problem(0, **PROBLEMS[name])[0]
    f, h, q, r, p = model.transition, model.observation, model.transition_cov, model.observation_cov, model.initial_cov
    found = inference.kalman_gains(model, 200)
    for gain, covariance in zip(found.gain, found.covariance, strict=True):
        check_close(gain, torch.linalg.solve(h @ p @ h.T + r, h @ p).T)
        check_close(covariance, p - gain @ h @ p)
        p = f @ covariance @ f.T + q
    check_close(inference.steady_state(model).gain, gain, 1e-8)
    check_close(inference.steady_state(model).covariance, covariance, 1e-8)


@pytest.mark.parametrize("prior", [2.5, math.inf])
def test_a_constant_state_is_linear_regression(prior):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 3)) * [1e-4, 1, 1e6], rng.normal(size=30)
    x[:20, 1] = 0
    weights = dubio.fit(LinearRegression(prior_variance=prior, noise_variance=0.3, intercept=False), x, y).weights
    model = level(observation=x[:, None], transition_cov=0, observation_cov=0.3, initial_cov=prior)
    for state in (inference.kalman_filter(model, y)[-1], inference.kalman_smoother(model, y)[0]):
        check_close(state.mean, weights.mean, 1e-6, 0)
        check_close(state.covariance, weights.covariance, 1e-6, 0)


def test_a_decaying_state_is_a_process_with_the_exponential_kernel():
    rng = np.random.default_rng(0)
    times, y = np.sort(rng.uniform(0, 10, 25)), rng.normal(size=25)
    decay, kernel = np.exp(-np.diff(times) / 2)[:, None, None], 3 * np.exp(-abs(times[:, None] - times) / 2)
    model = level(transition=decay, transition_cov=3 * (1 - decay**2), initial_cov="stationary")
    states, gain = inference.kalman_smoother(model, y), np.linalg.solve(kernel + np.eye(25), kernel)
    check_close([states.mean[:, 0], states.variance[:, 0]], [y @ gain, np.diag(kernel - kernel @ gain)])
    live = inference.KalmanFilter(level(initial_cov=3)).step(y[0])
    for reading, factor in zip(y[1:], decay.ravel(), strict=True):
        live.step(reading, transition=factor, transition_cov=3 * (1 - factor**2))
    check_close(live.mean, states.mean[-1])


def test_a_certain_reading_adds_nothing_and_a_contradiction_is_refused():
    model = level(observation=[[0.3, 0.7]], transition_cov=0, observation_cov=0, initial_cov=[[2, 1], [1, 3]])
    once, live = inference.kalman_filter(model, [1.1]), inference.KalmanFilter(model).step(1.1).step(1.1).step(None)
    with pytest.raises(dubio.InputError, match="impossible at step 3"):
        live.step(1.2)
    assert live.steps == 3
    check_close(live.covariance, once.covariance[0])
    check_close(live.log_likelihood, once.log_likelihood)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: level(transition=np.ones((2, 3))), r"transition has shape \(2, 3\)"),
        (lambda: level(transition=np.eye(2), observation=np.ones((1, 3))), r"observation .* should be \(1, 2\)"),
        (lambda: level(transition=[1, 2, 3]), "to vary in time"),
        (lambda: level(transition=math.nan), "transition must be finite"),
        (lambda: level(transition_cov=[[1, 2], [2, 1]]), "transition_cov is not a covariance"),
        (lambda: level(observation_cov=[[[1]], [[-1]]]), r"observation_cov\[1\] .* negative variance"),
        (lambda: level(initial_cov=[[math.inf, 1], [1, 2]]), "zeros in the rest of its row"),
        (lambda: level(initial_mean=5, initial_cov=None), "needs an initial_cov"),
        (lambda: inference.KalmanFilter(level()).step([1, 2]), "reads 1 number"),
        (lambda: level(initial_cov="stationary"), "eigenvalue of size 1"),
        (lambda: inference.kalman_filter(level(transition_cov=None), [1]), "maximum_likelihood"),
        (lambda: inference.kalman_filter(level(), []), "at least one step"),
        (lambda: inference.kalman_filter(tracker(), np.ones((2, 5))), r"should be \[steps, 2\]"),
        (lambda: inference.kalman_filter(level(), [1, math.inf]), r"infinite value \(row 1\)"),
        (lambda: inference.kalman_filter(level(), [1, 2], [1]), "no control matrix"),
        (lambda: inference.kalman_filter(level(control=1), [1, 2]), "needs controls"),
        (lambda: inference.kalman_filter(level(control=1), [1, 2, 3], [1]), "one row for each move"),
        (lambda: inference.kalman_filter(level(transition=[[[2]]]), [1, 2]).forecast(1), "3 steps need 2"),
        (lambda: inference.kalman_filter(level(transition=9), [math.nan] * 999), "overflowed"),
        (lambda: inference.kalman_filter(level(), [1]).forecast(10**10), "over the limit"),
        (lambda: inference.kalman_filter(LinearRegression(), [1]), "should be a models.LinearGaussian"),
        (lambda: inference.KalmanFilter(level(control=1)).step(1, 1), "initial state"),
        (lambda: inference.steady_state(level(observation=0)), "no steady state"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(dubio.InputError, match=message):
        attempt()
