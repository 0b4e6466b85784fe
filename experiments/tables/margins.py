"""What people put around a table's data: notes beside it, footnotes below it, and the header once more."""

import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
import pandas as pd

from dubio.core.arrays import find_columns, loosely
from dubio.core.columns.cells import looks_like
from dubio.core.errors import rows_text
from dubio.core.progress import note
from dubio.experiments.tables.formats import TEXT
from dubio.experiments.tables.summaries.words import TOTALS

LAST_ROWS = 30  # among which footnotes are looked for
_LONE_WORDS = (*TOTALS, "grandtotal", "mean", "average")  # beside formulas that were never calculated
_PROSE = re.compile(r"[#*`]|.*: |(\S+ ){3}")


def without_repeated_header(chunk: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Files that were joined end to end have their header more than once."""
    repeats = chunk
    for at in (named := np.flatnonzero(chunk.columns != "")):
        column = repeats.iloc[:, at]
        repeats = repeats[(column == column.name).fillna(False) if column.dtype == TEXT else column.isin([column.name])]
        if repeats.empty or len(named) < 2:
            return chunk
    note(f"{path}: left out the rows that repeat the header")
    return chunk.drop(repeats.index)


def table_columns(names: list[str], filled: np.ndarray, needed: Sequence[str], path: Path) -> list[int]:
    """Empty columns part a sheet into blocks. One without a needed column is a note if it is short or has no names."""
    used = groupby(range(len(names)), lambda at: bool(names[at] or filled[at]))
    blocks = [list(block) for is_used, block in used if is_used]
    wanted = {names[at] for at in find_columns(needed, names).values()}
    main = max(
        blocks, key=lambda block: (sum(names[at] in wanted for at in block), sum(bool(names[at]) for at in block))
    )
    kept = []
    for block in blocks:
        is_long = 2 * filled[block].max() >= filled[main].max() and any(names[at] for at in block)
        if block is main or is_long or any(names[at] in wanted for at in block):
            kept += block
        else:
            headed = "".join(f", headed {names[at][:40]!r}" for at in block[:1] if names[at])
            note(f"{path}: left out what stands beside the table{headed}")
    return kept


def footnotes(last: pd.DataFrame, path: Path) -> list[int]:
    """The closing rows that have nothing but a first cell, with prose, "Total", or text below numbers or dates."""
    if last.shape[1] < 2 or (alone := last.iloc[:, 1:].isna().all(axis=1)).all():
        return []
    # Beside one other column, a lone word is as likely a slip in a row of data.
    has_labels = last.shape[1] == 2 or any(looks_like(cell) == "text" for cell in last.iloc[:, 0][~alone].dropna())
    found: list[int] = []
    for row, cell in last.iloc[::-1, 0].items():
        is_remark = not has_labels or _PROSE.match(str(cell)) or loosely(str(cell)).rstrip(":") in _LONE_WORDS
        if not (alone[row] and looks_like(cell) == "text" and is_remark):
            break
        found.insert(0, row)
    if found:
        note(f"{path}: left out the remark below the table, in {rows_text(found)}")
    return found
