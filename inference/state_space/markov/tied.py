"""A hidden Markov model that a user's function builds, as when states share a parameter. EM has no M step for that."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.inference.lbfgs import minimise
from dubio.inference.state_space.parameters import named_parameters
from dubio.models.state_space import HiddenMarkov
from dubio.models.state_space.path_sum import log_path_sum

_STEP = 1e-3  # of the central differences, in standard errors
_ROUNDS = 6


def fit_function(
    build: Any, learn: Any, bounds: Any, readings: Tensor, lengths: list[int], starts: int, rng: np.random.Generator
) -> tuple[HiddenMarkov, dict[str, Tensor], float]:
    """The model, its parameters and its log likelihood, by L-BFGS. The function need not be differentiable by torch."""
    named = named_parameters(build, learn, bounds)
    axes = np.eye(len(named.start))

    def loss(point: np.ndarray) -> float:
        try:
            with torch.no_grad():
                model = named.model(point)
                return -float(log_path_sum(model.initial, model.transitions, model._scores(readings), lengths))
        except ValueError:  # there is no valid model there
            return math.inf

    def unit_along(axis: np.ndarray, origin: np.ndarray, value: float) -> float:
        """About one standard error, whatever the parameter's own units."""
        unit = 0.1
        for _ in range(30):
            curvature = abs(loss(origin + unit * axis) + loss(origin - unit * axis) - 2 * value)
            if 0.1 < curvature < 10 or (curvature < 0.1 and unit > 1e9):
                break
            unit *= float(np.clip(np.nan_to_num(curvature + 1e-9, nan=1e9) ** -0.5, 0.1, 4))
        return unit

    def maximised(point: np.ndarray) -> tuple[float, bool, np.ndarray]:
        value = loss(point)
        for _ in range(_ROUNDS if math.isfinite(value) else 0):
            origin, before = point, value
            steps = axes * [unit_along(axis, origin, value) for axis in axes]

            def scaled(at: np.ndarray, origin: np.ndarray = origin, steps: np.ndarray = steps) -> tuple[float, Any]:
                centre = origin + at @ steps
                rises = [loss(centre + step) - loss(centre - step) for step in _STEP * steps]
                return loss(centre), np.array(rises) / (2 * _STEP)

            found = minimise(scaled, np.zeros(len(axes)), iterations=60, tolerance=1e-11, description="fitting")
            point, value = origin + found.point @ steps, found.value
            if before - value < 1e-4:
                return value, False, point
        return value, True, point

    jumps = rng.normal(size=(starts - 1, len(axes))) * 0.5
    with np.errstate(all="ignore"):
        value, is_rising, point = min(map(maximised, [named.start, *named.start + jumps]), key=lambda found: found[0])
    if not math.isfinite(value):
        raise InputError("y has no finite likelihood under the starting values; inference.hmm_filter names the step")
    if is_rising:
        warn("the likelihood was still rising when the search stopped; try other starting values, or learn less")
    values = {name: torch.as_tensor(array, dtype=torch.float64) for name, array in named.values(point).items()}
    return named.model(point), values, -value
