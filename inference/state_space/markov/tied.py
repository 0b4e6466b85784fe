"""A hidden Markov model that a user's function builds, as when states share a parameter. EM has no M step for that."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.inference.state_space.parameters import named_parameters
from dubio.inference.state_space.search import maximise
from dubio.models.state_space import HiddenMarkov
from dubio.models.state_space.path_sum import log_path_sum

_STEP, _SHRINKINGS = 1e-4, 12  # of the central differences
_MOST_BEND = 1e-3  # their second difference, in nats


def fit_function(
    build: Any, learn: Any, bounds: Any, readings: Tensor, lengths: list[int], starts: int, rng: np.random.Generator
) -> tuple[HiddenMarkov, dict[str, Tensor], float]:
    """The model, its parameters and its log likelihood, by BFGS. The function need not be differentiable by torch."""
    named: Any = named_parameters(build, learn, bounds)
    axes, steps = np.eye(len(named.start)), np.full(len(named.start), _STEP)

    def log_likelihood(point: np.ndarray) -> float:
        try:
            with torch.no_grad():
                model = named.model(point)
                return float(log_path_sum(model.initial, model.transitions, model._scores(readings), lengths))
        except ValueError:  # there is no valid model there
            return -math.inf

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        """Each step of the differences shrinks until the likelihood is nearly straight along it."""
        value, gradient = log_likelihood(point), np.zeros(len(point))
        for position, axis in enumerate(axes if math.isfinite(value) else ()):
            for _ in range(_SHRINKINGS):
                above, below = (log_likelihood(point + sign * steps[position] * axis) for sign in (1, -1))
                gradient[position] = (above - below) / (2 * steps[position])
                if (bend := abs(above + below - 2 * value)) < _MOST_BEND:
                    steps[position] *= 2 if bend < _MOST_BEND / 1000 and steps[position] < _STEP else 1
                    break
                steps[position] /= 4
        return value, gradient

    jumps = rng.normal(size=(starts - 1, len(axes))) * 0.5
    found = [maximise(objective, start, named.logarithmic) for start in (named.start, *named.start + jumps)]
    best = max(found, key=lambda each: each.value)
    value, point = best.value, best.point
    if not math.isfinite(value):
        raise InputError("y has no finite likelihood under the starting values; inference.hmm_filter names the step")
    if not best.converged:
        warn("the likelihood was still rising when the search stopped; try other starting values, or learn less")
    values = {name: torch.as_tensor(array, dtype=torch.float64) for name, array in named.values(point).items()}
    return named.model(point), values, value
