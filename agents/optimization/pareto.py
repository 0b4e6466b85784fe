"""Pareto fronts. Every objective is maximised."""

import math
from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

_RAYS_PER_OBJECTIVE = 16
_MARGIN = 0.3  # of the front's extent: how far beyond its worst values volume still counts, so that its ends grow


def undominated(gains: Tensor) -> Tensor:
    """Which rows of `[N, M]` no other row beats in one objective while matching it in the rest."""
    beaten = [((gains >= row).all(2) & (gains > row).any(2)).any(1) for row in gains[:, None].split(256)]
    return ~torch.cat(beaten)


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
