"""Noisy and spiking sensors, and loads that training never met."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal

import dubio
from dubio import agents
from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.observer import Observer, filtered
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.spikes import without_spikes
from tests.agents.model_based.test_plant_control import KNOWN, Heater, from_log, logged
from tests.checks import check_close

NOISE = 0.01


def operate(policy, steps, *, load=0.0, delay=0, noise=0.0, spikes=(), jumps=()):
    """The errors from step 30 on, when the `load` sets in."""
    rng, x, queue, errors = np.random.default_rng(0), 0.0, [0.0] * delay, []
    policy.reset()
    for t in range(-30, steps):
        queue.append(policy([x + noise * rng.normal() + dict(spikes).get(t, 0), 0.7])[0])
        x = 0.8 * x + 0.2 * (queue.pop(0) + load * (t >= 0)) + dict(jumps).get(t, 0)
        errors.append(x - 0.7)
    return np.array(errors[30:])


def spiked(log, count=10):
    """With spikes of 10 to 50 sds in 2% of its readings."""
    log, rng = {name: column.copy() for name, column in log.items()}, np.random.default_rng(1)
    for row in rng.choice(np.flatnonzero(np.diff(log["episode"]) == 0), count, replace=False):
        log["next_observations"][row, 0] += rng.choice([-1, 1]) * rng.uniform(10, 50) * NOISE
        log["observations"][row + 1] = log["next_observations"][row]
    return log


@pytest.fixture(scope="module")
def policy():
    return from_log(spiked(logged(Heater(delay=2, noise=NOISE), 10)))


@pytest.fixture(scope="module", params=["observer", "autoregression"])
def either(request, policy):
    if request.param == "observer":
        return policy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dubio.agents.model_based.identification.with_observer", lambda rival, *_, **__: (rival, None))
        return from_log(spiked(logged(Heater(delay=2, noise=NOISE), 10)))


def test_the_native_filter_and_the_running_one_give_the_joint_gaussians_likelihood():
    rng, steps = np.random.default_rng(0), 6
    slopes, variances = 0.3 * rng.normal(size=(2, 4)), rng.uniform(0.5, 1, (5, 2))
    readings, forcing = rng.normal(size=(steps + 1, 2)), rng.normal(size=(steps, 2))
    observer = Observer(replace(Regression.constant(torch.zeros(2)), varies=torch.ones(2).bool()), 1, variances)
    transition = observer.transition(slopes)
    # Every reading is linear in the first state and in the shocks since.
    mean, means, maps = np.r_[readings[0], readings[0], 0, 0], [], []
    root = np.pad(np.linalg.cholesky(observer.initial_covariance()), ((0, 0), (0, 6 * steps)))
    for t in range(steps):
        mean, root = transition @ mean + np.r_[forcing[t], np.zeros(4)], transition @ root
        root[:, 6 * t + 6 : 6 * t + 12] = np.diag(np.sqrt(np.r_[variances[1], 0, 0, variances[2]]))
        means.append(mean[:2])
        maps.append(root[:2])
    joint = np.vstack(maps) @ np.vstack(maps).T + np.diag(np.tile(variances[0], steps))
    expected = multivariate_normal(np.ravel(means), joint).logpdf(readings[1:].ravel())

    data = readings[:-1], readings[1:], np.arange(steps) == 0
    errors, spreads, states = filtered(slopes[..., None], forcing[..., None], variances[..., None], data)
    check_close(-(errors**2 / spreads + np.log(2 * np.pi * spreads)).sum() / 2, expected)
    mean, covariance = states[0, 0], observer.initial_covariance()
    for t in range(steps):
        gain, covariance = observer.corrected(observer.predicted(covariance, transition), np.ones(2, bool))
        mean = transition @ mean + np.r_[forcing[t], np.zeros(4)]
        mean = mean + gain @ (readings[t + 1] - mean[:2])
    check_close(states[-1, 1], mean)


def test_the_plant_and_its_sensors_noise_are_told_apart_in_spite_of_spikes(policy):
    observer = policy._world.structure.observer
    assert observer.variances[0, 0] ** 0.5 == pytest.approx(NOISE, rel=0.25)  # the standard error is 3%
    rows = np.zeros((3, 3 * policy.history + 3))
    rows[1, ::3], rows[2, 8] = 1.0, 1.0  # a state that has stood at 1, and an action two steps ago
    check_close(policy.posterior.predict(rows).mean[:, 0], [0, -0.2, 0.2], atol=0.01)


def test_spikes_are_taken_out_of_a_log_and_true_jumps_are_left_in():
    rng, x = np.random.default_rng(0), [0.0]
    for t, action in enumerate(actions := rng.uniform(-1, 1, 500)):
        x.append(0.9 * x[-1] + 0.2 * action + 0.4 * (t % 150 == 100))
    clean = np.array(x) + NOISE * rng.normal(size=501)
    read = clean + 0.3 * (np.arange(501) % 100 == 20)
    read[270:272] += [2, -3]
    parts = map(
        torch.from_numpy, (read[:-1, None], actions[:, None], np.zeros(500), read[1:, None], np.zeros(500, bool))
    )
    found = without_spikes(Experience(*parts, np.arange(500) - 1))
    check_close(found.states[:, 0], clean[:-1], atol=6 * NOISE)
    assert torch.equal(found.states[1:], found.next_states[:-1])


def test_a_deployed_policy_passes_over_spikes(either):
    errors = operate(
        either, 20, delay=2, noise=NOISE, spikes={0: 20 * NOISE, 5: -50 * NOISE, 10: 9999, 11: 9999, 12: 9999}
    )
    assert np.abs(errors).max() < 0.03  # the second would move the plant by 0.25, if it were believed


def test_a_failed_sensor_is_warned_of(policy):
    with pytest.warns(dubio.ConvergenceWarning, match="5 readings in a row"):
        assert np.abs(operate(policy, 9, delay=2, spikes=dict.fromkeys(range(6), 9999))).max() < 0.03


def test_a_wild_first_reading_is_passed_over(either):
    either.reset()
    either([9999, 0.7])
    assert either.forecast([0.0, 0.7]).states.abs().max() < 1


def test_a_noisier_sensor_is_warned_of_and_trusted_less(policy):
    with pytest.warns(dubio.ConvergenceWarning, match="a sensor has changed"):
        errors = operate(policy, 40, delay=2, noise=10 * NOISE)
    assert np.abs(errors).mean() < 0.06  # the sensor itself is off by 0.08


def test_a_plant_at_rest_under_a_load_is_taken_over_without_a_bump(policy):
    policy.reset([0.2])
    assert [policy([0.7, 0.7])[0] for _ in range(3)] == pytest.approx([0.2] * 3, abs=0.05)


def test_a_true_jump_is_believed_at_its_second_reading(policy):
    errors = operate(policy, 8, delay=2, noise=NOISE, jumps={0: 0.3})
    assert abs(errors[4]) < 0.05  # two readings and the delay; left alone it would be 0.12


def test_a_load_that_training_never_met_is_removed(either):
    errors = operate(either, 40, load=0.5, delay=2, noise=NOISE)
    assert errors.max() > 0.2
    assert np.abs(errors[25:]).max() < 0.03


@pytest.mark.parametrize("known", [False, True])
def test_with_no_history_a_steady_load_is_removed_and_nothing_else_is_remembered(known):
    policy = agents.train(agents.MPC(**KNOWN), Heater(), 2).policy if known else from_log(logged(Heater()))
    assert policy.history == 0
    first = policy([0.5, 0.6])
    errors = operate(policy, 16, load=0.5)
    assert errors[3] == pytest.approx(0.1, abs=0.01)
    assert abs(errors[-1]) < 0.005
    assert policy([0.5, 0.6]) == first
    for table in (np.linspace(0.488, 0.5, 13), np.full(13, 0.5)):
        policy.reset()
        assert [policy([x, 0.6]) for x in table][-1] == first


def test_a_curved_plant_is_not_taken_for_a_spiking_sensor():
    env, rows = gymnasium.make("Acrobot-v1"), []
    state = env.reset(seed=0)[0]
    for action in np.random.default_rng(0).integers(3, size=400):
        rows.append((state, [action], 0, state := env.step(action)[0]))
    parts = [torch.tensor(np.array(column)).double() for column in zip(*rows, strict=True)]
    found = without_spikes(Experience(*parts, torch.zeros(400).bool(), np.arange(400) - 1))
    assert (found.next_states != parts[3]).double().mean() < 0.005


def test_a_spike_in_an_episodes_first_reading_is_soon_forgotten(policy):
    policy.reset()
    for reading in (3.0, 0.0, 0.0):
        policy([reading, 0.7])
        policy.applied([0.0])
    assert policy.forecast([0.0, 0.7]).states[:2, 0].abs().max() < 0.05


def test_a_models_error_on_a_swinging_plant_is_no_load():
    def turn(states, angle):
        cos, sin = np.cos(angle), np.sin(angle)
        return states @ torch.tensor([[cos, sin], [-sin, cos]])

    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("Pendulum-v1"), lambda seen: seen[:2], gymnasium.spaces.Box(-1, 1, (2,))
    )
    rules = {"dynamics": lambda x, a: turn(x, 0.2) + 0.01 * a, "reward": lambda x, a, after: after[:, 0]}
    policy, state = agents.train(agents.MPC(**rules), env, 2).policy, torch.tensor([1.0, 0.0], dtype=torch.float64)
    policy.reset()
    for _ in range(30):
        state = 0.995 * turn(state, 0.2) + 0.02 + 0.01 * float(policy(state.numpy())[0])
        assert not policy._episode.memory.disturbance.any()
