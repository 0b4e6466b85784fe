"""What the one interaction loop asks of every agent."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from os import PathLike
from typing import Any, NamedTuple

from gymnasium import Space

from dubio.agents.control.spaces import Actions, Observations, actions_of
from dubio.core import storage
from dubio.core.records import Record
from dubio.core.settings import Settings


class Transition(NamedTuple):
    """States are what `Setup.observations.encode` gives, and `choice` is what the learner's `act` returned."""

    state: Any
    choice: Any
    reward: float
    next_state: Any
    terminated: bool  # only this stops bootstrapping
    truncated: bool = False  # a time limit; both can be true
    lane: int = 0  # which member of a vector environment


class Setup(NamedTuple):
    """What a learner is told before its first step."""

    observations: Any  # from `Agent._spaces`
    actions: Actions
    steps: int  # the length of the whole run, for schedules
    seed: int
    lanes: int = 1


class Policy(Record, ABC):
    """A fixed function from an observation to an action that the environment accepts."""

    @abstractmethod
    def __call__(self, observation: Any) -> Any: ...

    def reset(self) -> None:
        """Call this when an episode begins: a policy with a memory forgets the last one."""

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file that `dubio.load` opens."""
        storage.save(self, path)


class Learner(ABC):
    """An agent at work: the only thing in dubio that changes as data arrive."""

    def reset(self, lane: int) -> None:  # noqa: B027  (most learners keep nothing of an episode)
        """A new episode begins."""

    @abstractmethod
    def act(self, state: Any, lane: int) -> Any:
        """An index from 0 for discrete actions, or else a flat array in [-1, 1]."""

    def act_in(self, states: Sequence[Any], lanes: Sequence[int]) -> Sequence[Any]:
        """The choices in several members of a vector environment. All their transitions then follow, in order."""
        return [self.act(state, lane) for state, lane in zip(states, lanes, strict=True)]

    @abstractmethod
    def update(self, transition: Transition) -> None: ...

    @abstractmethod
    def policy(self) -> Policy:
        """A copy of what has been learned. Asking for it never changes what the learner does next."""

    @abstractmethod
    def snapshot(self) -> dict[str, Any]:
        """Between episodes, all that `restore` needs: arrays, records and plain values. Keys are a file format."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any]) -> None:
        """Make this new learner go on exactly as the one in the snapshot would. Lists come back as tuples."""


class Agent(Settings, ABC):
    """An agent's settings."""

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Actions]:
        """A record with `encode(observation)`, and the actions. Spaces that the agent cannot use are refused here."""
        return Observations.of(observations), actions_of(actions)

    @abstractmethod
    def learner(self, setup: Setup) -> Learner: ...

    def _holds_own_code(self) -> bool:
        values = [getattr(self, field.name) for field in fields(self)]
        return any(callable(value) and not isinstance(value, Record) for value in values)
