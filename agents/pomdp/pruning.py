"""Drops the alpha vectors that are highest at no belief."""

from typing import Any

import numpy as np

from dubio.native.jit import native_in_place


@native_in_place
def play(margins: Any, table: Any, labels: Any, belief: Any, blend: Any) -> None:
    """The simplex method on the game in which one side picks a state, and the other a row of `margins` `[K, S]`.

    It fills in unnormalised mixtures: `belief` makes the least margin greatest, and `blend` makes the greatest least.
    Margins are within [-1, 1]. `table` is `[S + 1, K + 1]` and `labels` `[K + S]`, as room to work in.
    """
    rivals, states = margins.shape
    for s in range(states + 1):
        for k in range(rivals):
            table[s, k] = margins[k, s] + 2 if s < states else -1.0
        table[s, rivals] = 1.0 if s < states else 0.0
    for label in range(rivals + states):
        labels[label] = label
    for _ in range(20 * (rivals + states)):
        column, row, steepest, tightest = -1, -1, -1e-13, np.inf
        for k in range(rivals):
            if table[states, k] < steepest:
                column, steepest = k, table[states, k]
        for s in range(states if column >= 0 else 0):
            if table[s, column] > 1e-11 and table[s, rivals] < tightest * table[s, column]:
                row, tightest = s, table[s, rivals] / table[s, column]
        if row < 0:
            break
        inverse = 1 / table[row, column]
        table[row, column] = 1.0
        for k in range(rivals + 1):
            table[row, k] *= inverse
        for s in range(states + 1):
            if s != row:
                factor, table[s, column] = table[s, column], 0.0
                for k in range(rivals + 1):
                    table[s, k] -= factor * table[row, k]
        labels[column], labels[rivals + row] = labels[rivals + row], labels[column]
    for k in range(rivals):
        if labels[k] >= rivals and table[states, k] > 0:
            belief[labels[k] - rivals] = table[states, k]
    for s in range(states):
        if labels[rivals + s] < rivals and table[s, rivals] > 0:
            blend[labels[rivals + s]] = table[s, rivals]


def witness(vector: np.ndarray, rivals: np.ndarray, tolerance: float) -> tuple[np.ndarray | None, np.ndarray]:
    """A belief at which `vector` should beat all `rivals`, or None; and a mixture of the rivals.

    None is given only if that mixture is within `tolerance` of `vector` in every state. That is checked here, so
    rounding in the simplex method can keep a useless vector but never lose a useful one.
    """
    margins, (count, size) = vector - rivals, rivals.shape
    belief, blend, scale = np.zeros(size), np.zeros(count), np.abs(margins).max() or 1.0
    play(margins / scale, np.empty((size + 1, count + 1)), np.empty(count + size, np.int64), belief, blend)
    mixture = blend @ rivals / blend.sum()
    return None if (vector - mixture).max() <= tolerance else belief, mixture


def useful(vectors: np.ndarray, tolerance: float) -> np.ndarray:
    """The positions of the rows to keep, so that their maximum falls by at most `tolerance` (Lark's filter)."""
    # In descending order of their entries, the first of several that tie at a belief is the one to keep.
    waiting = np.lexsort(-vectors.T[::-1])
    kept, ceiling = [waiting[0]], vectors[waiting[0]]
    rest = vectors[waiting]
    while (above := (rest > ceiling + tolerance).any(1)).any():
        waiting, rest = waiting[above], rest[above]
        belief, ceiling = witness(rest[len(rest) // 2], vectors[kept], tolerance)
        best = len(rest) // 2 if belief is None else int((rest @ belief).argmax())
        if belief is not None:
            kept.append(waiting[best])
            ceiling = rest[best]
        waiting, rest = np.delete(waiting, best), np.delete(rest, best, 0)
    return np.sort(kept)
