"""What a trace keeps so that it can run its program again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import InputError, listing, warn
from dubio.core.isolation import isolated
from dubio.core.protocols import require_same_code
from dubio.core.records import Record
from dubio.inference.programs.guides.families import CoordinateGuide
from dubio.inference.programs.guides.own import TrainedGuide, prepared
from dubio.inference.programs.layout import Values
from dubio.inference.programs.parameters import Parameters
from dubio.inference.programs.program import Program
from dubio.inference.programs.replay import Scoring
from dubio.inference.programs.sites import Sites, find_sites
from dubio.inference.programs.workflow.arguments import Arguments, packed, revised, unpacked


@dataclass(frozen=True, eq=False)
class Fit(Record, kind="trace_fit"):
    function: Callable[..., Any] | None = None  # a file holds neither this nor the guide
    guide: Callable[..., Any] | None = None
    arguments: Arguments | None = None  # None if a file could not hold them
    parameters: Values = field(default_factory=dict)  # constrained
    family: str = ""  # of a built-in guide
    summed_out: tuple[str, ...] = ()
    scale: float = 1.0
    fingerprint: Tensor | None = None
    compile: bool = True

    @classmethod
    def of(cls, program: Program, guide: Any, summed_out: tuple[str, ...], scale: float, compile: bool) -> "Fit":
        values, family = (guide.values, guide.family) if isinstance(guide, CoordinateGuide) else ({}, "")
        values = program.parameters.constrained() | values
        return cls(program.function, guide, program.given, values, family, summed_out, scale, compile=compile)

    def program(
        self, args: Sequence[Any] | None = None, kwargs: Mapping[str, Any] | None = None
    ) -> tuple[Program, Sites]:
        """With what was learned, on the fitted arguments but for these. Call it inside `isolated`."""
        if self.function is None:
            raise InputError("a file holds no code; pass the program back in: dubio.load(path, model=program)")
        fitted, errors = self.arguments or ((), {}), []
        if args is not None:
            Program(self.function, args, kwargs)  # which checks their form
        for arguments in [fitted] if args is None and kwargs is None else revised(self.function, fitted, args, kwargs):
            program = Program(self.function, *arguments, Parameters(self.parameters))
            try:
                return program, find_sites(program)
            except Exception as error:
                errors.append(error)
        if self.arguments is None and isinstance(errors[0], TypeError):
            raise InputError(
                f"the file does not hold the program's arguments ({errors[0]}); bind them to it first: "
                "dubio.load(path, model=functools.partial(program, x, y))"
            ) from errors[0]
        raise errors[0]

    def trained_guide(self) -> TrainedGuide | None:
        if self.guide is None:
            return None
        with isolated():
            find_sites(guide := self.program()[0].with_function(self.guide))
        return TrainedGuide(self.guide, guide.parameters)

    def sealed(self, draw: Values) -> "Fit":
        """With a few of the program's results at `draw`, by which it is known again."""
        try:
            return replace(self, fingerprint=self._log_densities(draw))
        except Exception as error:  # the draws are saved even if the program is absent, or no longer runs
            if self.fingerprint is None and self.function is not None and self.arguments is not None:
                warn(
                    f"the program no longer runs ({error!r:.120}), so the file will know it again only by its sites",
                    UserWarning,
                )
            return self

    def with_code(self, function: Callable[..., Any], guide: Any, draw: Values) -> "Fit":
        """A loaded one, with the program and the user's guide passed back in."""
        fit = replace(self, function=function)
        fit._check_code(draw)
        if guide is None and not (self.family and self.arguments is not None):
            return fit
        with isolated():
            program, sites = fit.program()
            if self.family:
                return replace(fit, guide=CoordinateGuide.of(function, sites, self.family, self.parameters))
            find_sites(program.with_function(guide := prepared(guide, function, sites)))
        if unknown := [repr(name) for name in program.parameters.entries if name not in self.parameters]:
            raise InputError(
                f"the guide that was passed in is not the one that was fitted, which had no {listing(unknown)}"
            )
        return replace(fit, guide=guide)

    def _check_code(self, draw: Values) -> None:
        if self.arguments is not None and self.fingerprint is not None:
            require_same_code(self.fingerprint, lambda: self._log_densities(draw))
        elif self.arguments is not None:  # it must at least run, and have the sites of the draw
            require_same_code(torch.zeros(0, dtype=torch.float64), lambda: self._log_densities(draw)[:0])
        elif self.fingerprint is not None:
            try:
                now = self._log_densities(draw)
            except Exception:  # it is not bound to its arguments, which `predictive` can still give it
                return
            try:
                require_same_code(self.fingerprint, lambda: now)
            except InputError as error:
                warn(f"{error}, or is bound to other arguments", UserWarning)

    def _log_densities(self, draw: Values) -> Tensor:
        with isolated(), torch.no_grad():
            program, sites = self.program()
            if different := sites.latent.keys() ^ draw.keys():
                raise InputError(f"only one of them has the site {min(different)!r}")
            terms = Scoring(sites, draw, (), sites.batch_rank).run(program).terms
            return torch.stack([term.log_prob.sum() for term in terms]).sort().values

    def _state(self) -> dict[str, Any]:
        state = {
            name: value for name, value in super()._state().items() if name not in ("function", "guide", "arguments")
        }
        with suppress(TypeError, ValueError, NotImplementedError):
            state["arguments"] = packed(self.arguments)
        return state

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Fit":
        return cls(**state | {"arguments": unpacked(state.get("arguments", ("same", None)))})
