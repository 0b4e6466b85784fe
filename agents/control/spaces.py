"""Gymnasium's observations and actions as flat float64 vectors, in a form that a saved policy can hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from dubio.agents.control.raw import member_of
from dubio.core.errors import InputError
from dubio.core.records import Record

MAX_OBSERVATION_SIZE = 10_000_000


def _described(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Box):
        return {"low": space.low.astype(np.float64), "high": space.high.astype(np.float64)}
    if isinstance(space, spaces.MultiBinary):
        return {"low": np.zeros(space.shape), "high": np.ones(space.shape)}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.Tuple | spaces.MultiDiscrete):
        count = len(space.nvec) if isinstance(space, spaces.MultiDiscrete) else len(space)
        return {"parts": [_described(space[position]) for position in range(count)]}
    if isinstance(space, spaces.Dict):
        return {"named": [(name, _described(part)) for name, part in space.spaces.items()]}
    raise InputError(
        f"observations in {space} are not supported; "
        "use Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple or Dict of those"
    )


def _rebuilt(description: dict[str, Any]) -> spaces.Space:
    if "parts" in description:
        return spaces.Tuple([_rebuilt(part) for part in description["parts"]])
    if "named" in description:
        return spaces.Dict([(name, _rebuilt(part)) for name, part in description["named"]])
    return spaces.Discrete(**description) if "n" in description else spaces.Box(**description, dtype=np.float64)


def _flattener(space: Any) -> Callable[[Any], np.ndarray]:
    """Gymnasium's `flatten`, which would let a value below a Discrete's start stand for one near its end."""
    if isinstance(space, spaces.Tuple):
        parts = [_flattener(part) for part in space]
        return lambda values: np.concatenate([flat(value) for flat, value in zip(parts, values, strict=True)])
    if isinstance(space, spaces.Dict):
        named = {name: _flattener(part) for name, part in space.items()}
        return lambda values: np.concatenate([flat(values[name]) for name, flat in named.items()])
    if isinstance(space, spaces.Discrete):
        options = np.arange(space.start, space.start + space.n)

        def one_hot(value: Any) -> np.ndarray:
            if not (matches := options == np.asarray(value).item()).any():
                raise ValueError(f"{value} is not in {space}")
            return matches.astype(np.float64)

        return one_hot
    shape = space.shape
    alike = (space.low.ravel().shape, space.low.squeeze().shape)

    def flattened(value: Any) -> np.ndarray:
        array = np.array(value, np.float64)
        if array.shape != shape and array.squeeze().shape not in alike:
            raise ValueError(f"its shape is {array.shape}, not {shape}")
        if not np.isfinite(array).all():
            raise ValueError("it is not finite")
        return array.ravel()

    return flattened


@dataclass(frozen=True, eq=False)
class Observations(Record, kind="observations"):
    description: dict[str, Any]

    @classmethod
    def of(cls, space: spaces.Space) -> "Observations":
        observations = cls(_described(space))
        if observations.size > MAX_OBSERVATION_SIZE:
            raise InputError(f"observations in {space} flatten to more than the limit of {MAX_OBSERVATION_SIZE:,}")
        return observations

    @cached_property
    def space(self) -> spaces.Space:
        return _rebuilt(self.description)

    @cached_property
    def size(self) -> int:
        return spaces.flatdim(self.space)

    @cached_property
    def _flatten(self) -> Callable[[Any], np.ndarray]:
        return _flattener(self.space)

    def __getstate__(self) -> dict[str, Any]:
        return self._state()

    def encode(self, observation: Any) -> np.ndarray:
        """A new flat array, with one-hot columns for whatever is discrete."""
        try:
            return self._flatten(observation)
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"the observation {observation!r:.200} does not fit {self.space}: {error}") from None


@dataclass(frozen=True, eq=False)
class BoxActions(Record, kind="box_actions"):
    """Agents choose in [-1, 1]; the environment gets its own bounds and type."""

    low: np.ndarray
    high: np.ndarray

    @property
    def size(self) -> int:
        return self.low.size

    @property
    def space(self) -> spaces.Box:
        return spaces.Box(self.low, self.high, dtype=self.low.dtype.type)

    @cached_property
    def _choices(self) -> spaces.Box:
        return spaces.Box(-1, 1, (self.size,), np.float64)

    def decode(self, choice: Any) -> Any:
        """`action`, for a choice that has yet to be checked."""
        return self.action(member_of(self._choices, choice))

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        return self.low.astype(np.float64).ravel(), self.high.astype(np.float64).ravel()

    def features(self, choices: Tensor) -> Tensor:
        """What a model sees: the action in the environment's own units."""
        low, high = (torch.from_numpy(edge).to(choices) for edge in self._edges)
        return low + (high - low) * (choices + 1) / 2

    def choices(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of `features`."""
        low, high = self._edges
        return (2 * actions - low - high) / np.where(high > low, high - low, 1)

    def action(self, choice: np.ndarray) -> Any:
        low, high = self._edges
        values = np.minimum(np.maximum(low + (high - low) * (choice + 1) / 2, low), high)
        if math.isnan(values.sum()):
            raise FloatingPointError("the agent has diverged: its action is NaN")
        return values.astype(self.low.dtype).reshape(self.low.shape)


@dataclass(frozen=True, eq=False)
class DiscreteActions(Record, kind="discrete_actions"):
    """Agents choose an index from 0. Planners give each action a score in [-1, 1], and the highest is taken."""

    size: int
    start: int

    @property
    def space(self) -> spaces.Discrete:
        return spaces.Discrete(self.size, start=self.start)

    @cached_property
    def _choices(self) -> spaces.Discrete:
        return spaces.Discrete(self.size)

    def decode(self, choice: Any) -> Any:
        return self.action(member_of(self._choices, choice))

    def features(self, scores: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(scores.argmax(-1), self.size).to(scores)

    def action(self, choice: Any) -> Any:
        return self.start + int(choice)


Actions = BoxActions | DiscreteActions


def actions_of(space: spaces.Space) -> Actions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(int(space.n), int(space.start))
    if isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating):
        return BoxActions(space.low.copy(), space.high.copy())
    raise InputError(f"actions in {space} are not supported; use Discrete, or a Box of floats with finite bounds")
