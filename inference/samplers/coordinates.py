"""Updates one coordinate at a time: exactly where it has few values, and otherwise by a Metropolis step."""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.programs.density import Density
from dubio.inference.samplers.step_size import AVERAGE, STEP, tune, tuner
from dubio.native.jit import call, copy, inner, is_set, native

_CONTINUOUS, _COUNT = -1, 0
_MOST_CATEGORIES = 200
_BEST_ACCEPTANCE = 0.44  # of a random walk in one dimension


class Moves(NamedTuple):
    kinds: np.ndarray  # for each coordinate, its number of categories, or one of the two kinds above
    tuners: np.ndarray

    @classmethod
    def of(cls, density: Density) -> "Moves":
        kinds = np.full(density.size, _CONTINUOUS)
        for name, place in density.slices.items():
            if (latent := density.sites.latent[name]).discrete:
                kinds[place] = latent.categories if latent.categories <= _MOST_CATEGORIES else _COUNT
        return cls(kinds, np.tile(tuner(1.0, _BEST_ACCEPTANCE), (density.size, 1)))

    @property
    def conditional_sd(self) -> np.ndarray:
        return np.exp(self.tuners[:, AVERAGE]) / 2.4


@inner
def _draw_category(density: Any, point: Any, i: int, categories: int, rng: Any, result: Any, now: float) -> float:
    """A draw from the full conditional, by the Gumbel-max trick. Returns the new log density."""
    current = chosen = point[i]
    best, chosen_value = -np.inf, now
    for category in range(categories):
        point[i], result[0] = category, now
        if category != current:
            call(density, point, result)
        score = result[0] - math.log(rng.standard_exponential())
        if score > best:
            best, chosen, chosen_value = score, category, result[0]
    point[i] = chosen
    return chosen_value


@native
def sweep(
    density: Any,
    moves: Any,
    coordinates: Any,
    at_random: bool,
    adapt: bool,
    rng: Any,
    stop: Any,
    counter: Any,
    chain: Any,
) -> None:
    """Fill rows 1, 2, ... of the chain's points and of its (log density, acceptance), with one sweep for each."""
    points, statistics = chain
    point, result = points[0].copy(), np.empty(1)
    call(density, point, result)
    now = result[0]
    for row in range(1, len(points)):
        accepted = 0.0
        for position in range(len(coordinates)):
            if is_set(stop):
                return
            i = coordinates[int(rng.random() * len(coordinates)) if at_random else position]
            if moves.kinds[i] > 0:
                now = _draw_category(density, point, i, moves.kinds[i], rng, result, now)
                accepted += 1
                continue
            before, jump = point[i], math.exp(moves.tuners[i, STEP if adapt else AVERAGE]) * rng.standard_normal()
            point[i] += jump if moves.kinds[i] == _CONTINUOUS else math.copysign(np.floor(abs(jump)) + 1, jump)
            result[0] = -np.inf
            if moves.kinds[i] == _CONTINUOUS or point[i] >= 0:
                call(density, point, result)
            chance = math.exp(min(result[0] - now, 0.0)) if result[0] < np.inf else 0.0
            if rng.random() < chance:
                now = result[0]
            else:
                point[i] = before
            accepted += chance
            if adapt:
                tune(moves.tuners[i], chance)
        copy(point, points[row])
        statistics[row, 0], statistics[row, 1] = now, accepted / len(coordinates)
        counter[0] += 1
