"""The factors of a search space, and the features that a model sees for them.

A number is one feature (its logarithm on a log scale), and a category is one indicator for each of its values.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from dubio.agents.optimization.descriptors import coordinates, descriptor_rows
from dubio.core.arrays import as_rows
from dubio.core.errors import InputError, listing, nearest
from dubio.core.settings import Count, Finite, Positive, Settings, Whole

_DIGITS = 5  # a continuous suggestion is rounded to this many digits of its range


class Factor(Settings, ABC):
    @abstractmethod
    def _read(self, column: Any, name: str) -> list[Any]:
        """A column of the user's table as plain values."""

    @abstractmethod
    def _features(self, values: Any) -> np.ndarray:
        """`[N, F]`"""

    @abstractmethod
    def _nearest(self, features: np.ndarray) -> list[Any]: ...

    @abstractmethod
    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]: ...

    @abstractmethod
    def _bounds(self) -> np.ndarray:
        """The lowest and highest features, `[2, F]`."""

    @abstractmethod
    def _count(self) -> float:
        """How many values it can take."""

    @abstractmethod
    def _levels(self) -> Sequence[Any]:
        """Every value, if there are finitely many."""

    @abstractmethod
    def _neighbours(self, value: Any) -> Sequence[Any]:
        """The values one move away, which a gradient would not find."""

    def _coordinates(self) -> np.ndarray | None:
        """A matrix `[F, D]` from its features to what a model sees, if that differs."""
        return None


@dataclass(frozen=True)
class Real(Factor, kind="real"):
    """Any number in a range.

    Args:
        low: The least value.
        high: The greatest value.
        log: Whether it is searched and modelled on a logarithmic scale.
        step: Offers only `low`, `low + step` and so on. None is continuous.
    """

    low: Finite
    high: Finite
    _: KW_ONLY
    log: bool = False
    step: Positive | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if not 0 < self.high - self.low < math.inf:
            raise InputError(f"{name}: low must be below high, but they are {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise InputError(f"{name}: a log scale needs low above 0, not {self.low}")
        if self._count() < 2:
            raise InputError(f"{name}: a step of {self.step} is longer than the range from {self.low} to {self.high}")

    def _read(self, column: Any, name: str) -> list[Any]:
        values = as_rows(column, f"the column {name!r}")[:, 0].numpy()
        if self.log and (rows := np.flatnonzero(values <= 0).tolist()):
            raise InputError(f"the column {name!r} is on a log scale, so it must be positive (rows {listing(rows)})")
        if self.step is not None:  # 0.1 + 0.2 is the level 0.3, and so is its float32
            levels = self._rounded(values)
            near = np.abs(values - levels) <= np.minimum(1e-6 * (self.step + np.abs(levels)), 0.01 * self.step)
            values = np.where(near, levels, values)
        return values.tolist()

    def _features(self, values: Any) -> np.ndarray:
        return (np.log if self.log else np.asarray)(np.array(values, float).reshape(-1, 1))

    def _values(self, features: np.ndarray) -> np.ndarray:
        return np.exp(features[:, 0]) if self.log else features[:, 0]

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        """The nearest values on offer, as short decimals."""
        if self.step is not None:
            steps = np.clip(np.round((values - self.low) / self.step), 0, self._count() - 1)
            places = max(-int(Decimal(repr(number)).as_tuple().exponent) for number in (self.low, self.step))
            values = self.low + self.step * steps
            return np.minimum(values.round(places) if places < 15 else values, self.high) + 0.0
        values = np.clip(values, self.low, self.high)
        reach = values * math.log(self.high / self.low) if self.log else np.asarray(self.high - self.low)
        places = np.clip(_DIGITS - np.floor(np.log10(reach)), 0, 300)
        inside = (self.low < values) & (values < self.high)
        return np.clip(np.where(inside, np.round(values * 10**places) / 10**places, values), self.low, self.high) + 0.0

    def _plain(self, values: np.ndarray) -> list[Any]:
        return values.tolist()

    def _nearest(self, features: np.ndarray) -> list[Any]:
        return self._plain(self._rounded(self._values(features)))

    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]:
        # The ends of a stepped range get a whole step each, like the values between them.
        margin, top = (self.step or 0) / 2, self._top()
        low, high = self._features([max(self.low - margin, self.low / 2 if self.log else -math.inf), top + margin])
        return self._nearest(low + (high - low) * quantiles[:, None])

    def _top(self) -> float:
        """The highest value on offer."""
        return self.high if self.step is None else float(self._rounded(np.array(float(self.high))))

    def _bounds(self) -> np.ndarray:
        return self._features([self.low, self.high])

    def _count(self) -> float:
        return math.inf if self.step is None else math.floor((self.high - self.low) / self.step + 1e-6) + 1

    def _levels(self) -> Sequence[Any]:
        return self._plain(self._rounded(self.low + (self.step or 0) * np.arange(self._count(), dtype=float)))

    def _neighbours(self, value: Any) -> Sequence[Any]:
        return [] if self.step is None else self._plain(self._rounded(value + self.step * np.array([-1.0, 1.0])))


@dataclass(frozen=True)
class Integer(Real, kind="integer"):
    """Any whole number in a range, both ends included.

    Args:
        step: Offers only `low`, `low + step` and so on.
    """

    low: Whole
    high: Whole
    _: KW_ONLY
    step: Count = 1

    def _read(self, column: Any, name: str) -> list[Any]:
        values = super()._read(column, name)
        if rows := [row for row, value in enumerate(values) if not value.is_integer()]:
            raise InputError(f"the column {name!r} must hold whole numbers (rows {listing(rows)})")
        return [int(value) for value in values]

    def _plain(self, values: np.ndarray) -> list[Any]:
        return [int(value) for value in values.tolist()]


@dataclass(frozen=True)
class Category(Factor, kind="category"):
    """A choice with no order, which the model sees one-hot encoded or by its descriptors.

    Args:
        values: Distinct texts, numbers or truth values.
        descriptors: A DataFrame of numbers that describe them, indexed by value. It may have hundreds of columns.
            Columns of text, and other rows, are ignored.
    """

    values: tuple[Any, ...]
    _: KW_ONLY
    descriptors: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.values, set | frozenset):  # whose order, and so the suggestions, would vary by process
            object.__setattr__(self, "values", sorted(self.values, key=repr))
        table = self.descriptors
        object.__setattr__(self, "descriptors", None)
        super().__post_init__()
        values = tuple(value.item() if isinstance(value, np.generic) else value for value in self.values)
        if not all(isinstance(value, str | int | float) and value == value for value in values):
            raise InputError(f"Category: values must be text, numbers or truth values, not {listing(values)}")
        if not values or len(set(values)) < len(values):
            raise InputError(f"Category: values must be distinct and not empty, but they are [{listing(values)}]")
        object.__setattr__(self, "values", values)
        if table is not None:
            object.__setattr__(self, "descriptors", descriptor_rows(table, values))

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in super()._state().items() if value is not None}

    def _coordinates(self) -> np.ndarray | None:
        return None if self.descriptors is None else coordinates(self.descriptors)

    def _read(self, column: Any, name: str) -> list[Any]:
        own, values = {value: value for value in self.values}, column.tolist()
        for row, (value, blank) in enumerate(zip(values, column.isna().tolist(), strict=True)):
            if blank or not isinstance(value, str | int | float | np.generic) or value not in own:
                advice = nearest(str(value), map(str, self.values))
                raise InputError(f"the column {name!r} has the unknown value {value!r} (row {row}); {advice}")
        return [own[value] for value in values]

    def _features(self, values: Any) -> np.ndarray:
        positions = {value: position for position, value in enumerate(self.values)}
        return np.eye(len(self.values))[[positions[value] for value in values]]

    def _nearest(self, features: np.ndarray) -> list[Any]:
        return [self.values[position] for position in features.argmax(1).tolist()]

    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]:
        positions = np.minimum((quantiles * len(self.values)).astype(int), len(self.values) - 1)
        return [self.values[position] for position in positions.tolist()]

    def _bounds(self) -> np.ndarray:
        return np.repeat([[0.0], [1.0]], len(self.values), 1)

    def _count(self) -> float:
        return len(self.values)

    def _levels(self) -> Sequence[Any]:
        return self.values

    def _neighbours(self, value: Any) -> Sequence[Any]:
        return self.values
