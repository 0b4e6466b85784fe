"""The Kalman filter and smoother over a whole series."""

from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core import storage
from dubio.core.randomness import numpy_stream
from dubio.core.records import Record
from dubio.core.settings import Count, checked
from dubio.inference.state_space import recursion
from dubio.inference.state_space.forward_loop import Tape
from dubio.inference.state_space.recursion import Position, advance, allocate, wanted
from dubio.inference.state_space.series import Forecast, Series, forecast
from dubio.models.state_space import LinearGaussian


@dataclass(frozen=True, eq=False, repr=False)
class States(Series, Record, kind="kalman_states"):
    """The state at each observed step: `mean` `[T, N]` and `covariance` `[T, N, N]`.

    `residuals`, in the shape of `y`, are the errors of one-step predictions in standard deviations, each given the
    sensors before it too. If the model is right they are independent standard normals. They are NaN where a reading is
    missing, certain, or spent on a diffuse start.
    """

    residuals: Tensor
    model: LinearGaussian
    _y: np.ndarray
    _controls: np.ndarray | None
    _end: Position

    @property
    def log_likelihood(self) -> Tensor:
        """The log density of all the readings. After a diffuse start it is Durbin and Koopman's diffuse one."""
        return torch.tensor(self._end.log_likelihood, dtype=torch.float64)

    def forecast(self, steps: int, controls: Any = None) -> Forecast:
        """The next `steps` observations. Row 0 of `controls` `[steps, U]` leads from the last observed step."""
        return forecast(self.model, self._end, steps, controls, flat=self.residuals.ndim == 1)

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`[n, T, N]`: whole paths of the state given all the observations, whether these are smoothed or not."""
        paths, rng = allocate(checked(n, Count, "the number of draws"), *self.mean.shape), numpy_stream(seed, "paths")
        self._end.require_determined("posterior over paths", throughout=True)
        tapes: list[Tape] = []
        advance(self.model, Position.first(self.model), self._y, self._controls, wanted(mean=paths[0]), tapes)
        paths[1:] = paths[0]
        recursion.sample(tapes, paths, rng)
        return torch.from_numpy(paths)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file that `dubio.load` opens. It holds the model and the observations too."""
        storage.save(self, path)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, log_likelihood={self._end.log_likelihood:.6g})"


def kalman_filter(model: LinearGaussian, y: Any, controls: Any = None) -> States:
    """The state at each step, given the observations up to that step.

    `y` is `[T, M]`, or flat for one sensor, with NaN for a missing reading. Row t of `controls` `[T - 1, U]` acts
    between steps t and t + 1; a further, last row is allowed and has no effect. A state that a diffuse start has not
    yet determined has infinite variance.
    """
    return _run(model, y, controls, smoothed=False)


def kalman_smoother(model: LinearGaussian, y: Any, controls: Any = None) -> States:
    """The state at each step, given all the observations. The arguments are those of `kalman_filter`."""
    return _run(model, y, controls, smoothed=True)


def _run(model: LinearGaussian, y: Any, controls: Any, *, smoothed: bool) -> States:
    start, rows = Position.first(model), model._observations(y)
    steps, size, moves = len(rows), model._states, model._controls(controls, len(rows) - 1, spare=1)
    covariance, mean, residuals = allocate(steps, size, size), allocate(steps, size), np.full_like(rows, np.nan)
    if smoothed:
        tapes: list[Tape] = []
        end = advance(model, start, rows, moves, wanted(mean=mean, residuals=residuals), tapes)
        end.require_determined("smoothed state", throughout=True)
        recursion.smooth(tapes, mean, covariance)
    else:
        end = advance(model, start, rows, moves, wanted(mean=mean, covariance=covariance, residuals=residuals))
    errors = torch.from_numpy(residuals if rows.shape[1] > 1 or np.ndim(y) == 2 else residuals[:, 0])
    return States(torch.from_numpy(mean), torch.from_numpy(covariance), 0, errors, model, rows, moves, end)
