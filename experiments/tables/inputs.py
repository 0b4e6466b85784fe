"""Which rows and columns of a file a model is fitted to."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dubio.core.arrays import find_column, find_columns, loosely
from dubio.core.columns.cells import as_label, kind_of
from dubio.core.columns.suspects import suspects
from dubio.core.errors import InputError, counted, listing, nearest, rows_text
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import place, read_cells, typed_table

_IDENTIFIER_SHARE = 0.9  # the share of distinct labels above which a column is an identifier or free text
_ADVICE = {
    "target": "unless it is known when you predict, give --ignore",
    "counter": "if that is all it means, give --ignore",
    "id": "if it only names the rows, give --ignore",
    "group": "if new rows will come from new ones, give --group",
}


def complete_rows(table: pd.DataFrame, path: Path, skip: bool, advice: str = "") -> pd.Series:
    """Which rows have every input. Unless they may be skipped, a blank is an error; infinity always is."""
    for name, column in table.items():
        require_finite_column(column, path)
        if not skip and len(blanks := column.index[column.isna()]):
            others = f", as in {counted(len(blanks) - 1, 'more row')}" if len(blanks) > 1 else ""
            raise InputError(
                f"{place(path, blanks[0], name)}: the value is missing{others}; "
                f"fill it in, or give --skip-incomplete to pass over such rows{advice}"
            )
    return table.notna().all(axis=1)


def require_finite_column(column: pd.Series, path: Path) -> None:
    if kind_of(column) == "number" and len(rows := column.index[np.isinf(column)]):
        raise InputError(f"{place(path, rows[0], column.name)}: the value is infinite; correct it or delete the row")


def training_table(
    path: Path,
    target: str,
    ignore: Sequence[str],
    skip_incomplete: bool,
    options: ReadOptions,
    splitting: Sequence[str] | None = None,
) -> tuple[pd.DataFrame, pd.Series, int, list[str]]:
    """The inputs, the target, the number of rows left out, and notes on what was left out.

    With `splitting`, the columns that say how rows are held out, blank inputs are kept unless they are to be skipped.
    """
    cells, notes = read_cells(path, [target], options), []
    names, total = list(cells.columns), len(cells)
    for name in (*ignore, *(options.text or ()), *(splitting or ())):
        if find_column(name, names) is None:
            raise InputError(f"{path} has no column {name!r}; {nearest(name, filter(None, names))}")
    if not total:
        raise InputError(f"{path} has a header but no rows")
    y = _target(cells, path, target, options)
    if len(blanks := y.index[y.isna()]) == total:
        raise InputError(f"{path} has no values in the column {target!r}")
    if len(blanks):
        notes.append(f"left out {counted(len(blanks), 'row')} with a blank {target!r} ({rows_text(blanks)})")

    unused = {find_column(name, names) for name in (target, *ignore)}
    if clashing := [name for name in splitting or () if find_column(name, names) in unused]:
        raise InputError(
            f"the column {clashing[0]!r} says how rows are held out, so it cannot be the target or ignored"
        )
    cells = cells.iloc[:, [at for at in range(len(names)) if at not in unused]]
    x = typed_table(cells.drop(blanks) if len(blanks) else cells, path, [], options)
    del cells  # before the checks below make their copies
    declared_text = [x.columns[at] for at in find_columns(options.text or (), list(x.columns)).values()]
    splits = [x.columns[at] for at in find_columns(splitting or (), list(x.columns)).values()]
    for name in x.columns.drop(splits):
        if name not in declared_text and (reason := _why_uninformative(x[name])):
            notes.append(f"left out the column {name!r}, which {reason}")
            del x[name]
    for name, (kind, phrase) in suspects(x.drop(columns=splits), y[x.index]).items():
        notes.append(f"the column {name!r} {phrase}; {_ADVICE[kind]} {name!r}")
    if x.columns.empty:
        raise InputError("; ".join([f"{path} has no column from which to predict {target!r}", *notes]))

    complete = complete_rows(x, path, skip_incomplete or splitting is not None, ", or --ignore COLUMN")
    if splitting is not None and not skip_incomplete:
        if not complete.all():
            blank = [repr(name) for name in x.columns[x.isna().any()]]
            notes.append(f"kept {counted(int((~complete).sum()), 'row')} with a blank input (in {listing(blank)})")
        complete = complete_rows(x[splits], path, False)
    if not complete.any():
        raise InputError(f"every row of {path} has a blank input; leave out the emptiest column with --ignore")
    if len(partial := x.index[~complete]):
        notes.append(f"left out {counted(len(partial), 'row')} with a blank input ({rows_text(partial)})")
    x = x[complete].astype({name: "category" for name in x if kind_of(x[name]) == "text"})
    # A fixed order, so that the order of the file's columns cannot change the model.
    return x[sorted(x.columns, key=lambda name: (loosely(name), name))], y[x.index], total - len(x), notes


def _target(cells: pd.DataFrame, path: Path, target: str, options: ReadOptions) -> pd.Series:
    y = typed_table(cells, path, [target], options, only_needed=True)[target]
    require_finite_column(y, path)
    if kind_of(y) == "date":
        raise InputError(f"the column {target!r} holds dates; predict a number, such as the days since a start")
    if kind_of(y) == "boolean":
        # The classes are called what the file calls them.
        spelled = cells.iloc[:, find_column(target, list(cells.columns))].map(as_label)
        return spelled.groupby(y).transform("first").rename(target).astype(object)
    return y


def _why_uninformative(column: pd.Series) -> str | None:
    distinct = column.nunique()
    if distinct == 0:
        return "is empty"
    if kind_of(column) != "text":
        return None
    if distinct == 1 and column.notna().all():
        return "has the same text in every row"
    if distinct >= 5 and distinct > _IDENTIFIER_SHARE * column.count():
        return "has other text in nearly every row (--text COLUMN keeps it)"
    return None
