"""Gymnasium's observations and actions as flat float64 vectors, in a form that a saved policy can hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.records import Record


def _described(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"low": space.low.astype(np.float64), "high": space.high.astype(np.float64)}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Tuple):
        return {"parts": [_described(part) for part in space.spaces]}
    if isinstance(space, spaces.Dict):
        return {"named": [(name, _described(part)) for name, part in space.spaces.items()]}
    raise InputError(f"observations in {space} are not supported; use Box, Discrete, or a Tuple or Dict of those")


def _rebuilt(description: dict[str, Any]) -> spaces.Space:
    if "parts" in description:
        return spaces.Tuple([_rebuilt(part) for part in description["parts"]])
    if "named" in description:
        return spaces.Dict([(name, _rebuilt(part)) for name, part in description["named"]])
    return spaces.Discrete(**description) if "n" in description else spaces.Box(**description, dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Observations(Record, kind="observations"):
    description: dict[str, Any]

    @classmethod
    def of(cls, space: spaces.Space) -> "Observations":
        return cls(_described(space))

    @cached_property
    def _space(self) -> spaces.Space:
        return _rebuilt(self.description)

    def vector(self, observation: Any) -> Tensor:
        try:
            flat = np.asarray(spaces.flatten(self._space, observation), np.float64)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"the observation {observation!r} does not fit {self._space}: {error}") from None
        if flat.shape != (spaces.flatdim(self._space),) or not np.isfinite(flat).all():
            raise InputError(f"the observation {observation!r} is not a finite member of {self._space}")
        return torch.tensor(flat)


@dataclass(frozen=True, eq=False)
class BoxActions(Record, kind="box_actions"):
    """Agents choose in [-1, 1]; the environment gets its own bounds and type."""

    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> int:
        return self.low.size

    def features(self, choices: Tensor) -> Tensor:
        """What a model sees: the action in the environment's own units."""
        low, high = (torch.tensor(bound.reshape(-1), dtype=torch.float64) for bound in (self.low, self.high))
        return low + (high - low) * (choices + 1) / 2

    def action(self, choice: Tensor) -> Any:
        values = self.features(choice).numpy().reshape(self.low.shape).astype(self.low.dtype)
        return np.clip(values, self.low, self.high)


@dataclass(frozen=True, eq=False)
class DiscreteActions(Record, kind="discrete_actions"):
    """Agents give each action a score in [-1, 1]; the highest is taken."""

    size: int
    start: int

    def features(self, choices: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(choices.argmax(-1), self.size).double()

    def action(self, choice: Tensor) -> Any:
        return self.start + int(choice.argmax())


Actions = BoxActions | DiscreteActions


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating):
        return BoxActions(space.low.copy(), space.high.copy())
    raise InputError(f"actions in {space} are not supported; use Discrete, or a Box of floats with finite bounds")
