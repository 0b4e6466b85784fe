"""The way between a user's columns and the numbers that a model sees."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.core.arrays import (
    as_rows,
    by_name,
)
from dubio.core.columns.donors import Donors
from dubio.core.columns.encoding import Column, encode, is_encoded
from dubio.core.columns.extent import Extent
from dubio.core.columns.labels import storable
from dubio.core.errors import InputError, counted
from dubio.core.records import Record

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Layout(Record, kind="layout"):
    """How the user's `x` and `y` were laid out. `inputs` counts the numbers that a row becomes."""

    inputs: int
    input_names: tuple[str, ...] | None
    target_names: tuple[str, ...] | None
    flat_target: bool
    classes: tuple[Any, ...] | None
    columns: tuple[Column, ...] | None = None  # None where all were plain numbers
    target_name: str | None = None  # of a flat target
    extent: Extent | None = None  # kept for tables
    digest: int | None = None  # of the training rows, to notice them being passed off as held out
    donors: Donors | None = None  # kept where blanks and unseen labels are accepted
    reads_blanks: bool = False  # whether the beliefs take NaN
    units: tuple[tuple[str, str], ...] = ()  # of the columns whose file gave one

    @property
    def widths(self) -> list[int]:
        """How many numbers each of the user's columns becomes."""
        return [len(column.features) for column in self.columns] if self.columns else [1] * self.inputs

    def rows(self, x: Any, *, differentiable: bool = False) -> Tensor:
        """`x` as checked numbers `[N, inputs]`, with NaN where a cell is unknown. A tensor may be encoded already."""
        if self.columns is None or is_encoded(x, self.columns):
            x = by_name(x, self.input_names, "x")
        else:
            x = encode(self.columns, x.tolist() if isinstance(x, Tensor) else x, self.input_names)
        rows = as_rows(x, "x", differentiable=differentiable, blanks_allowed=self.donors is not None)
        self.require_width(rows)
        return rows

    def usable(self, rows: Tensor) -> Tensor:
        """`rows` as the beliefs can take them."""
        return rows if self.donors is None or self.reads_blanks else self.donors.filled(rows)

    def unknown(self, rows: Tensor) -> Tensor:
        """Which of the user's cells `[N, columns]` were blank or held an unseen label."""
        return torch.stack([block[:, 0].isnan() for block in rows.split(self.widths, 1)], 1)

    def require_width(self, x: Tensor) -> None:
        if x.shape[-1] != self.inputs:
            hint = "; a flat x is one column, so write a single row as [[...]]" if x.shape[-1] == 1 else ""
            raise InputError(f"x has {counted(x.shape[-1], 'column')}, but the model has {self.inputs}{hint}")

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"classes": self.classes and tuple(map(storable, self.classes))}
