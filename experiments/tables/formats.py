"""The rows of a workbook and the chunks of a Parquet file, before anything is known of their meaning."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dubio.core.columns.cells import tidy
from dubio.core.errors import InputError, nearest
from dubio.core.progress import note

HEADER_WITHIN = 100  # rows
MAX_BYTES = 2**30  # of a table that is held in memory, and of an unpacked workbook
MAX_CELLS = 500_000_000
CHUNK_CELLS = 200_000
TEXT = pd.ArrowDtype(pa.string())  # four bytes a cell beside its letters, where a Python string takes sixty
UNCALCULATED = object()  # stands for a formula that was saved without its value


@dataclass(frozen=True)
class Sheet:
    """Rows from the first on, the empty ones too. Those of a text file have a `separator`, and no `name`."""

    rows: Iterator[Sequence[Any]]
    name: str = ""
    separator: str | None = None
    point_in_doubt: bool = False  # whether 1.200 may be twelve hundred, for all that the file's first rows show


def chunk_rows(columns: int) -> int:
    return max(1, CHUNK_CELLS // max(1, columns))


def workbook_sheets(path: Path, wanted: str | None) -> Iterator[Sheet]:
    """The wanted sheet, or each visible one in turn."""
    with closing(_workbook(path, values=False)) as book:
        pages = {page.title.lower(): page for page in book.worksheets if wanted or page.sheet_state == "visible"}
        titles = {key: page.title for key, page in pages.items()}
    if wanted and wanted.lower() not in titles:
        raise InputError(f"it has no sheet {wanted!r}; {nearest(wanted, titles)}")
    for title in [titles[wanted.lower()]] if wanted else titles.values():
        yield Sheet(_values(path, title), title)


_DAMAGE = (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError, ValueError)


def _damaged(error: Exception) -> InputError:
    return InputError(f"it is damaged, has a password or is not an xlsx workbook ({error})")


def _workbook(path: Path, values: bool) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) <= MAX_BYTES:
                return openpyxl.load_workbook(path, read_only=True, data_only=values)
    except _DAMAGE as error:
        raise _damaged(error) from None
    raise InputError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")


def _cells(path: Path, title: str, values: bool) -> Iterator[Sequence[Any]]:
    with closing(_workbook(path, values)) as book:
        book[title].reset_dimensions()  # some programs write a wrong size, and rows past it would be lost
        try:
            yield from book[title].iter_rows()
        except _DAMAGE as error:
            raise _damaged(error) from None


def _values(path: Path, title: str) -> Iterator[list[Any]]:
    """openpyxl gives either formulas or their saved values, so a sheet with formulas is read twice, in step."""
    saved, results = enumerate(_cells(path, title, values=True)), set()
    for number, row in enumerate(_cells(path, title, values=False)):
        values = [cell.value for cell in row]
        if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
            twin = next(cells for other, cells in saved if other == number)
            for at in formulas:
                # A formula whose result is empty text has the type of text.
                values[at] = UNCALCULATED if twin[at].value is None and twin[at].data_type == "n" else twin[at].value
                results.add(values[at] == 0)
        yield values
    if results == {True}:
        note(f"warning: every formula in {path} has the value 0; if they were never calculated, open and save it")


def parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    """At least one chunk. Rows count from 1, and an index of pandas' is a column if it has a name."""
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            source = pyarrow.parquet.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
            schema, start = source.schema_arrow, 0
            # A small file can stand for a huge table.
            if (cells := source.metadata.num_rows * source.metadata.num_columns) > MAX_CELLS:
                raise InputError(f"it has {cells:,} cells, and the limit is {MAX_CELLS:,}")
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            names = [name for name in schema.names if not re.fullmatch(r"__index_level_\d+__", name)]
            names.sort(key=lambda name: name not in index)
            ranges = [level for level in index if isinstance(level, dict) and level["name"] not in (None, *names)]
            batches = source.iter_batches(chunk_rows(len(names)), use_threads=False)
            for batch in batches if source.metadata.num_rows else [schema.empty_table()]:
                chunk = batch.select(names).to_pandas(ignore_metadata=True, types_mapper=_same_in_every_chunk)
                chunk.index = pd.RangeIndex(start + 1, (start := start + len(chunk)) + 1, name="row")
                for level in ranges:
                    chunk.insert(0, level["name"], level["start"] + level["step"] * (chunk.index - 1))
                yield chunk.set_axis([tidy(str(name)) for name in chunk.columns], axis=1)
    except InputError:
        raise
    except (ValueError, KeyError) as error:
        raise InputError(f"it is damaged or is not a Parquet file ({error})") from None


def _same_in_every_chunk(kind: pa.DataType) -> Any:
    """Whole numbers would become floats in just those chunks that have a blank."""
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return TEXT
    return pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None
