"""The Kalman filter and smoother over a whole series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import column_names
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space import recursion
from dubio.inference.state_space.filter_loop import FilterOutputs, SmootherTape
from dubio.inference.state_space.recursion import FilterState, allocate, run_filter
from dubio.inference.state_space.series import Forecast, Series, forecast
from dubio.models.state_space import LinearGaussian


@dataclass(frozen=True, eq=False, repr=False)
class States(Series, Saveable, kind="kalman_states"):
    """The state at each observed step: `mean` `[T, N]` and `covariance` `[T, N, N]`.

    `residuals`, in the shape of `y`, are the errors of one-step predictions in standard deviations, each given the
    sensors before it too. If the model is right they are independent standard normals. They are NaN where a reading is
    missing, certain, or spent on a diffuse start.
    """

    residuals: Tensor
    model: LinearGaussian
    _y: np.ndarray
    _controls: np.ndarray | None
    _end: FilterState

    @property
    def log_likelihood(self) -> Tensor:
        """The log density of all the readings. After a diffuse start it is Durbin and Koopman's diffuse one."""
        return torch.tensor(self._end.log_likelihood, dtype=torch.float64)

    def forecast(self, steps: int, controls: Any = None) -> Forecast:
        """The next `steps` observations. Row 0 of `controls` `[steps, U]` leads from the last observed step."""
        controls = self._future(controls, steps)
        return forecast(self.model, self._end, steps, controls, flat=self.residuals.ndim == 1, timeline=self._timeline)

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`[n, T, N]`: paths given all the observations, by forward filtering and backward sampling from `seed`."""
        paths, rng = allocate(checked(n, Count, "the number of draws"), *self.mean.shape), numpy_stream(seed, "paths")
        self._end.require_determined("posterior over paths", throughout=True)
        tapes: list[SmootherTape] = []
        run_filter(self.model, self._y, self._controls, FilterOutputs(mean=paths[0]), tapes)
        paths[1:] = paths[0]
        recursion.sample(tapes, paths, rng)
        return torch.from_numpy(paths)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, log_likelihood={self._end.log_likelihood:.6g})"


def kalman_filter(model: LinearGaussian, y: Any, controls: Any = None) -> States:
    """The state at each step, given the observations up to that step (Kalman, 1960).

    It is a square-root filter that takes readings one at a time, with the exact diffuse start of Durbin and Koopman
    (2012). A state that a diffuse start has not yet determined has infinite variance.

    Args:
        model: The `models.LinearGaussian`.
        y: `[T, M]`, or `[T]` for one sensor, with NaN for a missing reading. A pandas index is respected.
        controls: `[T - 1, U]`, if the model has a control matrix. Row t acts between steps t and t + 1; a further,
            last row is allowed and has no effect.
    """
    return _run(model, y, controls, smoothed=False)


def kalman_smoother(model: LinearGaussian, y: Any, controls: Any = None) -> States:
    """The state at each step, given all the observations: the RTS smoother (Rauch, Tung and Striebel, 1965).

    Unlike the original, it inverts no predicted covariance, so those may be singular.

    Args:
        model: The `models.LinearGaussian`.
        y: `[T, M]`, or `[T]` for one sensor, with NaN for a missing reading. A pandas index is respected.
        controls: `[T - 1, U]`, if the model has a control matrix. Row t acts between steps t and t + 1; a further,
            last row is allowed and has no effect.
    """
    return _run(model, y, controls, smoothed=True)


def _run(model: LinearGaussian, y: Any, controls: Any, *, smoothed: bool) -> States:
    start = FilterState.first(model)
    columns = column_names(controls)
    y, controls, timeline = model._on_grid(y, controls)
    rows = model._observations(y)
    steps, size, moves = len(rows), model._states, model._controls(controls, len(rows) - 1, spare=1)
    covariance, mean, residuals = allocate(steps, size, size), allocate(steps, size), np.full_like(rows, np.nan)
    outputs = FilterOutputs(mean=mean, residuals=residuals)
    if smoothed:
        tapes: list[SmootherTape] = []
        end = run_filter(model, rows, moves, outputs, tapes, start)
        end.require_determined("smoothed state", throughout=True)
        recursion.smooth(tapes, mean, covariance)
    else:
        end = run_filter(model, rows, moves, outputs._replace(covariance=covariance), state=start)
    errors = torch.from_numpy(residuals if rows.shape[1] > 1 or np.ndim(y) == 2 else residuals[:, 0])
    moments = torch.from_numpy(mean), torch.from_numpy(covariance)
    return States(*moments, 0, errors, model, rows, moves, end, _timeline=timeline, _columns=columns)
