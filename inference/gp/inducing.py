"""Chooses points that stand for the data: random distinct rows, or the centres of clusters."""

import warnings

import numpy as np
import torch
from torch import Tensor

from dubio.core.randomness import numpy_stream
from dubio.core.scaling import Units

_ROWS_PER_CENTRE = 40


def _candidates(x: Tensor, count: int, rng: np.random.Generator) -> np.ndarray:
    """The positions of distinct rows in a random order: enough to choose `count` from, or all that there are."""
    order, size = rng.permutation(len(x)), _ROWS_PER_CENTRE * count
    while True:
        first = np.sort(np.unique(x.numpy()[order[:size]], axis=0, return_index=True)[1])
        if len(first) >= count or size >= len(x):
            return order[first]
        size *= 8


def place_inducing(x: Tensor, count: int, clustered: bool, seed: int, lengths: Tensor | None = None) -> Tensor:
    """At most `count` distinct points. Distances are in `lengths`, by default the columns' sds."""
    from scipy.cluster.vq import kmeans2

    rng = numpy_stream(seed, "placing")
    pool = x[_candidates(x, count, rng)]
    if len(pool) <= count or not clustered:
        return pool[:count]
    units = Units.robust(pool)
    units = units if lengths is None else Units(units.shift, lengths)
    points = units.to_model(pool).numpy()
    with warnings.catch_warnings(action="ignore"):  # a cluster that empties keeps its last centre, which is harmless
        centres, _ = kmeans2(points, _kmeans_plus_plus(points, count, rng), 8, minit="matrix")
    return units.to_user(torch.from_numpy(centres))


def _kmeans_plus_plus(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The seeding of k-means++ (Arthur and Vassilvitskii, 2007). SciPy's takes time quadratic in the count."""
    columns, chosen, gaps = points.T.copy(), [0], np.full(len(points), np.inf)
    while len(chosen) < count:
        gaps = np.minimum(gaps, np.square(columns - columns[:, chosen[-1], None]).sum(0))
        chosen.append(min(int(np.searchsorted(np.cumsum(gaps), rng.random() * gaps.sum(), "right")), len(gaps) - 1))
    return points[chosen]


def one_per_cluster(x: Tensor, count: int, seed: int) -> Tensor:
    """The positions of the rows nearest to the centres of `count` clusters."""
    from scipy.cluster.vq import vq

    units = Units.robust(x)
    nearest, _ = vq(units.to_model(place_inducing(x, count, True, seed)).numpy(), units.to_model(x).numpy())
    return torch.from_numpy(np.unique(nearest)).long()
