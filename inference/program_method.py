"""The base of every method that works on any Pyro program, and so on every model that it can read draws from."""

import time
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import listing, warn
from dubio.core.isolation import isolated
from dubio.core.progress import note
from dubio.core.protocols import Belief, Data, Method, Model
from dubio.inference.beliefs.from_draws import READERS
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites, survey
from dubio.inference.programs.target import Target, faithfully
from dubio.inference.trace import Trace
from dubio.inference.trust import chain_problems

_FLAGS = ("diverging", "reached_max_treedepth")


class Approximation(NamedTuple):
    """A Gaussian on the unconstrained coordinates, with covariance `diag(sd^2) + factor factor^T`."""

    mean: np.ndarray
    sd: np.ndarray
    factor: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((count, len(self.mean) + self.factor.shape[1]))
        return self.mean + noise[:, : len(self.mean)] * self.sd + noise[:, len(self.mean) :] @ self.factor.T


@dataclass(frozen=True)
class Result:
    """What a method found. `gaussian` is kept where the draws merely come from one, at `slices` for each site."""

    sites: dict[str, Tensor]
    statistics: dict[str, np.ndarray]
    compiled: bool = False
    compile_seconds: float = 0.0
    problems: tuple[str, ...] = ()
    gaussian: Approximation | None = None
    slices: dict[str, slice] = field(default_factory=dict)
    points: np.ndarray | None = None

    @classmethod
    def of(cls, target: Target, points: np.ndarray, statistics: dict[str, np.ndarray], **rest: Any) -> "Result":
        """From unconstrained `points` `[chains, draws, D]`."""
        sites = target.values(points)
        target.confirm(points[0, -1])
        slices = target.density.slices
        return cls(sites, statistics, target.compiled, target.compile_seconds, slices=slices, points=points, **rest)


@dataclass(frozen=True, kw_only=True)
class ProgramMethod(Method):
    """`compile=False` runs the program in plain Pyro."""

    compile: bool = True

    _makes_chains: ClassVar[bool] = True
    _learns_parameters: ClassVar[bool] = False

    @abstractmethod
    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result: ...

    def _infer(self, program: Program, seed: int) -> tuple[Trace, Result]:
        began = time.perf_counter()
        with isolated(seed):
            sites = survey(program)
            surveyed = time.perf_counter() - began
            if sites.parameters and not self._learns_parameters:
                held = listing(list(dict.fromkeys(sites.parameters)))
                note(f"{type(self).__name__} holds pyro.param values fixed ({held}); SVI and MAP learn them")
            result = faithfully(partial(self._run, program, sites, seed), self.compile)
        statistics = {
            name: torch.tensor(value, dtype=torch.bool if name in _FLAGS else torch.float64)
            for name, value in result.statistics.items()
        }
        latent = tuple(sites.latent) or tuple(result.sites)
        trace = Trace(result.sites, latent, statistics, result.compiled, _program=program)
        problems = [*result.problems, *(chain_problems(trace) if self._makes_chains else [])]
        if problems:
            warn(f"do not trust this {type(self).__name__} fit: " + ". Also, ".join(problems) + ".")
        compiling = surveyed + result.compile_seconds
        seconds = {"compile": compiling, "run": time.perf_counter() - began - compiling}
        return replace(trace, problems=tuple(problems), seconds=seconds), result

    def _supports(self, model: Model) -> bool:
        return type(model) in READERS

    def _fit(self, model: Any, data: Data, seed: int, start: Belief | None) -> Belief:
        return READERS[type(model)](model, data, lambda program: self._infer(program, seed)[1])
