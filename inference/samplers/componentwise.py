"""Updates one coordinate at a time: exactly where it has few values, and otherwise by a random-walk step.

This is adaptive Metropolis-within-Gibbs (Roberts and Rosenthal, 2009), but it adapts in the warm-up only.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.programs.density import Density
from dubio.inference.samplers.step_size import LOG_AVERAGE, LOG_STEP, adapt_step, initial_state
from dubio.native.jit import call, copy, inner, is_set, native

STATISTICS = ("lp", "acceptance_rate")
_CONTINUOUS, _COUNT = -1, 0
_MAX_CATEGORIES = 200
_TARGET_ACCEPTANCE = 0.44  # of a random walk in one dimension


class ComponentwiseKernel(NamedTuple):
    kinds: np.ndarray  # for each coordinate, its number of categories, or one of the two kinds above
    steps: np.ndarray

    @classmethod
    def of(cls, density: Density) -> "ComponentwiseKernel":
        kinds = np.full(density.size, _CONTINUOUS)
        for name, place in density.slices.items():
            if (latent := density.sites.latent[name]).discrete:
                kinds[place] = latent.categories if latent.categories <= _MAX_CATEGORIES else _COUNT
        return cls(kinds, np.tile(initial_state(1.0, _TARGET_ACCEPTANCE), (density.size, 1)))

    @property
    def conditional_sd(self) -> np.ndarray:
        return np.exp(self.steps[:, LOG_AVERAGE]) / 2.4


@inner
def _draw_category(density: Any, point: Any, i: int, categories: int, rng: Any, result: Any, before: float) -> float:
    """A draw from the full conditional, by the Gumbel-max trick. Returns the new log density."""
    current = chosen = point[i]
    best, chosen_value = -np.inf, before
    for category in range(categories):
        point[i], result[0] = category, before
        if category != current:
            call(density, point, result)
        score = result[0] - math.log(rng.standard_exponential())
        if score > best:
            best, chosen, chosen_value = score, category, result[0]
    point[i] = chosen
    return chosen_value


@native
def sweep(
    density: Any, kernel: Any, indices: Any, at_random: bool, adapt: bool, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the chain's points and `STATISTICS`, each after one sweep over `indices`."""
    points, _, statistics = chain
    point, result = points[0].copy(), np.empty(1)
    call(density, point, result)
    log_density = result[0]
    for row in range(1, len(points)):
        accepted = 0.0
        for position in range(len(indices)):
            if is_set(stop):
                return
            i = indices[int(rng.random() * len(indices)) if at_random else position]
            if kernel.kinds[i] > 0:
                log_density = _draw_category(density, point, i, kernel.kinds[i], rng, result, log_density)
                accepted += 1
                continue
            before, jump = (
                point[i],
                math.exp(kernel.steps[i, LOG_STEP if adapt else LOG_AVERAGE]) * rng.standard_normal(),
            )
            point[i] += jump if kernel.kinds[i] == _CONTINUOUS else math.copysign(np.floor(abs(jump)) + 1, jump)
            result[0] = -np.inf
            if kernel.kinds[i] == _CONTINUOUS or point[i] >= 0:
                call(density, point, result)
            probability = math.exp(min(result[0] - log_density, 0.0)) if result[0] < np.inf else 0.0
            if rng.random() < probability:
                log_density = result[0]
            else:
                point[i] = before
            accepted += probability
            if adapt:
                adapt_step(kernel.steps[i], probability)
        copy(point, points[row])
        statistics[row, 0], statistics[row, 1] = log_density, accepted / len(indices)
        counter[0] += 1
