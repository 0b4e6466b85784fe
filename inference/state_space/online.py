"""The Kalman filter one step at a time."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor
from dubio.core.distributions.gaussian import Gaussian
from dubio.core.errors import InputError, counted, nearest
from dubio.core.storage import Saveable
from dubio.inference.state_space.recursion import FilterState, run_filter
from dubio.inference.state_space.series import Forecast, forecast
from dubio.models.state_space.linear_gaussian import AXES, TRANSITION_AXES, LinearGaussian


class KalmanFilter(Saveable, kind="kalman_filter"):
    """A filter for live data. It keeps only the present, and gives what `kalman_filter` would on the same steps.

    Args:
        model: The `models.LinearGaussian`.
    """

    def __init__(self, model: LinearGaussian) -> None:
        self._filter_state = FilterState.first(model)
        self.model = model

    def step(self, y: Any, controls: Any = None, **arrays: Any) -> Self:
        """Move to the next step and read `y` `[M]` there. NaN marks a missing reading, and None a step with none.

        `controls` `[U]` are those applied since the last step. `arrays` replace the model's for this step alone, as in
        `transition=` after an uneven gap. The first step has no move before it. A refused step changes nothing.
        """
        for name in arrays.keys() - AXES.keys():
            raise InputError(f"a step cannot replace {name!r}; {nearest(name, AXES)}")
        if self.steps == 0 and (controls is not None or arrays.keys() & TRANSITION_AXES.keys()):
            raise InputError("the first observation is of the initial state, so no controls or transition precede it")
        model = replace(self.model, **arrays) if arrays else self.model
        if model._states != self.model._states:
            raise InputError(f"a step cannot change the number of states from {self.model._states}")
        row = np.full(model._sensors, np.nan) if y is None else as_tensor(y, "y").numpy()
        if row.size != model._sensors:
            raise InputError(f"a step reads {counted(model._sensors, 'number')}, but y has {row.size}")
        row = model._observations(row.reshape(1, -1))
        applied = None if controls is None else as_tensor(controls, "controls").view(1, -1)
        moves = model._controls(applied, min(self.steps, 1))
        self._filter_state = run_filter(model, row, moves, state=self._filter_state)
        return self

    @property
    def steps(self) -> int:
        """How many steps have been read."""
        return self._filter_state.steps

    @property
    def mean(self) -> Tensor:
        """`[N]`: the state at the latest step; before any, the prior."""
        return torch.tensor(self._filter_state.mean)

    @property
    def covariance(self) -> Tensor:
        """`[N, N]`, infinite where a diffuse start is not yet determined."""
        finite, flat = (rows.T @ rows for rows in np.split(self._filter_state.root, [self._filter_state.proper]))
        sizes = np.sqrt(flat.diagonal())
        return torch.from_numpy(np.where(abs(flat) > 1e-11 * np.outer(sizes, sizes), np.copysign(np.inf, flat), finite))

    @property
    def state(self) -> Gaussian:
        self._filter_state.require_determined("Gaussian state")
        return Gaussian._of(self.mean.numpy(), self._filter_state.root.T.copy())

    @property
    def log_likelihood(self) -> Tensor:
        """The log density of all the readings so far."""
        return torch.tensor(self._filter_state.log_likelihood, dtype=torch.float64)

    def forecast(self, steps: int, controls: Any = None) -> Forecast:
        """The next `steps` observations `[steps, M]`. Row 0 of `controls` `[steps, U]` leads from the latest step."""
        return forecast(self.model, self._filter_state, steps, controls, flat=False)

    def _state(self) -> dict[str, Any]:
        return {"model": self.model, "position": self._filter_state}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Self:
        restored = cls(state["model"])
        restored._filter_state = state["position"]
        return restored

    def __repr__(self) -> str:
        return f"KalmanFilter({counted(self.steps, 'step')}, mean={self.mean.tolist()})"
