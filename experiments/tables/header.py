"""Finding the header in a file's rows, and cutting the rows below it into chunks of cells."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.arrays import find_columns, loosely
from dubio.core.columns.cells import as_label, looks_like
from dubio.core.errors import InputError, listing, nearest, rows_text
from dubio.core.progress import note
from dubio.experiments.tables.formats import HEADER_WITHIN, TEXT, UNCALCULATED, Sheet, chunk_rows

_PADDING = " \t\n\xa0\0"
_GUARDED = r"^'([-=+@])"  # the mark with which `to_csv` keeps text from running as a formula


@dataclass(frozen=True)
class Header:
    """The names in row `number`, where "" is none, and the sheet from the next row on."""

    names: list[str]
    number: int
    below: Sheet


def find_header(sheets: Iterable[Sheet], needed: Sequence[str], path: Path) -> Header:
    """The first row that names all of `needed`, in the first sheet that has one."""
    misses, found, passed_over = [], [], False
    for sheet in sheets:
        head = list(islice(sheet.rows, HEADER_WITHIN))
        top = [["" if _cell(cell) in (None, UNCALCULATED) else as_label(_cell(cell)) for cell in row] for row in head]
        filled = {row: sum(map(bool, names)) for row, names in enumerate(top) if any(names)}
        if headers := [row for row in filled if not absent_columns(needed, top[row])]:
            # A title may name the one needed column too, but it is shorter. A header may lack one name, for row labels.
            # A note beside a row does not make that row wider.
            widths = {row: filled[row] if needed else _longest_run(top[row]) for row in headers}
            widest = max(widths.values())
            at = next(row for row in headers if widths[row] >= max(widest - 1, min(widest, 2)))
            found.append(Header(top[at], at + 1, replace(sheet, rows=chain(head[at + 1 :], sheet.rows))))
        else:
            misses += [top[row] for row in filled]
            passed_over |= not found
    if not found and not misses:
        raise InputError("it is empty")
    if not found:
        closest = min(misses, key=lambda names: (len(absent_columns(needed, names)), sum(map(bool, names)) < 2))
        raise missing_columns_error(absent_columns(needed, closest), closest)
    first, *others = found
    if twins := [repr(other.below.name) for other in others if needed or other.names == first.names]:
        note(
            f"warning: {path} has such a table in the sheets {listing([repr(first.below.name), *twins])}, and only the "
            "first is read; choose one with --sheet, or put all rows in one sheet"
        )
    elif passed_over:
        note(f"read the sheet {first.below.name!r}; --sheet chooses another")
    if repeated := sorted({repr(name) for name in first.names if name and first.names.count(name) > 1}):
        raise InputError(f"row {first.number} has more than one column named {listing(repeated)}; rename them")
    return first


def _longest_run(names: list[str]) -> int:
    return max(map(len, "".join("x" if name else " " for name in names).split()))


def absent_columns(needed: Sequence[str], names: Sequence[str]) -> list[str]:
    keys = {loosely(name) for name in names}
    if absent := [name for name in needed if loosely(name) not in keys]:
        return absent
    found = find_columns(needed, list(dict.fromkeys(names)))
    return [name for name in needed if name not in found]


def missing_columns_error(absent: Sequence[str], names: Sequence[str]) -> InputError:
    if len(names) == 1 and (re.search(r"[,;\t|\0]", names[0]) or loosely(absent[0]) in loosely(names[0])[1:]):
        advice = f"the header reads as one name, {names[0][:60]!r}; give --separator or --encoding"
    else:
        advice = nearest(absent[0], [name for name in names[:50] if name])
    return InputError(f"it has no column {listing([repr(name) for name in absent])}; {advice}")


def chunks_below(header: Header, needed: Sequence[str], path: Path) -> Iterator[pd.DataFrame]:
    """At least one chunk, indexed by the file's row numbers, without the empty rows."""
    width, start, sheet = len(header.names), header.number + 1, header.below
    beside: list[int] = []
    too_long: list[int] = []  # in a workbook, where a number adjoins the last column
    uncalculated: dict[int, int] = {}  # the first such row of each column
    has_values = np.zeros(width, bool)
    while (rows := list(islice(sheet.rows, chunk_rows(width)))) or start == header.number + 1:
        for at, row in enumerate(rows):
            if len(row) != width:
                if any(_cell(cell) is not None for cell in row[width:]):
                    _require_note_beside(row, start + at, header)
                    beside = beside or [start + at]
                    too_long += [start + at] * (type(row[width]) in (int, float))
                rows[at] = [*row[:width], *[None] * (width - len(row))]
        columns: list[Any] = list(zip(*rows, strict=True)) or [()] * width
        for at, cells in enumerate(columns):
            if not sheet.separator and UNCALCULATED in cells:
                uncalculated.setdefault(at, start + cells.index(UNCALCULATED))
            columns[at] = _text_column(cells) if sheet.separator else _mixed_column(cells)
        chunk = pd.concat(columns, axis=1).set_axis(header.names, axis=1)
        chunk.index = pd.Index(np.arange(start, start + len(rows)), name="row")
        filled = chunk.notna().to_numpy(bool)
        has_values |= filled.any(0)
        yield chunk if filled.any(1).all() else chunk[filled.any(1)]
        start += len(rows) or 1
    for at, number in uncalculated.items():
        is_lost = not has_values[at] and loosely(header.names[at]) in map(loosely, needed)
        _tell_of_formula(number, header.names[at], is_lost, path)
    if beside:
        note(f"{path}: left out what stands beside the table, from row {beside[0]} on")
    if too_long:
        note(
            f"warning: {path} has numbers right after the last named column, in {rows_text(too_long)}; "
            "if cells were pasted there from another table, they may be under the wrong names"
        )


def _require_note_beside(row: Sequence[Any], number: int, header: Header) -> None:
    """In a text file, a cell too many may have pushed the others along, unless an empty one sets it apart."""
    width, separator = len(header.names), header.below.separator
    if separator and _cell(row[width]) is not None:
        refuse_second_header(row, f"row {number}", header.names)
        option = "--decimal-comma" if width == 1 else "--separator"
        raise InputError(
            f"row {number} has {len(row)} cells, but the header in row {header.number} has {width}; name every column "
            f"(that of R's row names too), put quotes around a cell that holds the separator, or give {option}"
        )


def refuse_second_header(row: Iterable[Any], place: str, names: Iterable[str]) -> None:
    """For a row that could not be read. Taking its words for blanks would put the rows below in the wrong columns."""
    cells = {loosely(cell) for cell in row if isinstance(cell, str)} - {""}
    if len(cells.intersection(map(loosely, names))) > 1 and all(looks_like(cell) == "text" for cell in cells):
        raise InputError(
            f"{place} is a second header, which differs from the first; delete it, and put each cell below it "
            "under its own column's name"
        )


def _tell_of_formula(row: int, name: str, is_lost: bool, path: Path) -> None:
    cause = f"row {row}, column {name!r} has a formula that was never calculated"
    remedy = "open the workbook in a spreadsheet and save it"
    if is_lost:
        raise InputError(f"{cause}; {remedy}")
    note(f"warning: {path}, {cause}, and such cells count as blank; {remedy}")


def _cell(value: Any) -> Any:
    return (re.sub(_GUARDED, r"\1", value.strip(_PADDING)) or None) if isinstance(value, str) else value


def _mixed_column(cells: Sequence[Any]) -> pd.Series:
    return pd.Series([None if cell is UNCALCULATED else _cell(cell) for cell in cells], dtype=object)


def _text_column(cells: Sequence[str | None]) -> pd.Series:
    """What `_cell` does, for a whole column at once."""
    text = pc.utf8_trim(pa.array(cells, pa.string()), _PADDING)
    if pc.any(pc.starts_with(text, "'")).as_py():
        text = pc.replace_substring_regex(text, _GUARDED, r"\1")
    return pd.Series(pc.if_else(pc.equal(text, ""), None, text), dtype=TEXT)
