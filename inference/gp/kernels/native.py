"""A `KernelExpression` in native loops, with reverse-mode gradients: one tile of one row of the matrix at a time.

Points are first turned into a table `[slots, 3, N]`, so that the inner loops read contiguous numbers and take no sines.
"""

import math
from typing import Any

import numpy as np

from dubio.models.kernels.expression import Op
from dubio.native.exponential import exp
from dubio.native.jit import inner, native

_TILE = 512  # entries of a row; the work space of a dozen nodes then stays in the nearest caches


@inner
def _embed_points(slots: Any, values: Any, x: Any, anchors: Any, table: Any) -> None:
    """Stationary parts work from a median of three `anchors`, so that neither an offset nor a far row costs digits."""
    for slot in range(len(slots)):
        op, column, first, second = slots[slot, 0], slots[slot, 1], values[slots[slot, 2]], values[slots[slot, 3]]
        factor = math.exp(first / 2 if op == Op.DOT else -first)
        a, b, c = anchors[0, column], anchors[len(anchors) // 2, column], anchors[-1, column]
        origin, frequency = (
            second if op == Op.DOT else max(min(a, b), min(max(a, b), c)),
            2 * math.pi * math.exp(-second),
        )
        for i in range(len(x)):
            if op == Op.PERIODIC:
                angle = table[slot, 2, i] = frequency * (x[i, column] - origin)
                table[slot, 0, i], table[slot, 1, i] = factor * math.cos(angle), factor * math.sin(angle)
            else:
                table[slot, 0, i] = factor * (x[i, column] - origin)


@inner
def _radial_profile(op: int, alpha: float, row: Any, derivative: Any, count: int) -> None:
    """Turn squared distances into the kernel, and write its derivative in minus half of them."""
    if op == Op.MATERN_52:
        for j in range(count):
            z = math.sqrt(5 * row[j])
            decay = exp(-z)
            row[j], derivative[j] = (1 + z + z * z * (1 / 3)) * decay, 5 / 3 * (1 + z) * decay
    elif op == Op.MATERN_32:
        for j in range(count):
            z = math.sqrt(3 * row[j])
            decay = exp(-z)
            row[j], derivative[j] = (1 + z) * decay, 3 * decay
    elif op == Op.MATERN_12:
        for j in range(count):
            r = math.sqrt(row[j])
            row[j] = exp(-r)
            derivative[j] = row[j] / r if r > 0 else 0.0
    elif op == Op.RATIONAL:
        for j in range(count):
            derivative[j] = 1 + row[j] / (2 * alpha)
            row[j] = math.log1p(row[j] / (2 * alpha))
        for j in range(count):
            row[j] = exp(-alpha * row[j])
            derivative[j] = row[j] / derivative[j]
    else:
        for j in range(count):
            row[j] = derivative[j] = exp(-0.5 * row[j])


@inner
def _end_of_fours(step: Any) -> int:
    """A distance takes its columns four at a time up to this slot, which saves most loads and stores of the row."""
    return step[4] if step[0] in (Op.DOT, Op.PERIODIC) else step[5] - (step[5] - step[4]) % 4


@inner
def _add_four(left: Any, i: int, right: Any, begin: int, count: int, row: Any) -> None:
    a, b, c, d = left[0, 0, i], left[1, 0, i], left[2, 0, i], left[3, 0, i]
    p, q, r, s = right[0, 0, begin:], right[1, 0, begin:], right[2, 0, begin:], right[3, 0, begin:]
    for j in range(count):
        row[j] += (a - p[j]) ** 2 + (b - q[j]) ** 2 + (c - r[j]) ** 2 + (d - s[j]) ** 2


@inner
def _forward(steps: Any, scales: Any, left: Any, i: int, right: Any, begin: int, count: int, work: Any) -> None:
    """`work[node, 0]` becomes each node's value between the point `i` and `count` points from `begin`."""
    for node in range(len(steps)):
        op, own, row = steps[node, 0], scales[steps[node, 1]], work[node, 0]
        a, b = work[steps[node, 2], 0], work[steps[node, 3], 0]
        if op == Op.SCALE:
            for j in range(count):
                row[j] = own * a[j]
        elif op == Op.SUM:
            for j in range(count):
                row[j] = a[j] + b[j]
        elif op == Op.PRODUCT:
            for j in range(count):
                row[j] = a[j] * b[j]
        elif op == Op.EXP:
            for j in range(count):
                row[j] = math.exp(a[j])
        else:
            for j in range(count):
                row[j] = own if op == Op.CONSTANT else 0.0
            for slot in range(steps[node, 4], _end_of_fours(steps[node]), 4):
                _add_four(left[slot:], i, right[slot:], begin, count, row)
            for slot in range(_end_of_fours(steps[node]), steps[node, 5]):
                for part in range(2 if op == Op.PERIODIC else 1):
                    here, there = left[slot, part, i], right[slot, part, begin:]
                    if op == Op.DOT:
                        for j in range(count):
                            row[j] += here * there[j]
                    else:
                        for j in range(count):
                            row[j] += (here - there[j]) ** 2
            if op not in (Op.DOT, Op.CONSTANT):
                _radial_profile(op, own, row, work[node, 1], count)


@inner
def _slot_gradients(op: int, weights: Any, left: Any, i: int, right: Any, begin: int, count: int) -> Any:
    """The derivatives in the slot's first value, in its second, and in the left point's first (or angle) entry."""
    here, there, first, second, point = left[0, i], right[0, begin:], 0.0, 0.0, 0.0
    if op == Op.DOT:
        for j in range(count):
            point += weights[j] * there[j]
        return here * point, 0.0, point
    if op == Op.PERIODIC:
        sine, sines, angle, angles = left[1, i], right[1, begin:], left[2, i], right[2, begin:]
        for j in range(count):
            first += weights[j] * ((here - there[j]) ** 2 + (sine - sines[j]) ** 2)
            turning = weights[j] * (sine * there[j] - here * sines[j])
            second += turning * (angle - angles[j])
            point -= turning
        return first, second, point
    for j in range(count):
        pull = weights[j] * (there[j] - here)
        first += pull * (there[j] - here)
        point += pull
    return first, 0.0, point


@inner
def _backward(
    instructions: Any, scales: Any, left: Any, i: int, right: Any, begin: int, count: int, work: Any, sums: Any
) -> None:
    """Carry the weights in `work[-1, 2]` back, adding to the derivatives in the values and in the left table."""
    (steps, slots), (by_value, by_point) = instructions, sums
    for node in range(len(steps) - 1):
        for j in range(count):
            work[node, 2, j] = 0.0
    for node in range(len(steps) - 1, -1, -1):
        op, own, row, weights = steps[node, 0], scales[steps[node, 1]], work[node, 0], work[node, 2]
        a, b, total = work[steps[node, 2]], work[steps[node, 3]], 0.0
        if op in (Op.SCALE, Op.CONSTANT):
            for j in range(count):
                total += weights[j] * row[j]
        if op == Op.SCALE:
            into = a[2]
            for j in range(count):
                into[j] += own * weights[j]
        elif op in (Op.SUM, Op.PRODUCT, Op.EXP):
            for side in range(1 if op == Op.EXP else 2):
                into, factor = (b if side else a)[2], row if op == Op.EXP else (a if side else b)[0]
                for j in range(count):
                    into[j] += weights[j] if op == Op.SUM else weights[j] * factor[j]
        elif op != Op.CONSTANT:
            derivative = work[node, 1]
            if op == Op.RATIONAL:
                for j in range(count):
                    total += weights[j] * (own * (row[j] - derivative[j]) + row[j] * math.log(row[j]))
            if op != Op.DOT:
                for j in range(count):
                    weights[j] *= derivative[j]
            for slot in range(steps[node, 4], steps[node, 5]):
                first, second, point = _slot_gradients(op, weights, left[slot], i, right[slot], begin, count)
                by_value[slots[slot, 2]] += first
                by_value[slots[slot, 3]] += second
                by_point[slot, i] += point
        by_value[steps[node, 1]] += total


@native
def evaluate_kernel(
    instructions: Any, values: Any, a: Any, b: Any, matrix: Any, triangle: bool, by_value: Any, by_point: Any
) -> None:
    """If `by_value` is empty, fill `matrix` with the kernel between the rows of `a` and `b`.

    Otherwise add the derivatives of `sum(matrix * kernel)` to `by_value`, and to `by_point` those in `a`, if it has
    rows. With `triangle`, `a` is `b` and only the lower triangle is visited.
    """
    (steps, slots), scales = instructions, np.exp(values)
    right, work = np.empty((len(slots), 3, len(b))), np.empty((len(steps), 3, min(_TILE, len(b))))
    left, by_slot = right if triangle else np.empty((len(slots), 3, len(a))), np.zeros((len(slots), len(a)))
    _embed_points(slots, values, b, b, right)
    if not triangle:
        _embed_points(slots, values, a, b, left)
    result, weights = work[-1, 0], work[-1, 2]
    for begin in range(0, len(b), _TILE):
        for i in range(begin if triangle else 0, len(a)):
            count, row = min(_TILE, (i + 1 if triangle else len(b)) - begin), matrix[i, begin:]
            _forward(steps, scales, left, i, right, begin, count, work)
            if len(by_value):
                for j in range(count):
                    weights[j] = row[j]
                _backward(instructions, scales, left, i, right, begin, count, work, (by_value, by_slot))
            else:
                for j in range(count):
                    row[j] = result[j]
    for slot in range(len(slots)):
        op, column, first, second = slots[slot, 0], slots[slot, 1], scales[slots[slot, 2]], scales[slots[slot, 3]]
        factor = math.sqrt(first) if op == Op.DOT else 2 * math.pi / second if op == Op.PERIODIC else 1 / first
        for i in range(len(by_point)):
            by_point[i, column] += factor * by_slot[slot, i]


@native
def derivatives_times(instructions: Any, values: Any, x: Any, vector: Any, products: Any) -> None:
    """Add to `products` `[N, V]` the kernel matrix's derivative in each of the values, times `vector`."""
    (steps, slots), scales = instructions, np.exp(values)
    table, work = np.empty((len(slots), 3, len(x))), np.empty((len(steps), 3, min(_TILE, len(x))))
    by_slot, weights = np.zeros((len(slots), len(x))), work[-1, 2]
    _embed_points(slots, values, x, x, table)
    for begin in range(0, len(x), _TILE):
        count, piece = min(_TILE, len(x) - begin), vector[begin:]
        for i in range(len(x)):
            _forward(steps, scales, table, i, table, begin, count, work)
            for j in range(count):
                weights[j] = piece[j]
            _backward(instructions, scales, table, i, table, begin, count, work, (products[i], by_slot))


@native
def evidence_weights(inverse: Any, solution: Any) -> None:
    """Overwrite the lower triangle of `K^-1` with the evidence's derivative in each entry and its mirror image."""
    for i in range(len(solution)):
        row = inverse[i]
        for j in range(i + 1):
            row[j] = solution[i] * solution[j] - row[j]
        row[i] *= 0.5
