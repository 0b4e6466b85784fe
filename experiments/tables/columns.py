"""From a file's cells to typed columns. What is decided about a column holds in all of its chunks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.arrays import find_column, find_columns, loosely
from dubio.core.columns.cells import BLANKS, Kind, Spelling, as_label, day_comes_first, kind_of, likeliest_kind, typed
from dubio.core.errors import InputError
from dubio.core.progress import note
from dubio.experiments.tables.formats import TEXT
from dubio.experiments.tables.header import refuse_second_header
from dubio.experiments.tables.options import ReadOptions, has_decimal_comma
from dubio.experiments.tables.units import same_unit, split_units, text_cells

_REMEDIES = {
    "decimal_comma": "give --decimal-comma if it has a decimal comma",
    "thousands": "give --thousands MARK if a mark groups its thousands",
    "day_first": "give --day-first or --month-first",
    "blank": "give --blank WORD if it stands for no value",
    "text": "give --text COLUMN if the column holds labels",
}
_DATE_NAME = re.compile(r"(?<![a-z])(date|day|datum|timestamp)(?![a-z])", re.IGNORECASE)
_SERIAL_DATES = 32874, 54789  # 1990 to 2050, in days since 1900
_MOST_LABELS = 10_000  # that are searched for near twins
# What a column's numbers show about a point before three digits.
_POINTS = {
    "decimal": r"^[-+]?(0?\.\d+|\d+\.(\d\d?|\d{4,})|\d{4,}(\.\d*)?)([eE].*)?$",
    "grouped": r"^[-+]?[1-9]\d{0,2}\.\d{3}$",
    "padded": r"^[-+]?[1-9]\d{0,2}\.\d\d0$",
    "hundreds": r"^[-+]?[1-9]\d\d$",
}


def place(path: Path, row: Any, column: str) -> str:
    """How a message names a cell. `row` is a label of the table's index."""
    return f"{path}, row {row}, column {column!r}"


def typed_chunks(
    chunks: Iterable[pd.DataFrame],
    path: Path,
    needed: Sequence[str],
    options: ReadOptions,
    kinds: Mapping[str, Kind],
    only_needed: bool,
) -> Iterator[pd.DataFrame]:
    """`typed_table` for each of `chunks`, which are gone through more than once. Several need all their `kinds`."""
    first = next(iter(chunks))
    names = list(first.columns)
    wanted = {position: name for name, position in find_columns(needed, names).items()}
    declared = {find_column(name, names): kind for name, kind in kinds.items()}
    declared |= {find_column(name, names): "text" for name in options.text or ()}
    if "" in names and not only_needed:
        note(f"{path}: left out a column that has no name")
    readers = {
        at: _ColumnReader(path, wanted.get(at, name), declared.get(at), options)
        for at, name in enumerate(names)
        if name and (at in wanted or not only_needed)
    }
    for at, reader in readers.items():
        reader.settle_dates(chunk.iloc[:, at] for chunk in chunks)
    for chunk in chunks:
        try:
            columns = {reader.name: reader.read(chunk.iloc[:, at]) for at, reader in readers.items()}
        except InputError:
            _look_for_second_header(chunk, path)
            raise
        table = pd.DataFrame(columns, chunk.index, copy=False)
        units = {r.name: r.unit or first.attrs.get("units", {}).get(names[at]) for at, r in readers.items()}
        table.attrs["units"] = {name: unit for name, unit in units.items() if unit}
        yield table
    for reader in readers.values():
        reader.check_points(first.attrs.get("point_in_doubt", False))


def _look_for_second_header(chunk: pd.DataFrame, path: Path) -> None:
    names, repeated = list(chunk.columns), np.zeros(len(chunk), int)
    for _, column in chunk.items():  # one at a time, since the chunk may be a whole file
        repeated += _where(pc.is_in(text_cells(column), pa.array(names)))
    for number, row in chunk.iloc[np.flatnonzero(repeated > 1)[:5]].iterrows():
        refuse_second_header(row, f"{path}, row {number}", names)


class _ColumnReader:
    def __init__(self, path: Path, name: str, kind: Kind | None, options: ReadOptions) -> None:
        self.name, self._path, self._kind, self._blank = name, path, kind, [w.lower() for w in options.blank or ()]
        self._place = partial(place, path, column=name)
        self._spelling = Spelling(
            remedies=_REMEDIES,
            decimal_comma=has_decimal_comma(options),
            thousands=options.thousands,
            day_first=options.day_first,
        )
        self.unit = ""  # that was taken off the cells
        self._first: tuple[str, Any] | None = None  # the first number's unit, and its row
        self._points: dict[str, tuple[str, Any]] = {}  # the first cell of each pattern, with its row
        self._labels: dict[str, str] | None = {}

    def settle_dates(self, chunks: Iterable[pd.Series]) -> None:
        """The one date that shows whether the day comes first may be in the last chunk."""
        if self._kind == "date" and self._spelling.day_first is None:
            texts = (text_cells(cells) for cells in chunks)
            two_way = (text.filter(pc.match_substring_regex(text, r"^\s*\d\d?[-/.]\d")).unique() for text in texts)
            order = day_comes_first(cell for cells in two_way for cell in cells.to_pylist())
            self._spelling = replace(self._spelling, day_first=order)

    def read(self, cells: pd.Series) -> pd.Series:
        if self._blank:
            words = [cell for cell in cells.dropna().unique() if as_label(cell).lower() in self._blank]
            cells = cells.mask(cells.isin(words)) if words else cells
        if self._kind in (None, "number") and cells.dtype.kind in "OU":
            cells = self._without_unit(cells)
        column = typed(cells, self._kind, self._spelling, self._place)
        if kind_of(column) == "text":
            self._note_similar_labels(column)
        elif kind_of(column) == "number" and not (self._spelling.thousands or self._spelling.decimal_comma):
            self._gather_points(cells)
        if not self._kind and kind_of(column) == "number" and (code := zero_padded(cells)):
            note(f"{self._path}: the column {self.name!r} counts as numbers, but has {code!r}; {_REMEDIES['text']}")
        if not self._kind and kind_of(column) == "number" and _DATE_NAME.search(self.name):
            self._note_serial_dates(column.dropna())
        return column

    def _without_unit(self, cells: pd.Series) -> pd.Series:
        text, filled = text_cells(cells), cells.notna().to_numpy()
        if not pc.any(pc.match_substring_regex(text, r"[^-+\d.,eE]")).as_py() and not (self._first and self._first[0]):
            self._first = self._first or (("", cells.index[filled.argmax()]) if filled.any() else None)
            return cells
        numbers, spelled = split_units(text)
        # A workbook's own numbers have no unit.
        units = pd.Series(spelled, cells.index, TEXT).mask(filled & _where(text.is_null()), "").dropna()
        if units.empty:
            return cells
        unit, row = self._first = self._first or (units.iloc[0], units.index[0])
        strangers = [other for other in units.unique() if same_unit(other) != same_unit(unit)]
        if not unit and not strangers:
            return cells
        words = _where(numbers.is_null()) & _where(pc.invert(pc.is_in(pc.utf8_lower(text), pa.array(BLANKS)))) & filled
        if (strangers or words.any()) and (self._kind or likeliest_kind(cells.dropna().unique())) != "number":
            if 2 * _where(pc.match_substring_regex(text.filter(numbers.is_valid()), r"\d \S")).sum() > filled.sum():
                note(f"{self._path}: the column {self.name!r} counts as labels, since not all of it is in one unit")
            return cells
        if strangers:
            other = units.index[(units == strangers[0]).to_numpy(bool).argmax()]
            labels = "" if self._kind else f", or {_REMEDIES['text']}"
            raise InputError(
                f"{self._place(other)}: {str(cells[other])[:60]!r} is not a number {_in(unit)}, as in row {row}; "
                f"write the whole column in one unit{labels}"
            )
        self.unit = unit
        note(f"{self._path}: the column {self.name!r} is read as numbers in {unit}")
        return pd.Series(pc.coalesce(numbers, text), cells.index, TEXT, cells.name)

    def _gather_points(self, cells: pd.Series) -> None:
        text = text_cells(cells)
        for key, pattern in _POINTS.items():
            if "decimal" in self._points or key in self._points:
                continue
            if (at := pc.index(pc.match_substring_regex(text, pattern), True).as_py()) >= 0:
                self._points[key] = (text[at].as_py(), cells.index[at])

    def check_points(self, in_doubt: bool) -> None:
        """1.200 is doubtful beside 800, and in a file with semicolons where no other number has a decimal point."""
        seen = self._points
        if "decimal" in seen or "grouped" not in seen or not (in_doubt or "hundreds" in seen):
            return
        cell, row = seen.get("padded", seen["grouped"])
        doubt = (
            f"{self._place(row)}: {cell!r} could be {float(cell):g} or {cell.replace('.', '')}; "
            "give --thousands '.' if the point groups thousands, or --thousands ',' if it is a decimal point"
        )
        # Whoever writes 1.2 as 1.200 does not write 800 without decimals.
        if in_doubt and {"padded", "hundreds"} <= seen.keys():
            raise InputError(doubt)
        note(f"warning: {doubt}, as it is read now")

    def _note_serial_dates(self, numbers: pd.Series) -> None:
        if len(numbers) and numbers.between(*_SERIAL_DATES).all():
            note(f"{self._path}: the column {self.name!r} counts as numbers; if they are Excel's dates, format them so")

    def _note_similar_labels(self, column: pd.Series) -> None:
        # "CO" and "Co" are different things, so such labels are pointed out, not merged.
        if self._labels is None or len(self._labels) > _MOST_LABELS:
            return
        for row, label in column.dropna().drop_duplicates().iloc[:_MOST_LABELS].items():
            if (similar := self._labels.setdefault(loosely(label).rstrip("."), label)) != label:
                note(f"{self._place(row)}: {label!r} and {similar!r} count as different labels")
                self._labels = None
                return


def zero_padded(cells: pd.Series) -> str | None:
    """The first cell that is written as postcodes are. Months and days have only two digits."""
    text = text_cells(cells)
    found = text.filter(pc.match_substring_regex(text, r"^0\d{2,}$"))
    return found[0].as_py() if len(found) else None


def _where(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _in(unit: str) -> str:
    return f"in {unit}" if unit else "without a unit"
