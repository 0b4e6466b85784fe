"""The extended and unscented filters one step at a time."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.gaussian import Gaussian
from dubio.core.errors import counted, warn
from dubio.core.storage import Saveable
from dubio.inference.state_space.nonlinear.consistency import BLOCK, inconsistency
from dubio.inference.state_space.nonlinear.gaussian import forecast
from dubio.inference.state_space.nonlinear.inputs import one_step, require_state_space
from dubio.inference.state_space.nonlinear.passes import Pass, Position
from dubio.inference.state_space.nonlinear.steps import Extended, Rule, Unscented, triangular
from dubio.inference.state_space.online import KalmanFilter
from dubio.inference.state_space.series import Forecast
from dubio.models.state_space import LinearGaussian, StateSpace


class _GaussianFilter(Saveable):
    def __new__(cls, model: Any = None, **_: Any) -> Any:
        return KalmanFilter(model) if isinstance(model, LinearGaussian) else super().__new__(cls)

    def __init__(self, model: StateSpace, rule: Rule) -> None:
        self.model, self._rule, self._position = require_state_space(model), rule, Position.first(model)
        self._sums: Any = 0.0  # `[2, 1, M]`: of the latest block's squared residuals, and their number

    def step(self, y: Any, controls: Any = None, **arrays: Any) -> Self:
        """Move to the next step and read `y` `[M]` there. NaN marks a missing reading, and None a step with none.

        `controls` `[U]` are those applied since the last step. `arrays` are this step's `covariates`, `transition_cov`
        or `observation_cov`. The first step has no move before it. A refused step changes nothing.
        """
        model, row, moves, covariates = one_step(self.model, self.steps, y, controls, arrays)
        found, position = Pass(model, self._rule, row, moves, self._position, covariates).forward()
        self._position, self._sums = position, self._sums + np.stack([found["residuals"] ** 2, found["variances"] > 0])
        if self.steps % BLOCK == 0:
            problem, self._sums = inconsistency(self._sums[0], self._sums[1], self.steps - BLOCK, is_live=True), 0.0
            if problem:
                warn(problem)
        return self

    @property
    def steps(self) -> int:
        """How many steps have been read."""
        return self._position.steps

    @property
    def mean(self) -> Tensor:
        """`[N]`: the state at the latest step; before any, the prior."""
        return torch.tensor(self._position.mean)

    @property
    def covariance(self) -> Tensor:
        """`[N, N]`."""
        return torch.from_numpy(self._position.root @ self._position.root.T)

    @property
    def state(self) -> Gaussian:
        return Gaussian._of(self.mean.numpy(), triangular(torch.from_numpy(self._position.root)).numpy())

    @property
    def log_likelihood(self) -> Tensor:
        """The filter's approximation of the log density of all the readings so far."""
        return torch.tensor(self._position.log_likelihood, dtype=torch.float64)

    def forecast(self, steps: int, controls: Any = None) -> Forecast:
        """The next `steps` observations `[steps, M]`. Row 0 of `controls` `[steps, U]` leads from the latest step."""
        return forecast(self.model, self._rule, self._position, steps, controls)

    def _state(self) -> dict[str, Any]:
        return {"model": self.model, "rule": self._rule, "position": self._position, "sums": self._sums}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Self:
        restored = cls.__new__(cls)
        _GaussianFilter.__init__(restored, state["model"], state["rule"])
        restored._position, restored._sums = state["position"], state["sums"]
        return restored

    def __repr__(self) -> str:
        return f"{type(self).__name__}({counted(self.steps, 'step')}, mean={self.mean.tolist()})"


class ExtendedKalmanFilter(_GaussianFilter, kind="extended_kalman_filter"):
    """A filter for live data. It keeps only the present, and gives what `extended_kalman_filter` would.

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` the result is a `KalmanFilter`.
    """

    def __init__(self, model: StateSpace) -> None:
        super().__init__(model, Extended())


class UnscentedKalmanFilter(_GaussianFilter, kind="unscented_kalman_filter"):
    """A filter for live data. It keeps only the present, and gives what `unscented_kalman_filter` would.

    Args:
        model: The `models.StateSpace`. For a `models.LinearGaussian` the result is a `KalmanFilter`.
        alpha: As for `unscented_kalman_filter`.
        beta: As for `unscented_kalman_filter`.
        kappa: As for `unscented_kalman_filter`.
    """

    def __init__(self, model: StateSpace, *, alpha: float = 1.0, beta: float = 2.0, kappa: float | None = None) -> None:
        super().__init__(model, Unscented(alpha, beta, kappa))
