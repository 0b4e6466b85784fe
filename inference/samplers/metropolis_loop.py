"""Metropolis-Hastings with a Gaussian proposal: a random walk, or one that drifts along the gradient."""

import math
from typing import Any

import numpy as np

from dubio.inference.samplers.metric import move, whiten_gradient
from dubio.inference.samplers.step_size import LOG_AVERAGE, LOG_STEP, adapt_step
from dubio.native.jit import call, copy, is_set, native

# Where the step is short the posterior is ill-conditioned, and the momentum must last for longer to cross it.
_LEAST_FRICTION = 0.3
_THRESHOLD_SHIFT = 0.03


@native
def transitions(
    density: Any, metric: Any, adaptation: Any, adapt: bool, kernel: Any, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the chain's points, results and statistics, each after `thin` proposals.

    In whitened coordinates a proposal is `x + sd^2 / 2 * score + sd * momentum`, with a standard normal momentum, which
    is one leapfrog step. Results without gradients mean no drift.
    """
    (points, results, statistics), (thin, persistent) = chain, kernel
    size, drifts = points.shape[1], results.shape[1] > 1
    point, result, proposed, proposed_result = points[0].copy(), results[0].copy(), np.empty(size), results[0].copy()
    score, proposed_score, momentum, jump = np.zeros(size), np.zeros(size), np.zeros(size), np.empty(size)
    scratch, threshold = np.empty(size), 0.0
    if drifts:
        whiten_gradient(metric, result[1:], score)
    for row in range(1, len(points)):
        for number in range(thin):
            if is_set(stop):
                return
            sd, log_ratio = math.exp(adaptation[LOG_STEP if adapt else LOG_AVERAGE]), 0.0
            carried = persistent and (row > 1 or number > 0)
            kept = math.exp(-sd * (_LEAST_FRICTION + sd)) if carried else 0.0
            fresh = math.sqrt(1 - kept * kept)
            for i in range(size):
                momentum[i] = kept * momentum[i] + fresh * rng.standard_normal()
                jump[i] = momentum[i] + 0.5 * sd * score[i]
            copy(point, proposed)
            move(metric, proposed, jump, sd, scratch)
            call(density, proposed, proposed_result)
            if drifts:
                whiten_gradient(metric, proposed_result[1:], proposed_score)
            for i in range(size):
                jump[i] += 0.5 * sd * proposed_score[i]
                log_ratio += 0.5 * (momentum[i] ** 2 - jump[i] ** 2)
                momentum[i] = -momentum[i]  # as a rejection leaves it
            log_ratio += proposed_result[0] - result[0]
            probability = math.exp(min(log_ratio, 0.0)) if log_ratio < np.inf else 0.0
            # A uniform threshold that drifts round [-1, 1] bunches the rejections, so that their reversals cancel.
            threshold = (threshold + 1 + _THRESHOLD_SHIFT) % 2 - 1 if carried else 2 * rng.random() - 1
            if abs(threshold) < probability:
                threshold *= math.exp(-log_ratio) if persistent else 1.0
                copy(proposed, point)
                copy(proposed_result, result)
                copy(proposed_score, score)
                copy(jump, momentum)
            statistics[row, 1] += probability / thin
            if adapt:
                adapt_step(adaptation, probability)
        copy(point, points[row])
        copy(result, results[row])
        statistics[row, 0] = result[0]
        counter[0] += 1
