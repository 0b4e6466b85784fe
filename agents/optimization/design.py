"""Settings that need no model: the space-filling start, and random picks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dubio.agents.optimization.factors import Category
from dubio.agents.optimization.spaces import Pool, Setting, Space
from dubio.core.errors import SpaceExhausted
from dubio.core.randomness import derive, torch_stream

_CANDIDATES = 4


def usual_size(space: Space) -> int:
    """Categories get more runs: one that was unlucky in its only few is otherwise never tried again."""
    alternatives = len(space._owners) - len(space.factors)
    return min(2 * len(space.factors) + 2, 10) + min(2 * alternatives, 6)


def space_filling(
    space: Space, n: int, taken: Sequence[Setting], skip: int, preferred: Callable[[Tensor], Tensor] | None, seed: int
) -> list[Setting]:
    """The next `n` new settings of a Sobol sequence, after its first `skip`. A small grid gives its nearest."""
    if isinstance(space, Pool):
        return _from_pool(space, n, taken, preferred, seed)
    design = space._sobol(skip + 4 * n + 256, seed)[skip:]
    if preferred is not None:
        design = [design[i] for i in (~preferred(space._points(design))).byte().argsort(stable=True).tolist()]
    if space._listed is None:
        known = set(taken)
        if len(new := [setting for setting in dict.fromkeys(design) if setting not in known]) < n:
            raise SpaceExhausted(f"only {len(new)} untried settings that obey the constraints were found")
        return new[:n]
    offered, chosen = space._untried(taken), []
    points, used = space._listed_points[offered], torch.zeros(len(offered), dtype=torch.bool)
    for target in space._points(design[:n]):
        position = (points - target).square().sum(1).masked_fill(used, torch.inf).argmin()
        used[position] = True
        chosen.append(space._listed[offered[position]])
    return chosen


def _from_pool(
    pool: Any, n: int, taken: Sequence[Setting], preferred: Callable[[Tensor], Tensor] | None, seed: int
) -> list[Setting]:
    """Mitchell's (1991) best candidate: of a few random rows, the farthest from the runs so far.

    A pool may fill only a sliver of its box, and is often densest where its maker expects the most. Rows whose
    categories have had the fewest runs come first, so that each value gets its turn.
    """
    offered, runs, chosen = pool._untried(taken), pool._points(taken), []
    indicators = torch.tensor([isinstance(factor, Category) for factor in pool._owners])
    for _ in range(n):
        rows = offered[torch.randperm(len(offered), generator=torch_stream(seed, len(runs)))[: 16 * _CANDIDATES]]
        if preferred is not None and (good := preferred(pool._listed_points[rows])).any():
            rows = rows[good]
        rows = rows[(pool._listed_points[rows] @ (indicators * runs.sum(0))).argsort(stable=True)]
        points = pool._listed_points[rows[:_CANDIDATES]]
        best = int(torch.cdist(points, runs).amin(1).argmax()) if len(runs) else 0
        offered, runs = offered[offered != rows[best]], torch.cat([runs, points[best, None]])
        chosen.append(pool._listed[rows[best]])
    return chosen


def at_random(space: Space, taken: Sequence[Setting], seed: int) -> Setting:
    if space._listed is None:
        return space_filling(space, 1, taken, 0, None, derive(seed, "random"))[0]
    offered = space._untried(taken)
    return space._listed[offered[torch.randint(len(offered), (), generator=torch_stream(seed, "random"))]]
