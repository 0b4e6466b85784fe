"""A file's own columns, on their way into results whose format has types."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dubio.core.columns.cells import kind_of
from dubio.experiments.tables.columns import zero_padded
from dubio.experiments.tables.formats import TEXT
from dubio.experiments.tables.units import text_cells
from dubio.experiments.tables.writing import arrow_type, as_type, keeps_types

# Not 007, +4420, 1E5 or twenty digits: those are codes, which a number would not give back.
_WHOLE = r"^-?(0|[1-9]\d{0,14})$"
_NUMBER = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]\d\d)?$"

Echo = Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


def echo_for(chunks: Iterable[pd.DataFrame], inputs: Mapping[str, int], out: Path | None) -> Echo:
    """From a chunk's cells and its typed `inputs`, which are at those positions, to the columns that `out` gets.

    CSV gets the cells as they are. Elsewhere a text file's inputs are what the model read, but for codes, and any
    other column is numbers only if all of it is. A column of Parquet must have one type.
    """
    first = next(iter(chunks))
    from_text, kinds = first.attrs.get("is_text", False), {}
    for at, dtype in enumerate(first.dtypes if keeps_types(out) else ()):
        columns = (chunk.iloc[:, at] for chunk in chunks)
        if from_text and at not in inputs.values():
            kinds[at] = _spelled_type(columns)
        elif pd.api.types.is_object_dtype(dtype) and out and out.suffix.lower() != ".xlsx":
            kinds[at] = arrow_type(columns)

    read = inputs.items() if from_text and keeps_types(out) else ()
    plain = {name: at for name, at in read if not any(zero_padded(chunk.iloc[:, at]) for chunk in chunks)}

    def echo(cells: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
        cells = cells.copy(deep=False)
        for at, kind in kinds.items():
            column = cells.iloc[:, at]
            cells.isetitem(at, column.astype(pd.ArrowDtype(kind)) if column.dtype == TEXT else as_type(column, kind))
        for name, at in plain.items():
            if kind_of(table[name]) != "text":
                cells.isetitem(at, table[name])
        return cells

    return echo


def _spelled_type(chunks: Iterable[pd.Series]) -> pa.DataType:
    patterns = {_WHOLE: pa.int64(), _NUMBER: pa.float64()}
    for text in map(text_cells, chunks):
        patterns = {
            pattern: kind
            for pattern, kind in patterns.items()
            if pc.all(pc.match_substring_regex(text, pattern), min_count=0).as_py()
        }
        if not patterns:
            break
    return next(iter(patterns.values()), pa.string())
