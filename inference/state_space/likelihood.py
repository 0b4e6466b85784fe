"""The parameters of a state-space model, by maximum likelihood."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dubio.core.arrays import warn_if_shuffled
from dubio.core.errors import InputError, counted, warn
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.inference.lbfgs import minimise
from dubio.inference.state_space.fits import StateSpaceFit, fitter
from dubio.inference.state_space.parameters import Parameterisation, array_parameters, named_parameters
from dubio.inference.state_space.recursion import FilterState, run_filter
from dubio.models.state_space import LinearGaussian

_STEP = 1e-5  # of the central differences
_MIN_GAIN = 1e-6  # a gain in log likelihood that is not worth another restart
_ROUNDS = 12
_LOG_VARIANCE_JUMPS = (3, 8, 13, 20, 30, 45)


def maximum_likelihood(
    model: Any,
    y: Any,
    controls: Any = None,
    *,
    learn: Sequence[str] | Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    starts: int | None = None,
    seed: int = 0,
) -> StateSpaceFit:
    """The model under which `y` is most probable, by the prediction error decomposition (Durbin and Koopman, 2012).

    The search is L-BFGS on finite differences. A covariance that is None is learned as diagonal. One that is given is
    the starting point, and keeps its zero variances, and its diagonal form if it has one.

    Args:
        model: A `models.LinearGaussian`; or, for any other structure, a function from keyword parameters to one.
        y: The observations, as for `kalman_filter`.
        controls: As for `kalman_filter`.
        learn: For a model, the names of its unknown arrays; None is the covariances that are None, or else both.
            For a function, each parameter's name and its starting number or array.
        bounds: For a function, open limits by name, such as `(0, math.inf)` for a variance. None sets no limits.
        starts: The number of starting points. The best result is kept.
        seed: Fixes the starting points after the first.
    """
    starts, first, build = checked(starts, Count | None, "starts"), model, None
    if callable(model):
        named = named_parameters(model, learn, bounds)
        first, build = named.model(named.start), model
    return fitter(first, y, controls, build=build, learn=learn, bounds=bounds, starts=starts, seed=seed)


@fitter.register(LinearGaussian)
def _fit(
    first: LinearGaussian, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: Any, seed: int
) -> StateSpaceFit:
    starts, rng = starts or 3, numpy_stream(seed, "starts")
    parameters = named_parameters(build, learn, bounds) if build else array_parameters(first, y, learn, bounds)
    warn_if_shuffled(y, controls, "y and controls")
    likelihood = _Likelihood(parameters, y, controls)
    # Starting variances may be in quite the wrong units, so first move all their logarithms by the same amount.
    shifts = sorted(range(-60, 61, 4), key=abs) if parameters.logarithmic.any() else [0]
    origin = min((parameters.start + shift * parameters.logarithmic for shift in shifts), key=likelihood.loss)
    jumps = rng.normal(size=(starts - 1, len(origin))) * np.where(parameters.logarithmic, 2, 0.3)
    value, point, converged = min(map(likelihood.maximise, [origin, *origin + jumps]), key=lambda found: found[0])
    if likelihood.fits_exactly(point, value):
        warn("the model can fit y exactly, so the likelihood has no maximum: it rises as the variances tend to zero")
    elif not converged:
        warn("the likelihood was still rising when the search stopped; try other starting values, or learn less")
    values = {name: torch.tensor(array, dtype=torch.float64) for name, array in parameters.values(point).items()}
    return StateSpaceFit(replace(parameters.model(point)), values, torch.tensor(-value, dtype=torch.float64))


class _Likelihood:
    def __init__(self, parameters: Parameterisation, y: Any, controls: Any) -> None:
        self._parameters, self._axes = parameters, np.eye(len(parameters.start))
        first = parameters.model(parameters.start)
        start, self._y = FilterState.first(first), first._observations(y)
        self._controls = first._controls(controls, len(self._y) - 1, spare=1)
        end = run_filter(first, self._y, self._controls, state=start)
        spent = (len(start.root) - start.proper) - (len(end.root) - end.proper)
        self._readings = int(np.isfinite(self._y).sum()) - spent
        if self._readings < len(self._axes):
            raise InputError(
                f"there are {counted(len(self._axes), 'number')} to learn from only "
                f"{counted(self._readings, 'reading')}, not counting those that a diffuse start uses up; "
                "add observations, or learn less"
            )

    def loss(self, point: np.ndarray, y: np.ndarray | None = None) -> float:
        """Minus the log likelihood; infinite where there is no valid model."""
        try:
            with np.errstate(all="ignore"):
                model, rows = self._parameters.model(point), self._y if y is None else y
                return -run_filter(model, rows, self._controls).log_likelihood
        except (InputError, np.linalg.LinAlgError):
            return math.inf

    def maximise(self, point: np.ndarray) -> tuple[float, np.ndarray, bool]:
        """Quasi-Newton rounds until one gains nothing: the loss, the point, and whether that happened."""
        value = self.loss(point)
        for _ in range(_ROUNDS if math.isfinite(value) else 0):
            before, point = value, self._lbfgs(point, value)
            value = self.loss(point)
            # The gradient in a log variance vanishes as that tends to zero, whether or not a larger one is better.
            log_axes = self._axes[self._parameters.logarithmic]
            for trial in [point + jump * axis for axis in log_axes for jump in _LOG_VARIANCE_JUMPS]:
                if (found := self.loss(trial)) < value - _MIN_GAIN:
                    value, point = found, trial
            if before - value < _MIN_GAIN + 1e-11 * self._readings or self.fits_exactly(point, value):
                return value, point, True
        return value, point, False

    def fits_exactly(self, point: np.ndarray, value: float) -> bool:
        """Whether the variances are so small that the last digits of y matter."""
        perturbation = (1e-14 * np.abs(self._y) + 1e-100) * numpy_stream(0, "nudges").normal(size=self._y.shape)
        return not abs(self.loss(point, self._y + perturbation) - value) < 0.1 * self._readings

    def _lbfgs(self, origin: np.ndarray, value: float) -> np.ndarray:
        """One search, in units so small that a unit step changes the loss by no more than a half for each reading."""
        units = np.where(self._parameters.logarithmic, 1.0, 1 + np.abs(origin))
        for i, step in enumerate(0.01 * self._axes):
            while units[i] > 1e-12:
                curvature = self.loss(origin + units * step) + self.loss(origin - units * step) - 2 * value
                if abs(curvature) < 1e-4 * self._readings:
                    break
                units[i] /= 4

        def mean_loss(at: np.ndarray) -> tuple[float, np.ndarray]:
            centre = origin + units * at
            rises = [self.loss(centre + step) - self.loss(centre - step) for step in _STEP * units * self._axes]
            return (self.loss(centre) - value) / self._readings, np.array(rises) / (2 * _STEP * self._readings)

        found = minimise(mean_loss, np.zeros(len(origin)), iterations=100, tolerance=1e-13, description="fitting")
        return origin + units * found.point
