"""Metropolis-Hastings with a Gaussian proposal: a random walk, or one that drifts along the gradient."""

import math
from typing import Any

import numpy as np

from dubio.inference.samplers.metric import move, whiten
from dubio.inference.samplers.step_size import AVERAGE, STEP, tune
from dubio.native.jit import call, copy, is_set, native


@native
def advance(
    density: Any, metric: Any, tuner: Any, adapt: bool, thin: int, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the chain's points, results and acceptance rates, each after `thin` proposals.

    In whitened coordinates the proposal is `N(x + sd^2 / 2 * gradient, sd^2)`. Results without gradients mean no drift.
    """
    points, results, acceptance = chain
    size, drifts = points.shape[1], results.shape[1] > 1
    point, result, proposed, proposed_result = points[0].copy(), results[0].copy(), np.empty(size), results[0].copy()
    force, proposed_force, jump, scratch = np.zeros(size), np.zeros(size), np.empty(size), np.empty(size)
    if drifts:
        whiten(metric, result[1:], force)
    for row in range(1, len(points)):
        acceptance[row] = 0.0
        for _ in range(thin):
            if is_set(stop):
                return
            sd, log_ratio = math.exp(tuner[STEP if adapt else AVERAGE]), 0.0
            for i in range(size):
                noise = rng.standard_normal()
                jump[i] = noise + 0.5 * sd * force[i]
                log_ratio += 0.5 * noise * noise
            copy(point, proposed)
            move(metric, proposed, jump, sd, scratch)
            call(density, proposed, proposed_result)
            if drifts:
                whiten(metric, proposed_result[1:], proposed_force)
            for i in range(size):
                log_ratio -= 0.5 * (jump[i] + 0.5 * sd * proposed_force[i]) ** 2
            log_ratio += proposed_result[0] - result[0]
            chance = math.exp(min(log_ratio, 0.0)) if log_ratio < np.inf else 0.0
            if rng.random() < chance:
                copy(proposed, point)
                copy(proposed_result, result)
                copy(proposed_force, force)
            acceptance[row] += chance / thin
            if adapt:
                tune(tuner, chance)
        copy(point, points[row])
        copy(result, results[row])
        counter[0] += 1
