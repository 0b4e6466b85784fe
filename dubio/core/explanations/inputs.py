"""The user's `x` as a table of their own columns, which an explanation changes one at a time."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from dubio.core.arrays import by_name, is_series, is_table
from dubio.core.errors import InputError, counted

if TYPE_CHECKING:
    from dubio.core.layout import Layout


def own_columns(layout: "Layout", x: Any) -> pd.DataFrame:
    """The cells as they were given, in the model's order of columns. Those that never had names are numbered."""
    if (rows := len(layout.rows(x))) < 2:
        raise InputError(f"x has {counted(rows, 'row')}, but it takes at least 2 to vary a column")
    if is_table(x) or is_series(x):
        table = pd.DataFrame(by_name(x, layout.input_names, "x"))
    else:
        table = pd.DataFrame(x.tolist() if isinstance(x, Tensor) else x)
        if layout.columns and table.shape[1] != len(layout.columns):
            raise InputError("x is encoded already; pass the table with its own columns")
        table.columns = layout.input_names or table.columns
    return table.reset_index(drop=True)
