"""What the terminal says about the rows whose predictions deserve less trust. Only counts and examples are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
from torch import Tensor

from dubio.core.columns.encoding import Column
from dubio.core.errors import counted, listing
from dubio.core.posterior import Layout
from dubio.core.progress import note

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
