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
from dubio.inference.programs.threads import check_running
from dubio.inference.samplers import step_size
from dubio.inference.samplers.chains import Chain, FullBatchSampler, windows
from dubio.inference.samplers.metric import Mass, Metric, estimate
from dubio.inference.samplers.nuts_loop import STATISTICS, advance

_USUAL_TARGET, _CAREFUL_TARGETS = 0.8, (0.9, 0.95)


@dataclass(frozen=True, kw_only=True)
class NUTS(FullBatchSampler, kind="nuts"):
    """Hamiltonian Monte Carlo that chooses its own trajectory lengths. The default for any Pyro program.

    `mass` is the form of the mass matrix; "auto" is low-rank wherever estimating that costs less than it saves.
    `target_accept=None` aims at 0.8, and higher if trajectories diverge late in the warm-up.
    `engine="pyro"` runs Pyro's own sampler, as a reference.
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
        rows = 1 + self.warmup + self.draws
        points, results = np.empty((rows, target.size)), np.empty((rows, target.size + 1))
        statistics = np.zeros((rows, len(STATISTICS)))
        columns = dict(zip(STATISTICS, statistics.T, strict=True))
        points[0], results[0] = start, target(start)
        metric = Metric.initial(results[0, 1:])
        tuner = step_size.tuner(0.25, self.target_accept or _USUAL_TARGET)

        def run(done: int, count: int, depth: int, adapt: bool) -> None:
            chain = tuple(array[done : done + count + 1] for array in (points, results, statistics))
            advance(target.handle(), metric, tuner, adapt, depth, rng, target.stop, counter, chain)
            check_running(target)

        done, careful = 0, iter(_CAREFUL_TARGETS)
        *learning, final = windows(self.warmup)
        for length in learning:
            # Until the metric is roughly right, long trajectories cost much and teach little.
            run(done, length, min(self.max_tree_depth, 5 + done // 20), True)
            window = slice(done + 1, done + length + 1)
            done += length
            mass = self._mass(target, length, columns["n_steps"][window].sum(), metric)
            metric = estimate(points[window], results[window, 1:], mass, metric)
            late = done > self.warmup / 3
            if self.target_accept is None and late and columns["diverging"][window][length // 4 :].any():
                tuner[step_size.TARGET] = next(careful, tuner[step_size.TARGET])
            tuner[step_size.COUNT] = min(tuner[step_size.COUNT], 5 if late else 0)
        run(done, final, self.max_tree_depth, True)
        run(self.warmup, self.draws, self.max_tree_depth, False)
        kept = {name: column[-self.draws :] for name, column in columns.items()}
        kept["reached_max_treedepth"] = kept["n_steps"] >= 2**self.max_tree_depth - 1
        return Chain(points[-self.draws :], kept)

    def _mass(self, target: Target, length: int, steps: float, metric: Metric) -> Mass:
        if self.mass != "auto":
            return self.mass
        # Both sides count operations, not seconds, so that the same seed makes the same choice.
        span = min(target.size, 1.2 * length)
        decomposing = 20 * target.size * span**2 + 3000 * span**2
        saving = (steps / length - 3) * (self.warmup + self.draws) * (target.cost + 30 * target.size) / 10
        return "low_rank" if len(metric.stretch) or saving > decomposing else "diagonal"
