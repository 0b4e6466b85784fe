"""BFGS from the measured curvature, so that the path to a maximum does not depend on the parameters' units.

SciPy's L-BFGS starts from the identity, which has units, and costs more for each step than a short series' likelihood.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a log likelihood and its gradient; NaN where undefined

ROUGH, FINE = 1e-3, 1e-10  # gains in log likelihood at which a search stops
_AGREEMENT = 0.2  # between two rough searches
_ROUNDS, _ITERATIONS = 8, 60
_LONGEST = 2.0  # step in a logarithm
_FARTHEST = 120.0  # that a logarithm may move in all
_FLAT = 0.2  # the curvature below which a logarithm may be on a plateau


class Optimum(NamedTuple):
    value: float
    point: np.ndarray
    converged: bool
    gradient: np.ndarray | None = None  # with these two, a finer search can carry on
    inverse: np.ndarray | None = None


class Curvature(NamedTuple):
    inverse: np.ndarray  # of minus the Hessian, made positive definite
    units: np.ndarray  # each coordinate's standard error if the others were known


def maximise(
    objective: Objective, start: np.ndarray | Optimum, logarithmic: np.ndarray, tolerance: float = FINE
) -> Optimum:
    """The local maximum from `start`. The `logarithmic` coordinates are logarithms or logits, which have plateaus."""
    with np.errstate(all="ignore"):
        if isinstance(start, Optimum) and start.gradient is not None and start.inverse is not None:
            known = start.point, start.value, start.gradient, start.inverse
            start, value, gradient, *_ = _bfgs(objective, *known, logarithmic, tolerance)
        else:
            value, gradient = objective(start := start.point if isinstance(start, Optimum) else start)
        point, units = start, None
        if not math.isfinite(value):
            return Optimum(-math.inf, start, False)
        for _ in range(_ROUNDS):
            before, (inverse, units) = value, curvature(objective, point, gradient, logarithmic, units)
            point, value, gradient, inverse, ending = _bfgs(
                objective, point, value, gradient, inverse, logarithmic, tolerance
            )
            settled = ending != "rising"
            climbed = value
            (flat,) = (logarithmic & (np.maximum(units**2, inverse.diagonal()) > 1 / _FLAT)).nonzero()
            for axis in flat if settled else ():
                point, value, gradient = _cross_plateau(objective, point, value, gradient, axis, tolerance)
            if _largest((point - start) * logarithmic) > _FARTHEST:
                break
            # A rough search trusts BFGS's estimate of the curvature. A fine one ends only when a fresh one agrees.
            gained = value - (climbed if settled and tolerance >= ROUGH else before)
            if gained < max(10 * tolerance, 10 * ROUGH if ending == "ridge" else 1e-6) + 1e-12 * abs(value):
                return Optimum(value, point, True, gradient, inverse)
    return Optimum(value, point, False)


def best_of(
    objective: Objective,
    starts: Iterable[np.ndarray],
    logarithmic: np.ndarray,
    least: int,
    known: Iterable[Optimum] = (),
) -> Optimum:
    """Search roughly from at `least` so many starts, and go on until two agree on the best. Then refine that one."""
    found = list(known)
    for start in starts:
        found.append(maximise(objective, start, logarithmic, ROUGH))
        found.sort(key=lambda optimum: -optimum.value)
        if len(found) >= max(least, 2) and found[0].value - found[1].value < _AGREEMENT:
            break
    return maximise(objective, found[0], logarithmic)


def curvature(
    objective: Objective,
    point: np.ndarray,
    gradient: np.ndarray,
    logarithmic: np.ndarray,
    units: np.ndarray | None = None,
    axes: np.ndarray | None = None,
) -> Curvature:
    """From differences of the gradient along these `axes`, each over a step that is small beside its standard error."""
    from scipy.linalg.lapack import dsyev

    chosen = list(range(len(point))) if axes is None else axes.tolist()
    hessian, found, scales = np.zeros((len(chosen), len(chosen))), [], []
    for row, axis in enumerate(chosen):
        step = 1e-3 * (1.0 if logarithmic[axis] else abs(point[axis]) or 1.0 if units is None else units[row])
        for _ in range(8):
            moved = point.copy()
            moved[axis] += step
            value, slope = objective(moved)
            if not math.isfinite(value + sum(slope.tolist())):
                step *= -0.1
                continue
            hessian[row] = (gradient - slope if axes is None else (gradient - slope)[axes]) / step
            bend = abs(hessian[row, row]) * step**2
            if bend < 1e-2 and (bend > 1e-10 or logarithmic[axis]):
                break
            step *= min(max(1e-3 / math.sqrt(bend or 1e-300), 1e-6), 1e4)
        bend = abs(hessian[row, row])
        found.append(1 / math.sqrt(max(bend, 1e-12) if logarithmic[axis] or not bend else bend))
        scales.append(min(found[-1], 30.0) if logarithmic[axis] else found[-1])
    column = np.array(scales)[:, None]
    values, vectors, _ = dsyev((hessian + hessian.T) * column * (column.T / 2))
    vectors *= column
    return Curvature(vectors / np.maximum(np.abs(values), 1e-3) @ vectors.T, np.array(found))


def _bfgs(
    objective: Objective,
    point: np.ndarray,
    value: float,
    gradient: np.ndarray,
    inverse: np.ndarray,
    logarithmic: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray, str]:
    """It ends at the "top", still "rising", or creeping along a "ridge" of models that the data cannot tell apart."""
    values, window = [value], 6 + len(point)
    for _ in range(_ITERATIONS + 2 * len(point)):
        if len(values) > window and value - values[-window] < ROUGH:
            return point, value, gradient, inverse, "ridge"
        direction = inverse @ gradient
        slope = float(direction @ gradient)
        if not slope > 2 * tolerance + 1e-15 * abs(value):
            return point, value, gradient, inverse, "top"
        longest = _LONGEST / max(_largest(direction * logarithmic), 1e-3)
        length, best, shrunk = min(1.0, longest), None, False
        for _ in range(25):
            reached, there = objective(trial := point + (step := length * direction))
            if reached > (value + 1e-4 * length * slope if best is None else best[1]):
                best = trial, reached, there, step
                if shrunk or length >= longest or there @ direction < 0.7 * slope:
                    break
                length = min(3 * length, longest)
            elif best is not None or length * slope < 1e-13 * (1 + abs(value)):
                break
            else:  # to the top of a parabola
                fraction = 0.5 * length * slope / (value + length * slope - reached) if reached < math.inf else 0.0
                length, shrunk = length * min(max(fraction, 0.1), 0.5), True
        if best is None:
            return point, value, gradient, inverse, "top"
        change, (point, value, gradient, step) = gradient - best[2], best
        values.append(value)
        if (bend := float(step @ change)) > 1e-12 * slope:
            image = inverse @ change
            half = step[:, None] * (0.5 * (bend + float(change @ image)) / bend**2 * step - image / bend)
            inverse = inverse + half + half.T
    return point, value, gradient, inverse, "rising"


def _largest(values: np.ndarray) -> float:
    return max(map(abs, values.tolist()))  # far quicker than NumPy on so few


def _cross_plateau(
    objective: Objective, point: np.ndarray, value: float, gradient: np.ndarray, axis: int, tolerance: float
) -> tuple[np.ndarray, float, np.ndarray]:
    """The slope in a log variance vanishes as that tends to zero, but its sign still says which way is better."""
    best, trial, sign, slope = (point, value, gradient), point, np.sign(gradient[axis]), abs(gradient[axis])
    for _ in range(25 if sign else 0):
        trial = trial.copy()
        trial[axis] += 3 * sign
        reached, there = objective(trial)
        if reached > best[1]:
            best = trial, reached, there
        slope, before = sign * there[axis], slope
        if not (reached > value - 1e-6 and slope > 0) or slope < min(before, tolerance):
            break
    return best
