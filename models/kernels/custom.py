"""A user's `Kernel.covariance` as a leaf of a kernel expression."""

import copy
from dataclasses import fields
from types import NoneType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.settings import checked
from dubio.models.kernels.builder import ByColumn, Columns, ExpressionBuilder, Hyperprior, OutputScale
from dubio.models.kernels.expression import Op


def hyperparameter_fields(cls: Any) -> dict[str, bool]:
    """The fields that take a float or None, and whether each also takes a tuple, with a value for each column."""
    hints, found = get_type_hints(cls), {}
    for field in fields(cls):
        options = get_args(hints[field.name])
        by_column = any(get_origin(option) is tuple and float in get_args(option) for option in options)
        if NoneType in options and (float in options or by_column) and not field.name.endswith("_prior"):
            found[field.name] = by_column
    return found


def build_custom(kernel: Any, builder: ExpressionBuilder, size: OutputScale) -> int:
    """Add the leaf. Its values are in the model's units, like all others, so it also holds the way to the user's."""
    owner, declared = type(kernel).__name__, hyperparameter_fields(type(kernel))
    prefix = builder.prefix(owner.lower())
    columns = builder.columns(checked(getattr(kernel, "columns", None), Columns, f"{owner}: columns"), owner)
    count = len(builder.hyperparameters)
    positions = {name: _add_hyperparameter(kernel, name, builder, size, prefix, columns) for name in declared}
    added = builder.hyperparameters[count:]
    offsets = np.concatenate([[], *([0.0] if own.offset is None else own.offset for own in added)])
    parts = {"offsets": offsets, "origin": builder.zero[columns], "log_scale": builder.log_scale[columns]}
    constants = [builder.fixed(f"{prefix}units_{name}", part) for name, part in parts.items()]
    sizes = [len(index) for index in positions.values()]

    def covariance(values: Any, a: Tensor, b: Tensor) -> Tensor:
        offset, origin, log_scale = (_gathered(values, index, a).detach() for index in constants)
        bound = copy.copy(kernel)
        for (name, index), shift in zip(positions.items(), offset.split(sizes), strict=True):
            value = (_gathered(values, index, a) + shift).exp()
            object.__setattr__(bound, name, value if declared[name] else value[0])
        result = bound.covariance(*((points[:, columns] - origin) * log_scale.exp() for points in (a, b)))
        if not isinstance(result, Tensor) or result.shape != (len(a), len(b)) or result.dtype != torch.float64:
            found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise InputError(f"{owner}.covariance should return a float64 tensor {[len(a), len(b)]}, not {found}")
        return result

    leaf = builder.node(Op.CUSTOM, columns=tuple(columns), function=covariance)
    builder.custom_leaves.append((f"{owner}.covariance", covariance, positions))
    return builder.node(Op.SCALE, leaf, own=builder.fixed(prefix + "units_variance", -size.offset)[0])


def _gathered(values: Tensor | list[Tensor], index: tuple[int, ...], like: Tensor) -> Tensor:
    """The values at some neighbouring positions."""
    if not index:
        return like.new_zeros(0)
    found = values[index[0] : index[-1] + 1]
    return found if isinstance(found, Tensor) else torch.stack(found)


def _add_hyperparameter(
    kernel: Any, name: str, builder: ExpressionBuilder, size: OutputScale, prefix: str, columns: list[int]
) -> tuple[int, ...]:
    """Its name gives its units, and so its default prior: that of the standard kernels' field of the same name."""
    place, by_column = f"{type(kernel).__name__}: {name}", hyperparameter_fields(type(kernel))[name]
    if name in ("mean", "noise_variance", "signal_variance", "inducing"):
        raise InputError(f"a hyperparameter of {type(kernel).__name__} cannot be called {name}, as the model's own is")
    given = checked(getattr(kernel, name), ByColumn, place)
    prior = checked(getattr(kernel, f"{name}_prior", None), Hyperprior, f"{place}_prior")
    if name == "variance":
        if size.redundant and given is None and prior is None:
            return builder.fixed(prefix + "signal_variance", 0.0)
        return (builder.variance(prefix + "signal_variance", given, prior, size),)
    if name.endswith("lengthscale"):
        return builder.lengthscale(prefix + name, given, prior, columns, shared=not by_column)
    if name.endswith("period"):
        return builder.period(prefix + name, given, prior, columns if by_column else columns[:1])
    return builder.positive(prefix + name, given, prior, (0.0, 1.5), np.zeros(len(columns) if by_column else 1), 0.0)
