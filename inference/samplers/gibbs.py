"""Gibbs sampling: each site in turn, from its distribution given all the others."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, nearest
from dubio.inference.programs.density import Density
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running
from dubio.inference.samplers.chains import Chain, ChainBuffer, FullBatchSampler, WarmChain
from dubio.inference.samplers.componentwise import STATISTICS, ComponentwiseKernel, sweep
from dubio.inference.samplers.starts import Start


@dataclass(frozen=True, kw_only=True)
class Gibbs(FullBatchSampler, kind="gibbs"):
    """Gibbs sampling (Geman and Geman, 1984). One draw is one sweep over the sites.

    Where a site has no conditional, its elements are drawn exactly if they have a few discrete values, as in a Bayesian
    network, and otherwise by an adaptive Metropolis step. `LinearRegression` brings its own conjugate conditionals.

    Args:
        conditionals: `conditionals[site](state)` takes a dictionary of every site's value, and returns that site's full
            conditional as a distribution, or a draw from it.
        scan: "systematic" visits the sites in the program's order, and "random" makes as many random picks.
    """

    conditionals: dict[str, Callable[[dict[str, Tensor]], Any]] = field(default_factory=dict)
    scan: Literal["systematic", "random"] = "systematic"

    _needs_gradients = False

    def _user_code(self) -> object:
        return self.conditionals

    def _density(self, program: Program, sites: Sites) -> Density:
        for name in self.conditionals.keys() - sites.latent.keys():
            raise InputError(
                f"there is a conditional for {name!r}, which is no latent site; {nearest(name, sites.latent)}"
            )
        for name, latent in sites.latent.items():
            if latent.discrete and latent.joint and name not in self.conditionals:
                raise InputError(
                    f"the elements of the site {name!r} cannot change one at a time; give it a conditional"
                )
        raw = [name for name, latent in sites.latent.items() if latent.discrete or name in self.conditionals]
        return Density(program, sites, raw=raw)

    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        if self.conditionals:
            return WarmChain(None, partial(self._conditional_chain, target, start.point, rng))
        settings = ComponentwiseKernel.of(target.density), np.arange(target.size), self.scan == "random"
        buffer = ChainBuffer(target, start.point, self.warmup + self.draws, STATISTICS, rng, counter)
        buffer.extend(self.warmup, sweep, *settings, True)
        return buffer.warmed(self.draws, sweep, *settings, False)

    def _conditional_chain(self, target: Target, start: np.ndarray, rng: Any, counter: np.ndarray) -> Chain:
        kernel, indices = ComponentwiseKernel.of(target.density), np.arange(target.size)
        at_random, uncounted = self.scan == "random", np.zeros(1, np.int64)
        points, pair = np.empty((1 + self.warmup + self.draws, target.size)), np.tile(start, (2, 1))
        names, arrays = list(target.density.slices), (pair, np.empty((2, 1)), np.empty((2, len(STATISTICS))))
        for row in range(1, len(points)):
            for name in rng.choice(names, len(names)).tolist() if at_random else names:
                check_running(target)
                if name in self.conditionals:
                    self._draw(target, name, pair[0], check=row <= 3)
                    continue
                own = indices[target.density.slices[name]]
                sweep(target.handle(), kernel, own, False, row <= self.warmup, rng, target.stop, uncounted, arrays)
                pair[0] = pair[1]
            points[row] = pair[0]
            counter[0] = row * self.draws // (len(points) - 1)
        return Chain(points[-self.draws :], {"lp": target.at_rows(points[-self.draws :])[:, 0]})

    def _draw(self, target: Target, name: str, point: np.ndarray, *, check: bool) -> None:
        density, before = target.density, point.copy()
        state = target.values(point) | density.raw_values(point)
        given = self.conditionals[name](dict(state))
        density.set_raw(point, name, given.sample() if isinstance(given, torch.distributions.Distribution) else given)
        if not np.isfinite(after := target(point)[0]):
            raise InputError(f"the conditional for {name!r} gave a value at which the program has no finite density")
        if not check:
            return
        now = target.values(point)
        for other in density.slices.keys() - {name}:
            if not torch.allclose(now[other], state[other].double()):
                raise InputError(f"the support of {other!r} depends on {name!r}, so it needs a conditional too")
        if isinstance(given, torch.distributions.Distribution):
            # A true full conditional changes between two values exactly as the joint density does.
            claimed = float((given.log_prob(now[name]) - given.log_prob(state[name].double())).sum())
            actual = after - target(before)[0]
            if abs(claimed - actual) > 1e-4 * (1 + abs(actual)) + 1e-9 * abs(after):
                raise InputError(
                    f"the conditional for {name!r} does not match the program: between two values its log density "
                    f"changes by {claimed:.4g}, but the program's by {actual:.4g}"
                )
