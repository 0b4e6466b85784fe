"""The loops over time of the E and M steps. Readings are `[D, T]`; scores and state probabilities are `[S, T]`."""

from typing import Any

import numpy as np

from dubio.native.jit import dot, native, native_in_place

_BLOCK = 512  # steps, which stay in the nearest cache


@native_in_place
def quadratic_scores(y: Any, centres: Any, constant: Any, linear: Any, square: Any, scores: Any) -> None:
    """The sum, over a step's readings that are not NaN, of a quadratic about a centre. All four are `[S, D]`."""
    for first in range(0, y.shape[1], _BLOCK):
        count = min(_BLOCK, y.shape[1] - first)
        for i in range(len(scores)):
            result = scores[i, first:]
            for t in range(count):
                result[t] = 0.0
            for d in range(len(y)):
                row, centre, a, b, c = y[d, first:], centres[i, d], constant[i, d], linear[i, d], square[i, d]
                for t in range(count):
                    error = row[t] - centre
                    result[t] += a + error * (b + c * error) if error == error else 0.0


@native
def weighted_moments(y: Any, probs: Any) -> Any:
    """`[3, S, D]`: the weight, the mean and the variance of the readings that are not NaN."""
    found = np.empty((3, len(probs), len(y)))
    for i in range(len(probs)):
        for d in range(len(y)):
            row, weights, total, mean, spread = y[d], probs[i], 1e-300, 0.0, 0.0
            for t in range(len(row)):
                total += weights[t] if row[t] == row[t] else 0.0
                mean += weights[t] * row[t] if row[t] == row[t] else 0.0
            mean /= total
            for t in range(len(row)):
                spread += weights[t] * (row[t] - mean) ** 2 if row[t] == row[t] else 0.0
            found[0, i, d], found[1, i, d], found[2, i, d] = total, mean, spread / total
    return found


@native
def gaussian_scores(y: Any, means: Any, whitening: Any, constants: Any, scores: Any) -> None:
    """`whitening` `[S, D, D]` is the inverse of each covariance's lower Cholesky factor."""
    whitened = np.empty(_BLOCK)
    for first in range(0, y.shape[1], _BLOCK):
        count = min(_BLOCK, y.shape[1] - first)
        for i in range(len(scores)):
            result = scores[i, first:]
            for t in range(count):
                result[t] = constants[i]
            for d in range(len(y)):
                for t in range(count):
                    whitened[t] = 0.0
                for e in range(d + 1):
                    row, mean, weight = y[e, first:], means[i, e], whitening[i, d, e]
                    for t in range(count):
                        whitened[t] += weight * (row[t] - mean)
                for t in range(count):
                    result[t] -= 0.5 * whitened[t] ** 2


@native
def scatter(y: Any, probs: Any, means: Any) -> Any:
    """`[S, D, D]`: the weighted sum of the outer products of the readings about each state's mean."""
    size = len(y)
    found, errors, weighted = np.zeros((len(probs), size, size)), np.empty((size, _BLOCK)), np.empty(_BLOCK)
    for first in range(0, y.shape[1], _BLOCK):
        count = min(_BLOCK, y.shape[1] - first)
        for i in range(len(probs)):
            weights = probs[i, first:]
            for d in range(size):
                row, error, mean = y[d, first:], errors[d], means[i, d]
                for t in range(count):
                    error[t] = row[t] - mean
                    weighted[t] = weights[t] * error[t]
                for e in range(d + 1):
                    found[i, e, d] = found[i, d, e] = found[i, d, e] + dot(weighted[:count], errors[e])
    return found


@native_in_place
def symbol_scores(symbols: Any, logs: Any, scores: Any) -> None:
    for i in range(len(scores)):
        for t in range(len(symbols)):
            scores[i, t] = logs[i, symbols[t]]


@native_in_place
def symbol_counts(symbols: Any, probs: Any, counts: Any) -> None:
    for t in range(len(symbols)):
        for i in range(len(probs)):
            counts[i, symbols[t]] += probs[i, t]
