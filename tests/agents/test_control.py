import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import dubio
from dubio import agents, models
from tests.agents.worlds import Cliff, OneShot

ONE_STEP = agents.MPC(model=models.GaussianProcess(), planner=agents.CrossEntropy(horizon=1), random_steps=20)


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
    agent = agents.MPC(model=models.LinearRegression(), planner=agents.CrossEntropy(horizon=5), discount=0.9)
    policy = agents.train(agent, env, steps=60).policy
    assert policy(0) == 0
    assert policy.value(0) == pytest.approx(10, abs=0.05)  # an end at the limit would make it 4.2 at the most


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
    """On most seeds. One that has seldom seen the bottom can stay hanging there, as the manual says."""
    short = gymnasium.make("Pendulum-v1", max_episode_steps=120)
    policies = [agents.train(agents.MPC(), "Pendulum-v1", steps=600, seed=seed).policy for seed in range(3)]
    # Hanging or spinning earns about -1200; the hardest start costs a perfect controller about -350.
    assert sum(agents.evaluate(policy, short, episodes=2).min() > -450 for policy in policies) >= 2
