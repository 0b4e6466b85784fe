"""A program's log density as a plain torch function of one flat vector. The compiled form is traced from this one."""

import copy
import math
import re
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dubio.compiler.tracing import TRACER
from dubio.core.errors import InputError, listing, warn
from dubio.core.progress import note
from dubio.inference.programs import sites as site
from dubio.inference.programs.enumeration import Elimination
from dubio.inference.programs.layout import Layout
from dubio.inference.programs.precision import as_discrete
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, Sites
from dubio.inference.programs.supports import guarded_log_prob, support_of

_MANY_TERMS = 16  # beyond which one sum of them all is quicker than adding them in turn
_MOST_RECORDED = 2**16  # values of one deterministic site in one draw


@dataclass
class Evaluation:
    """One evaluation: each site's value, and its summed contribution to the log density."""

    values: dict[str, Tensor] = field(default_factory=dict)
    terms: dict[str, Tensor] = field(default_factory=dict)

    @property
    def log_density(self) -> Tensor:
        terms = list(self.terms.values())
        return torch.stack(terms).sum() if len(terms) > _MANY_TERMS else sum(terms, torch.zeros(()))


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
        self.summed_out = {name: None for name, latent in sites.latent.items() if latent.discrete and name not in raw}
        if endless := [repr(name) for name in self.summed_out if not sites.latent[name].enumerable]:
            raise InputError(f"the discrete sites {listing(endless)} cannot be summed out; use inference.Gibbs()")
        self.shapes = {
            name: latent.shape if name in raw else latent.free_shape
            for name, latent in sites.latent.items()
            if name not in self.summed_out
        }
        self.discrete_size = sum(math.prod(sites.latent[name].batch_shape) for name in self.summed_out)
        self.keeps_priors = False  # of summed-out sites under a mask, as Pyro's SVI does and its samplers do not
        self.layout = Layout(self.shapes)
        self.slices, self.size = self.layout.slices, self.layout.size
        self.recorded = {name: latent.shape for name, latent in sites.latent.items()}
        for name, shape in sites.deterministic.items():
            if math.prod(shape) <= _MOST_RECORDED:
                self.recorded[name] = shape
            else:
                note(f"the deterministic site {name!r} has over {_MOST_RECORDED:,} values, so the trace leaves it out")

    def require_coordinates(self) -> None:
        if not self.size:
            advice = "use inference.Gibbs()" if self.summed_out else "it needs a pyro.sample without obs="
            advice = "SVI and MAP learn its parameters" if self.sites.parameters else advice
            raise InputError(f"the program has no continuous latent site; {advice}")

    def coordinate_names(self) -> list[str]:
        return [label for name, shape in self.shapes.items() for label in element_names(name, shape)]

    def run(self, point: Tensor, rows: Tensor | None = None, *, validate: bool = False) -> Evaluation:
        """Evaluate at `point` `[size]`. With a minibatch's `rows`, the log density is an unbiased estimate."""
        return self._run(_DensityMessenger(self, point, rows if self.batching else None), validate)

    def record(self, point: Tensor, uniforms: Tensor, *, checked: bool = False) -> Evaluation:
        """Every recorded site at `point`. Summed-out ones are drawn given the rest, by `[discrete_size]` uniforms.

        Only a `checked` result is sure to have its log density too.
        """
        marginal = self._run(handler := _DensityMessenger(self, point, None, scoring=checked or bool(self.summed_out)))
        if handler.elimination is None:
            return marginal
        drawn, log_prob = handler.elimination.draw(uniforms)
        if not checked and not self.sites.deterministic:
            return Evaluation(marginal.values | drawn)
        joint = self._run(_DensityMessenger(self, point, None, scoring=checked, discrete=drawn))
        # p(x, z) = p(x) p(z | x), unless the program means something else when its sites are enumerated.
        if checked and not torch.isclose(joint.log_density - log_prob, marginal.log_density, 1e-7, 1e-6):
            warn(
                f"the program gives another density when {listing(list(self.summed_out))} hold all their values at "
                "once, so summing them out is wrong; count axes from the right and index with Vindex, or use Gibbs()"
            )
        return Evaluation(joint.values, marginal.terms)

    def mask_problems(self, points: np.ndarray) -> list[str]:
        """Whether the two meanings of a masked discrete site differ by more than a constant between these points."""
        if not (names := [repr(name) for name in self.summed_out if self.sites.latent[name].is_masked]):
            return []
        other = copy.copy(self)
        other.keeps_priors = True
        with torch.no_grad():
            gaps = [self.run(point).log_density - other.run(point).log_density for point in torch.tensor(points)]
        problem = (
            f"a mask hides the discrete site {listing(names, 3)}, on which later sites depend; as in Pyro's NUTS, "
            "each of its values then counts alike, even an impossible one. Mask only the observations"
        )
        return [problem] * bool(np.ptp(gaps) > 1e-4)

    def _run(self, handler: "_DensityMessenger", validate: bool = False) -> Evaluation:
        plate, rows = self.batching.plate if self.batching else None, handler.rows
        enumerating = poutine.enum(first_available_dim=-1 - self.sites.batch_rank)
        try:
            with pyro.validation_enabled(validate), enumerating if handler.elimination else nullcontext(), handler:
                self.program({plate: rows} if plate and rows is not None else None)
        except (IndexError, RuntimeError) as error:
            if not re.search("out of (bounds|range)", str(error)) or TRACER.get():
                raise
            if handler.run.log_density == -math.inf:  # a proposal outside a support, which plain Pyro never meets
                return handler.run
            values = [f"{name} = {value.tolist()}"[:80] for name, value in handler.run.values.items()]
            raise InputError(f"the program fails at {listing(values[::-1], 3)}: {error}") from error
        if handler.elimination:
            name = next(iter(self.summed_out))
            handler.run.terms[name] = handler.elimination.log_marginal() + handler.run.terms.get(name, 0)
        return handler.run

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


def element_names(name: str, shape: Sequence[int | Sequence[Any]]) -> list[str]:
    """`theta[0]`, `theta[1]`, ..., as ArviZ labels them. An axis is given by its length or by its labels."""
    indices = product(*(range(axis) if isinstance(axis, int) else axis for axis in shape))
    return [f"{name}[{', '.join(map(str, index))}]" if shape else name for index in indices]


class _DensityMessenger(Messenger):
    """Gives each latent site its value, and scores every site. Summed-out ones are enumerated, or take `discrete`."""

    def __init__(
        self,
        density: Density,
        point: Tensor,
        rows: Tensor | None,
        *,
        scoring: bool = True,
        discrete: dict[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.run, self.scoring, self.rows, self.starts = Evaluation(), scoring, rows, False
        self.elimination = Elimination(density.sites.batch_rank) if density.summed_out and discrete is None else None
        self._density, self._point, self._discrete = density, point, discrete or {}

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if kind is None and (absent := [name for name in self._density.shapes if name not in self.run.values]):
            raise _changing(absent[0])

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message) or message["value"] is not None or site.is_deterministic(message):
            return
        if name in self._discrete:
            self.run.values[name] = message["value"] = as_discrete(self._discrete[name])
        elif name in self._density.summed_out:
            message["infer"] = message["infer"] | {"enumerate": "parallel", "expand": False, "num_samples": None}
        else:
            self._substitute(message)

    def _pyro_post_sample(self, message: Message) -> None:
        name, density = message["name"], self._density
        if site_is_subsample(message):
            return
        if name in density.sites.deterministic and name in density.recorded:
            self.run.values[name] = torch.as_tensor(message["value"])
        if not self.scoring or (message["is_observed"] and site.is_deterministic(message)):
            return
        if self.elimination and name in density.summed_out:
            self.elimination.declare(message, density.sites.latent[name].batch_shape)
            as_discrete(message["value"])
        log_prob = self._log_prob(message, name in density.sites.latent)
        if (term := self.elimination.add(message, log_prob) if self.elimination else log_prob.sum()) is not None:
            self.run.terms[name] = term + self.run.terms[name] if name in self.run.terms else term

    def _substitute(self, message: Message) -> None:
        name, density = message["name"], self._density
        if name not in density.shapes:
            raise _changing(name)
        free = self._point[density.slices[name]].reshape(density.shapes[name])
        if name in density.raw:
            if self.starts:
                free.copy_(self._start(message, free))
            latent = density.sites.latent[name]
            # Saying that a value is whole tells the compiler that it can tie with a threshold.
            value = as_discrete(free.detach().floor().to(latent.dtype)) if latent.discrete else free
        else:
            # Taken anew in each run, because a bound may depend on another site.
            transform = site.transform_of(message)
            value = transform(free)
            if value.shape != density.sites.latent[name].shape:
                raise InputError(f"the support of {name!r} depends on a discrete site; use inference.Gibbs()")
            if density.jacobian and self.scoring:
                self.run.terms[name] = transform.log_abs_det_jacobian(free, value).sum()
        self.run.values[name] = message["value"] = value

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
        log_prob = site.masked(message, log_prob, keeps_prior=density.keeps_priors and name in density.summed_out)
        batching = density.batching
        if self.rows is not None and batching and not batching.plate and not latent and batching.rows in log_prob.shape:
            chosen = log_prob.index_select(log_prob.shape.index(batching.rows), self.rows)
            return chosen * (batching.rows / batching.size)
        return log_prob


def _changing(name: str) -> InputError:
    return InputError(
        f"the site {name!r} exists in some runs of the program but not in others; its sites must be fixed"
    )
