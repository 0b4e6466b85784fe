"""Maximum likelihood for a linear Gaussian model: its arrays, or the parameters of a function that builds it."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dubio.core.errors import InputError, counted, warn
from dubio.core.progress import progress
from dubio.inference.state_space.fits import StateSpaceFit, fitter
from dubio.inference.state_space.objective import ArrayLikelihood, Arrays, arrays_of
from dubio.inference.state_space.parameters import (
    EitherLibrary,
    Parameterisation,
    array_parameters,
    named_parameters,
    typical_variances,
)
from dubio.inference.state_space.recursion import run_filter
from dubio.inference.state_space.search import Optimum, best_of, maximise
from dubio.inference.state_space.starts import Starts, undeclared_scales
from dubio.models.state_space.linear_gaussian import CHECKING, LinearGaussian

MOST_STARTS = 8
_RUNAWAY = 3.0  # a gain in the diffuse part of the log likelihood that only a degenerate model gives


@fitter.register(LinearGaussian)
def _fit(
    first: LinearGaussian, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: Any, seed: int
) -> StateSpaceFit:
    y, controls, _ = first._on_grid(y, controls)
    rows = first._observations(y)
    moves, typical = first._controls(controls, len(rows) - 1, spare=1), typical_variances(first, rows)
    with np.errstate(all="ignore"), progress("fitting", None, "evaluation") as bar:
        if build is None:
            likelihood = _OfArrays(array_parameters(first, typical, learn, bounds), rows, moves, bar)
        else:
            likelihood = _OfFunction(named_parameters(EitherLibrary(build), learn, bounds), rows, moves, bar)
            named = likelihood.parameters
            scales = undeclared_scales(likelihood.arrays_at, named.start, ~named.logarithmic, typical)
            likelihood.parameters = named.with_logarithms(scales)
        parameters = likelihood.parameters
        found = _search(likelihood, typical, starts, seed)
        values, (value, accurate) = parameters.values(found.point), likelihood.checked(found.point)
        if fits_exactly(model := parameters.build(**values), rows, moves, value, typical[1]):
            warn(
                "the model can fit y exactly, so the likelihood has no maximum: it rises as the variances tend to zero"
            )
        else:
            if not (accurate or likelihood.agrees(found, value)):
                found = maximise(likelihood.by_differences, found.point, parameters.logarithmic, 1e-7)
                value, values = found.value, parameters.values(found.point)
                model = parameters.build(**values)
            if not found.converged:
                warn(
                    "the likelihood was still rising when the search stopped; try other starting values, or learn less"
                )
    return StateSpaceFit(
        model,
        {name: torch.tensor(array, dtype=torch.float64) for name, array in values.items()},
        torch.tensor(value, dtype=torch.float64),
    )


def _search(likelihood: "_OfArrays", typical: tuple[np.ndarray, np.ndarray], starts: int | None, seed: int) -> Optimum:
    start, logarithmic = likelihood.parameters.start, likelihood.parameters.logarithmic
    points = Starts(likelihood, likelihood.arrays_at, start, logarithmic, typical, likelihood.readings)
    count, least = starts or MOST_STARTS, starts or (2 if len(start) < 3 else 3)
    if points.touched.isdisjoint(("transition", "observation")) or not likelihood.condition():
        return best_of(likelihood, points(count, seed), logarithmic, least)
    # The diffuse likelihood grows without bound as a diffuse state fades from view. That of the later readings, given
    # those that determine the start, does not. It leads to the diffuse one's maximum, if there is one nearby.
    given = best_of(likelihood, points(count, seed), logarithmic, least)
    likelihood.head, ceiling = None, likelihood.unconditioned(given.point) + _RUNAWAY

    def bounded(point: np.ndarray) -> tuple[float, np.ndarray]:
        if (found := likelihood(point))[0] > ceiling:
            raise OverflowError
        return found

    try:
        if (diffuse := maximise(bounded, given.point, logarithmic)).converged:
            return diffuse
    except OverflowError:
        pass
    return given._replace(value=ceiling - _RUNAWAY)


def fits_exactly(model: LinearGaussian, y: np.ndarray, controls: Any, value: float, typical: np.ndarray) -> bool:
    """Whether the variances are so small that the last digits of y matter."""
    present = np.isfinite(y)
    if model.observation_cov.numpy().diagonal(0, -2, -1).min() > 1e-12 * max(np.abs(y[present]).max() ** 2, *typical):
        return not math.isfinite(value)
    nudged = y + (1e-14 * np.abs(y) + 1e-14 * np.sqrt(typical)) * np.sin(np.arange(y.size) ** 2).reshape(y.shape)
    try:
        return not abs(run_filter(model, nudged, controls).log_likelihood - value) < 0.05 * present.sum()
    except InputError:
        return True


class _OfArrays:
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
        options = self._first._states if "transition" in wanted else 0, "observation" in wanted
        value, score = self._whole(arrays, *options)
        if self.head is None or not math.isfinite(value):
            return value, score
        early, part = self.head(arrays, *options)
        score = {name: score[name].copy() for name in wanted}
        for name in score.keys() & part.keys():
            score[name][: len(part[name])] -= part[name]
        return value - early, score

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


class _OfFunction(_OfArrays):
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
        moves, columns, start = jacobian.any(0), {}, 0
        for name, values in arrays.items():
            if moves[start : start + values.size].any():
                columns[name] = start
            start += values.size
        value, score = self._score(arrays, columns)
        gradient = np.zeros(len(point))
        for name, start in columns.items() if math.isfinite(value) else ():
            gradient += jacobian[:, start : start + score[name].size] @ score[name].ravel()
        return value, gradient

    def _derivative(self, point: np.ndarray, axis: int, flat: np.ndarray) -> np.ndarray:
        step, moved = 1e-7 * (1.0 if self._logarithmic[axis] else abs(point[axis]) or 1.0), point.copy()
        for _ in range(4):
            moved[axis] = point[axis] + step
            if (arrays := self.arrays_at(moved)) is None:
                step = -step
            elif (np.abs(change := _flat(arrays) - flat) > 1e-10 * np.abs(flat)).any():
                return change / step
            else:
                step *= 200
        return np.zeros(len(flat))

    @cached_property
    def _logarithmic(self) -> np.ndarray:
        return self.parameters.logarithmic


def _flat(arrays: Arrays) -> np.ndarray:
    return np.concatenate([values.ravel() for values in arrays.values()])
