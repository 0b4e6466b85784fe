"""The Gaussian that minimises the forward divergence, KL(posterior || Gaussian)."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from dubio.core.errors import InputError
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count
from dubio.inference.diagnostics.trust import chain_problems
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.trace import Trace
from dubio.inference.samplers.chains import FullBatchSampler
from dubio.inference.samplers.nuts import NUTS


@dataclass(frozen=True, kw_only=True)
class MomentMatching(ProgramMethod, kind="moment_matching"):
    """The Gaussian with the unconstrained mean and covariance of a sampler's draws. Unlike SVI, it covers the mass.

    Args:
        sampler: The method that makes those draws.
        covariance: "diagonal" leaves out the correlations.
        draws: How many draws to take from the Gaussian.
    """

    sampler: FullBatchSampler = field(default_factory=NUTS)
    covariance: Literal["full", "diagonal"] = "full"
    draws: Count = 4000

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        sampled = self.sampler._run(program, sites, seed, compile and self.sampler.compile)
        if sampled.chains is None or sampled.target is None or sampled.target.density.raw:
            raise InputError("MomentMatching needs a sampler that keeps draws of continuous sites, such as NUTS")
        points = sampled.chains.reshape(-1, sampled.target.size)
        covariance = points.var(0) if self.covariance == "diagonal" else np.atleast_2d(np.cov(points.T, bias=True))
        gaussian = Approximation.from_covariance(points.mean(0), covariance)
        problems = [*sampled.problems, *chain_problems(Trace._of(sampled.sites, sites, sampled.statistics))]
        draws = gaussian.draw(self.draws, numpy_stream(seed, "gaussian"))
        return Result.of(sampled.target, draws[None], {}, problems, gaussian)
