"""The one loop, with an agent that only records what it is told."""

import math
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import dubio
from dubio import agents
from dubio.agents.control.protocols import Agent, Learner, Policy
from dubio.agents.control.spaces import Observations
from dubio.core.randomness import numpy_stream


class Counting(gymnasium.Env):
    """Shows the steps of this episode, which ends at random. It pays the action."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2, start=5)

    def __init__(self, fails_at=None):
        self.fails_at, self.steps, self.seeds = fails_at, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        self.seeds.append(seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count, self.steps = self.count + 1, self.steps + 1
        shown = np.float32([math.nan if self.steps == self.fails_at else self.count])
        return shown, float(action), self.np_random.random() < 0.2, self.count == 6, {}


@dataclass(frozen=True, eq=False)
class Remembered(Policy):
    rows: tuple

    def __call__(self, observation):
        return 5 + len(self.rows) % 2


class Recording(Learner):
    def __init__(self, setup):
        self.rng, self.rows, self.open = numpy_stream(setup.seed), [], [False] * setup.num_envs

    def reset(self, env_index):
        assert not self.open[env_index]
        self.open[env_index] = True

    def act(self, state, env_index):
        assert self.open[env_index]
        return int(self.rng.integers(2))

    def update(self, t):
        self.open[t.env_index] = not (t.terminated or t.truncated)
        self.rows.append((t.state[0], t.choice, t.reward, t.next_state[0], t.terminated, t.truncated, t.env_index))

    def policy(self):
        return Remembered(tuple(self.rows))

    def snapshot(self):
        return {"rng": self.rng.bit_generator.state, "rows": self.rows}

    def restore(self, snapshot):
        self.rng.bit_generator.state, self.rows = snapshot["rng"], list(snapshot["rows"])


@dataclass(frozen=True, kw_only=True)
class Recorder(Agent):
    discount: float = 0.9

    def learner(self, setup):
        return Recording(setup)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("copies", [1, 3])
def test_a_vector_environment_never_joins_two_episodes(mode, copies):
    run = agents.train(Recorder(), SyncVectorEnv([Counting] * copies, autoreset_mode=mode), steps=200)
    state, choice, reward, following, terminated, truncated, env_index = np.array(run.policy.rows).T
    assert (len(state), set(env_index)) == (200, set(range(copies)))
    assert (following == state + 1).all()
    assert (reward == 5 + choice).all()
    assert (truncated == (following == 6)).all()
    assert run.steps.tolist() == (np.flatnonzero(terminated + truncated) + 1).tolist()
    assert ((run.returns >= 5 * torch.tensor(following)[run.steps - 1]) & (run.returns <= 36)).all()


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [lambda env: env, gymnasium.vector.VectorWrapper])
def test_a_vector_keeps_its_mode_when_another_has_overwritten_their_shared_metadata(mode, wrap):
    expected = agents.train(Recorder(), SyncVectorEnv([Counting] * 2, autoreset_mode=mode), steps=60).policy.rows
    for other in AutoresetMode:
        env = SyncVectorEnv([Counting] * 2, autoreset_mode=mode)
        env.metadata = {"autoreset_mode": other}  # as making a second vector does before Gymnasium 1.4
        assert agents.train(Recorder(), wrap(env), steps=60).policy.rows == expected


def test_a_nan_stops_the_run_and_the_checkpoint_goes_on_exactly(tmp_path):
    options = {"steps": 100, "seed": 3, "evaluate_every": 15, "evaluation_env": Counting()}
    whole = agents.train(Recorder(), Counting(), **options)
    with pytest.raises(dubio.InputError, match=r"failed at step 60: .* not finite"):
        agents.train(
            Recorder(), Counting(fails_at=60), checkpoint=(path := tmp_path / "kept"), checkpoint_every=1, **options
        )
    assert (step := dubio.load(path).step) == whole.steps[whole.steps < 60][-1]
    resumed = agents.train(Recorder(), env := Counting(), checkpoint=path, **options)
    assert (env.steps, resumed.policy.rows) == (100 - step, whole.policy.rows)
    assert torch.equal(resumed.returns, whole.returns)
    assert {k: v.tolist() for k, v in resumed.evaluations.items()} == {
        k: v.tolist() for k, v in whole.evaluations.items()
    }
    with pytest.raises(dubio.InputError, match=r"another agent\.discount, seed"):
        agents.train(Recorder(discount=0.5), Counting(), checkpoint=path, **options | {"seed": 4})
    with pytest.raises(dubio.InputError, match=r"another environment\.wrappers"):
        agents.train(Recorder(), gymnasium.wrappers.ClipReward(Counting(), 0, 1), checkpoint=path, **options)


def test_evaluation_has_its_own_seeds_and_leaves_training_as_it_was():
    plain = agents.train(Recorder(), trained := Counting(), steps=50)
    run = agents.train(Recorder(), Counting(), steps=50, evaluate_every=25, evaluation_episodes=3)
    assert (run.policy.rows, list(run.evaluations)) == (plain.policy.rows, [25, 50])
    assert torch.equal(run.evaluations[50], agents.evaluate(run.policy, judged := Counting(), 3))
    assert torch.equal(run.evaluations[25], agents.evaluate(lambda observation: 6, judged, 3))
    assert not set(judged.seeds) & set(trained.seeds)
    with pytest.raises(dubio.InputError, match="evaluation_env has other spaces"):
        agents.train(Recorder(), Counting(), steps=50, evaluate_every=25, evaluation_env="CartPole-v1")
    lengths = run.evaluations[50] / 5
    assert torch.allclose(agents.evaluate(run.policy, judged, 3, discount=0.5), 10 * (1 - 0.5**lengths))


def test_a_callback_sees_each_episode_and_can_stop_the_run():
    seen = []

    def watch(episode):
        seen.append((episode.step, len(episode.policy.rows), episode.total))
        return episode.number == 3

    run = agents.train(Recorder(), Counting(), steps=1000, callback=watch)
    assert seen == list(zip(run.steps.tolist(), run.steps.tolist(), run.returns.tolist(), strict=True))
    assert len(seen) == 3


def test_observations_flatten_as_gymnasiums_do_and_strangers_are_refused():
    parts = {"a": spaces.MultiDiscrete([[2, 3], [4, 2]]), "b": spaces.Box(0, 1, (2, 3)), "c": spaces.MultiBinary(2)}
    space = spaces.Tuple([spaces.Dict(parts), spaces.Discrete(3, start=-1)], seed=0)
    observations, sample = Observations.of(space), space.sample()
    assert observations.encode(sample).tolist() == spaces.flatten(space, sample).tolist()
    for stranger in ((sample[0], -2), (sample[0] | {"b": sample[0]["b"].T}, 0), sample[:1]):
        with pytest.raises(dubio.InputError, match="does not fit"):
            observations.encode(stranger)
    with pytest.raises(dubio.InputError, match="not supported"):
        Observations.of(spaces.Text(5))
