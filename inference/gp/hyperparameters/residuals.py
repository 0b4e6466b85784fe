"""Looks for signal that a fit took for noise: residuals that are alike in neighbouring rows.

The residuals are `K^-1 (y - mean)`, each a multiple of a row's leave-one-out error. Under the model their covariance
is `K^-1`, so those of neighbours are unrelated or opposed, and a one-sided test like Durbin and Watson's (1950) errs on
the safe side.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

_FALSE_ALARMS = 0.01  # about, over all the sets of columns
_FEWEST_ROWS, _FEWEST_FOR_PAIRS = 12, 40
_MOST_PAIRED, _MOST_JOINT = 24, 6  # columns; in more, no rows are near one another in all
_RUN = 12  # rows

# Sets of columns [S, C], and the two ends [S, P] of pairs of rows that are near in each.
_Neighbours = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]


class MissedSignal(NamedTuple):
    """Rows that are neighbours in `columns`, typically `gaps` apart in each, have residuals with this `correlation`."""

    columns: tuple[int, ...]
    gaps: np.ndarray
    correlation: float
    excess: float  # standard errors beyond the level of significance


def missed_signal(x: np.ndarray, residuals: np.ndarray) -> MissedSignal | None:
    """The clearest significant correlation of `residuals` `[N]`: along a column of `x` `[N, D]`, in two, or in all."""
    # Repeats of one point say nothing of a scale, and would count their neighbours again.
    keys = np.ascontiguousarray(x).view(f"V{x.itemsize * x.shape[1]}")[:, 0]
    _, first, group, repeats = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    order = first.argsort()
    x, residuals = x[first[order]], (np.bincount(group, residuals) / repeats)[order]
    if len(x) < _FEWEST_ROWS:
        return None
    residuals = residuals - np.median(residuals)
    if not (reach := np.sort(np.abs(residuals))[int(0.9 * len(x))]) > 0:
        return None
    values = (residuals / reach).clip(-1.5, 1.5)  # so that outliers do not drown the rest
    values -= values.mean()  # or skewed noise would seem correlated
    transposed = np.ascontiguousarray(x.T)
    found = _clearest(x, values, _neighbours(transposed), _FALSE_ALARMS)
    # A sum over runs has a heavier tail than the normal one that judges it.
    return found or _clearest(x, values, _runs(transposed), _FALSE_ALARMS / 20)


def _clearest(x: np.ndarray, values: np.ndarray, neighbours: _Neighbours, level: float) -> MissedSignal | None:
    from scipy.special import ndtri

    best, count = (0.0, (), np.zeros(0, int), np.zeros(0, int)), 0
    for columns, a, b in neighbours:
        apart = (x[a[..., None], columns[:, None]] != x[b[..., None], columns[:, None]]).any(-1)
        products = values[a] * values[b] * apart
        scores = products.sum(1) / np.sqrt(np.square(products).sum(1)).clip(1e-300)
        count, top = count + len(scores), scores.argmax()
        if scores[top] > best[0]:
            best = scores[top], tuple(columns[top].tolist()), a[top, apart[top]], b[top, apart[top]]
    score, chosen, a, b = best
    if not count or (excess := score + ndtri(level / count)) <= 0:
        return None
    gaps = [np.median(own[own > 0]) if own.any() else math.inf for own in np.abs(x[a] - x[b]).T[list(chosen)]]
    correlation = values[a] @ values[b] / math.sqrt((values[a] @ values[a]) * (values[b] @ values[b]))
    return MissedSignal(chosen, np.array(gaps), float(correlation), float(excess))


def _runs(x: np.ndarray) -> _Neighbours:
    """Each row with the next several along a column, which shows a faint signal that lasts for as many."""
    if (rows := x.shape[1]) >= 10 * _RUN:
        first = np.arange(rows - _RUN).repeat(_RUN)
        second = first + np.tile(np.arange(1, _RUN + 1), rows - _RUN)
        for column, order in enumerate(x.argsort(axis=1, kind="stable")):
            yield np.array([[column]]), order[None, first], order[None, second]


def _neighbours(x: np.ndarray) -> _Neighbours:
    """Rows of `x` `[D, N]` that are next to each other.

    Nearness is by rank, which neither a far row nor a gap between clusters distorts.
    """
    from scipy.spatial import KDTree

    (inputs, rows), order = x.shape, x.argsort(axis=1, kind="stable")
    yield np.arange(inputs)[:, None], order[:, :-1], order[:, 1:]
    if rows < _FEWEST_FOR_PAIRS or not 2 <= inputs <= _MOST_PAIRED:
        return
    # Equal values share a rank.
    ranks = np.array([own[at].searchsorted(own) for own, at in zip(x, order, strict=True)]) / rows
    pairs = np.array(list(combinations(range(inputs), 2)))
    # A path that snakes up and down strips of the plane, of the width that makes it shortest (Few, 1955).
    strips = np.floor(ranks * math.sqrt(rows / 3))[pairs[:, 0]]
    order = (strips + np.abs(strips % 2 - ranks[pairs[:, 1]])).argsort(axis=1, kind="stable")
    yield pairs, order[:, :-1], order[:, 1:]
    if 2 < inputs <= _MOST_JOINT:
        ends = np.sort(KDTree(ranks.T).query(ranks.T, 2)[1])
        yield np.arange(inputs)[None], *np.divmod(np.unique(ends @ [rows, 1])[None], rows)
