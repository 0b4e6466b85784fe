"""BFGS from the measured curvature, so that the path to a maximum does not depend on the parameters' units.

SciPy's L-BFGS starts from the identity, which has units, and costs more for each step than a short series' likelihood.
A probe is one row: a point, the log likelihood there, and its gradient.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.native.jit import call, copy, inner, native_in_place

ROUGH, FINE = 1e-3, 1e-10  # gains in log likelihood at which a search stops
_ROUNDS, _ITERATIONS = 8, 60
_LONGEST = 2.0  # step in a logarithm
_FARTHEST = 120.0  # that a logarithm may move in all
_FLAT = 0.2  # the curvature below which a logarithm may be on a plateau
_TOP, _RIDGE, _RISING = range(3)


class Workspace(NamedTuple):
    logarithmic: np.ndarray
    stop: np.ndarray  # set if the objective has raised an exception
    probes: np.ndarray  # the current one, a trial, the best trial, and the first
    vectors: np.ndarray  # a direction, the image of the gradient's change, and each coordinate's standard error
    inverse: np.ndarray  # of minus the Hessian
    hessian: np.ndarray
    eigenvectors: np.ndarray


@native_in_place
def climb(objective: Any, work: Workspace, tolerance: float, resumed: bool) -> bool:
    """Move the current probe to a local maximum, and say whether it got there. If `resumed`, `inverse` is known."""
    here, size = work.probes[0], len(work.inverse)
    copy(here, work.probes[3])
    if not (resumed or math.isfinite(_evaluate(objective, work, here))):
        return False
    for attempt in range(-int(resumed), _ROUNDS):
        before = here[size]
        if attempt >= 0:
            _measure_curvature(objective, work)
        ending = _bfgs(objective, work, tolerance)
        if attempt < 0:
            continue
        climbed = here[size]
        for i in range(size):
            if work.logarithmic[i]:
                if ending != _RISING and max(work.vectors[2, i] ** 2, work.inverse[i, i]) * _FLAT > 1:
                    _cross_plateau(objective, work, i, tolerance)
                if abs(here[i] - work.probes[3, i]) > _FARTHEST:
                    return False
        # A rough search trusts BFGS's estimate of the curvature. A fine one ends only when a fresh one agrees.
        gained = here[size] - (climbed if ending != _RISING and tolerance >= ROUGH else before)
        if gained < max(10 * tolerance, 10 * ROUGH if ending == _RIDGE else 1e-6) + 1e-12 * abs(before):
            return True
    return False


@inner
def _evaluate(objective: Any, work: Workspace, probe: Any) -> float:
    """The value, or minus infinity if it or the gradient is not finite."""
    size, total = len(work.inverse), math.nan
    if not work.stop[0]:
        call(objective, probe, probe[size:])
        total = 0.0
        for i in range(size, len(probe)):
            total += probe[i]
    probe[size] = probe[size] if math.isfinite(total) else -math.inf
    return probe[size]


@inner
def _measure_curvature(objective: Any, work: Workspace) -> None:
    """From differences of the gradient, each over a step that is small beside that coordinate's standard error."""
    here, trial, size = work.probes[0], work.probes[1], len(work.inverse)
    hessian, scales, units, axes = work.hessian, work.vectors[0], work.vectors[2], work.eigenvectors
    for i in range(size):
        step = 1e-3 * (1.0 if work.logarithmic[i] else units[i] or abs(here[i]) or 1.0)
        for j in range(size):
            hessian[i, j], axes[i, j] = 0.0, i == j
        for _ in range(8):
            copy(here, trial)
            trial[i] += step
            if not math.isfinite(_evaluate(objective, work, trial)):
                step *= -0.1
                continue
            for j in range(size):
                hessian[i, j] = (here[size + 1 + j] - trial[size + 1 + j]) / step
            bend = abs(hessian[i, i]) * step * step
            if bend < 1e-2 and (bend > 1e-10 or work.logarithmic[i]):
                break
            step *= min(max(1e-3 / math.sqrt(bend), 1e-6), 1e4)
        bend = abs(hessian[i, i])
        units[i] = 1 / math.sqrt(max(bend, 1e-12) if work.logarithmic[i] or not bend else bend)
        scales[i] = min(units[i], 30.0) if work.logarithmic[i] else units[i]
    for i in range(size):
        for j in range(i + 1):
            hessian[i, j] = hessian[j, i] = (hessian[i, j] + hessian[j, i]) / 2 * scales[i] * scales[j]
    _diagonalise(hessian, axes)
    for i in range(size):
        for j in range(size):
            total = 0.0
            for k in range(size):  # the eigenvalues' sizes lead uphill from a saddle too
                total += axes[k, i] * axes[k, j] / max(abs(hessian[k, k]), 1e-3)
            work.inverse[i, j] = total * scales[i] * scales[j]


@inner
def _diagonalise(matrix: Any, axes: Any) -> None:
    """Jacobi's rotations. The rows of `axes`, which start as the identity, become the eigenvectors."""
    for _ in range(8):
        for i in range(len(matrix)):
            for j in range(i):
                if abs(matrix[i, j]) > 1e-9:
                    angle = 0.5 * math.atan(2 * matrix[i, j] / (matrix[i, i] - matrix[j, j]))
                    c, s = math.cos(angle), math.sin(angle)
                    for k in range(len(matrix)):
                        matrix[i, k], matrix[j, k] = _rotated(matrix[i, k], matrix[j, k], c, s)
                        axes[i, k], axes[j, k] = _rotated(axes[i, k], axes[j, k], c, s)
                    for k in range(len(matrix)):
                        matrix[k, i], matrix[k, j] = _rotated(matrix[k, i], matrix[k, j], c, s)


@inner
def _rotated(first: float, second: float, cosine: float, sine: float) -> tuple[float, float]:
    return cosine * first + sine * second, cosine * second - sine * first


@inner
def _bfgs(objective: Any, work: Workspace, tolerance: float) -> int:
    """It ends at the top, still rising, or creeping along a ridge of models that the data cannot tell apart."""
    here, best, size = work.probes[0], work.probes[2], len(work.inverse)
    direction, image, inverse, earlier = work.vectors[0], work.vectors[1], work.inverse, -math.inf
    for iteration in range(_ITERATIONS + 2 * size):
        if iteration % (6 + size) == 0:
            if here[size] - earlier < ROUGH:
                return _RIDGE
            earlier = here[size]
        slope, largest = 0.0, 1e-3
        for i in range(size):
            direction[i] = 0.0
            for j in range(size):
                direction[i] += inverse[i, j] * here[size + 1 + j]
            slope += direction[i] * here[size + 1 + i]
            largest = max(largest, abs(direction[i]) * work.logarithmic[i])
        if not slope > 2 * tolerance + 1e-15 * abs(here[size]):
            return _TOP
        length = _line_search(objective, work, slope, _LONGEST / largest)
        if length == 0:
            return _TOP
        bend, stretch = 0.0, 0.0
        for i in range(size):
            image[i], direction[i] = 0.0, direction[i] * length
            for j in range(size):
                image[i] += inverse[i, j] * (here[size + 1 + j] - best[size + 1 + j])
            bend += direction[i] * (here[size + 1 + i] - best[size + 1 + i])
            stretch += image[i] * (here[size + 1 + i] - best[size + 1 + i])
        if bend > 1e-10 * length * slope:
            for i in range(size):
                for j in range(size):
                    crossed = direction[i] * image[j] + image[i] * direction[j]
                    inverse[i, j] += ((1 + stretch / bend) * direction[i] * direction[j] - crossed) / bend
        copy(best, here)
    return _RISING


@inner
def _line_search(objective: Any, work: Workspace, slope: float, longest: float) -> float:
    """The length of a step that gains enough, whose probe becomes the best trial; 0 if there is none."""
    here, trial, best, size = work.probes[0], work.probes[1], work.probes[2], len(work.inverse)
    length, found, shrunk = min(1.0, longest), 0.0, False
    for _ in range(25):
        for i in range(size):
            trial[i] = here[i] + length * work.vectors[0, i]
        reached, onwards = _evaluate(objective, work, trial), 0.0
        if reached > (best[size] if found else here[size] + 1e-4 * length * slope):
            found = length
            copy(trial, best)
            for i in range(size):
                onwards += trial[size + 1 + i] * work.vectors[0, i]
            if shrunk or length >= longest or onwards < 0.7 * slope:
                break
            length = min(3 * length, longest)
        elif found or length * slope < 1e-13 * (1 + abs(here[size])):
            break
        else:  # to the top of a parabola
            fraction = 0.5 * length * slope / (here[size] + length * slope - reached)
            length, shrunk = length * min(max(fraction, 0.1), 0.5), True
    return found


@inner
def _cross_plateau(objective: Any, work: Workspace, axis: int, tolerance: float) -> None:
    """The slope in a log variance vanishes as that tends to zero, but its sign still says which way is better."""
    here, trial, size = work.probes[0], work.probes[1], len(work.inverse)
    floor, slope, sign = here[size] - 1e-6, abs(here[size + 1 + axis]), math.copysign(1.0, here[size + 1 + axis])
    copy(here, trial)
    for _ in range(25 * (slope > 0)):
        trial[axis] += 3 * sign
        if _evaluate(objective, work, trial) > here[size]:
            copy(trial, here)
        slope, before = sign * trial[size + 1 + axis], slope
        if not (trial[size] > floor and slope > 0) or slope < min(before, tolerance):
            break
