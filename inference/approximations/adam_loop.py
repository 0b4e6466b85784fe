"""Adam on a noisy objective, which maps `[parameters, each plate's rows, key]` to `[value, gradient]`."""

from typing import Any

import numpy as np

from dubio.compiler.noise import FIRST_KEY, KEYS
from dubio.native.adam import BETA2, EPSILON, adam_step
from dubio.native.jit import call, copy, dot, inner, is_set, native

_RAMP = 20  # steps; until its moments are known, Adam would move every coordinate by the whole rate


@inner
def _next_rows(plates: Any, order: Any, rng: Any, rows: Any) -> None:
    """Without replacement until a plate's rows run out, by a Fisher-Yates shuffle. A plate is size, batch, place."""
    first = filled = 0
    for plate in plates:
        size, batch = plate[0], plate[1]
        place = plate[2] if plate[2] + batch <= size else 0
        for i in range(place, place + batch):
            j = first + i + int(rng.random() * (size - i))
            order[first + i], order[j] = order[j], order[first + i]
            rows[filled + i - place] = order[first + i]
        plate[2], first, filled = place + batch, first + size, filled + batch


@native
def adam_steps(
    objective: Any, rows: Any, frame: Any, state: Any, rates: Any, done: int, steps: int, rng: Any, stop: Any
) -> tuple[Any, float, int]:
    """Ascend from the point and the moments in `state` `[3, P]`, in place, after `done` steps with those moments.

    The parameters are `origin + root @ point`, or the point itself if the `frame` is empty. Returns the sums of the
    points and of the gradients `[2, P]`, that of the values, and how many steps were skipped as not finite.
    """
    (plates, order), (origin, root), point, size = rows, frame, state[0], state.shape[1]
    inputs, results = np.empty(size + plates[:, 1].sum() + 1), np.empty(size + 1)
    sums, slope, move, total, failures = np.zeros((2, size)), np.empty(size), np.empty(size), 0.0, 0
    for step in range(done + 1, done + steps + 1):
        if is_set(stop):
            break
        copy(point, inputs)
        for i in range(len(origin)):
            inputs[i] = origin[i] + dot(root[i], point)
        _next_rows(plates, order, rng, inputs[size:])
        inputs[-1] = FIRST_KEY + np.floor(rng.random() * KEYS)
        call(objective, inputs, results)
        if not abs(results[0]) + dot(results[1:], results[1:]) < np.inf:
            failures += 1
            continue
        total += results[0]
        for i in range(size):
            slope[i], move[i] = 0.0 if len(origin) else results[i + 1], 0.0
        for i in range(len(origin)):
            for j in range(size):
                slope[j] += root[i, j] * results[i + 1]
        for i in range(size):
            sums[0, i] += point[i]
            sums[1, i] += slope[i]
            # Whitened, a gradient below 1 is small, and Adam's epsilon should turn its step into a damped Newton step.
            slope[i] *= -EPSILON if len(origin) else -1.0
        adam_step(move, slope, state[1], state[2], min(1.0, step / _RAMP), step, BETA2)
        for i in range(size):
            point[i] += rates[i] * move[i]
    return sums, total, failures
