"""Metropolis-Hastings and its Langevin variant."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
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
from dubio.inference.samplers.chains import Chain, ChainBuffer, FullBatchSampler, WarmChain, adaptation_windows
from dubio.inference.samplers.componentwise import STATISTICS, ComponentwiseKernel, sweep
from dubio.inference.samplers.metric import Mass, Metric, estimate_metric
from dubio.inference.samplers.metropolis_loop import transitions
from dubio.inference.samplers.starts import Start

_DENSE_UP_TO = 200


def _finish(
    buffer: ChainBuffer, draws: int, metric: Metric, adaptation: np.ndarray, adapt: bool, kernel: tuple[int, bool]
) -> WarmChain:
    """The rest of the warm-up, in which at most the step adapts."""
    buffer.extend(len(buffer.points) - 1 - draws - buffer.done, transitions, metric, adaptation, adapt, kernel)
    return buffer.warmed(draws, transitions, metric, adaptation, False, kernel)


@dataclass(frozen=True, kw_only=True)
class MetropolisHastings(FullBatchSampler, kind="metropolis_hastings"):
    """Metropolis-Hastings (Hastings, 1970), by default a Gaussian random walk. It needs no gradients.

    The walk learns its covariance as in adaptive Metropolis (Haario, Saksman and Tamminen, 2001), but in the warm-up
    only, and after sweeps of one coordinate at a time.

    Args:
        step: A fixed sd for the walk on the unconstrained coordinates. None adapts it.
        proposal: Your own, which need not be symmetric. `proposal(state)` maps a dictionary of every latent site's
            value to a dictionary of distributions.
        thin: The proposals from one draw to the next. None is several a dimension if the program compiles, or else 1.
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

    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        if self.proposal is not None:
            return WarmChain(None, partial(self._own_chain, self.proposal, target, start.point, rng))
        size = target.size
        thin = self.thin or (min(4 * size + 2, 150) if target.compiled else 1)
        buffer = ChainBuffer(target, start.point, self.warmup + self.draws, STATISTICS, rng, counter)
        kernel = thin, False
        adaptation = step_size.initial_state(self.step or 2.4 / math.sqrt(size), 0.234 + 0.2 / size)
        if self.step:
            return _finish(buffer, self.draws, Metric.diagonal(np.ones(size)), adaptation, False, kernel)
        # One coordinate at a time finds each scale, however much they differ. Then joint moves learn the correlations.
        componentwise = ComponentwiseKernel.of(target.density)
        buffer.extend(self.warmup // 5, sweep, componentwise, np.arange(size), False, True)
        buffer.results[buffer.done], sd = target(buffer.points[buffer.done]), componentwise.conditional_sd
        metric = Metric.diagonal(sd)
        for length in adaptation_windows(self.warmup - buffer.done)[:-1]:
            buffer.extend(length, transitions, metric, adaptation, True, kernel)
            recent = buffer.points[buffer.done // 2 : buffer.done + 1]
            recent, floor = recent - recent.mean(0), sd**2 * size / (size + len(recent) * thin / size)
            if size <= _DENSE_UP_TO:
                metric = Metric.from_covariance(recent.T @ recent / len(recent) + np.diag(floor))
            else:
                metric = Metric.diagonal(np.sqrt(np.square(recent).mean(0) + floor))
            adaptation[step_size.COUNT] = 0
        return _finish(buffer, self.draws, metric, adaptation, True, kernel)

    @pyro.validation_enabled(False)
    def _own_chain(self, proposal: Any, target: Target, point: np.ndarray, rng: Any, counter: np.ndarray) -> Chain:
        density, thin = target.density, self.thin or 1

        def state_and_proposals(point: np.ndarray) -> tuple[dict[str, Tensor], dict[str, Any]]:
            state = density.raw_values(point)
            proposals = proposal({name: value.clone() for name, value in state.items()})
            if not isinstance(proposals, dict) or proposals.keys() != state.keys():
                raise InputError(f"the proposal must return a distribution for each of the sites {listing([*state])}")
            return state, proposals

        def log_q(proposals: dict[str, Any], state: dict[str, Tensor]) -> float:
            pairs = [(fn, state[name]) for name, fn in proposals.items()]
            return sum(float(fn.log_prob(x).where(fn.support.check(x), -math.inf).sum()) for fn, x in pairs)

        current, (state, proposals) = target(point)[0], state_and_proposals(point)
        record = np.zeros((self.warmup + self.draws, target.size + 2))
        for number, row in enumerate(record, 1):
            for _ in range(thin):
                check_running(target)
                proposed = point.copy()
                for name, fn in proposals.items():
                    density.set_raw(proposed, name, fn.sample())
                if not np.isfinite(value := target(proposed)[0]):
                    continue
                new_state, new_proposals = state_and_proposals(proposed)
                if -rng.exponential() < value - current + log_q(new_proposals, state) - log_q(proposals, new_state):
                    point, current, state, proposals = proposed, value, new_state, new_proposals
                    row[-1] += 1 / thin
            row[:-2], row[-2] = point, current
            counter[0] = number * self.draws // len(record)
        kept = record[self.warmup :]
        return Chain(kept[:, :-2], {"lp": kept[:, -2], "acceptance_rate": kept[:, -1]})


@dataclass(frozen=True, kw_only=True)
class MALA(FullBatchSampler, kind="mala"):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie, 1996): proposes `N(x + step * score, 2 step)`.

    It departs from theirs in two ways, unless `step` is given. It learns a preconditioner in the warm-up, as `NUTS`
    does its mass matrix. And the noise persists from one proposal to the next as a momentum (Horowitz, 1991), with the
    non-reversible accept step of Neal (2020), so that it crosses a narrow, curved posterior many times sooner.

    Args:
        step: A fixed step on the unconstrained coordinates, which gives the textbook algorithm. None adapts it.
        thin: The proposals from one draw to the next. None is `6 D^(1/3)` if the program compiles, or else 1.
        persistent: False gives each proposal fresh noise, and aims at an acceptance rate of 0.574 instead of 0.9.
    """

    step: Positive | None = None
    thin: Count | None = None
    persistent: bool = True

    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        thin = self.thin or (round(6 * target.size ** (1 / 3)) if target.compiled else 1)
        buffer = ChainBuffer(target, start.point, self.warmup + self.draws, STATISTICS, rng, counter)
        adaptation = step_size.initial_state(math.sqrt(2 * (self.step or 0.05)), 0.9 if self.persistent else 0.574)
        if self.step:
            return _finish(buffer, self.draws, Metric.diagonal(np.ones(target.size)), adaptation, False, (thin, False))
        mass: Mass = "low_rank" if target.size <= _DENSE_UP_TO else "diagonal"
        metric, kernel = Metric.initial(buffer.results[0, 1:], start.gaussian, mass), (thin, self.persistent)
        for length in adaptation_windows(self.warmup)[:-1]:
            window = buffer.extend(length, transitions, metric, adaptation, True, kernel)
            # A metric from the last window alone suits only the region that the chain was in just then.
            rows = slice(min(window.start, 1 + buffer.done // 6), window.stop)
            metric = estimate_metric(buffer.points[rows], buffer.results[rows, 1:], mass, metric)
            adaptation[step_size.COUNT] = 0
        return _finish(buffer, self.draws, metric, adaptation, True, kernel)
