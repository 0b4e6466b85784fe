"""Numbers that describe a category's values, so that what is learned of one carries over to those like it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dubio.core.arrays import as_rows, is_table
from dubio.core.errors import InputError, listing, nearest

_FEW_COLUMNS, _MOST_COMPONENTS = 6, 16
# A change of category flips two indicators from end to end. At a number's lengthscale the values would be all but
# independent, and what was learned of the other factors with one of them would be lost on the rest.
CATEGORY_STRETCH = 2.2
Rows = tuple[tuple[float, ...], ...]


def descriptor_rows(table: Any, values: Sequence[Any]) -> Rows:
    """A row for each of `values`, of the numeric columns that vary among them. A blank becomes its column's mean."""
    if is_table(table):
        labels = table.index.tolist()
        if absent := [value for value in values if value not in labels]:
            advice = nearest(str(absent[0]), map(str, labels)) if len(absent) < len(values) else "index them by value"
            raise InputError(f"Category: the descriptors have no row for {listing(absent)}; {advice}")
        if repeated := [value for value in values if labels.count(value) > 1]:
            raise InputError(f"Category: the descriptors have several rows for {listing(repeated)}")
        table = table.iloc[[labels.index(value) for value in values]].infer_objects().select_dtypes(["number", "bool"])
        table = table.loc[:, table.notna().any().to_numpy()].astype(float)
        if len(infinite := table.columns[np.isinf(table.to_numpy()).any(0)]):
            raise InputError(f"Category: the descriptor {infinite[0]!r} has an infinite value")
        numbers = np.where(table.isna(), table.mean().to_numpy(), table)
    elif isinstance(table, list | tuple | np.ndarray):
        if len(numbers := as_rows(table, "Category: descriptors").numpy()) != len(values):
            raise InputError(f"Category: the descriptors have {len(numbers)} rows, but there are {len(values)} values")
    else:
        raise InputError(f"Category: descriptors must be a DataFrame indexed by value, not a {type(table).__name__}")
    varying = np.ptp(numbers, axis=0) > 1e-12 * np.abs(numbers).max(0)
    if not varying.any():
        raise InputError("Category: the descriptors have no column of numbers that differs between the values")
    return tuple(map(tuple, numbers[:, varying].tolist()))


def coordinates(rows: Rows) -> np.ndarray:
    """`[V, D]`: a few descriptors, spread like columns of the cube; or principal components, spread like indicators."""
    scores = np.array(rows) / np.abs(rows).max(0)
    scores = (scores - scores.mean(0)) / scores.std(0)
    if scores.shape[1] > _FEW_COLUMNS:
        left, sizes, _ = np.linalg.svd(scores, full_matrices=False)
        scores = (left * sizes)[:, sizes > 1e-6 * sizes[0]][:, :_MOST_COMPONENTS]
        scores *= np.sign(scores[np.abs(scores).argmax(0), range(scores.shape[1])])  # the signs are LAPACK's whim
        scores *= math.sqrt((1 - 1 / len(scores)) / scores.var(0).sum()) / CATEGORY_STRETCH
    else:
        scores /= math.sqrt(12)
    # Values with the same descriptors may still differ, so one more column tells them apart.
    ranks = np.array([rows[:position].count(row) for position, row in enumerate(rows)])
    return np.column_stack([scores, ranks / ranks.max() / 2]) if ranks.any() else scores
