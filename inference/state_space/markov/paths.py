"""The loops that find the likeliest path of states, and that draw paths."""

import math
from typing import Any

import numpy as np

from dubio.native.jit import native


@native
def likeliest_path(log_initial: Any, log_entering: Any, scores: Any, origins: Any, path: Any) -> int:
    """Fills `path` `[T]`, from `scores` `[T, S]`. Returns the step that no path can reach, or -1."""
    size = len(log_initial)
    before, best = log_initial.copy(), np.empty(size)
    for t in range(len(scores)):
        leader = 0
        for j in range(size):
            origin, value = j, before[j] if t == 0 else -math.inf
            for i in range(size if t else 0):
                if before[i] + log_entering[j, i] > value:
                    origin, value = i, before[i] + log_entering[j, i]
            origins[t, j], best[j] = origin, value + scores[t, j]
            leader = j if best[j] > best[leader] else leader
        if not math.isfinite(best[leader]):
            return t
        for j in range(size):
            before[j] = best[j] - best[leader]  # so that a long series loses no digits
        path[t] = leader
    for t in range(len(scores) - 1, 0, -1):
        path[t - 1] = origins[t, path[t]]
    return -1


@native
def sample_backwards(log_filtered: Any, log_entering: Any, paths: Any) -> None:
    """Turns the uniform numbers `paths` `[T, n]` into states. Each step's choices are worked out once for all paths."""
    steps, size = log_filtered.shape
    sums, known = np.empty((size, size)), np.full(size, -1)
    for t in range(steps - 1, -1, -1):
        for draw in range(paths.shape[1]):
            j = int(paths[t + 1, draw]) if t + 1 < steps else 0
            if known[j] != t:
                known[j], peak, total = t, -math.inf, 0.0
                for i in range(size):
                    sums[j, i] = log_filtered[t, i] + (log_entering[j, i] if t + 1 < steps else 0.0)
                    peak = max(peak, sums[j, i])
                for i in range(size):
                    total += math.exp(sums[j, i] - peak)
                    sums[j, i] = total
            state, height = 0, paths[t, draw] * sums[j, size - 1]
            while state < size - 1 and sums[j, state] <= height:
                state += 1
            paths[t, draw] = state
