"""Metropolis-Hastings and its Langevin variant."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.core.settings import Count, Positive
from dubio.inference.programs.density import Density
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running
from dubio.inference.samplers import step_size
from dubio.inference.samplers.chains import Chain, FullBatchSampler, windows
from dubio.inference.samplers.coordinates import Moves, sweep
from dubio.inference.samplers.metric import Metric, estimate
from dubio.inference.samplers.metropolis_loop import advance

_DENSE_UP_TO = 200


class _Walk:
    """One chain's record, filled a stretch at a time."""

    def __init__(
        self, target: Target, start: np.ndarray, rows: int, thin: int, rng: np.random.Generator, counter: np.ndarray
    ) -> None:
        self._target, self._thin, self._rng, self._counter = target, thin, rng, counter
        self.points, self.results = np.empty((rows + 1, target.size)), np.empty((rows + 1, target.outputs))
        self._acceptance, self.done = np.zeros(rows + 1), 0
        self.points[0], self.results[0] = start, target(start)

    def run(self, count: int, metric: Metric, tuner: np.ndarray, adapt: bool) -> slice:
        rows, target = slice(self.done, self.done + count + 1), self._target
        chain = self.points[rows], self.results[rows], self._acceptance[rows]
        advance(target.handle(), metric, tuner, adapt, self._thin, self._rng, target.stop, self._counter, chain)
        check_running(target)
        self.done += count
        return slice(rows.start + 1, rows.stop)

    def finish(self, draws: int, metric: Metric, tuner: np.ndarray, adapt: bool) -> Chain:
        self.run(len(self.points) - 1 - draws - self.done, metric, tuner, adapt)
        kept = self.run(draws, metric, tuner, False)
        return Chain(self.points[kept], {"lp": self.results[kept, 0], "acceptance_rate": self._acceptance[kept]})


@dataclass(frozen=True, kw_only=True)
class MetropolisHastings(FullBatchSampler, kind="metropolis_hastings"):
    """A Gaussian random walk that learns its covariance in the warm-up. It needs no gradients.

    `step` fixes its sd on the unconstrained coordinates instead. Or `proposal(state)` maps a dictionary of every latent
    site's value to a dictionary of distributions to propose from, which need not be symmetric. Each draw is `thin`
    proposals on from the last; None means several for each dimension if the program compiles, and otherwise 1.
    """

    step: Positive | None = None
    proposal: Callable[[dict[str, Tensor]], dict[str, Any]] | None = None
    thin: Count | None = None

    _needs_gradients = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step and self.proposal:
            raise InputError("MetropolisHastings: give step or proposal, not both")

    def _user_code(self) -> object:
        return self.proposal

    def _density(self, program: Program, sites: Sites) -> Density:
        return Density(program, sites, raw=tuple(sites.latent) if self.proposal else ())

    def _chain(self, target: Target, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray) -> Chain:
        if self.proposal is not None:
            with pyro.validation_enabled(False):
                return self._own_chain(self.proposal, target, start, rng, counter)
        size = target.size
        thin = self.thin or (min(4 * size + 2, 150) if target.compiled else 1)
        walk = _Walk(target, start, self.warmup + self.draws, thin, rng, counter)
        tuner = step_size.tuner(self.step or 2.4 / math.sqrt(size), 0.234 + 0.2 / size)
        if self.step:
            return walk.finish(self.draws, Metric.diagonal(np.ones(size)), tuner, False)
        # One coordinate at a time finds each scale, however much they differ. Then joint moves learn the correlations.
        moves, walk.done = Moves.of(target.density), self.warmup // 5
        opening = walk.points[: walk.done + 1], np.empty((walk.done + 1, 2))
        sweep(target.handle(), moves, np.arange(size), False, True, rng, target.stop, counter, opening)
        check_running(target)
        walk.results[walk.done], metric = target(walk.points[walk.done]), Metric.diagonal(moves.conditional_sd)
        for length in windows(self.warmup - walk.done)[:-1]:
            walk.run(length, metric, tuner, True)
            recent = walk.points[walk.done // 2 : walk.done + 1]
            recent, floor = recent - recent.mean(0), moves.conditional_sd**2 * size / (size + len(recent) * thin / size)
            if size <= _DENSE_UP_TO:
                metric = Metric.from_covariance(recent.T @ recent / len(recent) + np.diag(floor))
            else:
                metric = Metric.diagonal(np.sqrt(np.square(recent).mean(0) + floor))
            tuner[step_size.COUNT] = 0
        return walk.finish(self.draws, metric, tuner, True)

    def _own_chain(
        self,
        proposal: Callable[..., Any],
        target: Target,
        point: np.ndarray,
        rng: np.random.Generator,
        counter: np.ndarray,
    ) -> Chain:
        density, thin = target.density, self.thin or 1

        def state_and_moves(point: np.ndarray) -> tuple[dict[str, Tensor], dict[str, Any]]:
            state = density.raw_values(point)
            moves = proposal({name: value.clone() for name, value in state.items()})
            if not isinstance(moves, dict) or moves.keys() != state.keys():
                raise InputError(f"the proposal must return a distribution for each of the sites {listing([*state])}")
            return state, moves

        def log_chance(moves: dict[str, Any], state: dict[str, Tensor]) -> float:
            terms = (
                fn.log_prob(state[name]).where(fn.support.check(state[name]), -math.inf) for name, fn in moves.items()
            )
            return sum(float(term.sum()) for term in terms)

        now, (state, moves) = target(point)[0], state_and_moves(point)
        record = np.zeros((self.warmup + self.draws, target.size + 2))
        for row in record:
            for _ in range(thin):
                check_running(target)
                proposed = point.copy()
                for name, fn in moves.items():
                    density.set_raw(proposed, name, fn.sample())
                if not np.isfinite(value := target(proposed)[0]):
                    continue
                new_state, new_moves = state_and_moves(proposed)
                if -rng.exponential() < value - now + log_chance(new_moves, state) - log_chance(moves, new_state):
                    point, now, state, moves = proposed, value, new_state, new_moves
                    row[-1] += 1 / thin
            row[:-2], row[-2] = point, now
            counter[0] += 1
        kept = record[self.warmup :]
        return Chain(kept[:, :-2], {"lp": kept[:, -2], "acceptance_rate": kept[:, -1]})


@dataclass(frozen=True, kw_only=True)
class MALA(FullBatchSampler, kind="mala"):
    """Metropolis-adjusted Langevin: proposes `N(x + step * gradient, 2 step)`, in coordinates learned in the warm-up.

    Giving `step` fixes it, on the plain unconstrained coordinates. `thin` is as in `MetropolisHastings`.
    """

    step: Positive | None = None
    thin: Count | None = None

    def _chain(self, target: Target, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray) -> Chain:
        thin = self.thin or (round(6 * target.size ** (1 / 3)) if target.compiled else 1)
        walk = _Walk(target, start, self.warmup + self.draws, thin, rng, counter)
        tuner = step_size.tuner(math.sqrt(2 * (self.step or 0.05)), 0.574)
        if self.step:
            return walk.finish(self.draws, Metric.diagonal(np.ones(target.size)), tuner, False)
        metric = Metric.initial(walk.results[0, 1:])
        for length in windows(self.warmup)[:-1]:
            window = walk.run(length, metric, tuner, True)
            mass = "low_rank" if target.size <= _DENSE_UP_TO else "diagonal"
            metric = estimate(walk.points[window], walk.results[window, 1:], mass, metric)  # type: ignore[arg-type]
            tuner[step_size.COUNT] = 0
        return walk.finish(self.draws, metric, tuner, True)
