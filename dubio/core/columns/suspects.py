"""Inputs that are likely to be in a table by mistake: row counters, ids and copies of the target."""

import re
from typing import Any

from dubio.core.columns.cells import kind_of

_MIN_ROWS, _NEAR_COPY = 10, 0.99
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|subject|patient)$)|[a-z](Id|ID)$")


def suspects(x: Any, y: Any) -> dict[str, tuple[str, str]]:
    """By column of the DataFrame `x`: "target", "counter", "id" or "group", and a phrase. `y` is a Series.

    Both have been through `typed`.
    """
    found = {name: _suspicion(str(name), column, y) for name, column in x.items()} if len(x) >= _MIN_ROWS else {}
    return {name: reason for name, reason in found.items() if reason and (x.shape[1] > 1 or reason[0] == "counter")}


def _suspicion(name: str, column: Any, y: Any) -> tuple[str, str] | None:
    import pandas as pd

    kind, known = kind_of(column), column.notna() & y.notna()
    values, target = column[known], y[known]
    distinct = values.nunique()
    if len(values) < _MIN_ROWS or distinct < 2 or kind == "date":
        return None
    if distinct == target.nunique() and 5 * distinct <= len(values):
        if len(pd.DataFrame({"x": values, "y": target}).drop_duplicates()) == distinct:
            return "target", "repeats the target under other names"
    elif kind == kind_of(target) == "number" and target.nunique() > 1:
        if (likeness := abs(values.corr(target))) > 1 - 1e-6:
            return "target", "is the target in other units"
        if likeness > _NEAR_COPY:
            return "target", f"is nearly the target (their correlation is {likeness:.3f})"
    if kind == "boolean" or (kind == "number" and (values % 1).any()):
        return None
    if distinct == len(values) and kind == "number":
        # Some of a counter's rows may have been dropped or held out, and the rest shuffled.
        if values.sort_values().diff().median() == 1:
            return "counter", "counts the rows"
        return ("id", "looks like an id") if _ID_NAME.search(name) else None
    if distinct > 0.7 * len(values) and (kind == "text" or _ID_NAME.search(name)):
        return "id", "is another in nearly every row, like an id"
    runs = int((values != values.shift()).sum())
    if 10 <= distinct <= len(values) / 2 and (runs == distinct or _ID_NAME.search(name)):
        return "group", f"may name {distinct} groups of rows"
    return None
