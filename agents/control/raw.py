"""Observations and actions as the environment has them: checked, but not converted."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from dubio.core.errors import InputError
from dubio.core.records import Record
from dubio.core.settings import plain

_ROUNDING = 1e-6  # of a bound: what float32 arithmetic may overshoot it by
_ARGUMENTS = {"Box": ("low", "high"), "Discrete": ("n", "start"), "MultiDiscrete": ("nvec", "start")}


def _described(space: Any) -> tuple[str, Any]:
    if isinstance(space, spaces.Tuple):
        return "Tuple", [_described(part) for part in space]
    if isinstance(space, spaces.Dict):
        return "Dict", [(key, _described(part)) for key, part in space.items()]
    if isinstance(space, spaces.MultiBinary):
        return "MultiBinary", {"n": space.n}
    for name, keys in _ARGUMENTS.items():
        if isinstance(space, getattr(spaces, name)):
            return name, {key: getattr(space, key) for key in keys} | {"dtype": space.dtype.name}
    raise InputError(f"cannot save the space {space}")


def _rebuilt(name: str, contents: Any) -> spaces.Space:
    if name == "Tuple":
        return spaces.Tuple([_rebuilt(*part) for part in contents])
    if name == "Dict":
        return spaces.Dict([(key, _rebuilt(*part)) for key, part in contents])
    return (getattr(spaces, name) if name in _ARGUMENTS else spaces.MultiBinary)(**contents)


def member_of(space: Any, value: Any) -> Any:
    """`value` in the type and shape of `space`, so that a list, a tensor or a bare number serves for an array."""
    member = value
    with suppress(TypeError, ValueError):
        if space.shape is not None:  # it is not made of other spaces
            numbers = np.array(plain(value), np.float64).reshape(space.shape)
            if isinstance(space, spaces.Box) and space.dtype.kind == "f":
                nearest = numbers.clip(space.low, space.high)
                if np.isfinite(numbers).all() and (abs(nearest - numbers) <= _ROUNDING * abs(nearest)).all():
                    return np.asarray(nearest, space.dtype)
                raise ValueError
            with np.errstate(invalid="ignore"):
                member = numbers.astype(space.dtype)
            if (member != numbers).any():
                raise ValueError
        if space.contains(member):
            return member.item() if isinstance(space, spaces.Discrete) else member
    raise InputError(f"{value!r:.80} is not in {space}")


@dataclass(frozen=True, eq=False)
class _StoredSpace(Record):
    space: Any

    @property
    def size(self) -> int:
        return spaces.flatdim(self.space)

    def _state(self) -> dict[str, Any]:
        return {"space": _described(self.space)}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        return cls(_rebuilt(*state["space"]))


class RawObservations(_StoredSpace, kind="raw_observations"):
    def encode(self, observation: Any) -> Any:
        """A copy, since an environment may write its next observation into the same array."""
        if isinstance(observation, np.ndarray) and observation.dtype.kind == "f" and not np.isfinite(observation).all():
            raise InputError(f"the observation {observation!r:.200} is not finite")
        return copy.deepcopy(observation)


class RawActions(_StoredSpace, kind="raw_actions"):
    def decode(self, choice: Any) -> Any:
        return member_of(self.space, choice)

    action = decode


class EncodedAndRaw(NamedTuple):
    """States that are pairs, for a learner that needs numbers but follows a policy that needs the observation."""

    encoded: Any

    def encode(self, observation: Any) -> tuple[Any, Any]:
        return self.encoded.encode(observation), observation
