"""Agents that learn nothing, to compare others against."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space

from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Agent, Learner, Policy, Setup, Transition
from dubio.agents.control.raw import RawActions
from dubio.core.errors import InputError
from dubio.core.randomness import derive
from dubio.core.records import is_users


class Controller:
    """A private copy of a user's policy, so that nothing else shares its memory. `shared` if it cannot be copied."""

    def __init__(self, policy: Any) -> None:
        if not is_users(type(policy)):
            policy = getattr(policy, "__wrapped__", policy)  # a config's stand-in for it
        try:
            self.act = policy() if isinstance(policy, type) else policy
        except TypeError as error:
            raise InputError(f"the policy is the class {policy.__name__}; give an instance of it ({error})") from error
        if not callable(self.act):
            raise InputError(f"the policy {self.act!r:.80} cannot be called; define __call__(self, observation)")
        with suppress(TypeError, RuntimeError):  # it may hold a lock or a connection
            self.act = copy.deepcopy(self.act)
        reset = getattr(self.act, "reset", None) or getattr(getattr(self.act, "__self__", None), "reset", None)
        self.reset, self.shared = reset or (lambda: None), reset is not None and self.act is policy

    @classmethod
    def for_each_env(cls, policy: Any, num_envs: int) -> list["Controller"]:
        controllers = [cls(policy) for _ in range(num_envs)]
        if num_envs > 1 and controllers[0].shared:
            raise InputError(
                "a policy with a memory that cannot be copied can follow only one environment at a time; "
                "make it an instance of a class, with its memory in attributes"
            )
        return controllers


@dataclass(frozen=True, kw_only=True)
class Fixed(Agent, kind="fixed"):
    """Follows a given policy, such as a PID controller, and learns nothing.

    Args:
        policy: A callable from the environment's observation to an action within its space, or a class that makes one
            from no arguments. Each environment and each evaluation has a deep copy, whose `reset()`, if it has one, is
            called when an episode begins.
    """

    policy: Callable[..., Any]

    raw_spaces = True

    def learner(self, setup: Setup) -> Learner:
        return _FixedLearner(self, setup)


@dataclass(frozen=True, eq=False, repr=False)
class GivenPolicy(Policy):
    """Follows its own copy of the `policy` that its agent holds."""

    _agent: Any

    @cached_property
    def _controller(self) -> Controller:
        return Controller(self._agent.policy)

    def reset(self) -> None:
        self._controller.reset()

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._agent.policy!r})"


@dataclass(frozen=True, eq=False, repr=False)
class FixedPolicy(GivenPolicy, kind="fixed_policy"):
    _actions: RawActions

    def __call__(self, observation: Any) -> Any:
        return self._actions.decode(self._controller.act(observation))


class _FixedLearner(Resumable, Learner):
    def __init__(self, agent: Fixed, setup: Setup) -> None:
        self._agent, self._actions = agent, setup.actions
        self._controllers = Controller.for_each_env(agent.policy, setup.num_envs)
        self._policy_is_a_copy = not self._controllers[0].shared

    def reset(self, env_index: int) -> None:
        self._controllers[env_index].reset()

    def act(self, state: Any, env_index: int) -> Any:
        return self._controllers[env_index].act(state)

    def update(self, transition: Transition) -> None:
        """It learns nothing."""

    def policy(self) -> Policy:
        return FixedPolicy(self._agent, self._actions)


@dataclass(frozen=True, kw_only=True)
class Random(Agent, kind="random"):
    """Draws each action with its space's `sample`, which is uniform where the space is bounded. It learns nothing."""

    raw_spaces = True

    def learner(self, setup: Setup) -> Learner:
        return _RandomLearner(RandomPolicy(setup.actions, setup.seed))


@dataclass(frozen=True, eq=False, repr=False)
class RandomPolicy(Policy, kind="random_policy"):
    _actions: RawActions
    _seed: int

    @cached_property
    def _space(self) -> Space:
        return self._seeded(self._seed)

    def _seeded(self, seed: int) -> Space:
        (space := copy.deepcopy(self._actions.space)).seed(seed)
        return space

    def __call__(self, observation: Any) -> Any:
        return self._space.sample()

    @property
    def policy(self) -> Callable[[int], Any]:
        """The probabilities of discrete actions in a state, which `policy_evaluation` takes in place of one draw."""
        return lambda state: np.full(self._actions.size, 1 / self._actions.size)

    def __repr__(self) -> str:
        return f"RandomPolicy({self._actions.space})"


class _RandomLearner(Resumable, Learner):
    """Each episode has a stream of its own, so their count is all that a checkpoint needs."""

    def __init__(self, policy: RandomPolicy) -> None:
        self._policy, self._episodes = policy, 0
        self.keep("_episodes")

    def reset(self, env_index: int) -> None:
        self._space = self._policy._seeded(derive(self._policy._seed, "episode", self._episodes))
        self._episodes += 1

    def act(self, state: Any, env_index: int) -> Any:
        return self._space.sample()

    def update(self, transition: Transition) -> None:
        """It learns nothing."""

    def policy(self) -> Policy:
        return copy.copy(self._policy)
