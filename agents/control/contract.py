"""The promises that the training loop, checkpoints and saved files rely on, as a check for an agent's author."""

import copy
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any

import gymnasium
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv

from dubio.agents.control.episodes import opened, spaces_of, takes_env_index
from dubio.agents.control.loop import Episode, train
from dubio.agents.control.protocols import Agent, Learner, Policy, Setup
from dubio.agents.control.raw import member_of
from dubio.core import storage
from dubio.core.contracts import global_state, require, require_all
from dubio.core.errors import InputError
from dubio.core.isolation import seeded
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of

_DEFAULT_ENVS = ("CartPole-v1", "Pendulum-v1", "dubio/GridWorld-v0")
_EPISODE_STEPS, _PROBES = 20, 30


def check_agent(agent: Agent, env: str | gymnasium.Env | None = None, *, steps: int = 200, seed: int = 0) -> None:
    """Raise an AssertionError that lists each promise that an agent breaks. It does not judge how well it learns.

    Args:
        agent: The agent to check.
        env: An id or a single environment, which takes all its randomness from the seed of `reset`. None takes the
            first of CartPole, Pendulum and a gridworld in which the agent runs, with episodes of 20 steps.
        steps: The length of each of about seven runs. Learning should have begun in the first half.
        seed: The seed of those runs.
    """
    if not isinstance(agent, Agent):
        raise not_one_of(Agent, agent, "the agent")
    steps, _ = checked(steps, Count, "steps"), derive(seed)
    with ExitStack() as stack:
        single = stack.enter_context(_default_env(agent) if env is None else opened(env))
        if not isinstance(single, gymnasium.Env):
            raise InputError("check_agent needs a single environment or an id, not a vector environment")
        contract = _AgentContract(agent, single, steps, seed, Path(stack.enter_context(TemporaryDirectory())))
        stack.enter_context(seeded(seed))
        require_all(f"{type(agent).__name__}, in {single.spec.id if single.spec else single},", contract.checks())


def _default_env(agent: Agent) -> gymnasium.Env:
    envs = [gymnasium.make(name, max_episode_steps=_EPISODE_STEPS) for name in _DEFAULT_ENVS]
    for env in envs:
        with suppress(Exception), seeded(0):  # an agent need not say which spaces it takes
            train(agent, env, 2)
            return env
    return envs[0]


class _Transcript(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.actions: list[Any] = []
        self.observations: list[Any] = []

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.actions.append(copy.deepcopy(action))
        self.observations.append(copy.deepcopy(outcome[0]))
        return outcome


def _require_same(actions: list[Any], expected: list[Any], what: str) -> None:
    for number, (action, other) in enumerate(zip(actions, expected, strict=True), 1):
        require(data_equivalence(action, other, exact=True), f"action {number} {what} is {action!r}, not {other!r}")


def _pickled(value: Any) -> Any:
    """Classes and functions stay as they are, so that those from a notebook or a test pass too."""
    code: dict[int, Any] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return id(code.setdefault(id(part), part)) if isinstance(part, type | FunctionType) else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return code[key]

    Pickler(buffer := io.BytesIO()).dump(value)
    return Unpickler(io.BytesIO(buffer.getvalue())).load()


class _AgentContract:
    def __init__(self, agent: Agent, env: gymnasium.Env, steps: int, seed: int, folder: Path) -> None:
        self._agent, self._env, self._steps, self._seed, self._folder = agent, env, steps, seed, folder

    def checks(self) -> Iterator[Callable[[], None]]:
        yield self.trains
        if "_reference" not in vars(self):  # every other check would fail for the same reason
            return
        yield from (self.acts_in_the_space, self.repeats, self.copies_its_policy, self.saves, self.pickles)
        learner = self._agent.learner(Setup(*self._agent._spaces(*spaces_of(self._env)), self._steps, self._seed))
        if hasattr(learner, "snapshot"):
            yield self.resumes
        if isinstance(learner, Learner) and takes_env_index(learner.act, 1):
            yield self.trains_in_a_vector

    def _run(self, **options: Any) -> tuple[_Transcript, Policy]:
        transcript = _Transcript(self._env)
        return transcript, train(self._agent, transcript, self._steps, self._seed, **options).policy

    @cached_property
    def _reference(self) -> tuple[_Transcript, Policy]:
        return self._run()

    def _probed(self, policy: Policy) -> list[Any]:
        policy.reset()
        observations = self._reference[0].observations[:: max(1, self._steps // _PROBES)]
        return [member_of(self._env.action_space, policy(copy.deepcopy(seen))) for seen in observations]

    def trains(self) -> None:
        """It trains, and leaves global state as it was."""
        before, _ = global_state(), self._reference
        changed = [name for name, value in global_state().items() if value != before[name]]
        require(not changed, f"it changed {' and '.join(changed)}; draw from a generator made from setup.seed")

    def acts_in_the_space(self) -> None:
        """Its policy's actions are in the action space."""
        self._probed(self._reference[1])

    def repeats(self) -> None:
        """The same seed gives the same run."""
        _require_same(self._run()[0].actions, self._reference[0].actions, "of a second run")

    def copies_its_policy(self) -> None:
        """`policy()` gives a copy, which neither disturbs learning nor follows it."""
        kept: list[tuple[Policy, list[Any]]] = []

        def keep(episode: Episode) -> None:
            if not kept:  # two policies, since a stochastic one acts anew at each probe
                kept.append((episode.policy, self._probed(episode._learner.policy())))

        transcript, _ = self._run(callback=keep)
        require(kept, "no episode ended; give more steps, or a time limit")
        _require_same(transcript.actions, self._reference[0].actions, "of a run that was asked for its policy")
        _require_same(self._probed(kept[0][0]), kept[0][1], "of an early policy, after more learning,")

    def saves(self) -> None:
        """A saved policy acts the same."""
        (policy := self._run()[1]).save(path := self._folder / "policy")
        _require_same(self._probed(storage.load(path, [self._agent, type(policy)])), self._probed(policy), "on loading")

    def pickles(self) -> None:
        """The agent and its policy pickle."""
        policy = train(_pickled(self._agent), self._env, self._steps, self._seed).policy
        _require_same(self._probed(_pickled(policy)), self._probed(policy), "of the unpickled policy")

    def resumes(self) -> None:
        """A run goes on exactly from its checkpoint."""
        path = self._folder / "checkpoint"
        first, _ = self._run(checkpoint=path, callback=lambda episode: 2 * episode.step >= self._steps)
        rest, _ = self._run(checkpoint=path)
        _require_same(first.actions + rest.actions, self._reference[0].actions, "of the resumed run")

    def trains_in_a_vector(self) -> None:
        """A learner that takes `env_index` trains in a vector environment."""
        train(self._agent, SyncVectorEnv([lambda: copy.deepcopy(self._env)] * 2), self._steps, self._seed)
