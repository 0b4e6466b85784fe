"""The forward-backward algorithm (Rabiner, 1989), for the statistics that EM and the likelihood's gradient need.

It multiplies probabilities, and raises those that would underflow to a floor. The posterior mass on the floor bounds
the error that this makes. Where that is not negligible, the sequence is done again in logarithms.
Arrays are `[S, T]`, so that all but the recursion itself is vectorised over time.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.core.cgutils import alloca_once
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from dubio.native.exponential import exp
from dubio.native.jit import inlined, inner, native

_FLOOR = 1e-90  # above where `exp` turns flat
_LEAST_MASS = 1e-20  # at which the forward probabilities are rescaled
_LEAST_PROBABILITY = 1e-110  # times the floor, and times the least `exp`, it does not underflow
_BLOCK = 512  # steps
MOST_UNROLLED = 8  # states


def unrolling(states: int) -> tuple[int, ...]:
    """A tuple's length is part of its type, so loops over that many states are unrolled. It is empty for many."""
    return (0,) * states * (states <= MOST_UNROLLED)


@intrinsic
def _on_stack(_: Any, work: Any, unrolled: Any) -> Any:
    """For few states, an array like `work` that nothing else can point to, which therefore stays in registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not (size := len(unrolled)):
            return args[0]
        array, shape = context.make_array(work)(context, builder), (2 * size + 3, size)
        data = alloca_once(builder, context.get_value_type(work.dtype), math.prod(shape))
        sizes, strides = ([context.get_constant(types.intp, n) for n in each] for each in (shape, (8 * size, 8)))
        populate_array(array, data, sizes, strides, 8, None)
        return array._getvalue()

    return work(work, unrolled), generate


@native
def forward_backward(
    initial: Any, matrix: Any, scores: Any, ends: Any, probs: Any, counts: Any, unrolled: Any
) -> float:
    """The log likelihood of the sequences that stop before the steps `ends`, from log emissions `scores` `[S, T]`.

    It fills `probs` `[S, T]` with the smoothed states, and `counts` `[S + 1, S]` with the expected number of moves
    from each state, and in the last row from the start. They mean nothing if the result is not finite.
    """
    size, total, start, is_safe = len(initial), 0.0, 0, True
    work, peaks = np.empty((2 * size + 3, size)), np.empty(_BLOCK)
    for j in range(size):
        for i in range(size + 1):
            counts[i, j], chance = 0.0, matrix[i, j] if i < size else initial[j]
            is_safe &= not 0 < chance < _LEAST_PROBABILITY
    for end in ends:
        found = _exponentiate(scores, probs, start, end, peaks)
        if math.isfinite(found):
            scaled = (
                _in_probabilities(initial, matrix, probs, start, end, counts, work, unrolled) if is_safe else math.nan
            )
            found += scaled
            if math.isnan(scaled):
                found = _in_logarithms(initial, matrix, scores, probs, start, end, counts, work)
        for i in range(size):
            counts[size, i] += probs[i, start]
        total, start = total + found, end
    return total


@native
def path_sum_and_gradient(chain: Any, scores: Any, ends: Any, result: Any, unrolled: Any) -> None:
    """Fills `result` with the log likelihood, its gradient in `chain` and that in `scores`, which is their posterior.

    `chain` `[S + 1, S]` holds the transitions and then the initial probabilities. Its zeros get no gradient.
    """
    size, middle = len(scores), 1 + chain.size
    counts, probs = result[1:middle].reshape(chain.shape), result[middle:].reshape(scores.shape)
    result[0] = forward_backward(chain[size], chain[:size], scores, ends, probs, counts, unrolled)
    for i in range(size + 1):
        total = 0.0
        for j in range(size):
            counts[i, j] = counts[i, j] / chain[i, j] if chain[i, j] > 0 else 0.0
            total += chain[i, j] if chain[i, j] >= 0 else math.nan
        if not abs(total - 1) < 1e-4:
            result[0] = -math.inf
    if not math.isfinite(result[0]):
        for i in range(1, len(result)):
            result[i] = 0.0


@inlined
def _exponentiate(scores: Any, probs: Any, start: int, end: int, peaks: Any) -> float:
    """Each step's emission probabilities over their largest. Returns the sum of the logarithms of those."""
    total = 0.0
    for first in range(start, end, _BLOCK):
        count = min(_BLOCK, end - first)
        for t in range(count):
            peaks[t] = -math.inf
        for i in range(len(scores)):
            row = scores[i, first:]
            for t in range(count):
                peaks[t] = peaks[t] if (peaks[t] >= row[t]) | (peaks[t] != peaks[t]) else row[t]
        for i in range(len(scores)):
            row, result = scores[i, first:], probs[i, first:]
            for t in range(count):
                value = exp(row[t] - peaks[t])
                result[t] = value if row[t] > -math.inf else 0.0
        for t in range(count):
            total += peaks[t]
    return total


@inlined
def _in_probabilities(
    initial: Any, given: Any, probs: Any, start: int, end: int, counts: Any, room: Any, unrolled: Any
) -> float:
    """Turns emission probabilities into smoothed ones. Returns the log likelihood, or NaN if the floor mattered."""
    size = len(unrolled) if len(unrolled) else len(initial)
    work = _on_stack(room, unrolled)
    matrix, moves = work[:size], work[size:]
    now, ahead, later = work[2 * size], work[2 * size + 1], work[2 * size + 2]
    for i in range(size):
        ahead[i] = initial[i]
        for j in range(size):
            matrix[i, j], moves[i, j] = given[i, j], 0.0
    total, mass = 0.0, 1.0
    for step in range(start, end):
        t = np.uint64(step)  # which is not checked for counting from the end
        if mass < _LEAST_MASS:
            total += math.log(mass)
            for i in range(size):
                ahead[i] /= mass
        mass = 0.0
        for i in range(size):
            product = ahead[i] * probs[i, t]
            now[i] = probs[i, t] = product if (product > _FLOOR) | (product == 0) else _FLOOR
            mass, ahead[i] = mass + now[i], 0.0
        for i in range(size):
            for j in range(size):
                ahead[j] += now[i] * matrix[i, j]
    if not mass > 0:
        return math.nan
    floored = 0.0
    for i in range(size):
        later[i] = probs[i, end - 1] = now[i] / mass
        floored += later[i] * (now[i] <= _FLOOR)
    # P(i at t, j at t + 1 | y) = P(i at t | y to t) matrix[i, j] P(j at t + 1 | y) / P(j at t + 1 | y to t)
    for step in range(end - 2, start - 1, -1):
        t = np.uint64(step)
        for i in range(size):
            now[i], ahead[i] = probs[i, t], 1e-290
        for i in range(size):
            for j in range(size):
                ahead[j] += now[i] * matrix[i, j]
        for j in range(size):
            ahead[j] = later[j] / ahead[j]
        for i in range(size):
            reached = 0.0
            for j in range(size):
                reached += matrix[i, j] * ahead[j]
                moves[i, j] += now[i] * ahead[j]
            reached *= now[i]
            later[i] = probs[i, t] = reached if reached > _LEAST_PROBABILITY else 0.0  # denormals are slow
            floored += reached if now[i] <= _FLOOR else 0.0
    if not floored < 1e-14:
        return math.nan
    for i in range(size):
        for j in range(size):
            counts[i, j] += moves[i, j] * matrix[i, j]
    return total + math.log(mass)


@inner
def _in_logarithms(
    initial: Any, matrix: Any, scores: Any, probs: Any, start: int, end: int, counts: Any, work: Any
) -> float:
    size, total = len(initial), 0.0
    logs, now, terms = work[: len(initial)], work[2 * len(initial)], work[2 * len(initial) + 1]
    for i in range(size):
        for j in range(size):
            logs[j, i] = math.log(matrix[i, j])
    for t in range(start, end):
        for j in range(size):
            before = math.log(initial[j]) if t == start else _softmax(logs[j], now, terms)
            probs[j, t] = before + scores[j, t]
        for j in range(size):
            now[j] = 0.0
        evidence = _softmax(probs[:, t], now, terms)
        if not math.isfinite(evidence):
            return evidence
        for j in range(size):
            now[j] = probs[j, t] = probs[j, t] - evidence
        total += evidence
    for j in range(size):
        probs[j, end - 1] = terms[j]
    for t in range(end - 2, start - 1, -1):
        for i in range(size):
            now[i], probs[i, t] = probs[i, t], 0.0
        for j in range(size):
            if probs[j, t + 1] > 0:
                _softmax(logs[j], now, terms)
                for i in range(size):
                    probs[i, t] += terms[i] * probs[j, t + 1]
                    counts[i, j] += terms[i] * probs[j, t + 1]
    return total


@inner
def _softmax(a: Any, b: Any, result: Any) -> float:
    """Of `a + b`. Returns the log of its normaliser."""
    peak, mass = -math.inf, 0.0
    for i in range(len(a)):
        peak = max(peak, a[i] + b[i])
    if peak == -math.inf:
        return peak
    for i in range(len(a)):
        gap = a[i] + b[i] - peak
        result[i] = 0.0 if gap < -340 else math.exp(gap)
        mass += result[i]
    for i in range(len(a)):
        result[i] /= mass
    return peak + math.log(mass)
