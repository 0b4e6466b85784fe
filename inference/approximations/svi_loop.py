"""Natural-gradient ascent of the ELBO for the guide `mean + sd * e + factor @ f`, with standard normal e and f.

Mean-field guides have no factor, and full-rank ones no sd. Steps are taken in the guide's own metric, so one rate
suits every scale. Draws come in antithetic pairs, and the guide's score is subtracted from each gradient: for a
Gaussian posterior that the guide can match, the noise then vanishes at the optimum.
"""

import math
from typing import Any

import numpy as np

from dubio.inference.programs.minibatches import next_batch
from dubio.native.jit import add_multiple, call, dot, inner, is_set, native

_MAX_RELATIVE_CHANGE = 0.5  # of a scale, relative to itself, in one step


@inner
def _times_covariance(sd: Any, columns: Any, vector: Any, result: Any) -> None:
    for i in range(len(result)):
        result[i] = sd[i] * sd[i] * vector[i]
    for k in range(len(columns)):
        add_multiple(result, dot(columns[k], vector), columns[k])


@inner
def _times_precision(sd: Any, columns: Any, vector: Any, result: Any, system: Any, scaled: Any) -> None:
    """By Woodbury's identity. The small system is positive definite, so elimination needs no pivoting."""
    rank = len(columns)
    for i in range(len(result)):
        result[i] = vector[i] / (sd[i] * sd[i])
    for k in range(rank):
        for i in range(len(result)):
            scaled[k, i] = columns[k, i] / (sd[i] * sd[i])
        for j in range(k + 1):
            system[k, j] = system[j, k] = dot(scaled[k], columns[j]) + (j == k)
        system[k, rank] = dot(scaled[k], vector)
    for k in range(rank):
        for j in range(rank):
            if j != k:
                add_multiple(system[j], -system[j, k] / system[k, k], system[k])
    for k in range(rank):
        add_multiple(result, -system[k, rank] / system[k, k], scaled[k])


@native
def natural_gradient_steps(
    density: Any, anchor: Any, batch: int, guide: Any, rate: float, steps: int, rng: Any, stop: Any, counter: Any
) -> tuple[Any, float, int]:
    """Update the guide's mean, sd and columns `[R, D]` in place.

    Returns the average mean and sd, the average log density, and how many steps met a density that was not finite.
    """
    mean, sd, columns = guide
    rank, size = columns.shape
    has_sd = sd[0] > 0
    inputs, results, correction = np.empty(size + batch), np.empty((2, size + 1)), np.zeros(size + 1)
    own, shared, offset = np.zeros(size), np.empty(rank), np.empty(size)
    even, odd, direction, score = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    system, scaled = np.empty((rank, rank + 1)), np.empty((rank, size))
    average, total, failures = np.zeros((2, size)), 0.0, 0
    for _ in range(steps):
        if is_set(stop):
            break
        counter[0] += 1
        add_multiple(average[0], 1 / steps, mean)
        add_multiple(average[1], 1 / steps, sd)
        next_batch(density, anchor, rng, inputs, correction)
        for i in range(size):
            own[i] = sd[i] * rng.standard_normal() if has_sd else 0.0
            offset[i] = own[i]
        for k in range(rank):
            shared[k] = rng.standard_normal()
            add_multiple(offset, shared[k], columns[k])
        for side in range(2):
            for i in range(size):
                inputs[i] = mean[i] + (1 - 2 * side) * offset[i]
            call(density, inputs, results[side])
        for i in range(size):
            even[i] = (results[0, i + 1] + results[1, i + 1]) / 2 + correction[i + 1]
            odd[i] = (results[0, i + 1] - results[1, i + 1]) / 2
        value = (results[0, 0] + results[1, 0]) / 2 + correction[0]
        _times_covariance(sd, columns, even, direction)
        length = math.sqrt(abs(dot(direction, even)))
        if not abs(value) + length < np.inf:
            # The guide reaches where the program is undefined, so it shrinks.
            failures += 1
            sd *= 1 - rate
            columns *= 1 - rate
            continue
        total += value
        add_multiple(mean, min(rate, (1 + 0.1 * math.sqrt(size)) / length), direction)
        if has_sd:
            _times_precision(sd, columns, offset, score, system, scaled)
        if rank:
            _times_covariance(sd, columns, odd, direction)
            length = math.sqrt(abs(dot(direction, odd)) * dot(shared, shared) / (size / rank))
            add_multiple(direction, 1.0, offset)
            for k in range(rank):
                add_multiple(columns[k], min(rate, _MAX_RELATIVE_CHANGE / length) * shared[k], direction)
        if has_sd:
            for i in range(size):
                change = min(max(rate * own[i] * (odd[i] + score[i]), -_MAX_RELATIVE_CHANGE), _MAX_RELATIVE_CHANGE)
                sd[i] *= 1 + change * (1 + change / 2)
    return average, total / max(steps - failures, 1), failures
