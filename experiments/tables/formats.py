"""The rows of a workbook and the chunks of a Parquet file, before anything is known of their meaning."""

import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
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
    book = cache(partial(_workbook, path.read_bytes()))
    titles = {p.title.lower(): p.title for p in book(values=False).worksheets if wanted or p.sheet_state == "visible"}
    if wanted and wanted.lower() not in titles:
        raise InputError(f"it has no sheet {wanted!r}; {nearest(wanted, titles)}")
    for title in [titles[wanted.lower()]] if wanted else titles.values():
        yield Sheet(_values(book, title, path), title)


@contextmanager
def _damage_named() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"it is damaged, has a password or is not an xlsx workbook ({error})") from None


def _workbook(contents: bytes, values: bool) -> Any:
    import openpyxl

    with _damage_named(), zipfile.ZipFile(io.BytesIO(contents)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_BYTES // 2**30} GiB")
        return openpyxl.load_workbook(io.BytesIO(contents), read_only=True, data_only=values)


def _cells(book: Callable[..., Any], title: str, values: bool) -> Iterator[Sequence[Any]]:
    page = book(values=values)[title]
    page.reset_dimensions()  # some programs write a wrong size, and rows past it would be lost
    with _damage_named():
        yield from page.iter_rows()


def _values(book: Callable[..., Any], title: str, path: Path) -> Iterator[list[Any]]:
    """openpyxl gives either formulas or their saved values, so a sheet with formulas is read twice, in step."""
    saved, are_zero = enumerate(_cells(book, title, values=True)), set()
    for number, row in enumerate(_cells(book, title, values=False)):
        values = [cell.value for cell in row]
        if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
            twin = next(cells for other, cells in saved if other == number)
            for at in formulas:
                # A formula whose result is empty text has the type of text.
                values[at] = UNCALCULATED if twin[at].value is None and twin[at].data_type == "n" else twin[at].value
                are_zero.add(values[at] == 0)
        yield values
    # Some programs write 0 for a formula that they have not calculated.
    if are_zero == {True}:
        note(f"warning: every formula in {path} has the value 0; if they were never calculated, open and save it")


def parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    """At least one chunk. Rows count from 1, and an index of pandas' is a column if it has a name."""
    import pyarrow.parquet

    pa.array(pd.array([], "period[D]"))  # which has pandas tell Arrow of its types, or a month would be read as 653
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
