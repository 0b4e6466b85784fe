"""Scoring in a trust region (Nocedal and Wright, 2006, chapter 4): Newton's method with the information as curvature.

It needs about a quarter of the evaluations that L-BFGS does. Where the model is wrong the information is not the
curvature, so the latest steps correct it by BFGS updates.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from dubio.core.progress import progress
from dubio.inference.lbfgs import Minimum

_EVALUATIONS = 60
_SECANTS, _SECANT_REACH = 4, 1.0
_LONGEST_STEP, _SHORTEST_STEP = 4.0, 1e-6


class ScoredObjective(ABC):
    """A log density that can also give its information matrix."""

    @abstractmethod
    def evaluate(self, point: np.ndarray, gradient: bool, information: bool) -> tuple[float, np.ndarray, np.ndarray]:
        """The value, the gradient and the information. Those not asked for mean nothing."""

    def __call__(self, point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
        return self.evaluate(point, gradient, False)[:2]


def maximise_by_scoring(
    objective: ScoredObjective,
    start: np.ndarray,
    bounds: Sequence[tuple[float, float]],
    gain: float,
    description: str,
    known: Sequence[Minimum] = (),
) -> Minimum:
    """The minimum of minus `objective`, to within about `gain`. It stops early once it is heading for a `known` one."""
    (low, high), point, radius = np.transpose(bounds), start, 1.0
    secants: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_SECANTS)
    with progress(description, None, "evaluation") as bar, np.errstate(all="ignore"):
        value, gradient, information = objective.evaluate(point, True, True)
        if not np.isfinite(value + gradient.sum() + information.sum()):
            return Minimum(start, math.inf, False)
        for _ in range(_EVALUATIONS):
            bar.update()
            free = ~((point <= low) & (gradient < 0) | (point >= high) & (gradient > 0))
            curvature = _corrected(information, secants)
            if not free.all():
                curvature = curvature * np.outer(free, free)
            step, inside = _step(curvature, gradient * free, radius)
            target = np.clip(point + step, low, high)
            if gradient @ step - step @ curvature @ step / 2 < gain and (inside or radius >= 1):
                return Minimum(point, -value, True)
            for other in known:
                if (
                    other.value <= -value
                    and inside
                    and (target - other.point) @ information @ (target - other.point) < 1
                ):
                    return other
            step = target - point
            length, promised = math.sqrt(step @ step), gradient @ step - step @ curvature @ step / 2
            found = objective.evaluate(target, True, True)
            rise = found[0] - value if np.isfinite(found[1].sum() + found[2].sum()) else math.nan
            if length > _SECANT_REACH:
                secants.clear()
            elif math.isfinite(rise):
                secants.append((step, gradient - found[1]))
            if rise > 0:
                point, (value, gradient, information) = target, found
            if not rise > max(promised / 4, 0):
                radius = length / 3
            elif rise > 0.6 * promised:
                radius = min(max(radius, 2 * length), _LONGEST_STEP)
            if radius < _SHORTEST_STEP:  # the value's rounding errors hide any further gain
                return Minimum(point, -value, True)
    return Minimum(point, -value, False)


def _corrected(curvature: np.ndarray, secants: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """BFGS updates with Powell's damping, which keeps the matrix positive."""
    for step, change in secants:
        expected = curvature @ step
        if (along := step @ expected) > 0:
            if (seen := step @ change) < 0.2 * along:
                change = expected + 0.8 * along / (along - seen) * (change - expected)
            curvature = (
                curvature + change[:, None] * (change / (step @ change)) - expected[:, None] * (expected / along)
            )
    return curvature


def _step(curvature: np.ndarray, gradient: np.ndarray, radius: float) -> tuple[np.ndarray, bool]:
    """The quadratic's maximum within about `radius` (More and Sorensen, 1983), and whether it lies inside."""
    from scipy.linalg.lapack import dposv

    _, step, singular = dposv(curvature, gradient)
    if not singular and step @ step <= radius**2:
        return step, True
    values, vectors = np.linalg.eigh(curvature)
    values, along, damping = np.maximum(values, 1e-9), gradient @ vectors, 0.0
    while (length := math.sqrt((step := along / (values + damping)) @ step)) > 1.05 * radius:
        damping += (length / radius - 1) * length**2 / (step @ (step / (values + damping)))
    return vectors @ step, damping == 0
