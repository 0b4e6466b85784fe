"""How a table's text, boolean and date columns become the numbers that a model sees."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, by_name, column_names, is_series, is_table, loosely
from dubio.core.errors import InputError, counted, listing
from dubio.core.records import Record

MAX_CATEGORIES = 1000
MIN_BLANKS = 15  # in a column, for a model to learn what a blank there means
_MAX_INDICATORS = 16  # for a model that can pool labels
_REMEDIES = {
    "decimal_comma": "read the file with decimal=','",
    "thousands": "with its thousands= mark",
    "day_first": "convert the column with pandas.to_datetime",
    "text": "give the column .astype('category') if it holds labels",
}

Place = Callable[[Any, str], str]  # a row's index label and a column's name to the start of a message


def _in_x(row: Any, column: str) -> str:
    return f"column {column!r} of x, row {row}"


def as_days(dates: Any) -> np.ndarray:
    """A Series of dates in days since 1970 (UTC)."""
    return (dates.to_numpy() - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")


@dataclass(frozen=True)
class Column(Record, kind="column"):
    """A date is one number, in days since 1970 (UTC). Text is one indicator for each of its `categories`.

    Text with `counts` is pooled: it is a category's position and the log of its count, however many there are.
    A `lenient` column gives NaN for a blank or an unseen label, unless a blank is a category of its own, "".
    """

    name: str
    holds: Literal["number", "date", "boolean", "text"]
    categories: tuple[str, ...] = ()
    omitted: int = 0  # 1 where the first category is the reference, and has no indicator
    lenient: bool = False
    counts: tuple[int, ...] = ()

    @property
    def features(self) -> list[str]:
        if self.counts:
            return [self.name, f"log count of {self.name}"]
        return [f"{self.name}={label}" for label in self.categories[self.omitted :]] or [self.name]

    def shown(self, number: float) -> str:
        """An encoded number or date as its owner would write it."""
        return str(np.datetime64(math.floor(number), "D")) if self.holds == "date" else f"{number:.6g}"

    def encode(self, cells: Any, place: Place) -> np.ndarray:
        """A Series to `[N, features]`."""
        values = _typed(cells, self.name, self.holds, place)
        if (blank := values.isna()).any() and not self.lenient:
            raise InputError(
                f"column {self.name!r} of x has {counted(int(blank.sum()), 'missing value')} "
                f"({'row' if blank.sum() == 1 else 'rows'} {listing(values.index[blank].tolist())}); drop or fill them"
            )
        if self.holds == "date":
            return as_days(values)[:, None]
        if self.holds != "text":
            return values.to_numpy(np.float64, na_value=np.nan)[:, None]
        values = values.where(~blank, "")
        at = values.map({label: self._position(label, values, place) for label in values.unique()}).to_numpy(int)
        if self.counts:
            features = np.stack([at, np.log(self.counts)[at]], 1)
        else:
            features = at[:, None] == np.arange(self.omitted, len(self.categories))
        return np.where(at[:, None] < 0, np.nan, features)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {label: position for position, label in enumerate(self.categories)}

    @cached_property
    def _loose_positions(self) -> dict[tuple[str, ...], int]:
        """Of the categories that no other resembles."""
        alike = Counter(map(_loose_label, self.categories))
        return {key: at for at, label in enumerate(self.categories) if alike[key := _loose_label(label)] == 1}

    def _position(self, label: str, values: Any, place: Place) -> int:
        """-1 stands for an unknown label."""
        position = self._positions.get(label)
        position = self._loose_positions.get(_loose_label(label), -1) if position is None else position
        if position < 0 and not self.lenient:
            raise InputError(
                f"{place(values.index[values == label][0], self.name)}: the category {label!r} was not in the training "
                f"data, which had {listing([repr(known) for known in self.categories])}; correct or drop the row"
            )
        return position


def _loose_label(label: str) -> tuple[str, ...]:
    return loosely(label), *re.findall(r"\d+", label)


def _typed(cells: Any, name: str, kind: Any, place: Place) -> Any:
    from dubio.core.columns.cells import Spelling, typed

    return typed(cells, kind, Spelling(remedies=_REMEDIES), partial(place, column=name))  # type: ignore[call-arg]


def columns_of(
    x: Any, reference: bool = False, lenient: bool = False, pools: bool = False
) -> tuple[Column, ...] | None:
    """How to encode a DataFrame or a Series, or None if `x` holds nothing but plain numbers.

    With `reference`, a column's first category gets no indicator, so that the others do not add up to a constant.
    `lenient` accepts blanks and unseen labels, and `pools` says that the model can pool many labels, and give a
    label that is often blank the noise that it hides.
    """
    table = x.to_frame() if is_series(x) else x
    if not is_table(table) or all(dtype.kind in "iufc" for dtype in table.dtypes):
        return None
    from dubio.core.columns.cells import kind_of

    columns = []
    for name, (_, cells) in zip(column_names(table) or (), table.reset_index(drop=True).items(), strict=True):
        values = _typed(cells, name, "text" if cells.dtype == "category" else None, _in_x)
        if kind_of(values) != "text" or (lenient and values.isna().all()):
            columns.append(Column(name, kind_of(values).replace("text", "number"), lenient=lenient))  # type: ignore[arg-type]
            continue
        pooled = pools and values.nunique() > _MAX_INDICATORS
        blank_is_a_label = pools and not pooled and values.isna().sum() >= MIN_BLANKS
        counts = (values.fillna("") if blank_is_a_label else values).value_counts()
        categories = tuple(sorted(counts.index))
        if pooled:
            columns.append(Column(name, "text", categories, 0, lenient, tuple(counts[list(categories)].tolist())))
            continue
        if len(categories) > MAX_CATEGORIES:
            raise InputError(
                f"column {name!r} of x has {len(categories):,} different labels, and the limit is "
                f"{MAX_CATEGORIES:,}; drop it if it only names the rows, or merge the rare ones"
            )
        columns.append(Column(name, "text", categories, int(reference and len(categories) > 1), lenient))
    return tuple(columns)


def is_encoded(x: Any, columns: Sequence[Column]) -> bool:
    """Whether `x` is a tensor with a column for each feature, and could not as well hold numbered categories."""
    width = sum(len(column.features) for column in columns)
    if not isinstance(x, Tensor) or (x.shape[-1] if x.ndim > 1 else 1) != width:
        return False
    return width > len(columns) or not any(label.isdigit() for column in columns for label in column.categories)


def encode(columns: Sequence[Column], x: Any, names: tuple[str, ...] | None, place: Place | None = None) -> Tensor:
    """`[N, features]` from a table, matched by `names`, or from rows of cells in the order of `columns`.

    Without `place`, messages count rows from 0, as they do for arrays.
    """
    import pandas as pd

    table = by_name(x, names, "x") if is_table(x) else pd.DataFrame(x if is_series(x) else _cells(x))
    if table.shape[1] != len(columns):
        expected = listing([repr(column.name) for column in columns])
        raise InputError(f"x has {counted(table.shape[1], 'column')}, but the model has {len(columns)}: {expected}")
    table = table if place else table.reset_index(drop=True)
    blocks = [column.encode(table.iloc[:, at], place or _in_x) for at, column in enumerate(columns)]
    return torch.cat([as_tensor(block, "x") for block in blocks], 1)


def _cells(x: Any) -> np.ndarray:
    # NumPy would turn dates in nanoseconds into bare integers.
    cells = x if isinstance(x, np.ndarray) else np.array(x, dtype=object)
    if cells.ndim > 2:
        raise InputError(f"x must be flat or [rows, columns], but its shape is {cells.shape}")
    return np.atleast_1d(cells)
