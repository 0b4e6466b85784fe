"""Search spaces: the settings on offer, and the numbers that a model sees for them.

A setting is a tuple with one value for each factor. A number is one feature (its logarithm on a log scale), and a
category is one indicator for each of its values.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, column_names, is_table
from dubio.core.errors import InputError, listing, nearest
from dubio.core.records import Record
from dubio.core.settings import Finite, Settings, Whole

Setting = tuple[Any, ...]
_LISTED_UP_TO = 20_000  # a finite space no larger than this is searched exhaustively


class Factor(Settings, ABC):
    @abstractmethod
    def _read(self, column: Any, name: str) -> list[Any]:
        """A column of the user's table as plain values."""

    @abstractmethod
    def _features(self, values: Sequence[Any]) -> np.ndarray: ...

    @abstractmethod
    def _nearest(self, features: np.ndarray) -> list[Any]: ...

    @abstractmethod
    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]: ...

    @abstractmethod
    def _bounds(self) -> np.ndarray:
        """The lowest and highest features, `[2, F]`."""

    def _levels(self) -> Sequence[Any] | None:
        return None


@dataclass(frozen=True)
class Real(Factor, kind="real"):
    """Any number from `low` to `high`. With `log`, it is searched and modelled on a logarithmic scale."""

    low: Finite
    high: Finite
    _: KW_ONLY
    log: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.low < self.high:
            raise InputError(f"{type(self).__name__}: low must be below high, but they are {self.low} and {self.high}")
        if self.log and self.low <= 0:
            raise InputError(f"{type(self).__name__}: a log scale needs low above 0, not {self.low}")

    def _read(self, column: Any, name: str) -> list[Any]:
        values = as_rows(column, f"the column {name!r}")[:, 0]
        if self.log and (rows := (values <= 0).nonzero()[:, 0].tolist()):
            raise InputError(f"the column {name!r} is on a log scale, so it must be positive (rows {listing(rows)})")
        return values.tolist()

    def _features(self, values: Sequence[Any]) -> np.ndarray:
        return (np.log if self.log else np.asarray)(np.array(values, float).reshape(-1, 1))

    def _nearest(self, features: np.ndarray) -> list[Any]:
        return np.clip(np.exp(features[:, 0]) if self.log else features[:, 0], self.low, self.high).tolist()

    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]:
        low, high = self._bounds()
        return self._nearest(low + (high - low) * quantiles[:, None])

    def _bounds(self) -> np.ndarray:
        return self._features([self.low, self.high])


@dataclass(frozen=True)
class Integer(Real, kind="integer"):
    """Any whole number from `low` to `high`, both included."""

    low: Whole
    high: Whole

    def _read(self, column: Any, name: str) -> list[Any]:
        values = super()._read(column, name)
        if rows := [row for row, value in enumerate(values) if not value.is_integer()]:
            raise InputError(f"the column {name!r} must hold whole numbers (rows {listing(rows)})")
        return [int(value) for value in values]

    def _nearest(self, features: np.ndarray) -> list[Any]:
        return [round(value) for value in super()._nearest(features)]

    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]:
        # The ends get a whole step each, like the values between them.
        low, high = self._features([self.low - 0.5, self.high + 0.5])
        return self._nearest(low + (high - low) * quantiles[:, None])

    def _levels(self) -> Sequence[Any]:
        return range(self.low, self.high + 1)


@dataclass(frozen=True)
class Category(Factor, kind="category"):
    """One of `values`, which have no order."""

    values: tuple[Any, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        values = tuple(value.item() if isinstance(value, np.generic) else value for value in self.values)
        if not all(isinstance(value, str | int | float) and value == value for value in values):
            raise InputError(f"Category: values must be text, numbers or truth values, not {listing(values)}")
        if not values or len(set(values)) < len(values):
            raise InputError(f"Category: values must be distinct and not empty, but they are [{listing(values)}]")
        object.__setattr__(self, "values", values)

    def _read(self, column: Any, name: str) -> list[Any]:
        for row, value in enumerate(column):
            if column.isna().iloc[row] or value not in self.values:
                advice = nearest(str(value), map(str, self.values))
                raise InputError(f"the column {name!r} has the unknown value {value!r} (row {row}); {advice}")
        return [self.values[self.values.index(value)] for value in column]

    def _features(self, values: Sequence[Any]) -> np.ndarray:
        positions = {value: position for position, value in enumerate(self.values)}
        return np.eye(len(self.values))[[positions[value] for value in values]]

    def _nearest(self, features: np.ndarray) -> list[Any]:
        return [self.values[position] for position in features.argmax(1)]

    def _at_quantiles(self, quantiles: np.ndarray) -> list[Any]:
        return [self.values[min(int(q * len(self.values)), len(self.values) - 1)] for q in quantiles]

    def _bounds(self) -> np.ndarray:
        return np.repeat([[0.0], [1.0]], len(self.values), 1)

    def _levels(self) -> Sequence[Any]:
        return self.values


@dataclass(frozen=True, eq=False)
class Space(Record, kind="space"):
    """Every combination of the named factors: `Space({"temp": Real(20, 100), "solvent": Category([...])})`."""

    factors: Mapping[str, Factor]

    def __post_init__(self) -> None:
        if not isinstance(self.factors, Mapping) or not self.factors:
            raise InputError('a Space takes a dictionary of factors, such as {"temp": Real(20, 100)}')
        for name, factor in self.factors.items():
            if not isinstance(name, str) or not isinstance(factor, Factor):
                raise InputError(f"the factor {name!r} needs a text name and a Real, Integer or Category: {factor!r}")
        object.__setattr__(self, "factors", dict(self.factors))

    def _read(self, table: Any) -> list[Setting]:
        names = column_names(table) or ()
        for name in self.factors:
            if name not in names:
                raise InputError(f"the table has no column {name!r}; it has {listing(names, 20)}")
        columns = [factor._read(table.iloc[:, names.index(name)], name) for name, factor in self.factors.items()]
        return list(zip(*columns, strict=True))

    def _features(self, settings: Sequence[Setting]) -> Tensor:
        columns = [factor._features([s[i] for s in settings]) for i, factor in enumerate(self.factors.values())]
        return torch.from_numpy(np.concatenate(columns, 1))

    def _nearest(self, features: Tensor) -> list[Setting]:
        blocks = features.split([factor._bounds().shape[1] for factor in self.factors.values()], 1)
        pairs = zip(self.factors.values(), blocks, strict=True)
        return list(zip(*(factor._nearest(block.numpy()) for factor, block in pairs), strict=True))

    def _bounds(self) -> Tensor:
        return torch.from_numpy(np.concatenate([factor._bounds() for factor in self.factors.values()], 1))

    def _numeric(self) -> Tensor:
        """Which features can be moved by their gradient."""
        factors = self.factors.values()
        return torch.tensor([isinstance(factor, Real) for factor in factors for _ in factor._bounds()[0]])

    def _spread(self, count: int, seed: int) -> list[Setting]:
        """The first `count` points of a space-filling sequence."""
        sequence = torch.quasirandom.SobolEngine(len(self.factors), scramble=True, seed=seed)
        quantiles = sequence.draw(count, dtype=torch.float64).numpy().T
        return list(
            zip(*(f._at_quantiles(q) for f, q in zip(self.factors.values(), quantiles, strict=True)), strict=True)
        )

    def _listed(self) -> list[Setting] | None:
        """Every setting, if there are few enough to list."""
        levels = [factor._levels() for factor in self.factors.values()]
        if math.prod(math.inf if values is None else len(values) for values in levels) > _LISTED_UP_TO:
            return None
        return list(itertools.product(*(values or () for values in levels)))


class Pool(Space, kind="pool"):
    """Only the settings in the rows of a DataFrame. Columns of text or truth values are categories."""

    def __init__(self, candidates: Any) -> None:
        if not is_table(candidates) or candidates.empty:
            raise InputError("a Pool takes a DataFrame with a row for each setting on offer")
        factors: dict[str, Factor] = {}
        for name, (_, column) in zip(column_names(candidates) or (), candidates.items(), strict=True):
            if blank := np.flatnonzero(column.isna()).tolist():
                raise InputError(f"the pool's column {name!r} has blanks (rows {listing(blank)})")
            if column.dtype.kind not in "iuf":
                factors[name] = Category(tuple(column.unique()))
            else:
                low, high = column.min().item(), column.max().item()
                factors[name] = (Real if column.dtype.kind == "f" else Integer)(low, high if high > low else low + 1)
        super().__init__(factors)
        self._settings = list(dict.fromkeys(super()._read(candidates)))

    def _read(self, table: Any) -> list[Setting]:
        """Numbers that went through float32 or a short format are taken for the pool's own."""
        columns = [list(column) for column in zip(*super()._read(table), strict=True)]
        for position, (factor, column) in enumerate(zip(self.factors.values(), columns, strict=False)):
            if type(factor) is Real:
                offered = np.unique([setting[position] for setting in self._settings])
                closest = [float(offered[np.abs(offered - value).argmin()]) for value in column]
                column[:] = np.where(np.isclose(column, closest, rtol=1e-6, atol=0), closest, column).tolist()
        return list(zip(*columns, strict=True))

    def _listed(self) -> list[Setting]:
        return self._settings

    def _state(self) -> dict[str, Any]:
        return {"names": tuple(self.factors), "settings": self._settings}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Pool":
        import pandas as pd

        return cls(pd.DataFrame(list(state["settings"]), columns=list(state["names"])))
