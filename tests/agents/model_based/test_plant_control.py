"""`MPC` as an engineer uses it: hidden state, disturbances, limits, logs and a deployed policy."""

import itertools
from dataclasses import replace

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from matplotlib.figure import Figure

import dubio
from dubio import agents
from dubio.agents.model_based import controller
from tests.agents.worlds import Regulator
from tests.checks import check_close


class Heater(gymnasium.Env):
    """x' = 0.8 x + 0.2 (u + d), where u is `delay` steps late and each episode has its own d. It shows x and a goal."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-2, 2, (1,), np.float64)

    def __init__(self, delay=0, load=0.0, noise=0.0, shocks=0.0, spikes=0.0, length=50):
        self.delay, self.load, self.noise, self.shocks, self.spikes = delay, load, noise, shocks, spikes
        self.length, self.steps = length, []

    def observe(self):
        wild = self.np_random.random() < self.spikes
        return np.array([9999.0 if wild else self.x + self.noise * self.np_random.normal(), self.target])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.queue, self.time = 0.0, [0.0] * self.delay, 0
        self.target, self.d = self.np_random.uniform(0.5, 1), self.load * self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.queue, self.time = [*self.queue, action[0]], self.time + 1
        self.x = 0.8 * self.x + 0.2 * (self.queue.pop(0) + self.d) + self.shocks * self.np_random.normal()
        self.steps.append((self.x, self.x - self.target, action[0]))
        return self.observe(), -abs(self.x - self.target), False, self.time == self.length, {}


KNOWN = {
    "dynamics": lambda x, a: torch.stack([0.8 * x[:, 0] + 0.2 * a[:, 0], x[:, 1]], 1),
    "reward": lambda x, a, after: -(after[:, 0] - after[:, 1]).abs(),
}


def record(env, policy, episodes=2):
    """The state, its error and the action, each `[episodes, steps]`."""
    env.steps.clear()
    agents.evaluate(policy, env, episodes)
    return np.reshape(env.steps, (episodes, -1, 3)).transpose(2, 0, 1)


def logged(env, episodes=6):
    rng, rows = np.random.default_rng(0), []
    for episode in range(episodes):
        observation = env.reset(seed=episode)[0]
        for action in rng.uniform(-2, 2, (env.length, 1)):
            following, reward, *_ = env.step(action)
            rows.append((episode, observation, action, reward, following))
            observation = following
    names = ["episode", "observations", "actions", "rewards", "next_observations"]
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def from_log(log, **settings):
    columns = {name: column for name, column in log.items() if name != "episode"}
    return agents.learn_from_log(agents.MPC(**settings), **columns, action_space=Heater.action_space)


def delayed(**options):
    return Heater(delay=3, load=0.5, noise=0.003, **options)


@pytest.fixture(scope="module")
def trained():
    return agents.train(agents.MPC(), delayed(), 300)


def test_a_delay_is_found_and_an_unseen_load_leaves_no_steady_error(trained):
    assert trained.policy.history >= 3
    assert trained.policy.held_out_error < 0.5
    assert "held-out error" in repr(trained)
    # Left alone, a load would leave an error of 0.25 on average.
    assert np.abs(record(delayed(), trained.policy, 4)[1][:, 35:]).mean() < 0.03


def test_a_saved_policy_remembers_as_the_first_does_and_reset_forgets(trained, tmp_path):
    first = record(delayed(), trained.policy)
    trained.policy.save(tmp_path / "policy")
    assert np.array_equal(record(delayed(), dubio.load(tmp_path / "policy")), first)
    assert np.array_equal(record(delayed(), trained.policy), first)


def test_a_forecast_tells_the_next_action_and_what_comes_of_it(trained):
    policy, env = trained.policy, Heater(delay=3)
    observation = env.reset(seed=0)[0]
    policy.reset()
    forecast = policy.forecast(observation)
    check_close(forecast.actions[0], policy(observation), atol=1e-12)
    truth = [env.step(action.numpy())[0] for action in forecast.actions[:6]]
    check_close(forecast.states[:6], np.array(truth), atol=0.15)  # the state rises by over 0.5 meanwhile
    lower, upper = forecast.interval(0.9)
    assert (lower[:, 0] < forecast.states[:, 0]).all()
    assert (forecast.states[:, 0] < upper[:, 0]).all()
    assert [axes.get_ylabel() for axes in forecast.plot(Figure()).axes] == ["state 0", "action 0"]


def test_an_action_that_was_overridden_is_remembered_as_it_was_applied(trained):
    policy, ends = trained.policy, []
    for action in (-2.0, 2.0):
        policy.reset()
        policy([0, 0.7])
        policy.applied([action])
        ends.append(policy.forecast([0, 0.7]).states[2, 0])
    assert ends[1] - ends[0] == pytest.approx(0.2 * 4, abs=0.1)


def test_where_the_observation_is_the_state_a_policy_is_a_function_of_it():
    policy = from_log(logged(Heater(shocks=0.02)))
    assert policy.history == 0
    first, _, again = (policy(state) for state in ([0.5, 0.6], [0, 1], [0.5, 0.6]))
    assert first == again == pytest.approx(1, abs=0.1)
    check_close(policy.posterior.weights.mean, [0, -0.2, 0, 0.2], atol=0.02)


def test_a_shuffled_log_with_wild_readings_still_shows_the_delay():
    log, order = logged(Heater(delay=3, noise=0.003)), np.random.default_rng(0).permutation(300)
    for row in (70, 220):
        log["next_observations"][row, 0] = log["observations"][row + 1, 0] = 9999 + row
    policy = from_log({name: column[order] for name, column in log.items()})
    assert policy.history >= 3
    assert np.abs(record(Heater(delay=3, noise=0.003, spikes=0.01), policy, 3)[1][:, 20:]).mean() < 0.05


def test_training_begins_from_a_table_with_no_random_steps():
    log, env = logged(Heater(delay=1)), Heater(delay=1)
    table = pd.DataFrame(log["observations"]).add_prefix("observation_")
    table = table.assign(action=log["actions"], reward=log["rewards"], episode=log["episode"])
    agents.train(agents.MPC(), env, 30, log=table)
    assert np.abs(np.array(env.steps)[10:, 1]).mean() < 0.1  # that is the dither; random steps are off by 0.75
    with pytest.raises(dubio.InputError, match="the log has no rewards"):
        agents.train(agents.MPC(), env, 30, log=table.drop(columns="reward"))
    with pytest.raises(dubio.InputError, match="SAC cannot begin from a log"):
        agents.train(agents.SAC(), env, 30, log=table)


def test_a_deployed_policy_takes_new_observations():
    log = logged(Heater(shocks=0.05), 12)
    early = from_log({name: column[:100] for name, column in log.items()}, history=0)
    later = early.condition({name: column[100:] for name, column in log.items()})
    check_close(later.posterior.weights.mean, from_log(log, history=0).posterior.weights.mean, atol=1e-6)
    assert later.posterior.weights.covariance[3, 3] < early.posterior.weights.covariance[3, 3] / 2


@pytest.mark.filterwarnings("ignore:.*least unsafe")
def test_limits_hold_in_training_and_afterwards_though_the_target_lies_beyond_them():
    env = Heater(shocks=0.02)
    agent = agents.MPC(limits=lambda x: 0.4 - x[:, :1], risk=0.1, initial_policy=lambda _: [0.2], random_steps=100)
    policy = agents.train(agent, env, 250).policy
    during, after = np.array(env.steps)[:, 0], record(env, policy, 4)[0]
    assert (during > 0.4).mean() < 0.1
    assert (after > 0.4).mean() < 0.11  # it aims at 0.05, and the standard error is 0.015
    assert after[:, 10:].mean() > 0.4 - 4 * 0.02


def test_a_known_plant_takes_no_random_step_and_keeps_to_its_limits_and_rate():
    env = Heater()
    policy = agents.train(agents.MPC(**KNOWN, limits=lambda x: 0.4 - x[:, 0], max_rate=0.3), env, 20).policy
    for states, _, actions in (np.array(env.steps).T, record(Heater(length=20), policy, 1)[:, 0]):
        assert 0.38 < states[-1] <= states.max() <= 0.4
        assert np.abs(np.diff(actions)).max() <= 0.3 + 1e-9


def test_a_policy_warns_when_the_plant_breaks_limits_that_its_model_keeps():
    policy = agents.train(agents.MPC(**KNOWN, limits=lambda x: 0.4 - x[:, 0], history=0), Heater(), 2).policy

    def operate(load):
        policy.reset()
        x = 0.0
        for _ in range(25):
            x = 0.8 * x + 0.2 * (policy([x, 1.0])[0] + load)
        return x

    assert operate(0.0) <= 0.4
    with pytest.warns(dubio.ConvergenceWarning, match="that the model held safe"):
        assert operate(0.5) > 0.4


def test_the_least_unsafe_plan_is_taken_and_said_aloud():
    policy = agents.train(agents.MPC(**KNOWN, limits=lambda x: 0.4 - x[:, 0]), Heater(), 2).policy
    assert not policy.forecast([3, 1]).safe
    with pytest.warns(dubio.ConvergenceWarning, match="least unsafe"):
        assert policy([3, 1]) == -2


def test_refinement_finds_an_absolute_errors_peak_and_a_deadline_cuts_it_short(monkeypatch):
    policy = agents.train(agents.MPC(**KNOWN), Heater(), 2).policy
    assert policy([0.5, 0.6]) == pytest.approx(1, abs=0.01)
    calls, ticks = [], itertools.count()
    counting = KNOWN | {"reward": lambda *step: calls.append(1) or KNOWN["reward"](*step)}
    patient, hurried = (replace(policy, _agent=agents.MPC(**counting, deadline=each)) for each in (None, 1))
    monkeypatch.setattr(controller, "working_time", lambda: float(next(ticks)))
    counts = []
    for each in (patient, hurried):
        calls.clear()
        assert Heater.action_space.contains(each([0.5, 0.6]))
        counts.append(len(calls))
    assert counts[1] <= 2 < counts[0]


def test_it_warns_when_nothing_can_be_predicted():
    with pytest.warns(dubio.ConvergenceWarning, match='no better than "nothing changes"'):
        policy = from_log(logged(Heater(noise=30), 12), reward=KNOWN["reward"])
    assert policy.held_out_error > 0.95


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"history": -1}, "history cannot be -1: it should be greater than or equal to 0"),
        ({"risk": 1}, "risk cannot be 1"),
        ({"max_rate": [1, 2]}, "max_rate holds 2 numbers, but an action holds 1"),
        ({"initial_policy": lambda _: [1, 2]}, r"initial_policy gave \[1, 2\]"),
        ({"limits": lambda x: x > 0}, "true or false"),
        ({"limits": lambda x: x.sum()}, r"should give \[N, K\] margins"),
    ],
)
def test_faulty_settings_are_named(settings, message):
    with pytest.raises(dubio.InputError, match=message):
        agents.train(agents.MPC(model=dubio.models.LinearRegression(), **settings), Regulator(), 5)


def test_given_dynamics_run_natively_unless_they_need_python_and_follow_a_value_that_changes():
    gain, calls = [0.2], []

    def traced(x, a):
        calls.append(1)
        return torch.stack([0.8 * x[:, 0] + gain[0] * a[:, 0], x[:, 1]], 1)

    def in_numpy(x, a):
        return np.c_[0.8 * x[:, 0].numpy() + gain[0] * a[:, 0].numpy(), x[:, 1].numpy()]

    fast, plain = (
        agents.train(agents.MPC(**KNOWN | {"dynamics": each}), Heater(), 2).policy for each in (traced, in_numpy)
    )
    for gain[0] in (0.2, 0.4):
        assert fast([0.5, 0.6]) == pytest.approx(0.2 / gain[0], abs=0.01)
        assert plain([0.5, 0.6]) == pytest.approx(0.2 / gain[0], abs=0.01)
    calls.clear()
    fast([0.5, 0.6])
    assert len(calls) < 5  # only to check the code


def test_a_plan_under_a_limit_on_the_rate_is_smooth():
    def mass(x, a):
        speed = x[:, 1] + 0.1 * (a[:, 0] - 0.3 * x[:, 1])
        return torch.stack([x[:, 0] + 0.1 * speed, speed], 1)

    agent = agents.MPC(
        dynamics=mass, reward=lambda x, a, y: -((y[:, 0] - 0.5) ** 2) - 0.001 * a[:, 0] ** 2, max_rate=0.3
    )
    env = Heater()
    env.observe = lambda: np.zeros(2)
    moves = agents.train(agent, env, 1).policy.forecast([0, 0]).actions[:16, 0].diff()
    assert moves.abs().max() <= 0.3 + 1e-9
    assert moves[moves > 0].sum() > 0.3  # it brakes, and then lets go
    assert (moves[1:] * moves[:-1] < -1e-3).sum() <= 1
