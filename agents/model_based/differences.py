"""Derivatives by central differences, each from one call on a batch. They serve any model and any given function."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

Batched = Callable[[np.ndarray], np.ndarray]
_FEW = 10  # inputs, beyond which curvature is taken to be diagonal
_SMOOTH, _SHARP = (0.1,), (0.4, 0.05, 0.006, 0.0008)  # steps, in each input's scale


def jacobians(function: Batched, x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`[H, L, I]`, of a function from `[N, I]` to `[N, L]`, at `x` `[H, I]`. It is zero where the step is."""
    moving = np.flatnonzero(steps)
    nudges = np.diag(steps)[moving]
    values = function((x[:, None] + np.vstack([nudges, -nudges])).reshape(-1, x.shape[1]))
    values = values.reshape(len(x), 2, len(moving), values.shape[1])
    found = np.zeros((len(x), values.shape[3], x.shape[1]))
    found[..., moving] = (values[:, 0] - values[:, 1]).swapaxes(1, 2) / (2 * steps[moving])
    return found


def cost_expansion(reward: Batched, z: np.ndarray, scales: np.ndarray, *, sharp: bool) -> tuple[np.ndarray, np.ndarray]:
    """The gradient `[H, Z]` and a convex curvature `[H, Z, Z]` of minus the `reward`, in the inputs that have `scales`.

    A `sharp` reward, such as an absolute error, has no curvature but at its peak. The mean over steps of many lengths
    then grows as the peak comes near, much as the weights of IRLS do, and is still exact for a parabola.
    """
    moving, lengths = np.flatnonzero(scales), np.array(_SHARP if sharp else _SMOOTH)
    count, axes = len(moving), np.diag(scales)[moving]
    first, second = np.array(list(combinations(range(count if count <= _FEW else 0), 2)), int).reshape(-1, 2).T
    directions = np.vstack([axes, axes[first] + axes[second]])
    nudges = (np.r_[lengths, -lengths][:, None, None] * directions).reshape(-1, z.shape[1])
    costs = -reward((z[:, None] + np.vstack([0 * scales, nudges])).reshape(-1, z.shape[1])).reshape(len(z), -1)
    ahead, behind = (costs[:, 1:] - costs[:, :1]).reshape(len(z), 2, len(lengths), -1).swapaxes(0, 1)
    bends, local = np.nan_to_num(((ahead + behind) / lengths[:, None] ** 2).mean(1)), np.zeros((len(z), count, count))
    local[:, range(count), range(count)] = bends[:, :count]
    local[:, first, second] = local[:, second, first] = (bends[:, count:] - bends[:, first] - bends[:, second]) / 2
    values, vectors = np.linalg.eigh(local)
    back = np.eye(z.shape[1])[moving] / scales[moving, None]
    vectors = back.T @ vectors
    return (ahead - behind)[:, -1, :count] / (2 * lengths[-1]) @ back, vectors * np.abs(values)[
        :, None
    ] @ vectors.swapaxes(1, 2)
