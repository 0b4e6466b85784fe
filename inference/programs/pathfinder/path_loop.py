"""Single-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022): the best Gaussian along a run of L-BFGS.

A Gaussian's root is `diag(scale) (I + u_1 w_1^T) ... (I + u_R w_R^T)`, the product form of BFGS (Brodlie, Gourlay and
Greenstadt, 1973). Unlike the paper's form it needs no decomposition.
"""

import math
from typing import Any

import numpy as np

from dubio.inference.programs.pathfinder.quasi_newton import (
    InverseHessian,
    evaluate,
    line_search,
    measure_diagonal,
    measure_hessian,
    newton_direction,
    remember,
)
from dubio.native.jit import add_multiple, call, copy, dot, inner, is_set, native_in_place

_TOLERANCE = 1e-4  # the squared distance to the mode, in sds
_MEASURE_EVERY = 25  # iterations, and one more for each dimension


@native_in_place
def apply_factors(rows: Any, ws: Any, us: Any) -> None:
    for row in range(len(rows)):
        for k in range(len(us)):
            add_multiple(rows[row], dot(ws[k], rows[row]), us[k])


@inner
def _factorise(inverse: Any, scale: Any, us: Any, ws: Any) -> float:
    """Write the root of the inverse Hessian, and return the logarithm of its determinant."""
    log_det = 0.0
    for i in range(len(scale)):
        scale[i] = math.sqrt(inverse.diagonal[i])
        log_det += math.log(scale[i])
    for k in range(inverse.length[0]):
        u, w, curvature = us[k], ws[k], inverse.curvatures[k]
        for i in range(len(scale)):
            u[i], w[i] = inverse.steps[k, i] / scale[i], inverse.changes[k, i] * scale[i]
        for j in range(k):
            add_multiple(u, -dot(ws[j], u) / (1 + dot(ws[j], us[j])), us[j])
            add_multiple(w, dot(us[j], w), ws[j])
        length = math.sqrt(dot(u, u))
        for i in range(len(scale)):
            w[i] = u[i] / (length * math.sqrt(curvature)) - w[i] / curvature
        log_det += math.log(length / math.sqrt(curvature))
    return log_det


@inner
def _mean_log_density(density: Any, gaussian: Any, noise: Any, offset: Any, point: Any, result: Any) -> float:
    """Over antithetic draws. The noise's own log density is taken off, so that an exact fit has no variance."""
    (mean, scale, us, ws), total = gaussian, 0.0
    for row in range(len(noise)):
        copy(noise[row], offset)
        for k in range(len(us) - 1, -1, -1):
            add_multiple(offset, dot(ws[k], offset), us[k])
        for side in range(2):
            for i in range(len(mean)):
                point[i] = mean[i] + (1 - 2 * side) * scale[i] * offset[i]
            call(density, point, result)
            total += result[0] + dot(noise[row], noise[row]) / 2
        if not abs(total) < np.inf:
            return -np.inf
    return total / max(2 * len(noise), 1)


def follow_path(density: Any, has_gradient: bool, start: Any, noise: Any, settings: Any, stop: Any, calls: Any) -> Any:
    """The last point, its log density, whether it is a mode, the best ELBO, and that Gaussian's mean and root.

    `settings` are `PathSettings`. `noise` `[K, D]` serves every ELBO. `calls[0]` counts the gradients.
    """
    size, room = len(start), settings.history + len(start) * settings.measures_if_slow
    pairs, factors = np.empty((2, room, size)), np.empty((2, 2, room, size))
    inverse = InverseHessian(np.ones(size), pairs[0], pairs[1], np.empty(room), np.zeros(1, np.int64))
    points, results = np.tile(start, (3, 1)).astype(np.float64, copy=False), np.zeros((3, size + 1))
    means, scales = np.zeros((2, size)), np.ones((2, size))
    work = points, results, np.empty(size), np.empty(room), means, scales, factors
    converged, elbo, best, rank = _iterate((density, has_gradient, calls), noise, settings, stop, inverse, work)
    gaussian = means[best], scales[best], factors[best, 0, :rank].copy(), factors[best, 1, :rank].copy()
    return points[0], float(results[0, 0]), converged, elbo, gaussian


@native_in_place
def _iterate(objective: Any, noise: Any, settings: Any, stop: Any, inverse: Any, work: Any) -> Any:
    """From `points[0]`. Returns whether it ends at a mode, and the best Gaussian's ELBO, slot and rank."""
    (density, _, calls), (points, results, direction, weights, means, scales, factors) = objective, work
    size, history, limit = len(direction), settings.history, calls[0] + settings.gradients
    # Slot `best` holds the best Gaussian so far, and the other slot the one on trial.
    best, best_rank, best_elbo = 0, 0, -np.inf
    moving = evaluate(objective, inverse.diagonal, points[0], results[0])
    for i in range(size):
        inverse.diagonal[i] = 1 / min(max(abs(results[0, i + 1]), 1.0), 1e100)
    concave, converged, measured_at, due, gain = True, False, -2, 0.0, np.inf
    for iteration in range(settings.gradients + 1):
        newton_direction(inverse, results[0, 1:], weights, direction)
        moving = moving and dot(direction, results[0, 1:]) > _TOLERANCE
        slow = iteration > measured_at + _MEASURE_EVERY + size
        if (settings.measures_at_end and not moving) or (settings.measures_if_slow and slow):
            concave, history = measure_hessian(objective, inverse, points, results), len(weights)
            newton_direction(inverse, results[0, 1:], weights, direction)
            moving, measured_at = moving or iteration > measured_at + 1, iteration
        distance = dot(direction, results[0, 1:])
        converged = concave and distance < 100 * _TOLERANCE
        last = not (moving and distance > _TOLERANCE) or calls[0] >= limit or is_set(stop)
        if last and converged and not settings.measures_at_end:
            measure_diagonal(objective, inverse.diagonal, noise, points, results)
        # While each step gains far more than a Gaussian's depth, the mass is still a long way off.
        if last or (len(noise) and iteration >= due and gain < 20 + 4 * size):
            trial, rank, due = 1 - best, inverse.length[0], iteration * settings.spacing
            us, ws = factors[trial, 0, :rank], factors[trial, 1, :rank]
            elbo = _factorise(inverse, scales[trial], us, ws) + size / 2 * math.log(2 * math.pi)
            copy(points[0], means[trial])
            add_multiple(means[trial], 1.0, direction)
            gaussian = means[trial], scales[trial], us, ws
            elbo += _mean_log_density(density, gaussian, noise, points[1], points[2], results[2])
            if best_elbo < elbo < np.inf:
                best, best_rank, best_elbo = trial, rank, elbo
        if last:
            break
        moving = line_search(objective, inverse.diagonal, direction, points, results)
        if moving:
            gain = results[1, 0] - results[0, 0]
            for i in range(size):
                points[2, i], direction[i] = points[1, i] - points[0, i], results[0, i + 1] - results[1, i + 1]
            remember(inverse, history, points[2], direction)
            copy(points[1], points[0])
            copy(results[1], results[0])
    return converged, best_elbo, best, best_rank
