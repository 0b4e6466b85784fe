"""Writing a command's table of results to `--out`, which replaces nothing but earlier results of the same kind."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pandas as pd

from dubio.core.errors import InputError
from dubio.core.files import has_contents, writing_whole
from dubio.experiments.tables.formats import parquet_chunks, workbook_sheets
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.text_files import text_sheet
from dubio.experiments.tables.writing import keeps_types, write_table

_OPTIONAL = ("_note", "_outside")  # the endings of the columns that one run's results have and the next may lack


def save_results(chunks: Iterable[pd.DataFrame], path: Path) -> None:
    chunks = iter(chunks)
    first = next(chunks)
    # Suggestions to which someone has added the outcomes have a column more, and so are safe.
    if has_contents(path) and _essential(_header(path)) != _essential(list(first.columns)):
        raise InputError(
            f"--out {path} exists, and does not hold results with these columns; delete it or choose another name"
        )
    # A file without a name vanishes even if the process is killed during the long part of the work.
    with tempfile.TemporaryFile() as finished:
        write_table(chain([first], chunks), finished, path)
        finished.seek(0)
        try:
            with writing_whole(path) as file:
                shutil.copyfileobj(finished, file)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def _header(path: Path) -> Sequence[object]:
    with suppress(InputError, OSError):
        if path.suffix.lower() == ".xlsx":
            sheets = list(workbook_sheets(path, None))
            return next(sheets[0].rows, []) if len(sheets) == 1 else []
        if keeps_types(path):
            return list(next(parquet_chunks(path)).columns)
        return next(text_sheet(path, [], ReadOptions(separator="tab" if ".tsv" in path.suffixes else ",")).rows, [])
    return []


def _essential(names: Sequence[object]) -> set[str]:
    spelled = (str(name).removeprefix("'") for name in names if name)
    return {name for name in spelled if not name.endswith(_OPTIONAL) and not name.startswith("Unnamed: ")}
