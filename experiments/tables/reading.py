"""A CSV, TSV, Parquet or xlsx file as DataFrames whose index holds the file's own row numbers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubio.core.columns.cells import Kind
from dubio.core.errors import InputError, listing
from dubio.core.files import NO_ROOM
from dubio.core.progress import note, progress
from dubio.experiments.tables.columns import place, typed_chunks
from dubio.experiments.tables.formats import MAX_BYTES, parquet_chunks, workbook_sheets
from dubio.experiments.tables.header import absent_columns, chunks_below, find_header, missing_columns_error
from dubio.experiments.tables.margins import LAST_ROWS, footnotes, table_columns, without_repeated_header
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.spool import Spool
from dubio.experiments.tables.summaries.search import SummarySearch
from dubio.experiments.tables.text_files import text_sheet
from dubio.experiments.tables.units import row_of_units

__all__ = ["Cells", "place", "read_cells", "read_chunks", "typed_table"]

_MAX_HELD_BYTES = 5 * MAX_BYTES  # what a text file of the largest size can take as cells


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's raw cells in one or more chunks, which can be gone through any number of times."""

    _chunks: Spool | list[pd.DataFrame]
    _columns: list[int]
    _left_out: list[int]  # rows
    _attrs: dict[str, Any]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for chunk in self._chunks:
            whole = len(self._columns) == chunk.shape[1] and chunk.columns[-1]
            chunk = chunk if whole else chunk.iloc[:, self._columns]
            kept = ~np.isin(chunk.index, self._left_out)
            if not whole:  # a note beside the table may reach further down than the table does
                kept &= chunk.iloc[:, : np.flatnonzero(chunk.columns != "")[-1] + 1].notna().any(axis=1).to_numpy()
            chunk = chunk if kept.all() else chunk[kept]
            chunk.attrs = self._attrs
            yield chunk


def read_cells(path: Path, needed: Sequence[str], options: ReadOptions) -> pd.DataFrame:
    """The raw cells below the first row that names all of `needed`. A column without a name is named ""."""
    return pd.concat(list(read_chunks(path, needed, options, [])))


def read_chunks(path: Path, needed: Sequence[str], options: ReadOptions, store: Spool | list[pd.DataFrame]) -> Cells:
    """As `read_cells`, but in chunks that `store` keeps. Only a table that a list keeps is limited in size."""
    search, attrs, held = SummarySearch(options), dict[str, Any](), 0
    filled: Any = 0
    last: Any = None
    try:
        if isinstance(store, list) and path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
        with progress(f"reading {path.name}", None, "row") as bar:
            for chunk in _file_chunks(path, needed, options, attrs):
                store.append(chunk)
                filled = filled + chunk.notna().to_numpy().sum(0)
                last = pd.concat([last, chunk.tail(LAST_ROWS)]).tail(LAST_ROWS) if attrs else chunk
                if not options.keep_totals:
                    search.add(chunk)
                if isinstance(store, list) and (held := held + chunk.memory_usage().sum()) > _MAX_HELD_BYTES:
                    raise InputError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
                bar.update(len(chunk))
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    except OSError as error:
        if error.errno in NO_ROOM:  # for the spool
            raise
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    columns = table_columns(list(chunk.columns), filled, needed, path)
    remarks = footnotes(last.iloc[:, columns].dropna(how="all"), path) if attrs else []  # Parquet has none
    return Cells(store, columns, [*search.rows(path), *remarks], attrs)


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
    whose cells then cannot be at fault. `attrs["units"]` has the units that the file gave, by column.
    """
    [table] = typed_chunks([cells], path, needed, options, kinds or {}, only_needed)
    return table


def _file_chunks(
    path: Path, needed: Sequence[str], options: ReadOptions, attrs: dict[str, Any]
) -> Iterator[pd.DataFrame]:
    """The rows of any format. `attrs` is told what a text file shows about its spelling."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise InputError("save it as xlsx or CSV first")
    if suffix in (".parquet", ".pq"):
        for chunk in parquet_chunks(path):
            if absent := absent_columns(needed, list(chunk.columns)):
                raise missing_columns_error(absent, list(chunk.columns))
            if chunk.columns.empty:
                raise InputError("it is empty")
            yield chunk
        return
    in_workbook = suffix in (".xlsx", ".xlsm")
    sheets = workbook_sheets(path, options.sheet) if in_workbook else [text_sheet(path, needed, options)]
    header = find_header(sheets, needed, path)
    attrs |= {"is_text": not in_workbook, "point_in_doubt": header.below.point_in_doubt}
    for order, chunk in enumerate(chunks_below(header, needed, path)):
        if not order and (units := row_of_units(chunk, options.blank or ())) is not None:
            named = listing([f"{name} in {unit}" for name, unit in units.items()]) or "none"
            note(f"{path}: left out row {chunk.index[0]}, which gives units: {named}")
            chunk, attrs["units"] = (
                chunk.iloc[1:],
                {name: re.sub(r"^[(\[](.*)[)\]]$", r"\1", units[name]) for name in units},
            )
        yield without_repeated_header(chunk, path)
