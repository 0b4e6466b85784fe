"""The boundary for users' arrays: anything numeric in, checked float64 tensors out."""

import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted, listing, warn


def is_table(values: Any) -> bool:
    # Whoever holds a DataFrame has imported pandas; the others need not wait for it.
    return "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].DataFrame)


def is_series(values: Any) -> bool:
    return "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Series)


def column_names(values: Any) -> tuple[str, ...] | None:
    """A DataFrame's column names, or None for anything else."""
    if not is_table(values):
        return None
    names = tuple(str(column) for column in values.columns)
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"the table has more than one column named {listing(repeated)}; rename them")
    return names


def loosely(name: str) -> str:
    """What is left of a name without its letter case and the ways of separating words."""
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFKC", name).casefold())


def find_column(name: str, names: Sequence[str]) -> int | None:
    """The position of `name`, or else of the one name that differs from it only in case or spacing."""
    if name in names:
        return names.index(name)
    close = [position for position, other in enumerate(names) if loosely(other) == loosely(name)]
    if len(close) > 1:
        raise InputError(f"{name!r} could be any of the columns {listing([repr(names[at]) for at in close])}")
    return close[0] if close else None


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that is found. Where both "T" and "t" are wanted, case counts."""
    exact = {name: position for position, name in enumerate(names)}
    if all(name in exact for name in wanted):
        return {name: exact[name] for name in wanted}
    alike = Counter(map(loosely, set(wanted)))
    found = {name: find_column(name, names) if alike[loosely(name)] == 1 else exact.get(name) for name in wanted}
    return {name: position for name, position in found.items() if position is not None}


def as_tensor(values: Any, name: str, *, differentiable: bool = False) -> Tensor:
    """A float64 copy on the CPU. With `differentiable`, a tensor keeps its place in the autograd graph."""
    if isinstance(values, Tensor) and not values.is_complex():
        source = values if differentiable else values.detach()
        return source.to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)
    if is_table(values) and values.shape[1]:
        return torch.stack([as_tensor(column, f"column {label!r} of {name}") for label, column in values.items()], 1)
    if is_series(values) and values.dtype.kind in "biufO":
        values = values.to_numpy(dtype=None if isinstance(values.dtype, np.dtype) else object, na_value=np.nan)
    try:
        array = np.ma.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"its type is {array.dtype}")
        return torch.from_numpy(np.array(np.ma.filled(array.astype(np.float64), np.nan), order="C"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of real numbers: {error}") from None


def require_finite(values: Tensor, name: str, *, blanks_allowed: bool = False, advice: str = "") -> None:
    """Raise an error that names the rows, counted from 0, that hold NaN or infinity."""
    if bool(values.isfinite().all()):
        return
    faults = {"infinite value": values.isinf()}
    if not blanks_allowed:
        faults = {"missing value": values.isnan(), **faults}
    for fault, found in faults.items():
        if count := int(found.sum()):
            rows = torch.atleast_1d(found).nonzero()[:, 0].unique().tolist()
            place = f"{'row' if len(rows) == 1 else 'rows'} {listing(rows)}"
            raise InputError(f"{name} has {counted(count, fault)} ({place}); drop or fill them{advice}")


def as_rows(values: Any, name: str, *, differentiable: bool = False, blanks_allowed: bool = False) -> Tensor:
    """A finite `[N, D]` matrix. A flat array is one column."""
    rows = as_tensor(values, name, differentiable=differentiable)
    if rows.ndim > 2:
        raise InputError(f"{name} must be flat or [rows, columns], but its shape is {tuple(rows.shape)}")
    rows = rows if rows.ndim == 2 else rows.reshape(-1, 1)
    require_finite(rows, name, blanks_allowed=blanks_allowed)
    return rows


def require_paired(x: Tensor, y: Tensor) -> None:
    if len(x) != len(y):
        raise InputError(f"x has {counted(len(x), 'row')} but y has {len(y)}; they must be equally long")
    if len(x) == 0:
        raise InputError("x and y have no rows")


def index_of(values: Any) -> Any:
    """The row labels of a DataFrame or Series, or an index itself. None for anything else."""
    if is_table(values) or is_series(values):
        return values.index
    return values if "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Index) else None


def warn_if_shuffled(x: Any, y: Any, names: str = "x and y") -> None:
    """Each is an input of the user's, or the index that was kept of one."""
    first, second = index_of(x), index_of(y)
    if first is None or second is None or first.nlevels != second.nlevels:
        return
    if not first.equals(second) and first.isin(second).all():
        warn(f"{names} have the same index in different orders, but their rows are paired by position", UserWarning)


def warn_if_noise_shuffled(x: Any, y: Any, noise_variance: Any) -> None:
    name, rows = ("y", y) if index_of(x) is None else ("x", x)
    warn_if_shuffled(rows, noise_variance, f"{name} and noise_variance")


def as_targets(values: Any, *, blanks_allowed: bool = False) -> Tensor:
    """Targets as `[N]` or `[N, L]`, as they were given."""
    y = torch.atleast_1d(as_tensor(values, "y"))
    if y.ndim > 2 or 0 in y.shape[1:]:
        raise InputError(f"y must be flat or [rows, targets], but its shape is {tuple(y.shape)}")
    advice = "" if blanks_allowed else ', or fit with missing="drop" to leave out blank targets'
    require_finite(y, "y", blanks_allowed=blanks_allowed, advice=advice)
    return y


def by_name(values: Any, names: tuple[str, ...] | None, name: str) -> Any:
    """A DataFrame's columns in the order of `names`. Without names on both sides, position decides."""
    present = column_names(values)
    if names is None or present is None:
        return values
    positions = find_columns(names, present)
    if absent := [repr(column) for column in names if column not in positions]:
        raise InputError(f"{name} lacks the columns {listing(absent)} that the model was fitted on")
    return values.iloc[:, [positions[column] for column in names]]


def by_label(values: Any, labels: Sequence[Any] | None) -> Any:
    """A Series, or a square table, in the order of `labels`. Unless it has just those labels, position decides."""
    order = [] if labels is None else list(labels)
    if (is_series(values) or is_table(values)) and all(
        len(axis) == len(set(order)) and set(axis) == set(order) for axis in values.axes
    ):
        return values.loc[order] if is_series(values) else values.loc[order, order]
    return values
