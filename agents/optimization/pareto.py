"""Pareto fronts. Every objective is maximised."""

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
import torch
from torch import Tensor

_RAYS_PER_OBJECTIVE = 16
_MARGIN = 0.3  # of the front's extent: how far beyond its worst values volume still counts, so that its ends grow


def undominated(gains: Tensor) -> Tensor:
    """Which rows of `[N, M]` no other row beats in one objective while matching it in the rest."""
    beaten = [((gains >= row).all(2) & (gains > row).any(2)).any(1) for row in gains[:, None].split(256)]
    return ~torch.cat(beaten)


def undominated_boxes(front: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Disjoint boxes that fill what `front` `[K, M]` leaves undominated, above a reference point behind it.

    It gives sorted levels `[K + 2, M]`, from the reference to infinity, and the corners `[B, M]` as rows of those.
    """
    count, worst = front.shape[1], front.min(0)
    reference = worst - _MARGIN * np.maximum(front.max(0) - worst, 1)
    ranks = front.argsort(0).argsort(0) + 1
    boxes = [([0] * count, [len(front) + 1] * count)]
    finished: list[tuple[list[int], list[int]]] = []  # behind the sweep along the first objective
    for point in sorted(ranks.tolist(), reverse=True):
        before, boxes = boxes, []
        for lower, upper in before:
            if any(map(operator.ge, lower, point)):
                boxes.append((lower, upper))
                continue
            for m in range(count):
                if point[m] < upper[m]:
                    (boxes if m else finished).append(([*lower[:m], point[m], *lower[m + 1 :]], upper.copy()))
                    upper[m] = point[m]
    corners = np.array(finished + boxes)
    return np.vstack([reference, np.sort(front, 0), np.full(count, np.inf)]), corners[:, 0], corners[:, 1]


def hypervolume_gain(front: Tensor, seed: int) -> Callable[[Tensor], Tensor]:
    """From standardised values `[..., M]` to the volume that they would add to what `front` `[K, M]` dominates.

    It is the hypervolume scalarisation of Golovin and Zhang (2020), averaged over fixed rays from a reference point.
    So any number of objectives is affordable, and no C++ is compiled, as it is for BoTorch's log hypervolume. Unlike
    theirs, it is relative to the front's own box, and goes on falling behind the front, which leaves a gradient.
    """
    (worst, best), count = front.aminmax(dim=0), front.shape[1]
    span = (best - worst).clamp_min(1)
    sobol = torch.quasirandom.SobolEngine(count, scramble=True, seed=seed)
    quantiles = sobol.draw(_RAYS_PER_OBJECTIVE * count, dtype=torch.float64)
    rays = torch.special.ndtri(0.5 + quantiles.clamp(1e-6, 1 - 1e-6) / 2)
    rays = rays / rays.norm(dim=1, keepdim=True)
    # The volume of one orthant of the unit ball.
    orthant = math.pi ** (count / 2) / math.gamma(count / 2 + 1) / 2**count

    def reach(values: Tensor) -> Tensor:
        """How far the box below each point extends along each ray: `[..., rays]`."""
        position = (values - worst) / span + _MARGIN
        return reduce(torch.minimum, (position[..., m, None] / rays[:, m] for m in range(count)))

    reached = reach(front).amax(0)

    def gain(values: Tensor) -> Tensor:
        beyond = reach(values) - reached
        added = ((reached + beyond.clamp_min(0)) ** count - reached**count).mean(-1)
        return orthant * added + beyond.amax(-1).clamp_max(0) / len(rays)

    return gain
