"""The No-U-Turn transition, with multinomial sampling along the trajectory. The tree is built by iteration.

It works in whitened coordinates, where the mass is 1. A score is the gradient of the log density in those.
"""

import math
from typing import Any

import numpy as np

from dubio.inference.samplers.metric import move, whiten_gradient
from dubio.inference.samplers.step_size import LOG_AVERAGE, LOG_STEP, adapt_step
from dubio.native.jit import call, copy, inner, is_set, native

STATISTICS = (
    "lp",
    "energy",
    "acceptance_rate",
    "diverging",
    "n_steps",
    "tree_depth",
    "step_size",
    "reached_max_treedepth",
)
_MAX_ENERGY_ERROR = 1000.0  # an energy error past this means that the integrator has left the posterior
# A subtree is summarised by its first momentum, its last, and the sum of all of them.
_FIRST, _LAST, _SUM = range(3)


@inner
def _leapfrog(
    density: Any, metric: Any, step: float, point: Any, result: Any, momentum: Any, score: Any, scratch: Any
) -> float:
    """One step, in place. Returns the energy."""
    for i in range(len(point)):
        momentum[i] += 0.5 * step * score[i]
    move(metric, point, momentum, step, scratch)
    call(density, point, result)
    whiten_gradient(metric, result[1:], score)
    kinetic = 0.0
    for i in range(len(point)):
        momentum[i] += 0.5 * step * score[i]
        kinetic += momentum[i] * momentum[i]
    return 0.5 * kinetic - result[0]


@inner
def _merge_subtrees(earlier: Any, later: Any) -> bool:
    """Extend `later` back over `earlier`. True at a U-turn of the whole, or of a part with the other's next leaf."""
    whole_first = whole_last = head_first = head_last = tail_first = tail_last = 0.0
    for i in range(earlier.shape[1]):
        whole = earlier[_SUM, i] + later[_SUM, i]
        head, tail = earlier[_SUM, i] + later[_FIRST, i], later[_SUM, i] + earlier[_LAST, i]
        whole_first += whole * earlier[_FIRST, i]
        whole_last += whole * later[_LAST, i]
        head_first += head * earlier[_FIRST, i]
        head_last += head * later[_FIRST, i]
        tail_first += tail * earlier[_LAST, i]
        tail_last += tail * later[_LAST, i]
    for i in range(earlier.shape[1]):
        later[_SUM, i] += earlier[_SUM, i]
    copy(earlier[_FIRST], later[_FIRST])
    return min(whole_first, whole_last, head_first, head_last, tail_first, tail_last) <= 0


@inner
def _transition(
    density: Any, metric: Any, step: float, max_depth: int, rng: Any, stop: Any, workspace: Any, statistics: Any
) -> None:
    """Replace the current point, `points[3]`, and its result, `results[3]`, with the next draw."""
    # Slots 0 and 1 are the trajectory's two ends; 2 is the proposal from the newest subtree.
    points, results, momenta, scores, subtrees, scratch = workspace
    newest, whole = subtrees[max_depth], subtrees[max_depth + 1]
    start_energy = -results[3, 0]
    for i in range(len(scratch)):
        momenta[0, i] = momenta[1, i] = whole[_SUM, i] = rng.standard_normal()
        start_energy += 0.5 * momenta[0, i] ** 2
    for end in range(2):
        copy(points[3], points[end])
        whiten_gradient(metric, results[3, 1:], scores[end])
    weight, energy, accepted, steps, depth, ended, diverged = 1.0, start_energy, 0.0, 0, 0, False, False
    while depth < max_depth and not ended:
        end = 1 if rng.random() < 0.5 else 0
        momentum = momenta[end]
        copy(momenta[1 - end], whole[_FIRST])
        copy(momentum, whole[_LAST])
        subtree_weight = subtree_energy = 0.0
        for leaf in range(1 << depth):
            leaf_energy = _leapfrog(
                density, metric, step if end else -step, points[end], results[end], momentum, scores[end], scratch
            )
            steps += 1
            diverged = not -np.inf < leaf_energy - start_energy < _MAX_ENERGY_ERROR
            if diverged or is_set(stop):
                ended = True
                break
            leaf_weight = math.exp(min(start_energy - leaf_energy, 600.0))
            accepted += min(leaf_weight, 1.0)
            subtree_weight += leaf_weight
            if rng.random() * subtree_weight <= leaf_weight:
                subtree_energy = leaf_energy
                copy(points[end], points[2])
                copy(results[end], results[2])
            # The leaves form a binary counter: each carry joins two equal subtrees.
            level = 0
            while (leaf >> level) & 1:
                level += 1
            subtree = newest if level == depth else subtrees[level]
            for part in range(3):
                copy(momentum, subtree[part])
            for lower in range(level):
                ended = ended or _merge_subtrees(subtrees[lower], subtree)
            if ended:
                break
        depth += 1
        if not ended:
            if rng.random() * weight < subtree_weight:
                energy = subtree_energy
                copy(points[2], points[3])
                copy(results[2], results[3])
            weight += subtree_weight
            ended = _merge_subtrees(whole, newest)
            copy(newest[_SUM], whole[_SUM])
    statistics[0], statistics[1], statistics[2] = results[3, 0], energy, accepted / steps
    statistics[3], statistics[4], statistics[5], statistics[6] = diverged, steps, depth, step
    statistics[7] = steps >= (1 << max_depth) - 1


@native
def transitions(
    density: Any, metric: Any, adaptation: Any, adapt: bool, depth: int, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the chain's points, results and statistics, with trees of at most this `depth`."""
    draws, results_of_draws, statistics = chain
    size = draws.shape[1]
    points, results = np.empty((4, size)), np.empty((4, size + 1))
    momenta, scores, subtrees = np.empty((2, size)), np.empty((2, size)), np.empty((depth + 2, 3, size))
    workspace = points, results, momenta, scores, subtrees, np.empty(size)
    copy(draws[0], points[3])
    copy(results_of_draws[0], results[3])
    for row in range(1, len(draws)):
        if is_set(stop):
            return
        step = math.exp(adaptation[LOG_STEP if adapt else LOG_AVERAGE])
        _transition(density, metric, step, depth, rng, stop, workspace, statistics[row])
        if adapt:
            adapt_step(adaptation, statistics[row, 2])
        copy(points[3], draws[row])
        copy(results[3], results_of_draws[row])
        counter[0] += 1
