"""Reads and writes at indices or masks that depend on a parameter, and scatters that reduce."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.rearranging import destinations

if TYPE_CHECKING:
    from dubio.compiler.tracing import Tracer

_IN_TORCH = {"add": "sum", "max": "amax"}
_WRITES = ("scatter", "scatter_add", "index_add", "index_copy", "index_fill")
_READS: dict[str, Callable[..., Tensor]] = {
    "take": lambda x, index: torch.ops.aten.index(x.reshape(-1), [index]),
    "embedding": lambda x, index, *_: x.index_select(0, index.reshape(-1)).reshape(*index.shape, -1),
}
# With the position of the argument whose values decide the shape of the result.
_SHAPED_BY = dict.fromkeys(("nonzero", "repeat_interleave", "_unique2", "unique_consecutive"), 0)
_SHAPED_BY |= dict.fromkeys(("masked_select", "masked_scatter"), 1)


def rewriting(tracer: "Tracer", name: str, args: Sequence[Any], kwargs: Any) -> Callable[..., Any] | None:
    if name in ("scatter_reduce", "index_reduce"):
        return partial(_reduce, tracer, name)
    if name == "bincount":
        return _counts
    if name in _SHAPED_BY and tracer.varies(args[_SHAPED_BY[name]]):
        return partial(_with_fixed, tracer, name)
    if name in _READS and tracer.varies(args[1]):
        return _READS[name]
    if name == "index" and tracer.varies(list(filter(_is_mask, args[1]))):
        return lambda x, indices: torch.ops.aten.index(x, [tracer.assume(i) if _is_mask(i) else i for i in indices])
    if "index_put" in name and tracer.varies(args[1]):
        return partial(_index_put, tracer)
    if name in _WRITES and tracer.varies(args[2]) and "reduce" not in kwargs:
        return partial(_write, tracer, name)
    return None


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _with_fixed(tracer: "Tracer", name: str, *args: Any, **kwargs: Any) -> Tensor:
    """Each value that the deciding argument takes gets a path of its own."""
    position = _SHAPED_BY[name]
    deciding = args[position] != 0 if name == "nonzero" else args[position]
    fixed = tracer.assume(deciding, f"the shape that {name.strip('_2')} gives depends on a parameter")
    return getattr(torch.ops.aten, name)(*args[:position], fixed, *args[position + 1 :], **kwargs)


def _counts(index: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    weights = torch.ones_like(index) if weights is None else weights
    return weights.new_zeros(int(index.max().clamp(min=minlength - 1)) + 1).index_add(0, index, weights)


def _combined(tracer: "Tracer", how: str, like: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """For each element of `like`, the sum ("add") or the greatest ("max") of the values that go there."""

    def build(places: Node, values: Node) -> list[Node]:
        return [graph.accumulate([graph.put_at(values, places)], shape, how)]

    shape = tuple(like.shape)
    with torch._C._DisableTorchDispatch():
        result = torch.full(shape, 0.0 if how == "add" else -torch.inf, dtype=torch.float64)
        result.view(-1).scatter_reduce_(0, places.reshape(-1), values.reshape(-1).double(), _IN_TORCH[how])
    tracer.emit(("combined", how), build, [places, values], [result])
    return result


def _write(tracer: "Tracer", name: str, x: Tensor, *args: Any, alpha: float = 1, adds: bool = False) -> Tensor:
    places, values = destinations(name, (x, *args))
    if adds or name.endswith("_add"):
        return x + (_combined(tracer, "add", x, places, values) * alpha).to(x.dtype)
    if not places.numel():
        return x.clone()
    last = _combined(tracer, "max", x, places, torch.arange(places.numel()).reshape(places.shape))
    return torch.where(last >= 0, values.take(last.clamp(min=0).long()), x)


def _index_put(tracer: "Tracer", x: Tensor, indices: Any, values: Tensor, adds: bool = False, *_: Any) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and _is_mask(mask) and not adds and (values.numel() == 1 or values.ndim + mask.ndim <= x.ndim):
        values = values.reshape(()) if values.numel() == 1 else values
        return torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], values.to(x.dtype), x)
    return _write(tracer, "index_put", x, indices, values, adds=adds)


def _reduce(tracer: "Tracer", name: str, x: Tensor, *args: Any, include_self: bool = True) -> Tensor:
    (places, values), how = destinations(name, (x, *args)), args[3]
    if how == "prod":
        raise Unsupported(f"the operation {name} is not supported with 'prod'")
    if include_self:
        places = torch.cat([torch.arange(x.numel()), places.reshape(-1)])
        values = torch.cat([x.reshape(-1), values.reshape(-1)])
    count, sign = _combined(tracer, "add", x, places, torch.ones_like(values)), -1 if how == "amin" else 1
    reduced = sign * _combined(tracer, "add" if how in ("sum", "mean") else "max", x, places, sign * values)
    reduced = reduced / count.clamp(min=1) if how == "mean" else reduced
    return torch.where(count > 0, (reduced if x.is_floating_point() else reduced.floor()).to(x.dtype), x)
