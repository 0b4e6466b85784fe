"""Fixed and Random, in any spaces, and a controller's memory kept apart wherever it runs."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import dubio
from dubio import agents


class Clock(gymnasium.Env):
    """Shows the steps taken, for five steps, and pays 1 for an action that says the same."""

    observation_space = spaces.Dict(time=spaces.Discrete(6))

    def __init__(self, action_space=None):
        self.action_space, self.actions = action_space or spaces.Box(-np.inf, np.inf, (1,)), []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"time": 0}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        reward, self.time = float(isinstance(action, np.ndarray) and (action == self.time).all()), self.time + 1
        return {"time": self.time}, reward, False, self.time == 5, {}


class Counter:
    def __init__(self):
        self.calls = 100

    def reset(self):
        self.calls = 0

    def __call__(self, observation):
        self.calls += 1
        return self.calls - 1


def counting_function():
    def policy(observation):
        return counter(observation)

    policy.reset = (counter := Counter()).reset
    return policy


@pytest.mark.parametrize("policy", [Counter(), Counter, Counter().__call__], ids=["instance", "class", "method"])
def test_each_environment_and_each_evaluation_has_its_own_memory(policy, tmp_path):
    agent = agents.Fixed(policy=policy)
    run = agents.train(agent, SyncVectorEnv([Clock] * 3), 30, evaluate_every=7, evaluation_env=Clock())
    assert run.returns.tolist() == [5] * 6
    assert torch.stack(list(run.evaluations.values())).unique().tolist() == [5]
    run.policy.save(tmp_path / "policy")
    assert agents.evaluate(dubio.load(tmp_path / "policy", model=agent), Clock(), 2).tolist() == [5, 5]


def test_a_memory_that_cannot_be_copied_is_never_used_twice_at_once():
    agent = agents.Fixed(policy=counting_function())
    assert agents.train(agent, Clock(), 20, evaluate_every=7, evaluation_env=Clock()).returns.tolist() == [5] * 4
    with pytest.raises(dubio.InputError, match="only one environment at a time"):
        agents.train(agent, SyncVectorEnv([Clock] * 2), 20)


def test_td0_starts_a_memory_afresh_in_each_episode_and_environment():
    def clock():
        env = Clock(spaces.Discrete(200))
        return gymnasium.wrappers.TransformObservation(env, lambda seen: seen["time"], spaces.Discrete(6))

    vector, evaluated = SyncVectorEnv([clock] * 2), clock()
    agents.evaluate(agents.train(agents.TD0(policy=Counter()), vector, 20).policy, evaluated, 2)
    assert [env.unwrapped.actions[:5] + env.unwrapped.actions[-5:] for env in vector.envs] == [[*range(5)] * 2] * 2
    assert evaluated.unwrapped.actions == [*range(5)] * 2


def test_a_space_with_no_fixed_size_allows_evaluations_and_checkpoints(tmp_path):
    (env := Clock()).observation_space = spaces.Sequence(spaces.Discrete(2))
    for steps in (5, 10):
        run = agents.train(agents.Fixed(policy=Counter), env, steps, evaluate_every=5, checkpoint=tmp_path / "kept")
    assert run.returns.tolist() == [5, 5]
    assert {step: returns.unique().tolist() for step, returns in run.evaluations.items()} == {5: [5], 10: [5]}


def test_a_class_that_needs_arguments_is_refused():
    class Tuned(Counter):
        def __init__(self, gain):
            self.gain = gain

    with pytest.raises(dubio.InputError, match="the class Tuned; give an instance"):
        agents.train(agents.Fixed(policy=Tuned), Clock(), 5)


@pytest.mark.parametrize(
    ("space", "action"),
    [(spaces.Box(-2, 2, (1,)), wrong) for wrong in (2.1, math.nan, [0, 0], None, "left")]
    + [(spaces.Box(-np.inf, np.inf, (1,)), math.inf)]
    + [(spaces.Discrete(2, start=5), wrong) for wrong in (0, 5.5, math.nan, [5, 6])],
)
def test_a_wrong_action_names_the_agent_and_the_step(space, action):
    with pytest.raises(dubio.InputError, match=r"Fixed chose no valid action at step 1: .* is not in"):
        agents.train(agents.Fixed(policy=lambda observation: action), Clock(space), 5)


SPACES = [
    spaces.Box(-np.inf, np.inf, (2, 2)),
    spaces.Box(0, 9, (2,), np.int32),
    spaces.Discrete(3, start=-1),
    spaces.Tuple(
        [spaces.MultiDiscrete([2, 3], start=[1, 1]), spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Box(0, 1))]
    ),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_random_resumes_exactly_and_its_saved_policy_draws_the_same(space, tmp_path):
    run = agents.train(agents.Random(), whole := Clock(space), 20)
    agents.train(agents.Random(), resumed := Clock(space), 10, checkpoint=tmp_path / "kept")
    agents.train(agents.Random(), resumed, 20, checkpoint=tmp_path / "kept")
    np.testing.assert_equal(resumed.actions, whole.actions)
    assert repr(whole.actions[:10]) != repr(whole.actions[10:]) or isinstance(space, spaces.Discrete)
    run.policy.save(tmp_path / "policy")
    loaded = dubio.load(tmp_path / "policy")
    np.testing.assert_equal([loaded(None) for _ in range(9)], [run.policy(None) for _ in range(9)])


def test_random_is_uniform():
    agents.train(agents.Random(), env := Clock(spaces.Discrete(3, start=-1)), 900)
    assert np.bincount(np.add(env.actions, 1)) == pytest.approx([300] * 3, abs=5 * math.sqrt(900 * 2 / 9))


def test_the_random_policy_is_evaluated_as_its_probabilities_and_not_as_one_draw():
    mdp = dubio.models.MDP.from_env(env := gymnasium.make("dubio/RiverSwim-v0"), discount=0.9)
    values = agents.policy_evaluation(mdp, agents.train(agents.Random(), env, 1).policy)
    assert torch.allclose(values, agents.policy_evaluation(mdp, np.full((6, 2), 0.5)))
