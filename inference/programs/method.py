"""The base of every method that works on any Pyro program."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from dubio.compiler.graph import Unsupported
from dubio.core.errors import listing
from dubio.core.isolation import isolated
from dubio.core.progress import note
from dubio.core.protocols import Method
from dubio.inference.diagnostics.trust import chain_problems, warn_of
from dubio.inference.programs.approximation import Approximation
from dubio.inference.programs.gradient_check import gradient_problems
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites, find_sites
from dubio.inference.programs.target import Target, with_eager_fallback
from dubio.inference.programs.threads import single_threaded_blas
from dubio.inference.programs.trace import Trace
from dubio.inference.programs.workflow.fit import Fit
from dubio.inference.programs.workflow.labels import Labels


@dataclass(frozen=True)
class Result:
    """What a method found. If its draws merely come from a `gaussian`, that is kept; if not, they may be `chains`."""

    sites: Mapping[str, Tensor]
    statistics: dict[str, np.ndarray]
    problems: tuple[str, ...] = ()
    gaussian: Approximation | None = None
    chains: np.ndarray | None = None  # unconstrained, [chains, draws, D]
    target: Target | None = None
    guide: Callable[..., Any] | None = None
    summed_out: tuple[str, ...] = ()
    scale: float = 1.0  # by which the program and its guide both multiply every term
    shape: tuple[int, ...] = ()  # chains and draws, for a program that may have no site
    compiled: bool = False
    compile_seconds: float = 0.0

    @classmethod
    def of(
        cls,
        target: Target,
        points: np.ndarray,
        statistics: dict[str, np.ndarray],
        problems: Sequence[str] = (),
        gaussian: Approximation | None = None,
        *,
        is_exact: bool = False,
    ) -> "Result":
        """A chain that rejects bad moves `is_exact` whatever its gradient, so only its density is checked."""
        sites = target.draws(points, gradient=not is_exact)
        result = cls(
            sites, statistics, (*target.problems.values(), *problems), gaussian, None if gaussian else points, target
        )
        summed_out, seconds = tuple(target.density.summed_out), target.compile_seconds
        return replace(result, summed_out=summed_out, compiled=target.compiled, compile_seconds=seconds)


@dataclass(frozen=True, kw_only=True)
class ProgramMethod(Method):
    """A method for any Pyro program.

    Args:
        compile: False runs the program in plain Pyro, and not as native code.
    """

    compile: bool = True

    _learns_parameters: ClassVar[bool] = False

    @abstractmethod
    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result: ...

    def _infer(
        self,
        program: Program,
        seed: int,
        judge: Callable[[Trace], list[str]] = chain_problems,
        coords: Mapping[str, Any] | None = None,
    ) -> tuple[Trace, Result]:
        began = time.perf_counter()
        with isolated(seed), single_threaded_blas():
            sites = find_sites(program)
            labels, searched = Labels.of(sites, coords or {}), time.perf_counter() - began
            if sites.parameters and not (self._learns_parameters or program.parameters.are_trained):
                held = listing(sites.parameters)
                note(f"{type(self).__name__} holds pyro.param values fixed ({held}); SVI and MAP learn them")
            result = with_eager_fallback(partial(self._run, program, sites, seed), self.compile)
        fit = Fit.of(program, result.guide, result.summed_out, result.scale, self.compile)
        trace, learned = Trace._of(result.sites, sites, result.statistics), sites.parameters * self._learns_parameters
        trace = replace(trace, _size=result.shape, _fit=fit, _labels=labels, _learned=tuple(learned))
        # Sites that were summed out are exact draws given the others, so they mix no worse than those.
        moved = tuple(name for name in trace._latent if name not in result.summed_out)
        problems = [*result.problems, *(judge(replace(trace, _latent=moved)) if result.chains is not None else [])]
        if trace.divergences and problems and result.target and result.chains is not None:
            with isolated(seed), suppress(Unsupported):
                problems = gradient_problems(result.target, result.chains) or problems
        warn_of(problems, self)
        compiling = searched + result.compile_seconds
        seconds = {"compile": compiling, "run": time.perf_counter() - began - compiling}
        return replace(trace, compiled=result.compiled, problems=tuple(problems), seconds=seconds), result

    def _state(self) -> dict[str, Any]:
        """A fitted posterior no longer needs the user's guide, proposal or conditionals, and no file can hold them."""
        state = super()._state().items()
        return {name: value for name, value in state if not (callable(value) or isinstance(value, dict))}
