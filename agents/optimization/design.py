"""Settings that need no model: the space-filling start, and random picks."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dubio.agents.optimization.spaces import Setting, Space
from dubio.core.errors import SpaceExhausted
from dubio.core.randomness import derive, torch_stream


def space_filling(
    space: Space, n: int, taken: Sequence[Setting], skip: int, preferred: Callable[[Tensor], Tensor] | None, seed: int
) -> list[Setting]:
    """The next `n` new settings of a Sobol sequence, after its first `skip`. A listed space gives its nearest."""
    design = space._spread(skip + 4 * n + 256, seed)[skip:]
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


def at_random(space: Space, taken: Sequence[Setting], seed: int) -> Setting:
    if space._listed is None:
        return space_filling(space, 1, taken, 0, None, derive(seed, "random"))[0]
    offered = space._untried(taken)
    return space._listed[offered[torch.randint(len(offered), (), generator=torch_stream(seed, "random"))]]
