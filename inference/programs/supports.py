"""Where a distribution is defined. With validation off, many log densities are finite outside of that."""

import math
from contextlib import suppress
from typing import Any

import torch
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import ComposeTransform, Independent, MixtureSameFamily, biject_to, constraints
from torch.distributions.utils import lazy_property


def innermost(support: Any) -> Any:
    return innermost(support.base_constraint) if isinstance(support, constraints.independent) else support


def unwrapped(fn: Any) -> Any:
    """The distribution without the wrappers that only regroup or mask its elements."""
    return unwrapped(fn.base_dist) if isinstance(fn, Independent | MaskedDistribution) else fn


def tensor_bounds(support: Any) -> list[Tensor]:
    bounds = (getattr(innermost(support), side, None) for side in ("lower_bound", "upper_bound"))
    return [bound for bound in bounds if isinstance(bound, Tensor)]


def support_of(fn: Any) -> Any:
    """For a mixture, the smallest support that holds every component's."""
    try:
        support = fn.support
    except NotImplementedError:  # a few of Pyro's, and many a user's own, declare none
        return constraints.independent(constraints.real, len(fn.event_shape))
    if isinstance(support, constraints.independent) and isinstance(fn, Independent):
        return constraints.independent(support_of(fn.base_dist), fn.reinterpreted_batch_ndims)
    if not isinstance(support, constraints.MixtureSameFamilyConstraint):
        return support
    support = support.base_constraint
    if not tensor_bounds(support) or support.event_dim:
        return support
    reductions = {"lower_bound": torch.amin, "upper_bound": torch.amax}
    ends = [(getattr(support, side), reduce) for side, reduce in reductions.items() if hasattr(support, side)]
    return type(support)(*(reduce(end, -1) if isinstance(end, Tensor) else end for end, reduce in ends))


def counted_elements(fn: Any) -> Tensor:
    """Which of a value's independent elements the distribution's own masks keep, aligned with the value's last axes."""
    kept = torch.as_tensor(True)
    while isinstance(fn, Independent | MaskedDistribution):
        if isinstance(fn, MaskedDistribution):
            mask = torch.as_tensor(fn._mask)
            kept = kept & mask.reshape(mask.shape + (1,) * len(fn.event_shape))
        fn = fn.base_dist
    return kept


def guarded_log_prob(fn: Any, value: Tensor, *, check_support: bool, filler: Any = None) -> Tensor:
    """`fn.log_prob(value)`, but minus infinity wherever a parameter, or if asked the value, is out of bounds.

    `fn` sees `filler` in place of such values. A mask comes too late for a label that is an index, or for a gradient.
    """
    if type(fn).log_prob is Independent.log_prob:
        inner = guarded_log_prob(fn.base_dist, value, check_support=check_support, filler=filler)
        return inner.flatten(-fn.reinterpreted_batch_ndims).sum(-1) if fn.reinterpreted_batch_ndims else inner
    if isinstance(fn, MaskedDistribution):
        if fn._mask is False:
            return fn.log_prob(value)
        inner = guarded_log_prob(fn.base_dist, value, check_support=check_support, filler=filler)
        return inner.where(torch.as_tensor(fn._mask), 0.0)
    if isinstance(fn, MixtureSameFamily) and tensor_bounds(fn.component_distribution.support):
        # A value may lie outside some components' supports, which must not fail their validation.
        support: Any = fn.component_distribution.support
        valid = support.lower_bound if support.is_discrete else biject_to(support)(value.new_zeros(fn.event_shape))
        each = guarded_log_prob(fn.component_distribution, fn._pad(value), check_support=True, filler=valid)
        return (each + fn.mixture_distribution.logits).logsumexp(-1)
    conditions = _valid_parameters(fn)
    if check_support and innermost(support_of(fn)) is not constraints.real:
        conditions.append(inside := support_of(fn).check(value))
        value = value if filler is None or fn.event_shape else value.where(inside, filler)
    if type(fn).__name__ == "TransformedDistribution" and innermost(fn.base_dist.support) is not constraints.real:
        # Its support is only that of its last transform: a shifted exponential claims the whole line.
        original = ComposeTransform(fn.transforms).inv(value)
        conditions.append(support_of(fn.base_dist).check(original))
    log_prob = fn.log_prob(value)
    for condition in conditions:
        log_prob = log_prob.where(_fitted_to(condition, log_prob.shape), -math.inf)
    return log_prob


def _fitted_to(condition: Tensor, shape: torch.Size) -> Tensor:
    """A distribution may misstate the axes of its support or parameters, and broadcasting would repeat its density."""
    while condition.ndim > len(shape):
        condition = condition.all(-1)
    return (
        condition
        if all(own in (1, size) for own, size in zip(condition.shape[::-1], shape[::-1], strict=False))
        else condition.all()
    )


def _valid_parameters(fn: Any) -> list[Tensor]:
    """Many densities are finite, and not NaN, where a parameter is outside its bounds."""
    if fn.event_shape:
        return []
    conditions: list[Tensor] = []
    declared = {}
    with suppress(NotImplementedError, AttributeError):
        declared = fn.arg_constraints
    for name, constraint in declared.items():
        # A negative scale gives NaN by itself, and a parameter that is derived only on demand is not in use.
        unused = name not in vars(fn) and isinstance(getattr(type(fn), name, None), lazy_property | None)
        if name not in ("scale", "probs") and not unused and isinstance(value := getattr(fn, name, None), Tensor):
            low, high = (getattr(constraint, side, None) for side in ("lower_bound", "upper_bound"))
            conditions += [value >= low] if isinstance(low, int | float) else []
            conditions += [value <= high] if isinstance(high, int | float) else []
    if "probs" in vars(fn):
        inside = (fn.probs >= 0) & (fn.probs <= 1)
        conditions.append(inside.all(-1) if inside.ndim > len(fn.batch_shape) else inside)
    return conditions
