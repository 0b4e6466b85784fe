"""Taking a torch distribution apart into its constructor's arguments, to learn or to save them, and scoring by it."""

import copy
import math
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any, cast

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, MultivariateNormal, constraints

from dubio.core.errors import InputError

_MODULES = {"torch": torch.distributions, "pyro": pyro.distributions}
ANYWHERE = (constraints.real, constraints.real_vector)
_ATTRIBUTES = {"base_distribution": "base_dist"}
_STANDS_IN = {"logits": "probs", "gate_logits": "gate"} | dict.fromkeys(
    ("covariance_matrix", "precision_matrix"), "scale_tril"
)


@cache
def _argument_names(cls: type) -> tuple[str, ...]:
    """Of the arguments that say the same thing, only one is named."""
    taken = list(signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
    names = [each.name for each in taken if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return tuple(name for name in names if name != "validate_args" and _STANDS_IN.get(name) not in names)


def arguments(fn: Distribution) -> dict[str, Any]:
    """What builds `fn` again."""
    found, cls = {}, cast(type, type(fn))
    for name in _argument_names(cls):
        if not hasattr(fn, attribute := _ATTRIBUTES.get(name, name)):
            raise InputError(f"{type(fn).__name__} cannot be built again, since it keeps no attribute {name!r}")
        found[name] = getattr(fn, attribute)
    return found


def rebuilt(fn: Distribution, change: Callable[[Distribution, str, Tensor], Tensor]) -> Distribution:
    """With `change(owner, name, value)` in place of each tensor, however deep it lies. It does not validate."""
    given = {
        name: rebuilt(value, change)
        if isinstance(value, Distribution)
        else change(fn, name, value)
        if isinstance(value, Tensor)
        else value
        for name, value in arguments(fn).items()
    }
    return _built(type(fn), given)


def _built(cls: type, given: dict[str, Any]) -> Distribution:
    return cls(**given, validate_args=False) if _validates(cls) else cls(**given)


@cache
def _validates(cls: type) -> bool:
    return "validate_args" in signature(cls.__init__).parameters  # type: ignore[misc]


def lenient(fn: Any) -> Any:
    """A copy in float64 that does not validate, since a reading may lie outside some states' supports."""
    other = copy.copy(fn)
    for name, part in vars(fn).items():
        if isinstance(part, Distribution):
            vars(other)[name] = lenient(part)
        elif isinstance(part, Tensor) and (part.is_floating_point() or name in ("loc", "scale", "rate")):
            vars(other)[name] = part.double()
    if isinstance(other, MixtureSameFamily):  # torch cannot draw from one whose weights lack its batch shape
        other._mixture_distribution = other.mixture_distribution.expand(other.batch_shape)
    other._validate_args = False
    return other


def packed(fn: Distribution) -> dict[str, Any]:
    """As plain values, for a file."""
    if all(getattr(module, type(fn).__name__, None) is not type(fn) for module in _MODULES.values()):
        raise InputError(f"cannot save emissions of your own class {type(fn).__name__}; save their parameters instead")
    given = {name: packed(value) if isinstance(value, Distribution) else value for name, value in arguments(fn).items()}
    return {"library": type(fn).__module__.partition(".")[0], "family": type(fn).__name__, "arguments": given}


def unpacked(stored: dict[str, Any]) -> Distribution:
    cls = getattr(_MODULES[stored["library"]], stored["family"], None)
    if not (isinstance(cls, type) and issubclass(cls, Distribution)):
        raise InputError(f"its emissions are {stored['family']!r}, which is no distribution")
    given = {name: unpacked(value) if isinstance(value, dict) else value for name, value in stored["arguments"].items()}
    return _built(cls, given)


def has_marginals(fn: Any) -> bool:
    """Whether a reading may be missing in part."""
    if isinstance(fn, MixtureSameFamily):
        return has_marginals(fn.component_distribution)
    return isinstance(fn, MultivariateNormal) or (isinstance(fn, Independent) and not fn.base_dist.event_shape)


def log_densities(fn: Any, values: Tensor) -> Tensor:
    """`fn.log_prob` of what is not NaN, and minus infinity outside the support. It is differentiable, and compiles.

    The first axis of `values` is time, and the others broadcast with `fn`'s.
    """
    if type(fn).log_prob is Independent.log_prob and fn.reinterpreted_batch_ndims:
        return log_densities(fn.base_dist, values).flatten(-fn.reinterpreted_batch_ndims).sum(-1)
    events = len(fn.event_shape)
    if type(fn).log_prob is MixtureSameFamily.log_prob:
        each = log_densities(fn.component_distribution, values.unsqueeze(-1 - events))
        return (each + fn.mixture_distribution.logits).logsumexp(-1)
    blank = values.isnan()
    if not blank.any():
        return _within_support(fn, values)
    if isinstance(fn, MultivariateNormal):
        return _gaussian_marginals(fn, values, blank)
    # Another step's reading stands in, because a mask would come too late to keep NaN out of the gradient.
    stand_in = values.gather(0, (~blank).long().argmax(0, keepdim=True)).nan_to_num(1.0)
    found = _within_support(fn, values.where(~blank, stand_in))
    return found.where(~(blank.flatten(-events).all(-1) if events else blank), 0.0)


def can_emit(fn: Any, values: Tensor) -> Tensor:
    """`[T]`: whether what is not NaN of each reading is finite, and could lie in some state's support."""
    while isinstance(fn, Independent | MixtureSameFamily):
        fn = fn.base_dist if isinstance(fn, Independent) else fn.component_distribution
    rows = values.reshape(len(values), -1, *fn.event_shape)
    allowed, support = ~rows.isinf().flatten(1).any(1), support_of(fn)
    if support in ANYWHERE:
        return allowed
    if any(isinstance(bound, Tensor) for bound in vars(support).values()):  # which the parameters move
        support = constraints.integer_interval(-math.inf, math.inf) if support.is_discrete else constraints.real
    blank = rows.isnan().reshape(*rows.shape[:2], -1).any(2)
    return allowed & (support.check(rows).reshape(*rows.shape[:2], -1).all(2) | blank).all(1)


def support_of(fn: Any) -> Any:
    try:
        return fn.support or constraints.real
    except NotImplementedError:  # many a user's own distribution declares none
        return constraints.real


def _within_support(fn: Any, values: Tensor) -> Tensor:
    found, support = fn.log_prob(values), support_of(fn)
    return found if support in ANYWHERE else found.where(support.check(values), -math.inf)


def _gaussian_marginals(fn: MultivariateNormal, values: Tensor, blank: Tensor) -> Tensor:
    """A missing reading becomes an independent 0 whose density is exactly 1."""
    patterns, pattern_of = blank.flatten(1).unique(dim=0, return_inverse=True)
    gaps = patterns.reshape(-1, *values.shape[1:])
    covariances = fn.covariance_matrix * ~(gaps[..., None] | gaps[..., None, :]) + torch.diag_embed(gaps.double())
    factors = torch.linalg.cholesky(covariances)
    errors = (values.nan_to_num() - fn.loc) * ~blank
    whitened = (torch.linalg.inv(factors)[pattern_of] * errors[..., None, :]).sum(-1)
    constants = factors.diagonal(dim1=-2, dim2=-1).log().sum(-1) + (~gaps).double().sum(-1) * math.log(math.tau) / 2
    return -whitened.square().sum(-1) / 2 - constants[pattern_of]
