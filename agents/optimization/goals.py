"""What a campaign wants of its outcomes: objectives to push, and limits to respect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dubio.core.errors import InputError, nearest
from dubio.core.settings import Positive, checked

Names = str | Sequence[str] | None
Limits = Mapping[str, tuple[float | None, float | None]]


@dataclass(frozen=True)
class Goals:
    """Values are `[N, O]`, with a column for each of `outcomes`: the objectives first."""

    signs: dict[str, float]  # 1 to maximise, -1 to minimise
    limits: dict[str, tuple[float, float]]

    @classmethod
    def of(cls, maximize: Names, minimize: Names, limits: Limits | None) -> "Goals":
        pairs = [(name, sign) for names, sign in ((maximize, 1.0), (minimize, -1.0)) for name in _names(names)]
        if not pairs:
            raise InputError("name the outcome with maximize= or minimize=")
        if len(signs := dict(pairs)) < len(pairs):
            raise InputError("name each outcome once, with exactly one of maximize= and minimize=")
        if not isinstance(limits, Mapping | None):
            raise InputError(f'limits takes a dictionary such as {{"impurity": (None, 2.0)}}, not {limits!r}')
        return cls(signs, {checked(n, str, "a limit's name"): _limit(n, ends) for n, ends in (limits or {}).items()})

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
        return values[:, : len(self.signs)] * values.new_tensor(list(self.signs.values()))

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
        return arguments | ({"limits": self.limits} if self.limits else {})


def _names(names: Names) -> tuple[str, ...]:
    if isinstance(names, list | tuple):
        return tuple(checked(name, str, "the outcome's name") for name in names)
    return () if names is None else (checked(names, str, "the outcome's name"),)


def _limit(name: str, ends: Any) -> tuple[float, float]:
    low, high = checked(ends, tuple[float | None, float | None], f"the limits (low, high) of {name!r}")
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not low < high or (low, high) == (-math.inf, math.inf):
        raise InputError(f"the limits of {name!r} need a low, a high, or a low below a high, not {ends!r}")
    return low, high
