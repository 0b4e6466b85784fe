"""A linear Gaussian model's log likelihood and its gradient, at a point in the space of its unknown parameters."""

import math
from typing import Any

import numpy as np

from dubio.core.errors import InputError, counted
from dubio.inference.state_space.objective import ArrayLikelihood, Arrays, arrays_of
from dubio.inference.state_space.parameters import Parameterisation
from dubio.inference.state_space.recursion import run_filter
from dubio.inference.state_space.search import Optimum
from dubio.models.state_space.linear_gaussian import CHECKING


class PointLikelihood:
    """The log likelihood and its gradient at a point, where each parameter is one of the model's arrays."""

    def __init__(self, parameters: Parameterisation, y: np.ndarray, controls: np.ndarray | None, bar: Any) -> None:
        self.parameters, self._y, self._controls, self._bar = parameters, y, controls, bar
        self._first = first = parameters.model(parameters.start)
        first._require_steps(len(y))
        self._diffuse = 0 if isinstance(first.initial_cov, str) else int(np.isinf(first.initial_cov.numpy()).sum())
        self._whole = ArrayLikelihood(first, y, controls)
        self.head: ArrayLikelihood | None = None
        self.readings, unknown = int(np.isfinite(y).sum()) - self._diffuse, len(parameters.start)
        if self.readings < unknown or not math.isfinite(self._whole({}, -1)[0]):
            end = run_filter(first, y, controls)  # which says what is wrong with a model that cannot give y
            self.readings += len(end.root) - end.proper
        if self.readings < unknown:
            raise InputError(
                f"there are {counted(unknown, 'number')} to learn from only {counted(self.readings, 'reading')}, not "
                "counting those that a diffuse start uses up; add observations, or learn less"
            )

    def arrays_at(self, point: np.ndarray) -> Arrays | None:
        return self.parameters.values(point)

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        arrays = self.parameters.values(point)
        value, score = self._score(arrays, arrays)
        return value, self.parameters.pullback(point, score) if math.isfinite(value) else point

    def _score(self, arrays: Arrays, wanted: Any) -> tuple[float, Arrays]:
        self._bar.update()
        value, score = self._whole(arrays, *(options := self._options(wanted)))
        if self.head is None or not math.isfinite(value):
            return value, score
        early, part = self.head(arrays, *options)
        score = {name: score[name].copy() for name in wanted}
        for name in score.keys() & part.keys():
            score[name][: len(part[name])] -= part[name]
        return value - early, score

    def _options(self, wanted: Any) -> tuple[int, bool]:
        return self._first._states if "transition" in wanted else 0, "observation" in wanted

    def fastest(self, wanted: Any) -> Any:
        """This objective, or its native twin where there is one. `wanted` names the arrays that move."""
        if (kinds := self.parameters.kinds) is None:
            return self
        return self._whole.natively(self.arrays_at, self.parameters.start, kinds, *self._options(wanted)) or self

    def condition(self) -> bool:
        """From now on, condition on the steps that determine a diffuse start, if there are any such."""
        steps = int(np.searchsorted(np.isfinite(self._y).sum(1).cumsum(), self._diffuse)) + 1
        if not self._diffuse or 2 * (steps := max(steps, self._diffuse)) > len(self._y):
            return False
        self.head = ArrayLikelihood(self._first, self._y[:steps], self._controls)
        return True

    def unconditioned(self, point: np.ndarray) -> float:
        return self._whole(self.arrays_at(point) or {}, -1)[0]

    def checked(self, point: np.ndarray) -> tuple[float, bool]:
        """The log likelihood, and whether the covariance form was surely accurate enough to give it."""
        if math.isfinite(value := self.unconditioned(point)) and self._whole.is_accurate:
            return value, True
        return self.by_square_root(point), False

    def by_square_root(self, point: np.ndarray) -> float:
        try:
            model = self.parameters.model(point)
            return run_filter(model, self._y, self._controls).log_likelihood
        except (InputError, np.linalg.LinAlgError):
            return -math.inf

    def agrees(self, found: Optimum, value: float) -> bool:
        """Whether the covariance form has kept enough digits. Redundant diffuse states only shift it by a constant."""
        if abs(offset := value - found.value) < (tolerance := 1e-4 + 1e-10 * abs(value)):
            return True
        near = found.point + 0.01 * self.parameters.logarithmic
        return abs(self.by_square_root(near) - self.unconditioned(near) - offset) < tolerance and self._diffuse > 0

    def by_differences(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The slow twin, on the square-root filter."""
        self._bar.update()
        steps = 1e-5 * np.where(self.parameters.logarithmic, 1.0, np.abs(point) + 1e-3)
        rises = [self.by_square_root(point + step) - self.by_square_root(point - step) for step in np.diag(steps)]
        return self.by_square_root(point), np.nan_to_num(np.array(rises) / (2 * steps), posinf=0, neginf=0)


class FunctionLikelihood(PointLikelihood):
    """The function may use NumPy, so its own derivative is taken by differences. That involves no filtering."""

    def arrays_at(self, point: np.ndarray) -> Arrays | None:
        try:
            return arrays_of(self.parameters.model(point))
        except (ValueError, ArithmeticError):
            return None

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        if (arrays := self.arrays_at(point)) is None:
            return math.nan, point
        flat, unchecked = _flat(arrays), CHECKING.set(False)
        try:
            jacobian = np.array([self._derivative(point, axis, flat) for axis in range(len(point))])
        finally:
            CHECKING.reset(unchecked)
        moves, columns, start = np.count_nonzero(jacobian, 0), {}, 0
        for name, values in arrays.items():
            if moves[start : start + values.size].any():
                columns[name] = start
            start += values.size
        value, score = self._score(arrays, columns)
        gradient = np.zeros(len(point))
        for name, start in columns.items() if math.isfinite(value) else ():
            gradient += jacobian[:, start : start + score[name].size] @ score[name].ravel()
        return value, gradient

    def fastest(self, wanted: Any) -> Any:
        return self

    def _derivative(self, point: np.ndarray, axis: int, flat: np.ndarray) -> np.ndarray:
        step, moved = 1e-7 * (1.0 if self.parameters.logarithmic[axis] else abs(point[axis]) or 1.0), point.copy()
        for _ in range(4):
            moved[axis] = point[axis] + step
            if (arrays := self.arrays_at(moved)) is None:
                step = -step
            elif (np.abs(change := _flat(arrays) - flat) > 1e-10 * np.abs(flat)).any():
                return change / step
            else:
                step *= 200
        return np.zeros(len(flat))


class AffineLikelihood(PointLikelihood):
    """For a function whose arrays are affine in its parameters, as most are. The search then never has to call it."""

    def __init__(self, general: FunctionLikelihood, base: Arrays, values: np.ndarray, jacobian: np.ndarray) -> None:
        vars(self).update(vars(general))
        self._general, self._parts, start = general, {}, 0
        for name, array in base.items():
            if (block := jacobian[:, start : (start := start + array.size)]).any():
                rest = array - (values @ block).reshape(array.shape)
                self._parts[name] = np.where(np.abs(rest) > 1e-12 * np.abs(array), rest, 0.0), block.copy()
        self._fixed = {name: array for name, array in base.items() if name not in self._parts}

    @classmethod
    def of(cls, general: FunctionLikelihood) -> "AffineLikelihood | None":
        """None if the function is not affine at the points that are tried, or has covariances that need checking."""
        start = general.parameters.start
        points = [start, *(start + 0.25 * np.eye(len(start)))]
        each = [arrays for arrays in map(general.arrays_at, points) if arrays is not None]
        if len(each) < len(points):
            return None
        values, flats = np.array([_flat(general.parameters.values(point)) for point in points]), list(map(_flat, each))
        jacobian = (np.array(flats[1:]) - flats[0]) / (values[1:] - values[0]).diagonal()[:, None]
        affine = cls(general, each[0], values[0], jacobian)
        for name in filter(affine._parts.__contains__, ("transition_cov", "observation_cov", "initial_cov")):
            if any((arrays[name] * (1 - np.eye(arrays[name].shape[-1]))).any() for arrays in each):
                return None
        return affine if affine.holds_at(start - 0.1 - 0.1 * np.sin(np.arange(len(start))) ** 2) else None

    def holds_at(self, point: np.ndarray) -> bool:
        built, expected = self._general.arrays_at(point), self._fixed | self.arrays_at(point)
        return built is not None and all(
            (np.abs(built[n] - expected[n]) <= 1e-10 * np.abs(built[n])).all() for n in expected
        )

    def arrays_at(self, point: np.ndarray) -> Arrays:
        values = _flat(self.parameters.values(point))
        return {name: rest + (values @ block).reshape(rest.shape) for name, (rest, block) in self._parts.items()}

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        value, score = self._score(self.arrays_at(point), self._parts)
        if not math.isfinite(value):
            return value, point
        gradient = sum(block[:, : score[name].size] @ score[name].ravel() for name, (_, block) in self._parts.items())
        return value, gradient * self.parameters.slopes(point)


def _flat(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.ravel(values) for values in arrays.values()])
