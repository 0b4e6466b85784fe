"""An acquisition in the form that the search needs: values at points of the cube, and a way uphill."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.exceptions.errors import OptimizationGradientError
from botorch.generation import gen_candidates_scipy
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
from botorch.utils.safe_math import log_fatplus
from torch import Tensor

from dubio.agents.optimization.acquisitions import Acquisition, Formula, Situation
from dubio.agents.optimization.spaces import Space
from dubio.agents.optimization.surrogate import Surrogate

_ITERATIONS, _TOLERANCE = 25, 1e-4
_FIRST_STEP = 1 / 16  # L-BFGS begins with a step of length 1, which would cross the whole cube
_DIFFERENCE = 1e-5
_SOFTNESS = 1e-2  # of the outcome's sd

Limit = tuple[Surrogate, float | None, float | None]


class Score(Protocol):
    def __call__(self, points: Tensor) -> Tensor:
        """`[N, D]` to `[N]`."""

    def climb(self, starts: Tensor, free: Tensor) -> Tensor:
        """Local maxima from `starts` `[K, D]`, moving the features marked in `free` `[D]`."""


def score_of(acquisition: Acquisition, at: Situation, limits: Sequence[Limit], space: Space) -> Score:
    plain = at.model.gaussian and at.pending is None and not limits
    if plain and (space._region is None or space._listed) and (formula := acquisition._formula(at)):
        return ByDifferences(partial(_closed_form, at.model, formula))
    function = acquisition._build(at)
    function = _WithinLimits(function, acquisition, at, limits) if limits else function
    return ThroughBoTorch(function, space) if at.model.differentiable else ByDifferences(partial(_values, function))


def _values(function: Any, points: Tensor) -> Tensor:
    # GPyTorch reports the jitter that it adds when a candidate lies on a pending run.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return torch.cat([function(block[:, None]) for block in points.split(256)])


class ThroughBoTorch:
    def __init__(self, function: Any, space: Space) -> None:
        self._function, self._space = function, space

    def __call__(self, points: Tensor) -> Tensor:
        return _values(self._function, points)

    def climb(self, starts: Tensor, free: Tensor) -> Tensor:
        constraints = self._constraints()
        if any(constraints.values()):
            return torch.cat([self._climb(start[None], free, constraints) for start in starts])
        return self._climb(starts, free, {})

    def _climb(self, starts: Tensor, free: Tensor, constraints: dict[str, Any]) -> Tensor:
        held = (~free).nonzero()[:, 0].tolist()
        fixed = {feature: starts[0, feature].item() if constraints else starts[:, feature] for feature in held}
        # A climb that stops early or fails is harmless: its end is scored against its start.
        with warnings.catch_warnings(record=True), torch.enable_grad():
            warnings.simplefilter("always")
            try:
                ends, _ = gen_candidates_scipy(
                    starts[:, None],
                    self._function,
                    0.0,
                    1.0,
                    options={"maxiter": _ITERATIONS, "ftol": _TOLERANCE} | ({} if constraints else {"factr": None}),
                    fixed_features=fixed or None,
                    **constraints,
                )
            except OptimizationGradientError:
                return starts
        return ends[:, 0].detach()

    def _constraints(self) -> dict[str, Any]:
        """In BoTorch's form. One on a log-scaled factor is not linear in the cube, and is left to the repair."""
        found: dict[str, Any] = {"equality_constraints": [], "inequality_constraints": []}
        if (region := self._space._region) is None:
            return found
        features, cube = self._space._constrained_features, self._space._cube
        logs = torch.tensor([factor.log for factor in region.factors])
        for row, low, high in zip(torch.from_numpy(region.matrix), region.lower, region.upper, strict=True):
            if not logs[used := row != 0].any():
                weights, start = row * cube.scale[features], float(row @ cube.shift[features])
                size = float(weights.abs().max())
                for sign, end in ((1, low),) if low == high else ((1, low), (-1, high)):
                    if np.isfinite(end):
                        term = (features[used], sign * weights[used] / size, sign * (end - start) / size)
                        found["equality_constraints" if low == high else "inequality_constraints"].append(term)
        return found


def _closed_form(model: Surrogate, formula: Formula, points: Tensor) -> Tensor:
    with torch.no_grad():
        mean, variance = model.moments(points)
    return torch.from_numpy(formula(mean.numpy(), np.sqrt(variance.numpy())))


class ByDifferences:
    """Slopes are central differences, all from one call: on a few points, autograd's overhead is the cost.

    With a closed form, it is the fast twin of `ThroughBoTorch`.
    """

    def __init__(self, values: Callable[[Tensor], Tensor]) -> None:
        self._values = values

    def __call__(self, points: Tensor) -> Tensor:
        return self._values(points)

    def with_slopes(self, points: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = _DIFFERENCE * np.eye(len(free))[free]
        stencil = points[:, None] + np.concatenate([np.zeros((1, len(free))), moves, -moves])
        values = self(torch.from_numpy(stencil.reshape(-1, len(free)))).numpy().reshape(len(points), -1)
        return values[:, 0], (values[:, 1 : len(moves) + 1] - values[:, len(moves) + 1 :]) / (2 * _DIFFERENCE)

    def climb(self, starts: Tensor, free: Tensor) -> Tensor:
        points, moving = starts.numpy().copy(), free.numpy()

        def downhill(moved: np.ndarray, batch_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
            whole = points[batch_indices]
            whole[:, moving] = _FIRST_STEP * moved
            values, slopes = self.with_slopes(whole, moving)
            return -values, -_FIRST_STEP * slopes

        points[:, moving] = (
            _FIRST_STEP
            * fmin_l_bfgs_b_batched(
                downhill,
                np.ascontiguousarray(points[:, moving]) / _FIRST_STEP,
                [(0.0, 1 / _FIRST_STEP)] * int(moving.sum()),
                factr=None,
                ftol=_TOLERANCE,
                maxiter=_ITERATIONS,
                maxls=10,
                pass_batch_indices=True,
            )[0]
        )
        return torch.from_numpy(points)


class _WithinLimits(AcquisitionFunction):
    """The log of the gain that an acquisition promises, times the chance that every outcome is within its limits."""

    def __init__(self, function: Any, acquisition: Acquisition, at: Situation, limits: Sequence[Limit]) -> None:
        super().__init__(at.model)
        self._function, self._floor = function, None
        self._chances = [LogProbabilityOfFeasibility(model, {0: (low, high)}) for model, low, high in limits]
        if not acquisition._is_log_gain:
            # What a setting has to beat is the score of one that is already tried or pending.
            known = at.leaders[:1] if at.pending is None else torch.cat([at.leaders[:1], at.pending[:1]])
            self._floor = _values(function, known).max()

    def forward(self, X: Tensor) -> Tensor:
        score = self._function(X)
        gain = score if self._floor is None else log_fatplus(score - self._floor, _SOFTNESS)
        return gain + sum(chance(X) for chance in self._chances)
