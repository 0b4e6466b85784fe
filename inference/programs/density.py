"""A program's log density as a plain torch function of one flat vector. The compiled form is traced from this one."""

import copy
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.core.progress import note
from dubio.inference.programs import sites as site
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, Sites
from dubio.inference.programs.supports import guarded_log_prob, support_of

_MOST_RECORDED = 2**16  # values of one deterministic site in one draw


@dataclass
class Evaluation:
    """One evaluation: each site's value, and its summed contribution to the log density."""

    values: dict[str, Tensor] = field(default_factory=dict)
    terms: dict[str, Tensor] = field(default_factory=dict)

    @property
    def log_density(self) -> Tensor:
        return sum(self.terms.values(), torch.zeros(()))


@dataclass(frozen=True)
class Batching:
    """`size` of `rows` rows at a time: through the program's own subsampling `plate`, or picked from its terms."""

    rows: int
    size: int
    plate: str | None


class Density:
    """The coordinates are unconstrained, except for the `raw` sites, which hold their values as they are.

    Discrete sites that are not raw are summed out. Without `jacobian`, the density is that of the constrained values.
    """

    def __init__(
        self,
        program: Program,
        sites: Sites,
        *,
        raw: Collection[str] = (),
        jacobian: bool = True,
        batching: Batching | None = None,
    ) -> None:
        self.program, self.sites, self.raw, self.jacobian, self.batching = program, sites, raw, jacobian, batching
        self.summed_out = [name for name, latent in sites.latent.items() if latent.discrete and name not in raw]
        if endless := [repr(name) for name in self.summed_out if not sites.latent[name].enumerable]:
            raise InputError(f"the discrete sites {listing(endless)} cannot be summed out; use inference.Gibbs()")
        self.shapes = {
            name: latent.shape if name in raw else latent.free_shape
            for name, latent in sites.latent.items()
            if name not in self.summed_out
        }
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        if not self.size:
            advice = "use inference.Gibbs()" if self.summed_out else "it needs a pyro.sample without obs="
            raise InputError(f"the program has no continuous latent site; {advice}")
        self.recorded = {name: latent.shape for name, latent in sites.latent.items()}
        for name, shape in sites.deterministic.items():
            if math.prod(shape) <= _MOST_RECORDED:
                self.recorded[name] = shape
            else:
                note(f"the deterministic site {name!r} has over {_MOST_RECORDED:,} values, so the trace leaves it out")

    def coordinate_names(self) -> list[str]:
        return [label for name, shape in self.shapes.items() for label in element_names(name, shape)]

    def run(self, point: Tensor, rows: Tensor | None = None, *, validate: bool = False) -> Evaluation:
        """Evaluate at `point` `[size]`. With `rows`, the log density is an unbiased estimate from those rows."""
        handler = _DensityMessenger(self, point, rows)
        with pyro.validation_enabled(validate):
            if self.summed_out:
                return self._enumerated(handler)
            with handler:
                plate = self.batching.plate if self.batching else None
                self.program({plate: rows} if plate and rows is not None else None)
        return handler.run

    def values(self, point: Tensor) -> dict[str, Tensor]:
        """Every recorded site at `point`. Summed-out sites are drawn from their conditional distribution."""
        handler = _DensityMessenger(self, point, None, scoring=False)
        with torch.no_grad(), pyro.validation_enabled(False):
            if not self.summed_out:
                with handler:
                    self.program()
                return handler.run.values
            model = pyro.infer.infer_discrete(self._enumerating(handler), -1 - self.sites.plate_nesting)
            nodes = poutine.trace(model).get_trace().nodes
            with poutine.condition(data={name: nodes[name]["value"] for name in self.sites.latent}):
                nodes = poutine.trace(self.program).get_trace().nodes
        return {name: nodes[name]["value"] for name in self.recorded}

    def raw_values(self, point: np.ndarray) -> dict[str, Tensor]:
        values = {name: torch.tensor(point[self.slices[name]]).reshape(self.shapes[name]) for name in self.raw}
        return {name: value.to(self.sites.latent[name].dtype) for name, value in values.items()}

    def set_raw(self, point: np.ndarray, name: str, value: Any) -> None:
        value = torch.as_tensor(value).detach()
        if tuple(value.shape) != self.shapes[name]:
            raise InputError(
                f"the site {name!r} has shape {self.shapes[name]}, but its new value has {tuple(value.shape)}"
            )
        point[self.slices[name]] = value.reshape(-1).numpy()

    def draw_raw(self, point: np.ndarray) -> None:
        """Turn the random numbers in the raw sites' slots into values in their supports, in place."""
        with (
            _DensityMessenger(self, torch.from_numpy(point), None, scoring=False) as handler,
            pyro.validation_enabled(False),
        ):
            handler.starts = True
            self.program()

    def _enumerating(self, handler: "_DensityMessenger") -> Any:
        chosen = poutine.infer_config(
            self.program, lambda message: {"enumerate": "parallel"} if message["name"] in self.summed_out else {}
        )
        handler.scoring, handler.observes = False, True
        return handler(chosen)

    def _enumerated(self, handler: "_DensityMessenger") -> Evaluation:
        from pyro.infer.mcmc.util import TraceEinsumEvaluator

        nesting = self.sites.plate_nesting
        trace = poutine.trace(poutine.enum(self._enumerating(handler), -1 - nesting)).get_trace()
        trace = poutine.util.prune_subsample_sites(trace)
        with _naming(self.summed_out):
            handler.run.terms[self.summed_out[0]] = TraceEinsumEvaluator(trace, True, nesting).log_prob(trace)
        return handler.run


@contextmanager
def _naming(discrete: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"cannot sum out {listing(discrete)}; every batch axis needs a pyro.plate: {error}") from error


def element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """`theta[0]`, `theta[1]`, ..., as ArviZ labels them."""
    indices = torch.ones(shape).nonzero().tolist()
    return [f"{name}[{', '.join(map(str, index))}]" if shape else name for index in indices]


class _DensityMessenger(Messenger):
    def __init__(self, density: Density, point: Tensor, rows: Tensor | None, *, scoring: bool = True) -> None:
        super().__init__()
        self.run, self.scoring = Evaluation(), scoring
        self.observes = False  # marks values as observed, so that Pyro's enumeration leaves them alone
        self.starts = False
        self._density, self._point, self._rows = density, point, rows

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None and (absent := [name for name in self._density.shapes if name not in self.run.values]):
            raise _changing(absent[0])

    def _pyro_sample(self, message: Message) -> None:
        name, density = message["name"], self._density
        if site_is_subsample(message) or name in density.summed_out:
            return
        if site.is_deterministic(message):
            if name in density.recorded:
                self.run.values[name] = torch.as_tensor(message["value"])
            return
        latent = message["value"] is None
        if latent:
            self._substitute(message)
        if self.scoring:
            term = self._log_prob(message, latent).sum()
            self.run.terms[name] = term + self.run.terms.get(name, 0)
        elif self.observes:
            # Pyro does the summing here, so it gets the guards as part of the distribution.
            fn, message["fn"] = message["fn"], copy.copy(message["fn"])
            message["fn"].log_prob = lambda value: self._guarded(name, fn, value)

    def _substitute(self, message: Message) -> None:
        name, density = message["name"], self._density
        if name not in density.shapes:
            raise _changing(name)
        free = self._point[density.slices[name]].reshape(density.shapes[name])
        if name in density.raw:
            if self.starts:
                free.copy_(self._start(message, free))
            value = free.to(density.sites.latent[name].dtype)
        else:
            # Taken anew in each run, because a bound may depend on another site.
            transform = site.transform_of(message)
            value = transform(free)
            if value.shape != density.sites.latent[name].shape:
                raise InputError(f"the support of {name!r} depends on a discrete site; use inference.Gibbs()")
            if density.jacobian and (self.scoring or self.observes):
                self.run.terms[name] = transform.log_abs_det_jacobian(free, value).sum()
        self.run.values[name] = message["value"] = value
        message["is_observed"] = self.observes

    def _start(self, message: Message, numbers: Tensor) -> Tensor:
        latent = self._density.sites.latent[message["name"]]
        if latent.discrete:
            return message["fn"].sample()
        return site.transform_of(message)(
            numbers.reshape(-1)[: math.prod(latent.free_shape)].reshape(latent.free_shape)
        )

    def _guarded(self, name: str, fn: Any, value: Tensor) -> Tensor:
        density = self._density
        if name in density.sites.observed:
            return density.sites.log_likelihood(name, fn, value)
        log_prob = guarded_log_prob(fn, value, check_support=False)
        # A raw value has no transform to keep it in its support, and a flat prior's mask must not lift that.
        return log_prob.where(support_of(fn).check(value), -math.inf) if name in density.raw else log_prob

    def _log_prob(self, message: Message, latent: bool) -> Tensor:
        name, fn, density = message["name"], message["fn"], self._density
        log_prob = self._guarded(name, fn, message["value"])
        # `obs_mask=` makes a latent for every entry; those that it does not use keep their prior, to stay proper.
        mask = None if latent and name.endswith("_unobserved") else message["mask"]
        log_prob = scale_and_mask(log_prob, message["scale"], mask)
        batching = density.batching
        if (
            self._rows is not None
            and batching
            and not batching.plate
            and not latent
            and batching.rows in log_prob.shape
        ):
            chosen = log_prob.index_select(log_prob.shape.index(batching.rows), self._rows)
            return chosen * (batching.rows / batching.size)
        return log_prob


def _changing(name: str) -> InputError:
    return InputError(
        f"the site {name!r} exists in some runs of the program but not in others; its sites must be fixed"
    )
