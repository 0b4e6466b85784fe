import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import dubio
from dubio import agents, models
from dubio.agents.control.spaces import actions_of
from dubio.agents.model_based.dynamics import Dynamics
from dubio.core.randomness import normal, torch_stream
from tests.agents.worlds import Cliff, OneShot
from tests.checks import check_close, double

ONE_STEP = agents.MPC(model=models.GaussianProcess(), planner=agents.CrossEntropy(horizon=1), random_steps=20)


def test_the_planner_finds_the_linear_quadratic_optimum():
    def objective(plans):
        states = 1 + plans[..., 0].cumsum(1)
        return -1 - states.square().sum(1) - plans.square().sum((1, 2))

    planner = agents.CrossEntropy(candidates=1000, iterations=30)
    plan = planner._plan(objective, torch.zeros(5, 1, dtype=torch.float64), torch_stream(0))
    check_close([plan[0, 0], objective(plan[None])[0]], [-0.618034, -1.618034], atol=0.01)


def test_a_particle_keeps_its_model_and_gets_fresh_noise():
    # For x' = x + c + N(0, q) with c ~ N(0, v), the variance after H steps is H^2 v + H q. The reward is x^2.
    count, v, q = 40_000, 0.3, 0.5
    offsets = math.sqrt(v) * normal(torch_stream(1), count, 1, 1)

    class Drifts(SimpleNamespace):
        def __len__(self):
            return count

        def _evaluate(self, x):
            return torch.cat([offsets.expand(-1, x.shape[1], 1), x[..., :1] ** 2], -1), double(q)

    dynamics = Dynamics(None, actions_of(spaces.Discrete(2)), double([-1e9]), double([1e9]))
    total = dynamics.objective(Drifts(), double([0.0]), 1.0, 5, torch_stream(2))(torch.zeros(1, 5, 2))
    check_close(total, sum(h * h * v + h * q for h in range(5)), rtol=4 * (2 / count) ** 0.5)


def test_it_learns_an_action_inside_offset_bounds_and_the_saved_policy_is_the_same(tmp_path):
    env = OneShot(spaces.Box(10, 20, (1,)), lambda action: -((action[0] - 12) ** 2))
    run, again = (agents.train(ONE_STEP, env, steps=30, seed=4) for _ in range(2))
    assert torch.equal(run.returns, again.returns)
    assert run.steps.tolist() == list(range(1, 31))
    run.policy.save(tmp_path / "policy")
    for constant in (3, 3.1):
        observation = {"level": np.array([1000, constant]), "mode": 2}
        assert dubio.load(tmp_path / "policy")(observation) == run.policy(observation) == pytest.approx(12, abs=0.3)


def test_discrete_actions_keep_their_start():
    env = OneShot(spaces.Discrete(3, start=5), lambda action: float(action == 6))
    assert agents.evaluate(agents.train(ONE_STEP, env, steps=25).policy, env, 3).tolist() == [1, 1, 1]


def test_it_learns_that_an_episode_can_end_and_a_time_limit_is_no_ending():
    env = gymnasium.wrappers.TimeLimit(Cliff(), 4)
    run = agents.train(
        agents.MPC(model=models.LinearRegression(), planner=agents.CrossEntropy(horizon=5)), env, steps=60
    )
    assert run.policy(0) == 0
    check_close(run.policy._dynamics.posterior.predict([[1, 1, 0], [1, 0, 1]]).mean[:, -1], [0, 1], atol=1e-6)


def test_faults_are_named():
    with pytest.raises(dubio.InputError, match="step 1: the reward is nan"):
        agents.train(ONE_STEP, OneShot(spaces.Discrete(2), lambda action: math.nan), steps=5)
    with pytest.raises(dubio.InputError, match="finite bounds"):
        agents.train(ONE_STEP, OneShot(spaces.Box(-np.inf, np.inf, (1,)), float), steps=5)
    with pytest.raises(dubio.InputError, match="Pendulum"):
        agents.train(ONE_STEP, "Pendulm-v1", steps=5)
    with pytest.raises(dubio.InputError, match="needs a regression model"):
        agents.MPC(model=models.LogisticRegression())
    with pytest.warns(UserWarning, match="cut off"):
        assert agents.evaluate(lambda observation: 0, Cliff(), 1, max_steps=7) == 7


def test_the_default_agent_swings_up_the_pendulum():
    run = agents.train(agents.MPC(), "Pendulum-v1", steps=600)
    # Hanging or spinning earns about -1200; the hardest start costs a perfect controller about -350.
    assert agents.evaluate(run.policy, "Pendulum-v1", episodes=2).min() > -450
