"""Penalties and wild results: those that lie so far beyond the rest as to hide the differences among them.

These are only suspects, which the evidence then judges. `y` is `[N]`, and `points` `[N, D]` are the runs in the cube.
"""

from collections.abc import Callable

import torch
from torch import Tensor

_GAP = 3  # ranges of the other results, between those and a wild one
_INCREDIBLE = 10  # likewise, for a good result that no run beside it contradicts
_SUSPECT = 2  # likewise, for a value that is kept, but worth a second look
_FEWEST = 4  # other results
_LEAST_SHARE = 0.3  # of the space, which the other runs must stand for
_BESIDE = 0.02  # of the cube's diagonal


def far_below(y: Tensor, points: Tensor, sample: Callable[[], Tensor]) -> Tensor:
    """Which results lie below a gap that dwarfs the range of those above it.

    Runs that converge on a peak leave such a gap too, but they are nearest to little of a `sample` of the space.
    """
    ordered = y.sort().values
    ranges = ordered[-1] - ordered[1:]
    gaps = ((ordered.diff() > _GAP * ranges) & (ranges > 0))[: max(len(y) - _FEWEST, 0)]
    for last in gaps.nonzero()[:, 0].flip(0).tolist():
        below, penalty = y <= ordered[last], last > 0 and ordered[0] == ordered[last]
        if penalty or (~below)[torch.cdist(sample(), points).argmin(1)].double().mean() >= _LEAST_SHARE:
            return below
    return torch.zeros_like(y, dtype=torch.bool)


def lone_maximum(values: Tensor) -> int | None:
    """The row of a greatest value that may be a slip, as far as the values alone can tell."""
    if len(values) < 2 * _FEWEST or len(values.unique()) < _FEWEST:
        return None
    ordered, rows = values.sort()
    return int(rows[-1]) if ordered[-1] - ordered[-2] > _SUSPECT * (ordered[-2] - ordered[0]) else None


def lone_peak(y: Tensor, points: Tensor, sample: Callable[[], Tensor]) -> tuple[int, bool] | None:
    """The row of a best result that may be a slip, and whether a run beside it contradicts it."""
    if len(y) < 2 * _FEWEST:
        return None
    others = torch.arange(len(y)) != (row := int(y.argmax()))
    low, high = y[others][~far_below(y[others], points[others], sample)].aminmax()
    contradicted = bool(((points[others] - points[row]).square().mean(1) < _BESIDE**2).any())
    return (row, contradicted) if y[row] - high > (_GAP if contradicted else _INCREDIBLE) * (high - low) > 0 else None
