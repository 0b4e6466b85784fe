"""The steps of L-BFGS (Nocedal, 1980) for native loops. They ascend, and expect places with no finite density."""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.native.jit import add_multiple, call, copy, dot, inner

_SUFFICIENT_GAIN, _FLATTENING = 1e-4, 0.9  # of the Wolfe conditions
_LINE_TRIALS = 30
_DIFFERENCE, _PROBE = 1e-4, 1e-3  # in sds


class InverseHessian(NamedTuple):
    """A diagonal, updated by BFGS with each of the first `length[0]` pairs, oldest first."""

    diagonal: np.ndarray  # [D]
    steps: np.ndarray  # [J, D]
    changes: np.ndarray  # [J, D], the fall in the gradient over each step
    curvatures: np.ndarray  # [J], their inner products
    length: np.ndarray  # [1]


@inner
def evaluate(objective: Any, variances: Any, point: Any, result: Any) -> bool:
    """`[log density, gradient]`, and whether all is finite. The gradient is by differences if the density has none.

    `objective` is the density's handle, whether it has a gradient, and a counter of these calls.
    """
    density, has_gradient, calls = objective
    call(density, point, result)
    calls[0] += 1
    value = result[0]
    for i in range(0 if has_gradient or not abs(value) < np.inf else len(point)):
        middle, step = point[i], _DIFFERENCE * math.sqrt(variances[i]) + 1e-10 * abs(point[i])
        point[i] = middle + step
        call(density, point, result)
        point[i], ahead = middle - step, result[0]
        call(density, point, result)
        point[i], result[i + 1] = middle, (ahead - result[0]) / (2 * step)
    result[0] = value
    return dot(result, result) < np.inf


@inner
def newton_direction(inverse: Any, gradient: Any, weights: Any, direction: Any) -> None:
    """The two-loop recursion."""
    copy(gradient, direction)
    for k in range(inverse.length[0] - 1, -1, -1):
        weights[k] = dot(inverse.steps[k], direction) / inverse.curvatures[k]
        add_multiple(direction, -weights[k], inverse.changes[k])
    for i in range(len(direction)):
        direction[i] *= inverse.diagonal[i]
    for k in range(inverse.length[0]):
        add_multiple(
            direction, weights[k] - dot(inverse.changes[k], direction) / inverse.curvatures[k], inverse.steps[k]
        )


@inner
def line_search(objective: Any, variances: Any, direction: Any, points: Any, results: Any) -> bool:
    """From row 0 of `points` and `results` to row 1, by trials in row 2. False if no step gains."""
    slope, step, low, high = dot(results[0, 1:], direction), 1.0, 0.0, np.inf
    # A leap on a poor estimate of the curvature can land on a plateau, or where an ODE is very slow to solve.
    for i in range(len(direction)):
        step = min(step, (1 + abs(points[0, i])) / abs(direction[i]))
    for trial in range(_LINE_TRIALS):
        copy(points[0], points[2])
        add_multiple(points[2], step, direction)
        finite = evaluate(objective, variances, points[2], results[2])
        gain = results[2, 0] - results[0, 0]
        if finite and gain > _SUFFICIENT_GAIN * step * slope and (low == 0 or results[2, 0] > results[1, 0]):
            copy(points[2], points[1])
            copy(results[2], results[1])
            low = step
            if dot(results[2, 1:], direction) < _FLATTENING * slope:
                break
        else:
            high = step
        if low == 0:
            step *= max(0.1, 0.5 * step * slope / (step * slope - gain)) if finite else 0.1
        elif high < np.inf and trial > _LINE_TRIALS // 3:
            break
        else:
            step = min(4 * step, (low + high) / 2)
    return low > 0


@inner
def remember(inverse: Any, history: int, step: Any, change: Any) -> None:
    """Add a pair if it curves down, and update the diagonal as Gilbert and Lemarechal (1989) do."""
    diagonal, curvature = inverse.diagonal, dot(step, change)
    of_change = of_step = 0.0
    for i in range(len(step)):
        of_change += diagonal[i] * change[i] ** 2
        of_step += step[i] ** 2 / diagonal[i]
    if not np.inf > curvature > 1e-12 * math.sqrt(of_change * of_step):
        return
    for i in range(len(step)):
        kept = max(1 - step[i] ** 2 / (diagonal[i] * of_step), 1e-3)
        diagonal[i] = min(max(curvature / (of_change * kept / diagonal[i] + change[i] ** 2), 1e-100), 1e100)
    if inverse.length[0] == history:
        inverse.length[0] -= 1
        for k in range(history - 1):
            copy(inverse.steps[k + 1], inverse.steps[k])
            copy(inverse.changes[k + 1], inverse.changes[k])
            inverse.curvatures[k] = inverse.curvatures[k + 1]
    last = inverse.length[0]
    copy(step, inverse.steps[last])
    copy(change, inverse.changes[last])
    inverse.curvatures[last], inverse.length[0] = curvature, last + 1


@inner
def measure_hessian(objective: Any, inverse: Any, points: Any, results: Any) -> bool:
    """Replace the pairs by short conjugate steps from row 0, with which BFGS is exact. True if all curve down."""
    concave, size = True, points.shape[1]
    for k in range(size):
        step, change, curvature = inverse.steps[k], inverse.changes[k], 0.0
        for i in range(size):
            step[i] = _PROBE * math.sqrt(inverse.diagonal[i]) * (i == k)
        for j in range(k):
            add_multiple(step, -dot(step, inverse.changes[j]) / inverse.curvatures[j], inverse.steps[j])
        for trial in range(4):
            for i in range(size):
                step[i] *= min(max(_PROBE / math.sqrt(abs(curvature)), 1e-4), 1e4) if trial else 1.0
                points[2, i] = points[0, i] + step[i]
            finite = evaluate(objective, inverse.diagonal, points[2], results[2])
            for i in range(size):
                change[i] = results[0, i + 1] - results[2, i + 1]
            curvature = dot(step, change) if finite else np.inf
            if 1e-3 < abs(curvature) / _PROBE**2 < 1e2:
                break
        if not 0 < abs(curvature) < np.inf:
            inverse.length[0] = k
            return False
        concave = concave and curvature > 0
        for i in range(size):
            change[i] *= math.copysign(1.0, curvature)
        inverse.curvatures[k] = abs(curvature)
    inverse.length[0] = size
    return concave


@inner
def measure_diagonal(objective: Any, diagonal: Any, noise: Any, points: Any, results: Any) -> None:
    """Set it from short steps off row 0 with the signs of `noise` `[K, D]`, for the directions that no path took."""
    squares = points[1]
    for i in range(len(squares)):
        squares[i] = 0.0
    for row in range(len(noise)):
        for i in range(len(squares)):
            points[2, i] = points[0, i] + math.copysign(_PROBE * math.sqrt(diagonal[i]), noise[row, i])
        if not evaluate(objective, diagonal, points[2], results[2]):
            return
        for i in range(len(squares)):
            squares[i] += (results[2, i + 1] - results[0, i + 1]) ** 2 / len(noise)
    for i in range(len(squares)):
        if squares[i] > 0:
            diagonal[i] = _PROBE * math.sqrt(diagonal[i] / squares[i])
