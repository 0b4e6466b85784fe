"""What the one interaction loop asks of every agent."""

from abc import ABC, abstractmethod
from os import PathLike
from typing import Any, NamedTuple

from torch import Tensor

from dubio.agents.control.spaces import Actions, Observations
from dubio.core import storage
from dubio.core.records import Record
from dubio.core.settings import Settings


class Transition(NamedTuple):
    state: Tensor
    choice: Tensor
    reward: float
    next_state: Tensor
    terminated: bool  # a time limit is not a termination


class Policy(Record, ABC):
    """A fixed function from an observation to an action that the environment accepts."""

    @abstractmethod
    def __call__(self, observation: Any) -> Any: ...

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file that `dubio.load` opens."""
        storage.save(self, path)


class Learner(ABC):
    """An agent at work: the only thing in dubio that changes as data arrive."""

    @abstractmethod
    def reset(self) -> None:
        """A new episode begins."""

    @abstractmethod
    def act(self, state: Tensor) -> Tensor: ...

    @abstractmethod
    def update(self, transition: Transition) -> None: ...

    @abstractmethod
    def policy(self) -> Policy: ...


class Agent(Settings, ABC):
    """An agent's settings."""

    @abstractmethod
    def _learner(self, observations: Observations, actions: Actions, seed: int) -> Learner: ...
