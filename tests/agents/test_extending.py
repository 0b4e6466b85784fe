"""A user's own agent or planner works wherever a built-in one does, and the contract check finds its faults."""

import math
import threading
from dataclasses import dataclass, replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import dubio
from dubio import agents, inference, models
from examples.extending.agent import ExpectedSarsa, Greedy, SarsaLearner
from examples.extending.planner import MPPI
from tests.agents.test_baselines import Clock, Counter
from tests.agents.worlds import OneShot


def agent_with(learner_class):
    @dataclass(frozen=True, kw_only=True)
    class Mine(ExpectedSarsa):
        def learner(self, setup):
            return learner_class(self, setup)

    return Mine()


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (ExpectedSarsa(), None),
        (agents.Random(), None),
        (agents.Fixed(policy=Counter()), Clock()),
        (agents.Fixed(policy=lambda observation: np.tanh(observation[2:3])), None),
        (agents.TD0(), None),
        (agents.PosteriorSampling(), None),
        (agents.DQN(hidden=(8,), memory=2), None),
        (agents.SAC(hidden=(8,), batch_size=8), None),
        (agents.A2C(n_step=5), None),
        (agents.MPC(model=models.LinearRegression(), planner=MPPI(horizon=2), random_steps=25), "Pendulum-v1"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_sound_agent_passes_the_check(agent, env):
    env = gymnasium.make(env, max_episode_steps=10) if isinstance(env, str) else env
    assert agents.check_agent(agent, env, steps=60) is None


class GlobalNoise(SarsaLearner):
    def act(self, state, env_index):
        return int(torch.randint(2, ()))


class SharedWeights(SarsaLearner):
    def update(self, step):
        self.updates = getattr(self, "updates", 0) + 1
        self.weights[:] = np.outer([1, -1], [1, 1, 1, 1]) * (1 if self.updates <= 20 else -1)

    def policy(self):
        return Greedy(self.setup, self.weights)


class DisturbedByAsking(SarsaLearner):
    def policy(self):
        self.rng = np.random.default_rng(self.rng.integers(2**32))
        return super().policy()


class ForgetsItsGenerator(SarsaLearner):
    def restore(self, snapshot):
        self.weights = snapshot["weights"]


class HoldsAFunction(SarsaLearner):
    def policy(self):
        return Plain(lambda: 0)


class HoldsALock(SarsaLearner):
    def policy(self):
        (policy := super().policy()).lock = threading.Lock()
        return policy


class OutOfSpace(SarsaLearner):
    def policy(self):
        return Plain(7)


class OneEnvironment(SarsaLearner):
    def act(self, state, env_index):
        return [super().act(state, env_index)][env_index]


class Plain(agents.Policy):
    def __init__(self, action):
        self.action = action

    def __call__(self, observation):
        return self.action() if callable(self.action) else self.action


@pytest.mark.parametrize(
    ("learner", "broken"),
    [
        (GlobalNoise, r"(?s)changed torch's global generator.*same seed gives the same run"),
        (SharedWeights, "of an early policy"),
        (DisturbedByAsking, "asked for its policy"),
        (ForgetsItsGenerator, "of the resumed run"),
        (HoldsAFunction, "A saved policy acts the same.*Plain holds it"),
        (HoldsALock, "cannot pickle"),
        (OutOfSpace, "7 is not in Discrete"),
        (OneEnvironment, "vector environment.*IndexError"),
    ],
)
def test_the_check_names_the_promise_that_is_broken(learner, broken):
    with pytest.raises(AssertionError, match=broken):
        agents.check_agent(replace(agent_with(learner), epsilon=1.0), gymnasium.make("CartPole-v1", 20))


class Least(agents.Learner):
    """No more than it must define."""

    def __init__(self, choice):
        self.choice = choice

    def act(self, state):
        return self.choice

    def update(self, transition):
        pass

    def policy(self):
        return Plain(self.choice)


def test_what_a_learner_leaves_out_is_refused_only_where_it_is_needed(tmp_path):
    agent, env = agent_with(lambda agent, setup: Least(torch.tensor([0.5]))), Clock(spaces.Box(0, 4, (1,)))
    with pytest.raises(dubio.InputError, match=r"Mine's learner must define snapshot\(\)"):
        agents.train(agent, env, 5, checkpoint=tmp_path / "kept")
    with pytest.raises(dubio.InputError, match=r"Mine's learner needs act\(state, env_index\)"):
        agents.train(agent, SyncVectorEnv([lambda: env] * 2), 5)
    assert env.actions == []
    agents.train(agent, env, 5)
    assert env.actions == [3] * 5


def test_a_missing_hook_is_named():
    class Idle(agents.Learner):
        act = policy = Least.policy

    with pytest.raises(dubio.InputError, match=r"Idle cannot be built: it must define update\(self, transition\)"):
        Idle()


@pytest.mark.parametrize(
    ("space", "choice"),
    [(spaces.Box(0, 4, (2,)), wrong) for wrong in ([0, 1.5], [0.0], [0, math.nan], None)]
    + [(spaces.Discrete(2, start=5), wrong) for wrong in (5, -1, 0.5)],
)
def test_a_wrong_choice_names_the_agent(space, choice):
    with pytest.raises(dubio.InputError, match="Mine chose no valid action at step 1"):
        agents.train(agent_with(lambda agent, setup: Least(choice)), Clock(space), 5)


class Torched(agents.Policy):
    def __init__(self):
        self.module = torch.nn.Linear(2, 1)

    def __call__(self, observation):
        return self.module(observation).item()

    def __getstate__(self):
        return self.module.state_dict()

    def __setstate__(self, state):
        self.__init__()
        self.module.load_state_dict(state)


def test_a_policy_that_holds_a_torch_module_is_saved_through_its_state(tmp_path):
    (policy := Torched()).save(tmp_path / "policy")
    assert dubio.load(tmp_path / "policy", code=Torched)(torch.ones(2)) == policy(torch.ones(2))


class OwnLoop(agents.ExternalLearner):
    def __init__(self, steps):
        self.steps, self.seen = steps, 0

    def learn(self, env):
        env.reset()
        for _ in range(self.steps):
            if env.step(self.seen % 5)[3]:
                env.reset()
            self.seen += 1

    def policy(self):
        return Plain(np.float32([self.seen]))


def test_a_learner_with_its_own_loop_is_recorded_evaluated_and_stopped():
    agent, env = agent_with(lambda agent, setup: OwnLoop(1000)), Clock(spaces.Box(0, 99, (1,)))
    run = agents.train(agent, env, 12, evaluate_every=4)
    assert (run.returns.tolist(), run.steps.tolist(), run.policy(None)) == ([5, 5], [5, 10], 12)
    assert {step: returns.mean() for step, returns in run.evaluations.items()} == {4: 1, 8: 0, 12: 0}
    assert agents.train(agent, env, 99, callback=lambda episode: episode.number == 2).policy(None) == 10
    with pytest.raises(dubio.InputError, match="returned after 3 steps"):
        agents.train(agent_with(lambda agent, setup: OwnLoop(3)), env, 12)
    with pytest.raises(dubio.InputError, match="runs its own loop"):
        agents.train(agent, SyncVectorEnv([lambda: env] * 2), 12)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [("PPO", {"n_steps": 16, "batch_size": 16}), ("SAC", {"learning_starts": 30, "policy_kwargs": {"net_arch": [8]}})],
)
def test_stable_baselines_keeps_every_promise(algorithm, options):
    pytest.importorskip("stable_baselines3")
    from examples.extending.stable_baselines import SB3

    assert agents.check_agent(SB3(algorithm=algorithm, options=options), steps=50) is None


def peaked():
    return OneShot(spaces.Box(10, 20, (1,)), lambda action: -((action[0] - 12) ** 2))


def planning_with(planner):
    known = {"reward": lambda states, actions, next_states: -((actions[:, 0] - 12) ** 2), "terminal_value": "none"}
    return agents.MPC(model=models.LinearRegression(), method=inference.Exact(), planner=planner, **known)


def test_a_planner_of_ones_own_finds_the_best_action():
    policy = agents.train(planning_with(MPPI(horizon=1, candidates=500, temperature=0.01)), peaked(), 5).policy
    assert policy(peaked().reset()[0]) == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize(
    ("plan", "problem"),
    [
        (lambda objective, guess: guess[0], r"Wrong.plan should give a tensor \[3, 1\]"),
        (lambda objective, guess: None, "Wrong.plan should give a tensor"),
        (lambda objective, guess: guess + 12, r"in \[-1, 1\], but one has the size 12"),
        (lambda objective, guess: guess / 0, "size nan"),
        (lambda objective, guess: objective(guess), r"Wrong should score plans \[C, 3, 1\], not \[3, 1\]"),
    ],
)
def test_a_wrong_plan_names_the_planner(plan, problem):
    class Wrong(agents.Planner):
        def plan(self, objective, guess, generator):
            return plan(objective, guess)

    with pytest.raises(dubio.InputError, match=problem):
        agents.train(planning_with(Wrong(horizon=3)), peaked(), 5).policy(peaked().reset()[0])
