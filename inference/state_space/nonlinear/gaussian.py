"""The extended and unscented Kalman filters and smoothers over a whole series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import column_names
from dubio.core.errors import warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space.kalman import States, kalman_filter, kalman_smoother
from dubio.inference.state_space.nonlinear.consistency import block_sums, inconsistency
from dubio.inference.state_space.nonlinear.inputs import moves_of, on_grid_of, readings
from dubio.inference.state_space.nonlinear.passes import Pass, Position
from dubio.inference.state_space.nonlinear.steps import TAPE, Extended, Rule, Unscented
from dubio.inference.state_space.recursion import allocate
from dubio.inference.state_space.series import Forecast, Series
from dubio.models.state_space import LinearGaussian, StateSpace
from dubio.models.state_space.timeline import Timeline


@dataclass(frozen=True, eq=False, repr=False)
class NonlinearStates(Series, Saveable, kind="nonlinear_states"):
    """A Gaussian approximation of the state at each observed step: `mean` `[T, N]` and `covariance` `[T, N, N]`.

    `residuals`, in the shape of `y`, are the errors of one-step predictions in standard deviations, each given the
    sensors before it too. They are NaN where a reading is missing or certain.
    """

    residuals: Tensor
    model: StateSpace
    _rule: Rule
    _y: np.ndarray
    _controls: np.ndarray | None
    _end: Position

    @property
    def log_likelihood(self) -> Tensor:
        """The filter's approximation of the log density of all the readings."""
        return torch.tensor(self._end.log_likelihood, dtype=torch.float64)

    def forecast(self, steps: int, controls: Any = None) -> Forecast:
        """The next `steps` observations. Row 0 of `controls` `[steps, U]` leads from the last observed step."""
        controls = self._future(controls, steps)
        return forecast(self.model, self._rule, self._end, steps, controls, self.residuals.ndim == 1, self._timeline)

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`[n, T, N]`: paths given all the observations, by backward sampling from `seed`."""
        paths, rng = allocate(checked(n, Count, "the number of draws"), *self.mean.shape), numpy_stream(seed, "paths")
        tape = Pass(self.model, self._rule, self._y, self._controls).forward(*TAPE)[0]
        sources = rng.standard_normal(paths[:, 0].shape)
        with progress("drawing paths", len(self)) as bar:
            for step in reversed(range(len(self))):
                mean, root, shift, link, rest = (tape[name][step] for name in TAPE)
                paths[:, step] = mean + sources @ root.T
                sources = shift + sources @ link.T + rng.standard_normal(sources.shape) @ rest.T
                bar.update()
        return torch.from_numpy(paths)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, log_likelihood={self._end.log_likelihood:.6g})"


def forecast(
    model: StateSpace,
    rule: Rule,
    position: Position,
    steps: int,
    controls: Any,
    flat: bool = False,
    timeline: Timeline | None = None,
) -> Forecast:
    steps, start = checked(steps, Count, "steps"), position.steps
    walk = Pass(model, rule, steps, moves_of(controls, steps - (start == 0)), position)
    found, _ = walk.forward("mean", "covariance", "reading", "reading_cov")
    mean, covariance, reading, reading_cov, *_ = map(torch.from_numpy, found.values())
    states = Series(mean, covariance, start, _timeline=timeline)
    return Forecast(reading[:, 0] if flat else reading, reading_cov, start, states, _timeline=timeline)


def extended_kalman_filter(
    model: StateSpace | LinearGaussian, y: Any, controls: Any = None
) -> NonlinearStates | States:
    """The state at each step given the observations so far, with the model linearised at the mean (Särkkä, 2013).

    It is a square-root filter. It warns if its one-step errors are inconsistent with their covariances.

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` this is `kalman_filter`.
        y: `[T, M]`, or `[T]` for one sensor, with NaN for a missing reading. A pandas index is respected.
        controls: `[T - 1, U]`, if the transition takes them. Row t acts between steps t and t + 1; a further, last row
            is allowed and has no effect.
    """
    return run(model, Extended(), y, controls, smoothed=False)


def extended_kalman_smoother(
    model: StateSpace | LinearGaussian, y: Any, controls: Any = None
) -> NonlinearStates | States:
    """The state at each step given all the observations: the RTS smoother, linearised at the filtered means.

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` this is `kalman_smoother`.
        y: As for `extended_kalman_filter`.
        controls: As for `extended_kalman_filter`.
    """
    return run(model, Extended(), y, controls, smoothed=True)


def unscented_kalman_filter(
    model: StateSpace | LinearGaussian,
    y: Any,
    controls: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float | None = None,
) -> NonlinearStates | States:
    """The state at each step given the observations so far, from 2 N + 1 sigma points (Wan and van der Merwe, 2000).

    It is a square-root filter, and places the points afresh before each reading. It needs no derivatives. It warns if
    its one-step errors are inconsistent with their covariances.

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` this is `kalman_filter`.
        y: As for `extended_kalman_filter`.
        controls: As for `extended_kalman_filter`.
        alpha: The points lie `alpha * sqrt(N + kappa)` standard deviations from the mean.
        beta: The centre's extra weight in a covariance; 2 suits a Gaussian.
        kappa: None is `3 - N`, or 0 if that is negative.
    """
    return run(model, Unscented(alpha, beta, kappa), y, controls, smoothed=False)


def unscented_kalman_smoother(
    model: StateSpace | LinearGaussian,
    y: Any,
    controls: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 2.0,
    kappa: float | None = None,
) -> NonlinearStates | States:
    """The state at each step given all the observations: the unscented RTS smoother (Särkkä, 2008).

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` this is `kalman_smoother`.
        y: As for `extended_kalman_filter`.
        controls: As for `extended_kalman_filter`.
        alpha: As for `unscented_kalman_filter`.
        beta: As for `unscented_kalman_filter`.
        kappa: As for `unscented_kalman_filter`.
    """
    return run(model, Unscented(alpha, beta, kappa), y, controls, smoothed=True)


def run(model: Any, rule: Rule, y: Any, controls: Any, *, smoothed: bool) -> NonlinearStates | States:
    if isinstance(model, LinearGaussian):  # for which either rule is exact
        return (kalman_smoother if smoothed else kalman_filter)(model, y, controls)
    columns = column_names(controls)
    y, controls, timeline = on_grid_of(model, y, controls)
    rows = readings(y)
    walk = Pass(model, rule, rows, moves := moves_of(controls, len(rows) - 1, spare=1))
    found, end = walk.forward(*(TAPE if smoothed else ("mean", "covariance")))
    residuals, is_used = found["residuals"], found["variances"] > 0
    if problem := inconsistency(block_sums(residuals * residuals), block_sums(is_used)):
        warn(problem)
    residuals[~is_used] = np.nan
    if smoothed:
        found, residuals = walk.backward(found), residuals.copy()  # so that the tape, which shares its memory, can go
    errors = torch.from_numpy(residuals if rows.shape[1] > 1 or np.ndim(y) == 2 else residuals[:, 0])
    moments = torch.from_numpy(found["mean"]), torch.from_numpy(found["covariance"])
    return NonlinearStates(*moments, 0, errors, model, rule, rows, moves, end, _timeline=timeline, _columns=columns)
