"""A first run of a program, which finds its sites and checks its observations."""

import math
from dataclasses import dataclass, field
from typing import Any

import pyro
import torch
from pyro import distributions
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from dubio.core.errors import InputError, listing
from dubio.inference.programs.program import Program

Message = Any


@dataclass(frozen=True)
class Latent:
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]  # of its unconstrained form
    dtype: torch.dtype
    discrete: bool = False
    enumerable: bool = False
    categories: int = 0  # each element takes the values 0, 1, ... below this; 0 if there is no such limit
    joint: bool = False  # whether its elements must keep their sum


@dataclass
class Sites:
    latent: dict[str, Latent] = field(default_factory=dict)
    observed: dict[str, Tensor] = field(default_factory=dict)
    deterministic: dict[str, tuple[int, ...]] = field(default_factory=dict)
    fillers: dict[str, float] = field(default_factory=dict)  # stand-ins for blanks that a mask hides
    parameters: list[str] = field(default_factory=list)
    plates_of_latents: set[str] = field(default_factory=set)
    plate_nesting: int = 0
    rows: int = 0  # the longest batch axis of any observation


def support_of(distribution: Any) -> Any:
    support = distribution.support
    while isinstance(support, constraints.MixtureSameFamilyConstraint):
        support = support.base_constraint
    return support


def innermost(support: Any) -> Any:
    return innermost(support.base_constraint) if isinstance(support, constraints.independent) else support


def has_moving_bounds(distribution: Any) -> bool:
    """Whether the support may depend on other sites. Many densities are finite outside theirs."""
    support = innermost(support_of(distribution))
    bounds = (getattr(support, side, None) for side in ("lower_bound", "upper_bound"))
    return any(isinstance(bound, Tensor) for bound in bounds) and not support.is_discrete


def transform_of(message: Message) -> Transform:
    """From unconstrained numbers onto the site's support as it is in this run."""
    try:
        return biject_to(support_of(message["fn"]))
    except NotImplementedError:
        raise InputError(f"the site {message['name']!r} has a support with no unconstrained form") from None


def is_deterministic(message: Message) -> bool:
    """Sites from `pyro.deterministic`, and those that a reparameteriser has replaced."""
    fn = message["fn"]
    hidden = isinstance(fn, distributions.MaskedDistribution) and fn._mask is False
    return bool(message["infer"].get("_deterministic")) or (hidden and isinstance(fn.base_dist, distributions.Delta))


def observation(message: Message, fillers: dict[str, float]) -> Tensor:
    value = torch.as_tensor(message["value"], dtype=torch.float64)
    return value.nan_to_num(fillers[message["name"]]) if message["name"] in fillers else value


class _Survey(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites = Sites()
        self._names: set[str] = set()

    def _pyro_param(self, message: Message) -> None:
        self.sites.parameters.append(message["name"])

    def _pyro_sample(self, message: Message) -> None:
        name, fn = message["name"], message["fn"]
        if site_is_subsample(message):
            return
        if name in self._names:
            raise InputError(f"the program has two sites named {name!r}; give each its own name")
        self._names.add(name)
        frames = [frame for frame in message["cond_indep_stack"] if frame.vectorized]
        self.sites.plate_nesting = max([self.sites.plate_nesting, *(-frame.dim for frame in frames)])
        if is_deterministic(message):
            self.sites.deterministic[name] = tuple(torch.as_tensor(message["value"]).shape)
        elif message["value"] is None:
            self.sites.plates_of_latents.update(frame.name for frame in message["cond_indep_stack"])
            self.sites.latent[name] = self._start(message)
        elif not site_is_factor(message):
            value = self.sites.observed[name] = observation(message, {})
            batch = _require_matching_shape(name, fn, value, {frame.dim for frame in frames})
            self.sites.rows = max([self.sites.rows, *batch])
            self._require_in_support(message, value)

    def _start(self, message: Message) -> Latent:
        fn = message["fn"]
        shape = tuple(fn.batch_shape + fn.event_shape)
        support = innermost(support_of(fn))
        if not support.is_discrete:
            transform = transform_of(message)
            free_shape = tuple(transform.inverse_shape(shape))
            message["value"] = transform(torch.rand(free_shape) - 0.5)
            return Latent(shape, free_shape, torch.float64)
        joint = support is constraints.one_hot or isinstance(support, constraints.multinomial)
        top = 1 if support is constraints.boolean else getattr(support, "upper_bound", -1)
        value = message["value"] = fn.sample()
        return Latent(
            shape, shape, value.dtype, True, fn.has_enumerate_support, int(torch.as_tensor(top).max()) + 1, joint
        )

    def _require_in_support(self, message: Message, value: Tensor) -> None:
        name, fn = message["name"], message["fn"]
        valid = value.isfinite()
        for _ in fn.event_shape:
            valid = valid.all(-1)
        if not has_moving_bounds(fn):
            valid = valid & support_of(fn).check(value)
        counts = torch.as_tensor(True)
        for mask in (message["mask"], getattr(fn, "_mask", None)):
            counts = counts if mask is None else counts & torch.as_tensor(mask)
        if bool((faulty := ~valid & counts).any()):
            places = [row[0] if len(row) == 1 else tuple(row) for row in faulty.nonzero().tolist()]
            example = value.expand(faulty.shape + fn.event_shape)[faulty][0].tolist()
            where = f" (at {listing(places)})" if faulty.ndim else ""
            raise InputError(f"the site {name!r} observes {example}{where}, which is outside {support_of(fn)}")
        if bool((blank := value.isnan()).any()):
            self.sites.fillers[name] = float(value[~blank][0]) if not blank.all() else 1.0


def _require_matching_shape(name: str, fn: Any, value: Tensor, plate_dims: set[int]) -> tuple[int, ...]:
    """The batch shape of the site's log probability. Only a constant, or declared plates, may repeat a value."""
    expected = tuple(fn.batch_shape + fn.event_shape)
    problem = f"the site {name!r} observes shape {tuple(value.shape)}, but its distribution has shape {expected}"
    try:
        shape = torch.broadcast_tensors(value, torch.empty(()).expand(expected))[0].shape
    except RuntimeError:
        raise InputError(problem) from None
    batch = tuple(shape[: len(shape) - len(fn.event_shape)])
    declared = all(size == 1 or axis - len(batch) in plate_dims for axis, size in enumerate(batch))
    if 1 < value.numel() < math.prod(shape) and not (declared and shape == expected and batch):
        raise InputError(f"{problem}: broadcasting to {tuple(shape)} would count each value many times; reshape one")
    return batch


def survey(program: Program) -> Sites:
    def attempt() -> Sites:
        with _Survey() as found, torch.no_grad(), pyro.validation_enabled(False):
            program()
        return found.sites

    try:
        return attempt()
    except InputError:
        raise
    except (TypeError, AttributeError, IndexError, KeyError) as error:
        # The program may need its NumPy arrays, tables and lists as they were, to convert them itself.
        program.arguments = program.given
        try:
            return attempt()
        except (TypeError, AttributeError, IndexError, KeyError):
            raise error from None
