"""What a campaign wants of its outcomes: objectives to push, and limits to respect."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.settings import checked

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
