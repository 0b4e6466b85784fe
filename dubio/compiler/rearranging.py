"""Operations that only move elements: indexing, joining, padding, and writes into part of an array.

With fixed indices none needs a rule of its own: running it on the elements' serial numbers shows where each one goes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.record import Argument, Read, Record
from dubio.compiler.row_selection import select_rows
from dubio.compiler.strides import row_major

Reader = Callable[[Any], Argument]

# For each operation, the positions of the arguments whose elements it moves.
MOVES = {
    **dict.fromkeys(("cat", "stack", "index", "index_select", "gather", "take", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("flip", "roll", "repeat", "tril", "triu", "diag_embed", "diagonal_copy", "block_diag"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "index_put", "_index_put_impl", "masked_scatter"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}


def moved(record: Record, name: str, op: Callable[..., Tensor], args: Sequence[Any], kwargs: Any, read: Reader) -> Read:
    """The result of an operation in `MOVES` whose indices are all fixed."""
    sources: list[Argument] = []
    count = 1

    def numbered(value: Any) -> Any:
        nonlocal count
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        sources.append(read(value))
        first, count = count, count + (value.numel() if isinstance(value, Tensor) else 1)
        return torch.arange(first, count).reshape(value.shape) if isinstance(value, Tensor) else first

    args = [numbered(arg) if position in MOVES[name] else arg for position, arg in enumerate(args)]
    return record.select(sources, op(*args, **kwargs).numpy())


def adds_at_indices(name: str, args: Sequence[Any]) -> bool:
    return name in ("index_add", "scatter_add") or ("index_put" in name and len(args) > 3 and bool(args[3]))


def destinations(name: str, args: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The flat positions to which an operation writes, and the value for each."""
    numbers = torch.arange(args[0].numel()).reshape(args[0].shape)
    if "index_put" in name:
        places, values = torch.ops.aten.index(numbers, args[1]), args[2]
    elif name.startswith("index"):
        places, values = numbers.index_select(args[1], args[2]), args[3]
    else:
        places = numbers.gather(args[1], args[2])
        values = args[3][tuple(map(slice, places.shape[: args[3].ndim]))] if isinstance(args[3], Tensor) else args[3]
    values = values if isinstance(values, Tensor) else args[0].new_tensor(values)
    return places, values[(0,) * (values.ndim - places.ndim)].expand(places.shape)


def added_at_indices(record: Record, name: str, args: Sequence[Any], kwargs: Any, read: Reader) -> Read:
    """The result of an operation that adds values at fixed, possibly repeated, indices."""
    places, values = destinations(name, args)
    arguments = [read(value) for value in (args[0], values, places, kwargs.get("alpha", 1))]
    return record.add("add at", _add_at, arguments, tuple(args[0].shape))[0]


def _add_at(base: Node, values: Node, places: Node, alpha: Node) -> list[Node]:
    return [base + graph.accumulate([graph.put_at(graph.reshape(values * alpha, places.shape), places)], base.shape)]


def indices_of(name: str, args: Sequence[Any]) -> dict[int, Tensor]:
    """Each indexed axis with its index, for indexing by values that are known only at run time."""
    if name not in ("gather", "index_select", "index"):
        raise Unsupported(f"the indices of {name} depend on a parameter")
    if name != "index":
        return {args[1] % max(args[0].ndim, 1): args[2]}
    return {axis: index for axis, index in enumerate(args[1]) if index is not None}


def lookup(name: str, axes: Sequence[int]) -> Callable[..., list[Node]]:
    """Builds the result of such indexing from the array and its indices."""
    return partial(_lookup, name == "gather", axes)


def _lookup(is_gather: bool, axes: Sequence[int], base: Node, *indices: Node) -> list[Node]:
    strides, chosen = row_major(base.shape), graph.constant(0.0)
    for axis, index in zip(axes, indices, strict=True):
        place = f.where(f.less(index, 0), index + base.shape[axis], index)
        if not is_gather and len(axes) == len(place.shape) == 1:
            return [select_rows(base, axis, place)]
        chosen = chosen + place * strides[axis]
    # The other axes contribute their own coordinates. Indices on axes that are not neighbours come first.
    others = [axis for axis in range(len(base.shape)) if axis not in axes]
    if is_gather:
        sizes = {axis: (axis, chosen.shape[axis]) for axis in others}
    else:
        before, rank = axes[0] * (axes[-1] - axes[0] < len(axes)), len(chosen.shape)
        sizes = {axis: (n if n < before else n + rank, base.shape[axis]) for n, axis in enumerate(others)}
        chosen = graph.reshape(chosen, (1,) * before + chosen.shape + (1,) * (len(others) - before))
    for axis, (result_axis, size) in sizes.items():
        trailing = (1,) * (len(chosen.shape) - result_axis - 1)
        chosen = chosen + graph.constant(strides[axis] * np.arange(size).reshape(size, *trailing))
    return [graph.gather(base, chosen)]


def in_range(index: Node, low: Node, size: Node) -> list[Node]:
    """Whether all of `index` lies from `low` up to below `size`."""
    outside = 1 - f.at_most(low, index) * f.less(index, size)
    return [f.equal(f.reduce_sum(outside, range(len(index.shape))), 0)]
