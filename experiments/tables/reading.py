"""A CSV, TSV, Parquet or xlsx file as a DataFrame whose index holds the file's own row numbers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from dubio.core.arrays import find_column, find_columns, loosely
from dubio.core.columns.cells import Kind, Spelling, as_label, kind_of, tidy, typed
from dubio.core.errors import InputError, listing, nearest
from dubio.core.progress import note
from dubio.experiments.tables.formats import HEADER_WITHIN, MAX_BYTES, RawRows, sheet_rows, text_rows
from dubio.experiments.tables.options import ReadOptions

MAX_CELLS = 500_000_000
_GUARDED = re.compile(r"^'(?=[-=+@])")  # the mark with which `to_csv` keeps text from running as a formula
_TOTALS = {"total", "totals", "total:", "grandtotal", "sum"}
_REMEDIES = {
    "decimal_comma": "give --decimal-comma if it has a decimal comma",
    "thousands": "give --thousands MARK if a mark groups its thousands",
    "day_first": "give --day-first or --month-first",
    "blank": "give --blank WORD if it stands for no value",
    "text": "give --text COLUMN if the column holds labels",
}


def place(path: Path, row: Any, column: str) -> str:
    """How a message names a cell. `row` is a label of the table's index."""
    return f"{path}, row {row}, column {column!r}"


def read_cells(path: Path, needed: Sequence[str], options: ReadOptions) -> pd.DataFrame:
    """The raw cells below the first row that names all of `needed`. A column without a name is named ""."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
        if suffix in (".parquet", ".pq"):
            return _parquet(path, needed)
        if suffix in (".xls", ".ods", ".numbers"):
            raise InputError("save it as xlsx or CSV first")
        if suffix in (".xlsx", ".xlsm"):
            return _first_table(sheet_rows(path, options.sheet), needed)
        return _first_table([("", text_rows(path, needed, options))], needed)
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def typed_table(
    cells: pd.DataFrame,
    path: Path,
    needed: Sequence[str],
    options: ReadOptions,
    *,
    kinds: Mapping[str, Kind] | None = None,
    only_needed: bool = False,
) -> pd.DataFrame:
    """The cells as float64, datetime64 (UTC), "boolean" or text columns, as `kinds` says or else as they look.

    The `needed` columns take that spelling. Blanks are missing values. `only_needed` leaves out the other columns,
    whose cells then cannot be at fault.
    """
    names = list(cells.columns)
    if options.thousands is not None and options.thousands not in (" ", "'", "." if options.decimal_comma else ","):
        raise InputError("""--thousands takes ',' or "'", or '.' together with --decimal-comma""")
    spelling = Spelling(
        remedies=_REMEDIES,
        decimal_comma=options.decimal_comma,
        thousands=options.thousands,
        day_first=options.day_first,
    )
    wanted = {position: name for name, position in find_columns(needed, names).items()}
    declared = {find_column(name, names): kind for name, kind in (kinds or {}).items()}
    declared |= {find_column(name, names): "text" for name in options.text or ()}
    columns = {}
    for position, name in enumerate(names):
        if only_needed and position not in wanted:
            continue
        if not name:
            note(f"{path}: left out a column that has no name")
            continue
        name, column = wanted.get(position, name), cells.iloc[:, position]
        if options.blank:
            column = column.mask(column.map(as_label).str.lower().isin([word.lower() for word in options.blank]))
        columns[name] = typed(column, declared.get(position), spelling, partial(place, path, column=name))
        if kind_of(columns[name]) == "text":
            _note_similar_labels(columns[name], path, name)
    return pd.DataFrame(columns, cells.index)


def _note_similar_labels(column: pd.Series, path: Path, name: str) -> None:
    # "CO" and "Co" are different things, so such labels are pointed out, not merged.
    seen: dict[str, str] = {}
    for row, label in column.dropna().drop_duplicates().items():
        if (similar := seen.setdefault(loosely(label).rstrip("."), label)) != label:
            note(f"{place(path, row, name)}: {label!r} and {similar!r} count as different labels")
            return


def _parquet(path: Path, needed: Sequence[str]) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            # A small file can stand for a huge table.
            if (cells := (shape := pyarrow.parquet.read_metadata(file)).num_rows * shape.num_columns) > MAX_CELLS:
                raise InputError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
            table = pd.read_parquet(file)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"it is damaged or is not a Parquet file ({error})") from None
    levels = [name for name in table.index.names if name and name not in table.columns]
    table = table.reset_index(levels) if levels else table
    names = [tidy(str(name)) for name in table.columns]
    if absent := _absent(needed, names):
        raise _missing_columns_error(absent, names)
    return table.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))


def _cell(value: Any) -> Any:
    return (_GUARDED.sub("", value.strip(" \t\n\xa0\0")) or None) if isinstance(value, str) else value


def _absent(needed: Sequence[str], names: Sequence[str]) -> list[str]:
    keys = {loosely(name) for name in names}
    if absent := [name for name in needed if loosely(name) not in keys]:
        return absent
    found = find_columns(needed, list(dict.fromkeys(names)))
    return [name for name in needed if name not in found]


def _missing_columns_error(absent: Sequence[str], names: Sequence[str]) -> InputError:
    if len(names) == 1 and re.search(r"[,;\t|\0]", names[0]):
        advice = f"the header reads as one name, {names[0][:60]!r}; give --separator or --encoding"
    else:
        advice = nearest(absent[0], [name for name in names[:50] if name])
    return InputError(f"it has no column {listing([repr(name) for name in absent])}; {advice}")


def _first_table(sheets: Iterable[tuple[str, RawRows]], needed: Sequence[str]) -> pd.DataFrame:
    misses = []
    for order, (sheet, raw_rows) in enumerate(sheets):
        top = [
            ["" if _cell(cell) is None else as_label(_cell(cell)) for cell in row] for row in raw_rows[:HEADER_WITHIN]
        ]
        filled = {row: sum(map(bool, names)) for row, names in enumerate(top) if any(names)}
        if headers := [row for row in filled if not _absent(needed, top[row])]:
            # A title may name the one needed column too, but it is shorter. A header may lack one name, for row labels.
            widest = max(filled[row] for row in headers)
            header = next(row for row in headers if filled[row] >= max(widest - 1, min(widest, 2)))
            if order:
                note(f"read the sheet {sheet!r}; --sheet chooses another")
            return _table_below_header(raw_rows, header, top[header])
        misses += [top[row] for row in filled]
    if not misses:
        raise InputError("it is empty")
    closest = min(misses, key=lambda names: (len(_absent(needed, names)), sum(map(bool, names)) < 2))
    raise _missing_columns_error(_absent(needed, closest), closest)


def _table_below_header(raw_rows: RawRows, header: int, names: list[str]) -> pd.DataFrame:
    if repeated := sorted({repr(name) for name in names if name and names.count(name) > 1}):
        raise InputError(f"row {header + 1} has more than one column named {listing(repeated)}; rename them")
    rows = {}
    for number, row in enumerate(raw_rows[header + 1 :], header + 2):
        cells = [_cell(cell) for cell in row]
        if any(cell is not None for cell in cells[len(names) :]):
            option = "--decimal-comma" if len(names) == 1 else "--separator"
            raise InputError(
                f"row {number} has {len(cells)} cells, but the header in row {header + 1} has {len(names)}; "
                f"name every column, put quotes around a cell that holds the separator, or give {option}"
            )
        if any(cell is not None for cell in cells):
            rows[number] = (cells + [None] * len(names))[: len(names)]
    table = pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="row", dtype=int), names, dtype=object)
    table = table.loc[:, (table.columns != "") | table.notna().any().to_numpy()]
    first = table.iloc[:, 0].map(lambda cell: loosely(str(cell)))
    totals = table.index[first.isin(_TOTALS)]
    if len(table) > 1 and len(totals) == 1 and table.loc[totals[0] + 1 :].iloc[:, 1:].isna().all(axis=None):
        note(f"left out row {totals[0]}, which is a row of totals")
        return table.drop(totals)
    return table
