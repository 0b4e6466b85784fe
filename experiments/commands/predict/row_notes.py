"""What the terminal says about the rows whose predictions deserve less trust. Only counts and examples are kept."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from dubio.core.columns.encoding import Column
from dubio.core.errors import counted, listing
from dubio.core.layout import Layout
from dubio.core.progress import note
from dubio.experiments.tables.columns import place
from dubio.experiments.tables.formats import TEXT

_NAMED, _EXPLAINED = 6, 5


@dataclass
class Rows:
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, rows: pd.Index) -> None:
        self.count += len(rows)
        self.first += rows[: _NAMED - len(self.first)].tolist()

    def __str__(self) -> str:
        more = f" and {self.count - len(self.first)} more" if self.count > len(self.first) else ""
        return f"{'row' if self.count == 1 else 'rows'} {listing(self.first, _NAMED)}{more}"


class UnknownCells:
    """The blank inputs, and the labels that the model has not seen."""

    def __init__(self, columns: Mapping[str, Column], path: Path) -> None:
        self._labels = {name: column for name, column in columns.items() if column.holds == "text"}
        self._names, self._place = list(columns), partial(place, path)
        self._blank, self._unseen = Rows(), Rows()
        self._blank_columns: dict[str, None] = {}
        self._example = ""

    @property
    def found(self) -> bool:
        return bool(self._blank.count or self._unseen.count)

    def add(self, table: pd.DataFrame) -> None:
        """An unseen label is an error here, if the model does not accept one."""
        blank, unseen = table.isna(), np.zeros(len(table), bool)
        self._blank.add(table.index[blank.any(axis=1)])
        self._blank_columns |= dict.fromkeys(table.columns[blank.any()])
        for name, column in self._labels.items():
            labels = table[name].dropna().drop_duplicates()
            if len(new := labels[np.isnan(column.encode(labels, self._place)[:, 0])]):
                unseen |= table[name].isin(new).to_numpy()
                self._example = self._example or f"{new.iloc[0]!r} in {name!r}"
        self._unseen.add(table.index[unseen])

    def notes(self, table: pd.DataFrame, unknown: np.ndarray) -> pd.Series:
        """For each row, which cells were blank, or else `unknown` `[N, columns]` to the model in its own order."""
        blank = table.isna()
        found: dict[Any, list[str]] = defaultdict(list)
        for name, doubted in zip(self._names, unknown.T, strict=True):
            for row in table.index[blank[name]]:
                found[row].append(f"{name} is blank")
            for row, label in table[name][doubted & ~blank[name]].items():
                found[row].append(f"{name} {label!r} was not in the training data")
        return pd.Series(["; ".join(parts) for parts in found.values()], list(found), TEXT).reindex(table.index)

    def tell(self, column: str) -> None:
        ending = f"the intervals allow for that, and {column} names the cells"
        if rows := self._blank.count:
            names = listing([repr(name) for name in self._blank_columns])
            note(f"{counted(rows, 'row')} with a blank input, in {names} ({self._blank}); {ending}")
        if rows := self._unseen.count:
            note(f"{counted(rows, 'row')} with an unseen label, such as {self._example} ({self._unseen}); {ending}")


class FarRows:
    """The rows outside the training data, with the reason for the first few."""

    def __init__(self, layout: Layout, columns: Sequence[Column]) -> None:
        self._extent, self._owners = layout.extent, [column for column in columns for _ in column.features]
        self._far, self._later, self._reasons = Rows(), Rows(), list[str]()

    def add(self, rows: pd.Index, x: Tensor, far: Tensor) -> None:
        if (extent := self._extent) is None:
            return
        dates = [at for at, column in enumerate(self._owners) if column.holds == "date"]
        self._later.add(rows[(x[:, dates] > extent.high[dates]).any(1).numpy()])
        self._far.add(rows[far.numpy()])
        for row, values in zip(rows[far.numpy()][: _EXPLAINED - len(self._reasons)], x[far], strict=False):
            if not (beyond := extent.beyond_range(values[None])[0]).any():
                self._reasons.append(f"row {row}: each value is in range, but no training row combines them so")
                continue
            at = int(beyond.nonzero()[0])
            owner = self._owners[at]
            value, low, high = (owner.shown(float(number[at])) for number in (values, extent.low, extent.high))
            self._reasons.append(f"row {row}: {owner.name!r} is {value}, but was from {low} to {high} in training")

    def tell(self) -> None:
        if self._extent is None:
            note("this model was not fitted to a table, so rows far from its training data cannot be pointed out")
        if self._far.count:
            note(
                f"warning: {counted(self._far.count, 'row')} far outside the training data ({self._far}), where "
                "intervals may not hold; --flag-outside marks each in a column"
            )
        for reason in self._reasons:
            note(reason)
        if self._later.count:
            note(
                f"warning: {counted(self._later.count, 'row')} beyond the training dates ({self._later}); the model "
                "cannot know what has changed since"
            )
