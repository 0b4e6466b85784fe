"""A table as CSV in which a spreadsheet finds nothing to run."""

import csv
import io
import re
from datetime import datetime, time
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[-+][\d.,]*\d([eE][-+]?\d+)?")


def _written(cell: Any) -> Any:
    if isinstance(cell, str):
        return f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, datetime) and cell.time() == time() and cell.tzinfo is None:
        return cell.date()
    return cell


def to_csv(table: pd.DataFrame) -> str:
    """The header and rows, without the index. Text that starts like a formula gets a `'`, which reading takes off."""
    buffer = io.StringIO()
    rows = [table.columns, *table.astype(object).itertuples(index=False, name=None)]
    csv.writer(buffer, lineterminator="\n").writerows([_written(cell) for cell in row] for row in rows)
    return buffer.getvalue()
