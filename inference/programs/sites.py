"""A first run of a program, which finds its sites and checks its observations."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro import distributions
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor
from torch.distributions import Transform, constraints

from dubio.core.errors import InputError, listing
from dubio.core.progress import waiting
from dubio.inference.programs.bijections import bijection
from dubio.inference.programs.precision import widen_all
from dubio.inference.programs.program import Program
from dubio.inference.programs.supports import (
    counted_elements,
    guarded_log_prob,
    innermost,
    support_of,
    tensor_bounds,
    unwrapped,
)
from dubio.models.state_space.marginal import SeriesDistribution

Message = Any
_OF_INDICES = (distributions.OneOneMatching, distributions.OneTwoMatching, distributions.SpanningTree)
_SKIPS_BLANKS = (distributions.NanMaskedNormal, distributions.NanMaskedMultivariateNormal, SeriesDistribution)


@dataclass(frozen=True)
class Latent:
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]  # of its unconstrained form
    dtype: torch.dtype
    discrete: bool = False
    enumerable: bool = False
    categories: int = 0  # each element takes the values 0, 1, ... below this; 0 if there is no such limit
    joint: bool = False  # whether its elements must keep their sum
    batch_shape: tuple[int, ...] = ()
    is_masked: bool = False


@dataclass
class Sites:
    latent: dict[str, Latent] = field(default_factory=dict)
    observed: dict[str, Tensor] = field(default_factory=dict)
    deterministic: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fillers: dict[str, float] = field(default_factory=dict)  # stand-ins for invalid values that a mask hides
    counts: dict[str, torch.dtype] = field(default_factory=dict)  # the type of each observation of whole numbers
    factors: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    plates: dict[str, int] = field(default_factory=dict)  # the size of each that is not a Python loop
    axes: dict[str, tuple[str | None, ...]] = field(default_factory=dict)  # the plate of each axis of each site
    plates_of_latents: set[str] = field(default_factory=set)
    plate_nesting: int = 0
    batch_rank: int = 0  # the most batch axes of any site, whether or not plates declare them
    rows: int = 0  # the longest batch axis of any observation

    def has_discrete(self) -> bool:
        return any(latent.discrete for latent in self.latent.values())

    def in_plates_of(self, names: Collection[str]) -> list[str]:
        """The latent sites that share a plate with one of these sites."""
        plates = {plate for name in names for plate in self.axes[name] if plate}
        return [name for name in self.latent if plates.intersection(self.axes[name])]

    def log_likelihood(self, name: str, fn: Any, value: Tensor) -> Tensor:
        """Of an observed site's elements. Those that a mask hides may hold anything."""
        filler = self.fillers.get(name)
        if not isinstance(unwrapped(fn), _OF_INDICES):
            value = _floating(value) if filler is None else _floating(value).nan_to_num(filler, filler, filler)
        return guarded_log_prob(fn, value, check_support=True, filler=filler)


def _floating(value: Tensor) -> Tensor:
    """Not `double` alone, which would forget that data were float32 when they meet the bounds of a support."""
    return value if value.is_floating_point() else value.double()


def transform_of(message: Message) -> Transform:
    """From unconstrained numbers onto the site's support as it is in this run."""
    try:
        return bijection(support_of(message["fn"]))
    except NotImplementedError:
        raise InputError(f"the site {message['name']!r} has a support with no unconstrained form") from None


def masked(message: Message, log_prob: Tensor, *, keeps_prior: bool) -> Tensor:
    """The site's log probability under its scale, and under its mask unless it `keeps_prior`.

    `obs_mask=` makes a latent for every entry; those that it does not use keep their prior, to stay proper.
    """
    mask = None if message["name"].endswith("_unobserved") and not message["is_observed"] else message["mask"]
    if keeps_prior and mask is not None:
        mask = torch.as_tensor(mask) | ~log_prob.isnan()
    return scale_and_mask(log_prob, message["scale"], mask)


def plates_of(message: Message) -> dict[str, int]:
    """The batch axis of each plate that the site is in, other than Python loops."""
    return {frame.name: frame.dim for frame in message["cond_indep_stack"] if frame.vectorized}


def is_deterministic(message: Message) -> bool:
    """Sites from `pyro.deterministic`, those that a reparameteriser has replaced, and latent point masses."""
    fn = message["fn"]
    hidden = not message["is_observed"] or (isinstance(fn, distributions.MaskedDistribution) and fn._mask is False)
    return bool(message["infer"].get("_deterministic")) or (hidden and isinstance(unwrapped(fn), distributions.Delta))


class _SiteRecorder(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites = Sites()
        self._names: set[str] = set()

    def _pyro_post_sample(self, message: Message) -> None:
        if not site_is_subsample(message):
            widen_all(message["fn"])
            self.sites.axes[message["name"]] = self._axes(message)

    def _axes(self, message: Message) -> tuple[str | None, ...]:
        shape, plates = torch.as_tensor(message["value"]).shape, plates_of(message)
        events = len(message["fn"].event_shape)
        if events == len(shape) and is_deterministic(message):  # which by default calls all its axes an event
            events = next((n for n in range(len(shape)) if self._fits(plates, shape[: len(shape) - n])), 0)
        names = {axis - events: name for name, axis in plates.items()}
        found = (names.get(axis) for axis in range(-len(shape), 0))
        return tuple(
            name if self.sites.plates.get(name or "") == n else None for name, n in zip(found, shape, strict=True)
        )

    def _fits(self, plates: dict[str, int], batch: tuple[int, ...]) -> bool:
        return all(-axis <= len(batch) and batch[axis] == self.sites.plates[name] for name, axis in plates.items())

    def _pyro_sample(self, message: Message) -> None:
        name = message["name"]
        if site_is_subsample(message):
            return
        if name in self._names:
            raise InputError(f"the program has two sites named {name!r}; give each its own name")
        self._names.add(name)
        if not isinstance(getattr(message["fn"], "batch_shape", None), tuple):
            raise InputError(f"the site {name!r} needs a distribution, such as Normal(0, 1), not {message['fn']!r:.80}")
        frames = [frame for frame in message["cond_indep_stack"] if frame.vectorized]
        self.sites.plates |= {frame.name: frame.size for frame in frames}
        self.sites.plate_nesting = max([self.sites.plate_nesting, *(-frame.dim for frame in frames)])
        if is_deterministic(message):
            value = message["fn"].sample() if message["value"] is None else message["value"]
            self.sites.deterministic[name] = tuple(torch.as_tensor(value).shape)
            return
        fn, value = message["fn"], message["value"]
        observed_rank = 0 if value is None else value.ndim - len(fn.event_shape)
        self.sites.batch_rank = max(self.sites.batch_rank, self.sites.plate_nesting, len(fn.batch_shape), observed_rank)
        if message["value"] is None:
            self.sites.plates_of_latents.update(frame.name for frame in message["cond_indep_stack"])
            self.sites.latent[name] = self._start(message)
        elif site_is_factor(message):
            self.sites.factors.append(name)
        else:
            value = _floating(message["value"])
            self.sites.observed[name] = value.detach()
            if support_of(fn).is_discrete:
                self.sites.counts[name] = message["value"].dtype
            batch = _require_matching_shape(message, value, {frame.dim for frame in frames})
            self.sites.rows = max([self.sites.rows, *batch])
            self._require_in_support(message, value)

    def _start(self, message: Message) -> Latent:
        fn = message["fn"]
        shape = tuple(fn.batch_shape + fn.event_shape)
        support = innermost(support_of(fn))
        if not support.is_discrete:
            transform = transform_of(message)
            free_shape = tuple(transform.inverse_shape(shape))
            message["value"] = transform((torch.rand(free_shape) - 0.5).requires_grad_(torch.is_grad_enabled()))
            return Latent(shape, free_shape, torch.float64)
        joint = support is constraints.one_hot or isinstance(support, constraints.multinomial)
        top = 1 if support is constraints.boolean else getattr(support, "upper_bound", -1)
        top = -1 if isinstance(top, Tensor) else top  # such a bound may move with another site
        value = message["value"] = fn.sample()
        is_masked = torch.is_tensor(message["mask"]) or message["mask"] is False
        details = fn.has_enumerate_support, top + 1, joint, tuple(fn.batch_shape), is_masked
        return Latent(shape, shape, value.dtype, True, *details)

    def _require_in_support(self, message: Message, value: Tensor) -> None:
        """What depends on a latent site cannot be judged from one run. The density rules that out where it must."""
        name, fn = message["name"], message["fn"]
        if isinstance(unwrapped(fn), _OF_INDICES + _SKIPS_BLANKS):
            return
        support = innermost(support_of(fn))
        after_discrete = bool(tensor_bounds(support)) and self.sites.has_discrete()
        moves = value.requires_grad or any(after_discrete or bound.requires_grad for bound in tensor_bounds(support))
        if support is constraints.real and value.isfinite().all():
            return
        valid = value.isfinite() | value.requires_grad
        inside = support.check(value)  # even if it moves, to see whether float32 data lie on a bound
        if not moves:
            valid = valid & inside.reshape(inside.shape + (1,) * support.event_dim)
        if valid.all():
            return
        mask = torch.as_tensor(True if message["mask"] is None else message["mask"])
        faulty = ~valid & counted_elements(fn) & mask.reshape(mask.shape + (1,) * len(fn.event_shape))
        if bool(faulty.any()):
            places = [row[0] if len(row) == 1 else tuple(row) for row in faulty.nonzero().tolist()]
            example, where = (
                value.expand(faulty.shape)[faulty][0].item(),
                f" (at {listing(places)})" * bool(faulty.ndim),
            )
            raise InputError(f"the site {name!r} observes {example}{where}, which is outside {support}")
        self.sites.fillers[name] = value.expand(valid.shape)[valid][0].item() if valid.any() else 1.0


def _require_matching_shape(message: Message, value: Tensor, plate_dims: set[int]) -> tuple[int, ...]:
    """The batch shape of the site's log probability. Only a constant, or an outer plate, may repeat a value."""
    name, fn = message["name"], message["fn"]
    expected, events = tuple(fn.batch_shape + fn.event_shape), len(fn.event_shape)
    weights = [
        (*weight.shape, *[1] * events) for weight in (message["mask"], message["scale"]) if torch.is_tensor(weight)
    ]
    problem = f"the site {name!r} observes shape {tuple(value.shape)}, but its distribution has shape {expected}"
    problem += "".join(f" and a mask or scale of shape {weight[: len(weight) - events]}" for weight in weights)
    try:
        shape = torch.broadcast_shapes(value.shape, expected, *weights)
    except RuntimeError:
        raise InputError(problem) from None
    batch = tuple(shape[: len(shape) - events])
    declared = all(size == 1 or axis - len(batch) in plate_dims for axis, size in enumerate(batch))
    if 1 < value.numel() < math.prod(shape) and not (declared and shape == expected and value.ndim > events):
        raise InputError(f"{problem}: broadcasting to {tuple(shape)} would count each value many times; reshape one")
    return batch


def find_sites(program: Program) -> Sites:
    """Also settles the form of the arguments.

    They stay as given if the program works on them, since arrays, lists and tensors mean different things by the same
    code. Gradients are on to reveal a product with a NumPy array, which would otherwise pass here and fail later.
    """
    errors = []
    forms = program.forms()
    for arguments, gradients in [*((form, True) for form in forms), *((form, False) for form in forms)]:
        program.arguments = arguments
        try:
            with waiting("reading the program"), torch.set_grad_enabled(gradients), pyro.validation_enabled(False):
                known, sites = program.parameters.weights, _first_run(program)
                # A module's weights take their values only from the run after the one that finds them.
                sites = sites if program.parameters.weights == known else _first_run(program)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
        else:
            return sites
    raise errors[len(forms) - 1]


def _first_run(program: Program) -> Sites:
    with _SiteRecorder() as found:
        program.first_run(found.sites.has_discrete)
    found.sites.parameters = list(program.parameters.last_used)
    return found.sites
