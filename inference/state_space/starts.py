"""Starting points in the data's own units, for parameters whose meaning is found by moving them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from dubio.core.randomness import numpy_stream
from dubio.inference.state_space.objective import Arrays
from dubio.inference.state_space.search import Objective, maximise
from dubio.inference.state_space.search_loop import ROUGH

ArraysAt = Callable[[np.ndarray], Arrays | None]  # None where there is no valid model

_MEANS = {"transition_offset", "observation_offset", "control", "initial_mean"}
_NOISES = ("transition_cov", "observation_cov")


def _moved(point: np.ndarray, axis: int, step: float) -> np.ndarray:
    moved = point.copy()
    moved[axis] += step
    return moved


def _changed(before: Arrays, after: Arrays | None) -> set[str]:
    return {name for name, values in (after or {}).items() if (values != before[name]).any()}


def _only_noise(names: set[str]) -> bool:
    return bool(names) and names <= {*_NOISES, "initial_cov"}


def _variances(arrays: Arrays, typical: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Each state's and sensor's, as a share of what is typical."""
    found = [
        arrays[name].diagonal(0, -2, -1).reshape(-1, len(sizes)).max(0) / sizes if name in arrays else 0 * sizes
        for name, sizes in zip(_NOISES, typical, strict=True)
    ]
    return np.concatenate(found)


def undeclared_scales(arrays_at: ArraysAt, start: np.ndarray, free: np.ndarray, typical: tuple) -> np.ndarray:
    """Which `free` coordinates are variances or standard deviations: their negatives are invalid, or no different."""
    found, base = np.zeros(len(start), bool), arrays_at(start) or {}
    for axis in np.flatnonzero(free & (start != 0)).tolist():
        doubled, negated = (arrays_at(_moved(start, axis, step * start[axis])) for step in (1, -2))
        if doubled and _only_noise(_changed(base, doubled)) and not _changed(base, negated):
            found[axis] = (_variances(doubled, typical) != _variances(base, typical)).any()
    return found


class Starts:
    """It sorts the coordinates into those that move only means, those that scale variances, and the rest."""

    def __init__(
        self,
        objective: Objective,
        arrays_at: ArraysAt,
        start: np.ndarray,
        logarithmic: np.ndarray,
        typical: tuple[np.ndarray, np.ndarray],
        readings: int,
    ) -> None:
        self._objective, self._start, self._logarithmic, self._readings = objective, start, logarithmic, readings
        base = arrays_at(start) or {}
        shares = _variances(base, typical)
        present, means = shares > 0, []
        logs = np.log(shares[present])
        self.touched: set[str] = set()
        powers = np.zeros((len(logs), len(start)))  # of each variance in each coordinate
        for axis in range(len(start)):
            near = arrays_at(_moved(start, axis, 0.5)) or arrays_at(_moved(start, axis, -0.01))
            self.touched |= (names := _changed(base, near))
            if names and names <= _MEANS:
                means.append(axis)
            elif near and _only_noise(names) and (far := arrays_at(_moved(start, axis, 1.0))):
                half, whole = (np.log(_variances(arrays, typical)[present]) - logs for arrays in (near, far))
                if np.abs(whole - 2 * half).max(initial=0) < 0.05 * np.abs(whole).max(initial=0) > 1e-6:
                    powers[:, axis] = whole
        self._means, self._scales = np.array(means, int), powers.any(0)
        targets = np.stack([np.ones(len(logs)), math.log(0.5) - logs], 1)
        # One direction multiplies all variances alike. The other leads to where each is typical of the data.
        self._common, self._to_typical = np.linalg.lstsq(powers, targets, rcond=1e-6)[0].T

    def __call__(self, count: int, seed: int) -> Iterator[np.ndarray]:
        """The data's own start and the user's, the better one first, and then others around them."""
        own = self._start + self._to_typical
        centres = [self._settled(own)]
        if np.abs(self._to_typical).max() > 0.5:
            centres = sorted([*centres, self._settled(self._start)], key=lambda centre: -centre[0])
        yield from (point for _, point in centres[:count])
        rng = numpy_stream(seed, "starts")
        for _ in range(count - len(centres)):
            spread = np.where(self._scales, 2.0, np.where(self._logarithmic, 1.0, 0.3))
            spread[self._means] = 0.0
            jump = spread * rng.normal(size=len(own))
            for shrink in (1.0, -1.0, 0.3, 0.0):
                if math.isfinite((found := self._settled(centres[0][1] + shrink * jump))[0]):
                    break
            yield found[1]

    def _settled(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """With the best common scale of the variances, and means by generalised least squares."""
        value, gradient = self._objective(point)
        if not math.isfinite(value):
            return -math.inf, point
        for _ in range(12):
            before = value
            # This step is exact if all variances move: the log likelihood is then -n s / 2 - a exp(-s).
            shift = math.log(max(1 + 2 * (gradient @ self._common) / self._readings, 1e-8))
            if abs(shift) > 0.5 and (found := self._objective(point + shift * self._common))[0] > value:
                point, (value, gradient) = point + shift * self._common, found
            if len(self._means):
                value, gradient = self._objective(point := self._with_best_means(point))
            if value - before < 1:
                break
        return value, point

    def _with_best_means(self, point: np.ndarray) -> np.ndarray:
        def of_means(means: np.ndarray) -> tuple[float, np.ndarray]:
            moved[self._means] = means
            value, gradient = self._objective(moved)
            return value, gradient[self._means]

        moved = point.copy()
        moved[self._means] = maximise(of_means, point[self._means], self._logarithmic[self._means], 100 * ROUGH).point
        return moved
