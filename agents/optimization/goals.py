"""What a campaign wants of its outcomes: objectives to push, and limits to respect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import InputError, nearest
from dubio.core.settings import Finite, Positive, checked

Names = str | Sequence[str] | None
Limits = Mapping[str, tuple[float | None, float | None]]
_MEASURING_ERROR = 0.1  # of the range


@dataclass(frozen=True)
class Goals:
    """Values are `[N, O]`, with a column for each of `outcomes`: the objectives first."""

    signs: dict[str, float]  # 1 to maximise, -1 to minimise, 0 to match
    limits: dict[str, tuple[float, float]]
    targets: dict[str, float]
    bounds: dict[str, tuple[float, float]]

    @classmethod
    def of(
        cls,
        maximize: Names,
        minimize: Names,
        limits: Limits | None,
        match: Mapping[str, float] | None = None,
        bounds: Limits | None = None,
    ) -> "Goals":
        entries = _entries(match, "match", '{"ph": 7.0}')
        targets = {name: checked(value, Finite, f"the value to match in {name!r}") for name, value in entries}
        pairs = [(name, sign) for names, sign in ((maximize, 1.0), (minimize, -1.0)) for name in _names(names)]
        if not (pairs := pairs + [(name, 0.0) for name in targets]):
            raise InputError("name the outcome with maximize=, minimize= or match=")
        if len(signs := dict(pairs)) < len(pairs):
            raise InputError("name each outcome once, with exactly one of maximize=, minimize= and match=")
        goals = cls(
            signs,
            {n: _range(n, ends, "limits") for n, ends in _entries(limits, "limits", '{"impurity": (None, 2.0)}')},
            targets,
            {n: _range(n, ends, "bounds") for n, ends in _entries(bounds, "bounds", '{"yield": (0, 100)}')},
        )
        for name, (low, high) in goals.bounds.items():
            if name not in goals.outcomes:
                raise InputError(f"there are bounds for {name!r}, which is no outcome; {nearest(name, goals.outcomes)}")
            least, most = goals.limits.get(name, (low, high))
            if least > high or most < low or not low <= targets.get(name, low) <= high:
                raise InputError(f"what is wanted of {name!r} lies outside its bounds, {low:g} to {high:g}")
        for name in targets.keys() & goals.limits:
            if not goals.limits[name][0] <= targets[name] <= goals.limits[name][1]:
                raise InputError(f"the value to match in {name!r} lies outside its own limits")
        return goals

    @property
    def outcomes(self) -> list[str]:
        return list(self.signs | self.limits)

    def direction(self, name: str) -> float:
        """1 if more of an outcome is better, -1 if less is, and 0 if it should be between two values."""
        if name in self.signs:
            return self.signs[name]
        low, high = self.limits[name]
        return float(high == math.inf) - float(low == -math.inf)

    def amounts(self, gain: float | Mapping[str, float] | None) -> dict[str, float]:
        """The gains that a user states, by objective."""
        if not isinstance(gain, Mapping | None) and len(self.signs) > 1:
            raise InputError("with several objectives, give the gain of each by its name")
        named = gain if isinstance(gain, Mapping) else {} if gain is None else dict.fromkeys(self.signs, gain)
        if others := [name for name in named if name not in self.signs]:
            raise InputError(
                f"the gain names {others[0]!r}, which is no objective; {nearest(str(others[0]), self.signs)}"
            )
        return {name: checked(amount, Positive, f"the gain in {name!r}") for name, amount in named.items()}

    def gains(self, values: Tensor) -> Tensor:
        """The objectives `[N, M]`, turned so that more is better."""
        return torch.stack([self.gain(name, values[:, position]) for position, name in enumerate(self.signs)], 1)

    def gain(self, name: str, values: Any) -> Any:
        return -abs(values - self.targets[name]) if name in self.targets else self.signs[name] * values

    def beating(self, name: str, gain: float) -> list[float]:
        """The ends of the range in which an objective has more than `gain`."""
        if name in self.targets:
            return [self.targets[name] + gain, self.targets[name] - gain]
        return sorted((self.signs[name] * gain, self.signs[name] * math.inf))

    def far_out_of_bounds(self, name: str, values: Tensor) -> list[int]:
        """The rows of `[N]` that lie beyond the bounds by more than a measurement may err."""
        low, high = self.bounds.get(name, (-math.inf, math.inf))
        ends = [end for end in (low, high, *values.tolist()) if math.isfinite(end)]
        slack = _MEASURING_ERROR * (
            high - low if high - low < math.inf else max(ends, default=0) - min(ends, default=0)
        )
        return ((values < low - slack) | (values > high + slack)).nonzero()[:, 0].tolist()

    def failed(self, values: Tensor) -> Tensor:
        return self.gains(values).isnan().all(1)

    def met(self, values: Tensor) -> Tensor:
        """Which rows have every objective, and are known to be within every limit."""
        met = ~self.gains(values).isnan().any(1)
        for name, (low, high) in self.limits.items():
            column = values[:, self.outcomes.index(name)]
            met &= (low <= column) & (column <= high)
        return met

    def arguments(self) -> dict[str, Any]:
        """What `of` takes."""
        up, down = ([name for name, sign in self.signs.items() if sign == wanted] for wanted in (1, -1))
        named = {"maximize": up, "minimize": down}
        arguments: dict[str, Any] = {key: ns[0] if len(ns) == 1 else ns for key, ns in named.items() if ns}
        tables = {"match": self.targets, "limits": self.limits, "bounds": self.bounds}
        return arguments | {key: table for key, table in tables.items() if table}


def _names(names: Names) -> tuple[str, ...]:
    if isinstance(names, list | tuple):
        return tuple(checked(name, str, "the outcome's name") for name in names)
    return () if names is None else (checked(names, str, "the outcome's name"),)


def _entries(table: Any, option: str, example: str) -> list[tuple[str, Any]]:
    if not isinstance(table, Mapping | None):
        raise InputError(f"{option} takes a dictionary such as {example}, not {table!r}")
    return [(checked(name, str, f"a name in {option}"), value) for name, value in (table or {}).items()]


def _range(name: str, ends: Any, what: str) -> tuple[float, float]:
    low, high = checked(ends, tuple[float | None, float | None], f"the {what} (low, high) of {name!r}")
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not low < high or (low, high) == (-math.inf, math.inf):
        raise InputError(f"the {what} of {name!r} need a low, a high, or a low below a high, not {ends!r}")
    return low, high
