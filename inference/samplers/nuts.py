"""The No-U-Turn sampler: its settings and its warm-up."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from dubio.core.settings import Count, Fraction
from dubio.inference.programs.method import Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.samplers import step_size
from dubio.inference.samplers.chains import Chain, ChainBuffer, FullBatchSampler, adaptation_windows
from dubio.inference.samplers.metric import Mass, Metric, estimate_metric
from dubio.inference.samplers.nuts_loop import STATISTICS, transitions

_DEFAULT_TARGET, _HIGHER_TARGETS = 0.8, (0.9, 0.95)


@dataclass(frozen=True, kw_only=True)
class NUTS(FullBatchSampler, kind="nuts"):
    """The No-U-Turn sampler (Hoffman and Gelman, 2014). The default for any Pyro program.

    As in Stan, it samples the trajectory multinomially (Betancourt, 2017) and checks for U-turns across subtrees too.
    The mass matrix is adapted from gradients as well as draws, as in nutpie (Seyboldt and others). Unlike either, it
    adapts the step size by Robbins-Monro, not dual averaging, and limits the tree depth early in the warm-up.

    Args:
        mass: The form of the mass matrix. "auto" is low-rank wherever estimating that costs less than it saves.
        target_accept: The mean acceptance rate to aim at. None is 0.8, or more if the late warm-up has divergences.
        max_tree_depth: A trajectory has fewer than `2 ** max_tree_depth` leapfrog steps.
        engine: "pyro" runs Pyro's own sampler, as a reference.
    """

    mass: Literal["auto"] | Mass = "auto"
    target_accept: Fraction | None = None
    max_tree_depth: Annotated[Count, Field(le=20)] = 10
    engine: Literal["dubio", "pyro"] = "dubio"

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        if self.engine == "pyro":
            from dubio.inference.samplers.pyro_nuts import run_reference

            return run_reference(self, program, sites, seed)
        return super()._run(program, sites, seed, compile)

    def _chain(self, target: Target, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray) -> Chain:
        buffer = ChainBuffer(target, start, self.warmup + self.draws, STATISTICS, rng, counter)
        metric, statistics = Metric.initial(buffer.results[0, 1:]), buffer.statistics
        adaptation = step_size.initial_state(0.25, self.target_accept or _DEFAULT_TARGET)
        higher_targets = iter(_HIGHER_TARGETS)
        *lengths, final = adaptation_windows(self.warmup)
        for length in lengths:
            # Until the metric is roughly right, long trajectories cost much and teach little.
            depth = min(self.max_tree_depth, 5 + buffer.done // 20)
            window = buffer.extend(length, transitions, metric, adaptation, True, depth)
            mass = self._mass(target, length, statistics["n_steps"][window].sum(), metric)
            metric = estimate_metric(buffer.points[window], buffer.results[window, 1:], mass, metric)
            late = buffer.done > self.warmup / 3
            if self.target_accept is None and late and statistics["diverging"][window][length // 4 :].any():
                adaptation[step_size.TARGET] = next(higher_targets, adaptation[step_size.TARGET])
            adaptation[step_size.COUNT] = min(adaptation[step_size.COUNT], 5 if late else 0)
        buffer.extend(final, transitions, metric, adaptation, True, self.max_tree_depth)
        chain = buffer.chain(buffer.extend(self.draws, transitions, metric, adaptation, False, self.max_tree_depth))
        chain.statistics["reached_max_treedepth"] = chain.statistics["n_steps"] >= 2**self.max_tree_depth - 1
        return chain

    def _mass(self, target: Target, length: int, steps: float, metric: Metric) -> Mass:
        if self.mass != "auto":
            return self.mass
        # Both sides count operations, not seconds, so that the same seed makes the same choice.
        span = min(target.size, 1.2 * length)
        decomposing = 20 * target.size * span**2 + 3000 * span**2
        saving = (steps / length - 3) * (self.warmup + self.draws) * (target.cost + 30 * target.size) / 10
        return "low_rank" if len(metric.stretch) or saving > decomposing else "diagonal"
