"""The No-U-Turn sampler: its settings and its warm-up."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dubio.core.settings import Count, Fraction, Natural
from dubio.inference.diagnostics.trust import MAX_DIVERGENT_SHARE, suggests_funnel
from dubio.inference.programs.method import Result
from dubio.inference.programs.pathfinder.multi_path import FEW_DIMENSIONS
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.samplers import step_size
from dubio.inference.samplers.chains import Chain, ChainBuffer, FullBatchSampler, Streams, WarmChain, adaptation_windows
from dubio.inference.samplers.metric import Mass, Metric, estimate_metric
from dubio.inference.samplers.nuts_loop import STATISTICS, transitions
from dubio.inference.samplers.starts import LogMass, Start

_DEFAULT_TARGET, _HIGHER_TARGETS = 0.8, (0.9, 0.95, 0.97)
_LONGEST_WARMUP, _SHORTEST_FINAL = 1000, 50
_REPEAT_TARGETS = (0.95, 0.99)
_LATE = 200  # the iterations after which a divergence is no longer blamed on a rough metric
_FEW_DIVERGENCES = 0.03  # more in every chain are the mark of a funnel, which a shorter step only disguises


@dataclass(frozen=True, kw_only=True)
class NUTS(FullBatchSampler, kind="nuts"):
    """The No-U-Turn sampler (Hoffman and Gelman, 2014). The default for any Pyro program.

    As in Stan, it samples the trajectory multinomially (Betancourt, 2017) and checks for U-turns across subtrees too.
    The mass matrix is adapted from gradients as well as draws, as in nutpie (Seyboldt and others). Unlike either, it
    adapts the step size by Robbins-Monro, not dual averaging, and limits the tree depth early in the warm-up.

    Args:
        warmup: The iterations in which each chain adapts. They are dropped. None is 1,000, or fewer once it settles.
        mass: The form of the mass matrix. "auto" is low-rank wherever estimating that costs less than it saves.
        target_accept: The mean acceptance rate to aim at. None is 0.8, or more if there are divergences.
        max_tree_depth: A trajectory has fewer than `2 ** max_tree_depth` leapfrog steps.
        engine: "pyro" runs Pyro's own sampler, as a reference.
    """

    warmup: Natural | None = None  # type: ignore[assignment]
    mass: Literal["auto"] | Mass = "auto"
    target_accept: Fraction | None = None
    max_tree_depth: Annotated[Count, Field(le=20)] = 10
    engine: Literal["dubio", "pyro"] = "dubio"

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        if self.engine == "pyro":
            from dubio.inference.samplers.pyro_nuts import run_reference

            return run_reference(self, program, sites, seed)
        return super()._run(program, sites, seed, compile)

    @property
    def _longest_warmup(self) -> int:
        return _LONGEST_WARMUP if self.warmup is None else self.warmup

    def _sample(self, target: Target, starts: list[Start], streams: Streams) -> tuple[list[Chain], list[LogMass]]:
        """Left to choose its own warm-up and step, it answers a few divergences by drawing again with shorter steps."""
        chains, masses = super()._sample(target, starts, streams)
        for higher in _REPEAT_TARGETS if self.warmup is None and self.target_accept is None else ():
            diverging, accepted = (
                np.array([chain.statistics[name].mean() for chain in chains])
                for name in ("diverging", "acceptance_rate")
            )
            if diverging.mean() <= MAX_DIVERGENT_SHARE or diverging.min() >= _FEW_DIVERGENCES:
                break
            if suggests_funnel(np.concatenate([chain.statistics["lp"] for chain in chains]), target.size):
                break
            if 1 - higher < (1 - accepted.mean()) / 2 or higher == _REPEAT_TARGETS[-1]:
                starts = [Start(chain.points[-1]) for chain in chains]
                chains, masses = replace(self, target_accept=higher)._sample(target, starts, streams)
        return chains, masses

    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        buffer = ChainBuffer(target, start.point, self._longest_warmup + self.draws, STATISTICS, rng, counter)
        statistics, mass = buffer.statistics, "low_rank" if self.mass == "auto" else self.mass
        metric = Metric.initial(buffer.results[0, 1:], start.gaussian, mass)
        adaptation = step_size.initial_state(0.25, self.target_accept or _DEFAULT_TARGET)
        higher_targets, previous = iter(_HIGHER_TARGETS), slice(0, 1)
        *lengths, final = adaptation_windows(self._longest_warmup, 10 if start.gaussian is None else 20)
        for length in lengths:
            # Until the metric is roughly right, long trajectories cost much and teach little.
            depth = min(self.max_tree_depth, 5 + buffer.done // 20)
            window = buffer.extend(length, transitions, metric, adaptation, True, depth)
            mass = self._mass(target, length, statistics["n_steps"][window].sum(), metric)
            metric = estimate_metric(buffer.points[window], buffer.results[window, 1:], mass, metric)
            late = buffer.done > min(self._longest_warmup / 3, _LATE)
            diverged = self.target_accept is None and late and statistics["diverging"][window][length // 4 :].any()
            if diverged and not suggests_funnel(statistics["lp"][buffer.done // 4 : buffer.done + 1], target.size):
                adaptation[step_size.TARGET] = next(higher_targets, adaptation[step_size.TARGET])
            adaptation[step_size.COUNT] = min(adaptation[step_size.COUNT], 5 if late else 0)
            if self.warmup is None and _has_settled(statistics, previous, window, target.size):
                final, adaptation[step_size.COUNT] = min(final, max(_SHORTEST_FINAL, buffer.done // 4)), 5
                break
            previous = window
        buffer.extend(final, transitions, metric, adaptation, True, self.max_tree_depth)
        return buffer.warmed(self.draws, transitions, metric, adaptation, False, self.max_tree_depth)

    def _mass(self, target: Target, length: int, steps: float, metric: Metric) -> Mass:
        if self.mass != "auto":
            return self.mass
        # Both sides count operations, not seconds, so that the same seed makes the same choice.
        span = min(target.size, 1.2 * length)
        decomposing = 20 * target.size * span**2 + 3000 * span**2
        saving = (steps / length - 3) * (self._longest_warmup + self.draws) * (target.cost + 30 * target.size) / 10
        return "low_rank" if len(metric.stretch) or saving > decomposing else "diagonal"


def _has_settled(statistics: dict[str, np.ndarray], previous: slice, window: slice, size: int) -> bool:
    """Whether more warm-up would gain little: the chain has stopped drifting, and its trajectories shortening."""
    steps, done, later = statistics["n_steps"][window].mean(), window.stop - 1, slice(previous.start + 20, window.stop)
    # The longer the trajectories, the more a better metric could save.
    if done < (90 if steps < 5 else 160 if steps < 12 else 260 if steps < 40 else 400):
        return False
    if statistics["diverging"][later].any() or (size <= FEW_DIMENSIONS and window.stop - window.start < 3 * size):
        return False
    before, now = statistics["lp"][previous], statistics["lp"][window]
    is_steady = abs(now.mean() - before.mean()) < now.std()
    return bool(is_steady and (steps < 5 or steps > 0.7 * statistics["n_steps"][previous].mean()))
