"""From a user's data to checked numbers, and to what those numbers mean."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import (
    as_rows,
    as_targets,
    column_names,
    is_series,
    is_table,
    require_paired,
    warn_if_noise_shuffled,
    warn_if_shuffled,
)
from dubio.core.columns.donors import Donors
from dubio.core.columns.encoding import MIN_BLANKS, Column, columns_of, encode
from dubio.core.columns.extent import Extent
from dubio.core.errors import InputError, counted, listing, warn
from dubio.core.holdout import Holdout
from dubio.core.layout import Layout
from dubio.core.protocols import Model, Table

_ADVICE = {
    "target": "drop it unless it is known when you predict",
    "counter": "drop it unless the order of the rows matters",
    "id": "drop it if it only names the rows",
    "group": "if new rows will come from new groups, pass it as groups=",
}


def encoded(model: Model, x: Any, name: str, lenient: bool = False) -> tuple[Tensor, tuple[Column, ...] | None]:
    """The inputs as checked numbers `[N, D]`, and how their columns were encoded unless all were numbers."""
    # A flat prior cannot share an effect between an intercept and a full set of indicators.
    flat = getattr(model, "prior_variance", None) == math.inf and getattr(model, "intercept", False)
    columns = columns_of(x, flat, lenient, pools=lenient and model._reads_tables)
    return as_rows(x if columns is None else encode(columns, x, column_names(x)), name, blanks_allowed=lenient), columns


def prepare_data(
    model: Model, x: Any, y: Any, drop: bool = False, lenient: bool = False
) -> tuple[Tensor, Tensor, Layout]:
    """The user's data as checked numbers `[N, D]` and `[N, L]`, and the way back to their names and shapes.

    `drop` allows blank targets, and `lenient` blank inputs, as NaN.
    """
    lenient = lenient or model._reads_tables
    (rows, columns), names = encoded(model, x, "x", lenient), column_names(x)
    targets, classes = _labels(y, drop) if model.classifies else (as_targets(y, blanks_allowed=drop), None)
    require_paired(rows, targets)
    warn_if_shuffled(x, y)
    warn_if_noise_shuffled(x, y, getattr(model, "_noise_index", None))
    if rows.shape[1] == 0:
        raise InputError("x has no columns")
    if rows.isnan().all():
        raise InputError("x has no values: every cell is blank")
    target_name = y.name if is_series(y) and isinstance(y.name, str) else None
    if target_name in (names or ()) and x[target_name].equals(y):
        warn(f"x holds the target {target_name!r} itself, so predictions will only repeat it; drop it", UserWarning)
    layout = Layout(rows.shape[1], names, column_names(y), targets.ndim == 1, classes, columns, target_name)
    layout = with_donors(replace(layout, reads_blanks=model._reads_tables), rows) if lenient else layout
    if is_table(x) or is_series(x):
        extent = Extent.of(layout.donors.filled(rows) if layout.donors else rows, _first_features(layout, "date"))
        layout = replace(layout, extent=extent)
    return rows, targets.reshape(len(rows), -1), layout


def with_donors(layout: Layout, x: Tensor) -> Layout:
    labels = torch.tensor([column.holds == "text" for column in layout.columns or ()] or [False] * layout.inputs)
    labels = labels.repeat_interleave(torch.tensor(layout.widths))
    learned = (x.isnan().sum(0) >= MIN_BLANKS) & ~labels & layout.reads_blanks
    return replace(layout, donors=Donors.of(x, layout.widths, labels, learned))


def _first_features(layout: Layout, holds: str) -> tuple[int, ...]:
    """The first feature of each column that `holds` this kind, where "pooled" is a kind of its own."""
    each = zip(layout.columns or (), np.cumsum([0, *layout.widths]).tolist(), strict=False)
    return tuple(at for column, at in each if holds == ("pooled" if column.counts else column.holds))


def table_of(layout: Layout, holdout: Holdout, unused: Sequence[int] = ()) -> Table:
    """`unused` are positions among the user's columns."""
    starts = np.cumsum([0, *layout.widths]).tolist()
    features = tuple(feature for at in unused for feature in range(starts[at], starts[at + 1]))
    each = zip(layout.columns or (), starts, strict=False)
    blank_labels = tuple(at for column, at in each if column.categories[:1] == ("",))
    return Table(holdout, _first_features(layout, "date"), _first_features(layout, "pooled"), features, blank_labels)


def group_columns(x: Any, groups: Any) -> list[int]:
    """The positions of those of the user's columns that hold the `groups` themselves, unless all do."""
    import pandas as pd

    if groups is None or np.ndim(x) != 2:
        return []
    cells, ids = np.asarray(x.detach() if isinstance(x, Tensor) else x, object), np.asarray(groups, object)
    same = [at for at, column in enumerate(cells.T) if not pd.isna(column).any() and (column == ids).all()]
    return same if len(same) < cells.shape[1] else []


def warn_of_suspects(x: Any, targets: Tensor, layout: Layout, unused: Sequence[int], grouped: bool) -> None:
    """Name the columns of a table that look like ids, row counters or the target."""
    import pandas as pd

    from dubio.core.columns.cells import Spelling, typed
    from dubio.core.columns.suspects import suspects

    kinds = [column.holds for column in layout.columns] if layout.columns else ["number"] * layout.inputs
    table = x.reset_index(drop=True).set_axis(layout.input_names, axis=1)
    cells = {
        name: typed(table[name], kind, Spelling(remedies={}), str)  # type: ignore[arg-type]
        for at, (name, kind) in enumerate(zip(table, kinds, strict=True))
        if at not in unused and name != layout.target_name
    }
    for name, (kind, phrase) in suspects(pd.DataFrame(cells), pd.Series(targets[:, 0].numpy())).items():
        if len(cells) > 1 and not (grouped and kind == "group"):
            warn(f"the column {name!r} {phrase}; {_ADVICE[kind]}", UserWarning)


def _labels(y: Any, drop: bool) -> tuple[Tensor, tuple[Any, ...]]:
    """Each label's position among the sorted classes, NaN for a blank; and the classes."""
    import pandas as pd

    labels = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y, dtype=object)
    if labels.ndim not in (1, 2) or labels.size != len(labels):
        raise InputError(f"a classifier takes one label for each row, but y has shape {labels.shape}")
    positions, found = pd.factorize(labels.reshape(-1), sort=True)
    classes = tuple(label.item() if isinstance(label, np.generic) else label for label in found)
    targets = as_targets(np.where(positions < 0, np.nan, positions), blanks_allowed=drop)
    if odd := [label for label in classes if isinstance(label, float) and not label.is_integer()]:
        raise InputError(f"y has the labels {listing(odd)}, which look like measurements; use a regression model")
    if len(labels) and len(classes) < 2:
        raise InputError(f"y has {counted(len(classes), 'distinct label')}, but a classifier needs at least two")
    return targets.to(torch.float64), classes
