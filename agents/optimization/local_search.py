"""An acquisition as the search needs it: values at points of the unit cube, and local maximisation from them."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.exceptions.errors import OptimizationGradientError
from botorch.generation import gen_candidates_scipy
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
from botorch.utils.safe_math import log_fatplus
from scipy.optimize import Bounds, minimize
from torch import Tensor

from dubio.agents.optimization.acquisitions import Acquisition, AcquisitionContext, ExpectedImprovement
from dubio.agents.optimization.closed_forms import Limit, log_chance_within, log_noisy_improvement
from dubio.agents.optimization.improvement import IntegratedImprovement
from dubio.agents.optimization.spaces import Space
from dubio.core.errors import InputError

_ITERATIONS, _TOLERANCE = 25, 1e-4
_FIRST_STEP = 1 / 16  # L-BFGS begins with a step of length 1, which would cross the whole cube
_DIFFERENCE = 1e-5
_SOFTNESS = 1e-2  # of the outcome's sd

LogCost = Callable[[Tensor], Tensor] | None


def local_search(
    acquisition: Acquisition, context: AcquisitionContext, limits: Sequence[Limit], space: Space, cost: LogCost = None
) -> "LocalSearch":
    """Either search maps points `[N, D]` to values `[N]`, and can `maximise` them."""
    gaussian = all(model.gaussian for model in (context.model, *(model for model, *_ in limits)))
    if gaussian and acquisition._has_formula and (acquisition.log_scale or not (limits or cost)):
        if context.pending is None:
            formula = partial(_formula, acquisition, context)
            return FiniteDifferenceSearch(partial(_weighted, formula, limits, cost), space)
        if type(acquisition) is ExpectedImprovement:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of jitter, as in `_values`
                return FiniteDifferenceSearch(partial(_weighted, log_noisy_improvement(context), limits, cost), space)
    return AutogradSearch(_ConstrainedAcquisition(acquisition, context, limits, cost), space)


def _one_each(values: Any, points: Tensor, acquisition: Acquisition) -> Tensor:
    numbers = torch.as_tensor(values) if isinstance(values, Tensor | np.ndarray | list) else None
    if numbers is None or numbers.numel() != len(points):
        found = f"{values!r:.80}" if numbers is None else f"shape {tuple(numbers.shape)}"
        raise InputError(
            f"{type(acquisition).__name__} should give one value for each of {len(points)} points: {found}"
        )
    return numbers.double().reshape(-1)


def _values(function: Any, points: Tensor) -> Tensor:
    # GPyTorch reports the jitter that it adds when a candidate lies on a pending run.
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return torch.cat([function(block[:, None]) for block in points.split(256)])


class AutogradSearch:
    """BoTorch's own optimisers: L-BFGS-B, or under linear constraints SLSQP."""

    def __init__(self, function: Any, space: Space) -> None:
        self._function, self._space = function, space

    def __call__(self, points: Tensor) -> Tensor:
        return _values(self._function, points)

    def maximise(self, starts: Tensor, free: Tensor) -> Tensor:
        """Local maxima from `starts` `[K, D]`, moving the features marked in `free` `[D]`."""
        constraints = self._constraints()
        try:
            if any(constraints.values()):
                return torch.cat([self._maximise(start[None], free, constraints) for start in starts])
            return self._maximise(starts, free, {})
        except (RuntimeError, InputError):  # it has no gradient; any other fault is raised again without one
            return FiniteDifferenceSearch(self, self._space).maximise(starts, free)

    def _maximise(self, starts: Tensor, free: Tensor, constraints: dict[str, Any]) -> Tensor:
        held = (~free).nonzero()[:, 0].tolist()
        fixed = {feature: starts[0, feature].item() if constraints else starts[:, feature] for feature in held}
        # A search that stops early or fails is harmless: its end is scored against its start.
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
        """In BoTorch's form."""
        found: dict[str, Any] = {"equality_constraints": [], "inequality_constraints": []}
        for weights, least, equal in self._space._linear_constraints:
            used = torch.from_numpy(weights.nonzero()[0])
            term = (used, torch.from_numpy(weights)[used], least)
            found["equality_constraints" if equal else "inequality_constraints"].append(term)
        return found


def _formula(acquisition: Acquisition, context: AcquisitionContext, points: Tensor) -> Tensor:
    mean, variance = context.model.marginals(points)
    return _one_each(acquisition.score(mean[:, 0], variance[:, 0].sqrt(), context), points, acquisition)


@torch.no_grad()
def _weighted(gain: Callable[[Tensor], Tensor], limits: Sequence[Limit], cost: LogCost, points: Tensor) -> Tensor:
    values = gain(points) - cost(points) if cost else gain(points)
    return sum((log_chance_within(limit, points) for limit in limits), values)


class FiniteDifferenceSearch:
    """L-BFGS-B on central differences, all from one call: on a few points, autograd's overhead is the cost.

    With a closed form, it is the fast twin of `AutogradSearch`.
    """

    def __init__(self, values: Callable[[Tensor], Tensor], space: Space) -> None:
        self._values, self._space = values, space

    def __call__(self, points: Tensor) -> Tensor:
        return self._values(points)

    def value_and_gradient(self, points: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moves = _DIFFERENCE * np.eye(len(free))[free]
        stencil = points[:, None] + np.concatenate([np.zeros((1, len(free))), moves, -moves])
        values = self(torch.from_numpy(stencil.reshape(-1, len(free)))).numpy().reshape(len(points), -1)
        return values[:, 0], (values[:, 1 : len(moves) + 1] - values[:, len(moves) + 1 :]) / (2 * _DIFFERENCE)

    def maximise(self, starts: Tensor, free: Tensor) -> Tensor:
        points, moving = starts.numpy().copy(), free.numpy()
        if constraints := [each for each in self._space._linear_constraints if each[0][moving].any()]:
            return torch.from_numpy(np.stack([self._constrained(point, moving, constraints) for point in points]))

        def loss_and_gradient(moved: np.ndarray, batch_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
            whole = points[batch_indices]
            whole[:, moving] = _FIRST_STEP * moved
            values, gradients = self.value_and_gradient(whole, moving)
            return -values, -_FIRST_STEP * gradients

        ends, *_ = fmin_l_bfgs_b_batched(
            loss_and_gradient,
            np.ascontiguousarray(points[:, moving]) / _FIRST_STEP,
            [(0.0, 1 / _FIRST_STEP)] * int(moving.sum()),
            factr=None,
            ftol=_TOLERANCE,
            maxiter=_ITERATIONS,
            maxls=10,
            pass_batch_indices=True,
        )
        points[:, moving] = _FIRST_STEP * ends
        return torch.from_numpy(points)

    def _constrained(self, start: np.ndarray, free: np.ndarray, constraints: list[Any]) -> np.ndarray:
        """By SLSQP. An end that is a little outside is repaired later, and a poor one loses to its start."""
        point = start.copy()

        def loss_and_gradient(moved: np.ndarray) -> tuple[float, np.ndarray]:
            point[free] = _FIRST_STEP * moved
            values, gradients = self.value_and_gradient(point[None], free)
            return -values[0], -_FIRST_STEP * gradients[0]

        weights, least, equal = map(np.array, zip(*constraints, strict=True))
        matrix, least = weights[:, free], (least - weights[:, ~free] @ start[~free]) / _FIRST_STEP
        rules = [
            {
                "type": kind,
                "fun": lambda x, rows=rows: matrix[rows] @ x - least[rows],
                "jac": lambda _, rows=rows: matrix[rows],
            }
            for kind, rows in (("eq", equal), ("ineq", ~equal))
            if rows.any()
        ]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of steps that it clips to the bounds
            end = minimize(
                loss_and_gradient,
                start[free] / _FIRST_STEP,
                method="SLSQP",
                jac=True,
                bounds=Bounds(0, 1 / _FIRST_STEP),
                constraints=rules,
                options={"maxiter": _ITERATIONS, "ftol": _TOLERANCE},
            ).x
        point[free] = _FIRST_STEP * end
        return point if np.isfinite(end).all() else start


class GradientSearch(FiniteDifferenceSearch):
    """For a `gain` that has its own gradient. Only the cost takes differences."""

    def __init__(self, gain: IntegratedImprovement, space: Space, cost: LogCost) -> None:
        super().__init__(partial(_weighted, gain, (), cost), space)
        self._gain, self._cost = gain, cost and FiniteDifferenceSearch(cost, space)

    def value_and_gradient(self, points: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = self._gain.value_and_gradient(points)
        costs, slopes = self._cost.value_and_gradient(points, free) if self._cost else (0.0, 0.0)
        return values - costs, gradients[:, free] - slopes


LocalSearch = AutogradSearch | FiniteDifferenceSearch


class _ConstrainedAcquisition(AcquisitionFunction):
    """The log of an acquisition's gain, times the chance of meeting the limits (Gardner et al. 2014), over the cost.

    Their gain is expected improvement. For other acquisitions it is the smoothed excess over a known point's value.
    """

    def __init__(
        self, acquisition: Acquisition, context: AcquisitionContext, limits: Sequence[Limit], cost: LogCost = None
    ) -> None:
        super().__init__(context.model)
        self._cost = cost
        self._acquisition, self._function, self._floor = acquisition, acquisition.build(context), None
        if not callable(self._function):
            name = type(acquisition).__name__
            raise InputError(f"{name}.build should give a function of points, not {self._function!r:.80}")
        self._feasibility = [LogProbabilityOfFeasibility(model, {0: (low, high)}) for model, low, high in limits]
        if (limits or cost) and not acquisition.log_scale:
            # What a setting has to beat is the value of one that is already tried or pending.
            known = [points[:1] for points in (context.incumbents, context.pending) if points is not None]
            self._floor = _values(self._unconstrained, torch.cat(known)).max()

    def _unconstrained(self, X: Tensor) -> Tensor:
        return _one_each(self._function(X), X, self._acquisition)

    def forward(self, X: Tensor) -> Tensor:
        values = self._unconstrained(X)
        if X.requires_grad and torch.is_grad_enabled() and not values.requires_grad:
            raise InputError("the acquisition has no gradient")
        gain = values if self._floor is None else log_fatplus(values - self._floor, _SOFTNESS)
        return sum(
            (log_chance(X) for log_chance in self._feasibility), gain - self._cost(X[:, 0]) if self._cost else gain
        )
