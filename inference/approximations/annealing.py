"""Maximises a noisy objective with no learning rate to choose: Adam in stages, whose rate halves on each plateau."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dubio.inference.approximations.adam_loop import adam_steps
from dubio.inference.programs.threads import check_running
from dubio.inference.programs.traced import TracedFunction

_PARTS, _SETTLING = 10, 2  # of a stage; the first are left out of its averages
_LONGEST = 8  # times the first stage
_DRIFT = 4  # standard deviations of a random walk
_LOWEST_RATE = 2.0**-50


@dataclass(frozen=True)
class Schedule:
    rates: np.ndarray  # for each coordinate, to begin with
    may_grow: np.ndarray  # whether each one's rate is raised while it keeps moving one way
    length: int  # of the first stage
    growth: float  # of a stage's length, at each halving
    halvings: int  # the fewest
    enough: float  # a stage that gains less than this is a plateau
    root: np.ndarray | None = None  # of the inverse Hessian, in whose coordinates the rates then are


class Stage(NamedTuple):
    average: np.ndarray  # of its iterates (Polyak and Juditsky, 1992)
    end: np.ndarray
    slope: np.ndarray
    value: float
    error: float  # of that value


class Ascent(NamedTuple):
    point: np.ndarray
    values: list[float]
    settled: bool


class Annealer:
    """`plates` has the size and the batch of each index that the objective takes. `counter[0]` counts steps."""

    def __init__(
        self, objective: TracedFunction, plates: list[tuple[int, int]], rng: np.random.Generator, counter: np.ndarray
    ) -> None:
        self._objective, self._rng, self._counter = objective, rng, counter
        table = np.array([(*plate, 0) for plate in plates], np.int64).reshape(-1, 3)
        self._rows = table, np.concatenate([np.zeros(0), *(np.arange(size) for size, _ in plates)])
        self._frame = np.zeros(0), np.zeros((0, 0))

    def ascend(self, start: np.ndarray, schedule: Schedule, steps: int) -> Ascent:
        """Until the counter reaches `steps`, at most."""
        root = schedule.root
        self._frame = (np.zeros(0), np.zeros((0, 0))) if root is None else (start, np.ascontiguousarray(root))
        last = self._stage(start if root is None else np.zeros(len(start)), 0 * schedule.rates, 2 * _PARTS)
        level, boosts, length, margin = 1.0, np.ones(len(start)), float(schedule.length), 10 * schedule.enough
        values, halvings, has_just_halved, settled = [last.value], 0, False, False
        while not settled and level > _LOWEST_RATE and (count := int(min(length, steps - self._counter[0]))) > 0:
            rates, floor = schedule.rates * boosts * level, last.value - margin - 5 * last.error
            stage = self._stage(last.end, rates, count)
            if not stage.value > floor:
                # The rate was too high. The margin grows in case the last stage was merely lucky.
                level, boosts, margin = level / 2, np.maximum(boosts / 4, 1), margin * 1.5
                last = last._replace(end=last.average)
                continue
            moved = stage.end - last.end
            drifts = schedule.may_grow & (np.abs(moved) > _DRIFT * rates * math.sqrt(count))
            # Slopes show a slow gain that the noise in the values would hide.
            gain = max(
                stage.value - last.value - 2 * math.hypot(stage.error, last.error), stage.slope @ (moved * drifts)
            )
            is_rising = gain > schedule.enough
            settled = not is_rising and has_just_halved and halvings >= schedule.halvings and count >= int(length)
            boosts = np.where(drifts & is_rising, boosts * 3, np.maximum(boosts / 2, 1))
            if has_just_halved := not is_rising:
                level, halvings = level / 2, halvings + 1
                length = min(length * schedule.growth, _LONGEST * schedule.length)
            last = stage
            values.append(stage.value)
        return Ascent(last.average if root is None else start + root @ last.average, values, settled)

    def _stage(self, start: np.ndarray, rates: np.ndarray, steps: int) -> Stage:
        """It starts with fresh moments, so that the steep gradients of long ago do not hold it back."""
        state, length = np.stack([start, 0 * start, 0 * start]), math.ceil(steps / _PARTS)
        sums, values, objective = np.zeros((2, len(start))), [], self._objective
        for part in range(_PARTS):
            own, total, failures = adam_steps(
                objective.handle(),
                self._rows,
                self._frame,
                state,
                rates,
                part * length,
                length,
                self._rng,
                objective.stop,
            )
            check_running(objective)
            self._counter[0] += length * bool(rates.any())
            if failures < length and part >= _SETTLING:
                sums += own / (length - failures)
                values.append(total / (length - failures))
        if len(values) < 2:
            return Stage(start, start, 0 * start, -math.inf, 0.0)
        error = float(np.std(np.diff(values)) / math.sqrt(2 * len(values)))  # differences, so that a trend adds nothing
        return Stage(sums[0] / len(values), state[0], sums[1] / len(values), float(np.mean(values)), error)
