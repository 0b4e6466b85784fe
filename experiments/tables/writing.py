"""A table as CSV, xlsx or Parquet, a chunk at a time. Text stays text: a spreadsheet finds nothing in it to run."""

import csv
import gzip
import io
import math
import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.errors import InputError
from dubio.experiments.tables.formats import TEXT

_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_SIGNED_NUMBER = r"^[-+][\d.,]*\d([eE][-+]?\d+)?$"
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_LETTERS = 2**20, 2**14, 2**15 - 1  # Excel's limits
_KEEPS_TYPES = (".xlsx", ".parquet", ".pq")


def keeps_types(path: Path | None) -> bool:
    """Whether the format tells a number from the text that spells it."""
    return path is not None and path.suffix.lower() in _KEEPS_TYPES


def require_format(path: Path | None, rows: int = 0, columns: int = 0) -> None:
    """Refuse a name that promises what would not be in the file, and a table that the format cannot hold."""
    suffix = path.suffix.lower() if path else ""
    if suffix in (".xls", ".xlsm", ".xlsb", ".ods", ".json", ".zip", ".bz2", ".xz", ".zst", ".feather"):
        raise InputError(f"--out {path} must end in .csv, .tsv, .csv.gz, .xlsx or .parquet")
    if suffix == ".xlsx" and (rows >= _SHEET_ROWS or columns > _SHEET_COLUMNS):
        raise InputError(
            f"--out {path}: a sheet holds {_SHEET_ROWS - 1:,} rows and {_SHEET_COLUMNS:,} columns, and the results "
            f"have {rows:,} and {columns:,}; write Parquet or CSV"
        )


def write_table(chunks: Iterable[pd.DataFrame], file: IO[bytes], path: Path | None = None) -> None:
    """One or more chunks with the same columns, without their index, in the format that the name `path` has."""
    suffix = path.suffix.lower() if path else ""
    if suffix == ".xlsx":
        _write_workbook(chunks, file)
    elif keeps_types(path):
        _write_parquet(chunks, file)
    elif path and suffix == ".gz":
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
            _write_text(chunks, packed, path.stem)
    else:
        _write_text(chunks, file, path.name if path else "")


def to_csv(table: pd.DataFrame) -> str:
    """The header and rows, without the index. Text that starts like a formula gets a `'`, which reading takes off."""
    write_table([table], buffer := io.BytesIO())
    return buffer.getvalue().decode()


def _write_text(chunks: Iterable[pd.DataFrame], file: Any, name: str) -> None:
    for order, chunk in enumerate(chunks):
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter="\t" if name.lower().endswith(".tsv") else ",", lineterminator="\n")
        if not order:
            writer.writerow(map(_written, chunk.columns))
        writer.writerows(zip(*(_written_column(column) for _, column in chunk.items()), strict=True))
        file.write(buffer.getvalue().encode())


def _written(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if re.match(_FORMULA, cell) and not re.match(_SIGNED_NUMBER, cell) else cell
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, datetime) and cell.time() == time() and cell.tzinfo is None:
        return cell.date()
    return cell


def _written_column(column: pd.Series) -> list[Any]:
    """`_written` for each cell, which the two commonest kinds of column seldom need."""
    if column.dtype == TEXT:
        text = pa.array(column)
        signed = text.filter(pc.match_substring_regex(text, r"^[^0-9A-Za-z]"))
        if pc.all(pc.match_substring_regex(signed, _SIGNED_NUMBER), min_count=0).as_py():
            return text.to_numpy(zero_copy_only=False).tolist()
    elif column.dtype.kind == "f" and not column.hasnans:
        return column.tolist()
    return [_written(cell) for cell in column.astype(object)]


def _write_workbook(chunks: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("results")
    sheet.freeze_panes = "A2"

    def stored(value: Any) -> Any:
        if pd.isna(value) is True:
            return None
        if isinstance(value, datetime):
            return _written(value) if value.tzinfo is None else stored(value.isoformat())
        # A sheet has no infinity, and keeps 15 digits.
        fits = (
            abs(value) < (10**15 if isinstance(value, int) else math.inf) if isinstance(value, int | float) else False
        )
        if fits or isinstance(value, date | time | timedelta | Decimal):
            return value
        if len(text := ILLEGAL_CHARACTERS_RE.sub("\ufffd", str(value))) > _CELL_LETTERS:
            raise InputError(f"{text[:30]!r}... is too long for a cell of a sheet; write Parquet or CSV")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # or "=1+1" would be a formula, and "#N/A" an error
        cell.quotePrefix = bool(re.match(_FORMULA, text))  # and it stays text when it is edited
        return cell

    try:
        for order, chunk in enumerate(chunks):
            for row in chain([] if order else [chunk.columns], chunk.astype(object).itertuples(index=False, name=None)):
                sheet.append([stored(value) for value in row])
    finally:
        sheet.close()
    book.save(file)


def _write_parquet(chunks: Iterable[pd.DataFrame], file: IO[bytes]) -> None:
    import pyarrow.parquet

    tables = map(_arrow_table, chunks)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table.cast(first.schema))


def _arrow_table(chunk: pd.DataFrame) -> pa.Table:
    names = [str(name) or f"Unnamed: {at}" for at, name in enumerate(chunk.columns)]  # as pandas calls them
    columns = []
    for _, column in chunk.items():
        kind = arrow_type([column]) if column.dtype == object else None
        columns.append(pa.array(column if kind is None else as_type(column, kind)))
    return pa.table(columns, names)


def arrow_type(chunks: Iterable[pd.Series]) -> pa.DataType:
    """The one type that holds all of a column of Python's objects, which is text if they are of several kinds."""
    try:
        schemas = [pa.schema([("cells", pa.array(cells, from_pandas=True).type)]) for cells in chunks]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowException, OverflowError):
        return pa.string()


def as_type(column: pd.Series, kind: pa.DataType) -> pd.Series:
    cells = column.map(lambda cell: str(cell), na_action="ignore") if kind == pa.string() else column
    return pd.Series(pa.array(cells.astype(object), kind, from_pandas=True), column.index, pd.ArrowDtype(kind))
