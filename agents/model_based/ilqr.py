"""The native loops of iterative LQR (Li and Todorov, 2004), with bounds on actions as in Tassa et al. (2014).

Its state is a row of I numbers (see `history`), with the action in it. All but the D first of the next row are copies,
so a step backwards costs I² D, not I³.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dubio.native.jit import add_multiple, copy, dot, inner, native_in_place

_SWEEPS = 25  # of coordinate descent, on the few actions of one step


class Course(NamedTuple):
    """N plans of H steps, for S particles to follow under feedback. All arrays are contiguous."""

    plans: np.ndarray  # [H, N, A]
    rows: np.ndarray  # [H or more, I]: where the feedback is zero
    gains: np.ndarray  # [H, A, I]
    bounds: np.ndarray  # [2, A]
    rates: np.ndarray  # [H, A]
    shocks: np.ndarray  # [H, S, N or 1, D]
    box: np.ndarray  # [3, D]


def follow(step: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], course: Course, x: np.ndarray) -> None:
    """Fill in the rows `x` `[H + 1, S, N, I]` from their first. `step` gives the changes and their noise's sds."""
    size = course.box.shape[1]
    for t, plans in enumerate(course.plans):
        steer(x[t], plans, course.rows[t], course.gains[t], course.bounds, course.rates[t], size)
        advance(x[t], *step(x[t]), course.shocks[t], course.box, size + plans.shape[1], x[t + 1])


@native_in_place
def advance(now: Any, changes: Any, sds: Any, shocks: Any, box: Any, width: int, following: Any) -> None:
    """From rows `[S, N, I]` to the next, but for their actions. `box` `[3, D]`: the bounds, and a disturbance."""
    for s in range(now.shape[0]):
        for n in range(now.shape[1]):
            for d in range(box.shape[1]):
                state = now[s, n, d] + changes[s, n, d] + sds[s, n, d] * shocks[s, n % shocks.shape[1], d] + box[2, d]
                following[s, n, d] = min(max(state, box[0, d]), box[1, d]) if state == state else state
            for i in range(width, now.shape[2]):
                following[s, n, i] = now[s, n, i - width]


@native_in_place
def steer(rows: Any, plans: Any, reference: Any, gains: Any, bounds: Any, rates: Any, size: int) -> None:
    """Write into `rows` `[S, N, I]` the actions `plans` `[N, A]`, with feedback `[A, I]` on leaving the `reference`."""
    width = size + len(gains)
    for s in range(rows.shape[0]):
        for n in range(rows.shape[1]):
            row = rows[s, n]
            for a in range(len(gains)):
                action, last = plans[n, a], row[width + size + a]
                for i in range(len(row)):
                    action += gains[a, i] * (row[i] - reference[i])
                action = min(max(action, last - rates[a]), last + rates[a])
                row[size + a] = min(max(action, bounds[0, a]), bounds[1, a])


@inner
def _control_law(model: Any, row: Any, bounds: Any, rates: Any, size: int, step: Any, gains: Any, system: Any) -> None:
    """The best step within the bounds, and its feedback. An action that is held by its rate follows the last one."""
    count, inputs = gains.shape
    for sweep in range(_SWEEPS if count > 1 else 1):
        for a in range(count):
            u, last = size + a, row[2 * size + count + a]
            wanted = step[a] - (model[u, inputs] + dot(model[u, size : size + count], step)) / model[u, u]
            paced = min(max(wanted, last - rates[a] - row[u]), last + rates[a] - row[u])
            step[a] = min(max(paced, bounds[0, a] - row[u]), bounds[1, a] - row[u])
            if sweep + 1 == _SWEEPS or count == 1:
                free = step[a] == wanted
                for b in range(count):
                    system[a, b] = model[u, size + b] if free else 1.0 * (a == b)
                for i in range(inputs):
                    gains[a, i] = -model[u, i] if free and not size <= i < size + count else 0.0
                if not free and step[a] == paced:
                    gains[a, 2 * size + count + a] = 1.0
    for a in range(count):  # Gauss-Jordan elimination
        pivot = system[a, a]
        for i in range(count):
            system[a, i] /= pivot
        for i in range(inputs):
            gains[a, i] /= pivot
        for b in range(count):
            if b != a:
                add_multiple(gains[b], -system[b, a], gains[a])
                add_multiple(system[b], -system[b, a], system[a])


@native_in_place
def _backward(local: Any, rows: Any, bounds: Any, rates: Any, damping: Any, law: Any, work: Any) -> None:
    (jacobians, defects, gradients, curvatures), (steps, gains), (joint, model, system) = local, law, work
    horizon, size, inputs = jacobians.shape
    count = steps.shape[1]
    width, extent = size + count, size + inputs
    # `joint` is the cost as a quadratic in the next state and the row, and `model` in the row. Gradients come last.
    for t in range(horizon - 1, -1, -1):
        for i in range(extent):
            joint[i, :] = 0.0
            p = i if i < size else i - size + width
            if p < inputs:
                copy(model[p, :size], joint[i])
                copy(model[p, width:inputs], joint[i, size:])
                joint[i, extent] = model[p, inputs]
        for i in range(gradients.shape[1]):
            add_multiple(joint[i, : gradients.shape[1]], 1.0, curvatures[t, i])
            joint[i, extent] += gradients[t, i]
        for i in range(extent):
            joint[i, extent] += dot(joint[i, :size], defects[t])
            for d in range(size):
                add_multiple(joint[i, size:extent], joint[i, d], jacobians[t, d])
        for i in range(inputs):
            copy(joint[size + i, size:], model[i])
            for d in range(size):
                add_multiple(model[i], jacobians[t, d, i], joint[d, size:])
        for a in range(count):
            model[size + a, size + a] += damping[a] + 1e-9 * abs(model[size + a, size + a])
        _control_law(model, rows[t], bounds, rates[t], size, steps[t], gains[t], system)
        for i in range(inputs):  # put the law in place of the action: in the columns, and then in the rows
            model[i, inputs] += dot(model[i, size:width], steps[t])
            for a in range(count):
                add_multiple(model[i, :inputs], model[i, size + a], gains[t, a])
        for i in range(inputs):
            for a in range(count):
                add_multiple(model[i], gains[t, a, i], model[size + a])
        for i in range(inputs if t % 4 == 0 else 0):  # rounding would otherwise grow into an asymmetry
            for j in range(i):
                model[i, j] = model[j, i] = (model[i, j] + model[j, i]) / 2


def backward(
    local: tuple[np.ndarray, ...], rows: np.ndarray, bounds: np.ndarray, rates: np.ndarray, damping: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The steps `[H, A]` and feedback gains `[H, A, I]` that minimise a quadratic cost under linear dynamics.

    Args:
        local: Around each row: the next state's Jacobian `[H, D, I]`, its distance `[H, D]` from the next row's, and
            the cost's gradient `[H, Z]` and curvature `[H, Z, Z]` in the next state and the start of the row.
        rows: `[H, I]`.
        bounds: `[2, A]`, of the actions.
        rates: `[H, A]`: the most that each may differ from the last.
        damping: `[A]`: the curvature that is added for each action.
    """
    (horizon, size, inputs), count = local[0].shape, len(damping)
    law = np.zeros((horizon, count)), np.zeros((horizon, count, inputs))
    work = np.zeros((size + inputs, size + inputs + 1)), np.zeros((inputs, inputs + 1)), np.zeros((count, count))
    _backward(tuple(map(np.ascontiguousarray, local)), np.ascontiguousarray(rows), bounds, rates, damping, law, work)
    return law
