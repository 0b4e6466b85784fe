"""Values and a policy on a grid."""

import math
from typing import Any

import numpy as np

from dubio.core.errors import InputError
from dubio.core.settings import Count, checked
from dubio.models.mdp.table import Table

_ARROWS_ACROSS = 40
_NUMBERS_ACROSS = 12


def draw(table: Table, start: np.ndarray | None, values: np.ndarray, probs: Any, shape: Any, axes: Any) -> Any:
    """`table` includes the moves that end an episode, and `probs` is a policy `[S, A]` or None."""
    if shape is None:
        raise InputError("pass shape=(rows, columns), the grid that the states fill row by row")
    if math.prod(shape := checked(shape, tuple[Count, Count], "shape")) != len(values):
        raise InputError(f"a grid of shape {shape} has {math.prod(shape)} cells, but there are {len(values)} states")
    directions, idle, unused = _layout(table, start, shape[1])
    grid = np.ma.masked_array(values, unused).reshape(shape)
    if axes is None:
        import matplotlib.pyplot as plt

        axes = plt.subplots(layout="constrained")[1]
    image = axes.imshow(grid, cmap="viridis", interpolation="nearest")
    axes.figure.colorbar(image, ax=axes, label="value", shrink=min(1, max(0.4, shape[0] / shape[1])))
    axes.set(xticks=[], yticks=[], facecolor="0.8")
    rows, columns = np.divmod(np.arange(len(values)), shape[1])
    inks = np.where(image.norm(grid).filled(1).ravel() > 0.6, "black", "white")
    numbered, digits = max(shape) <= _NUMBERS_ACROSS, 2 if abs(grid).max() < 1 else 3
    for state in np.flatnonzero(~unused) if numbered else ():
        text, size = f"{grid.flat[state]:.{digits}g}", min(9, 54 / max(shape))
        axes.text(columns[state], rows[state] + 0.33, text, color=inks[state], ha="center", va="center", size=size)
    if probs is not None:
        stride = math.ceil(max(shape) / _ARROWS_ACROSS)
        at, actions = np.nonzero(probs * (~idle & (rows % stride == 0) & (columns % stride == 0))[:, None])
        down, right = directions[actions].T * probs[at, actions] * stride * (0.45 if numbered else 0.7)
        style = {"angles": "xy", "scale_units": "xy", "units": "xy", "scale": 1, "width": 0.06 * stride}
        pivot = "middle" if probs.max(1).min() == 1 else "tail"
        axes.quiver(columns[at], rows[at] - 0.1 * numbered, right, down, color=inks[at], pivot=pivot, **style)
    return axes


def _layout(table: Table, start: np.ndarray | None, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each action's usual direction `[A, 2]`; the states where nothing is chosen; and those that are never entered."""
    (_, targets, probs, _), (states, choices) = table, table.rewards.shape
    sources, actions = np.divmod(table.rows(), choices)
    moves = np.subtract(np.divmod(targets.astype(np.int64), width), np.divmod(sources, width))
    near = probs * (abs(moves).max(0) <= 2)  # a fall back to the start is no direction
    directions = np.stack([np.bincount(actions, near * move, choices) for move in moves], 1)
    directions[abs(directions) < 0.4 * abs(directions).max(1, keepdims=True)] = 0  # walls skew the mean a little
    directions = directions / np.maximum(np.hypot(*directions.T), 1e-300)[:, None]
    leaving = (probs > 0) & (targets != sources)
    entered, left = (np.bincount(ends[leaving], minlength=states) > 0 for ends in (targets, sources))
    unused = ~entered & (~left if start is None else start == 0) & entered.any()
    return directions, ~left | unused, unused & ~left
