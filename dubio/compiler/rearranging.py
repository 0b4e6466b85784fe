"""Operations that only move elements: indexing, joining, padding, and writes into part of an array.

None needs a rule of its own. Running the operation on the elements' serial numbers shows where each one goes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported
from dubio.compiler.row_selection import select_rows
from dubio.compiler.strides import row_major

# For each operation, the positions of the arguments whose elements it moves.
MOVES = {
    **dict.fromkeys(("cat", "stack", "index", "index_select", "gather", "take", "masked_select", "embedding"), (0,)),
    **dict.fromkeys(("flip", "roll", "repeat", "tril", "triu", "diag_embed", "diagonal_copy", "block_diag"), (0,)),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("constant_pad_nd", "index_put", "_index_put_impl", "masked_scatter"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}


class ElementPool:
    """Nodes whose elements are numbered consecutively from 1. Number 0 is a zero."""

    def __init__(self) -> None:
        self._nodes: list[Node] = [graph.constant(0.0)]
        self._starts = [0, 1]

    def add(self, node: Node) -> np.ndarray:
        """The serial numbers of the node's elements, in its shape."""
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.size)
        return np.arange(*self._starts[-2:]).reshape(node.shape)

    def collect(self, numbers: np.ndarray) -> Node:
        """The array of the elements with these serial numbers."""
        flat = numbers.reshape(-1)
        owners = np.searchsorted(self._starts, flat, side="right") - 1
        if flat.size and (owners == owners[0]).all():
            return graph.take(self._nodes[owners[0]], np.asarray(numbers - self._starts[owners[0]]))
        order = np.argsort(owners, kind="stable")
        terms = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1) if flat.size else []:
            owner = owners[places[0]]
            # A solid block keeps its axes, so that it can be copied with strides.
            block = tuple(np.ptp(coordinates) + 1 for coordinates in np.unravel_index(places, numbers.shape))
            places = places.reshape(block if np.prod(block) == places.size else -1)
            values = graph.take(self._nodes[owner], flat[places] - self._starts[owner])
            terms.append(graph.put_at(values, graph.constant(places)))
        return graph.accumulate(terms, numbers.shape)


def moved(name: str, op: Callable[..., Tensor], args: Sequence[Any], kwargs: Any, read: Callable[[Any], Node]) -> Node:
    """The result of an operation in `MOVES` whose indices are all fixed."""
    pool = ElementPool()

    def numbered(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [numbered(item) for item in value]
        numbers = pool.add(read(value))
        return torch.from_numpy(numbers) if isinstance(value, Tensor) else int(numbers)

    args = [numbered(arg) if position in MOVES[name] else arg for position, arg in enumerate(args)]
    return pool.collect(op(*args, **kwargs).numpy())


def adds_at_indices(name: str, args: Sequence[Any]) -> bool:
    return name in ("index_add", "scatter_add") or ("index_put" in name and len(args) > 3 and bool(args[3]))


def added_at_indices(name: str, args: Sequence[Any], kwargs: Any, read: Callable[[Any], Node]) -> Node:
    """The result of an operation that adds values at fixed, possibly repeated, indices."""
    numbers = torch.arange(args[0].numel()).reshape(args[0].shape)
    if "index_put" in name:
        places = torch.ops.aten.index(numbers, args[1])
        values = graph.broadcast(read(args[2]), tuple(places.shape))
    elif name == "index_add":
        places, values = numbers.index_select(args[1], args[2]), read(args[3]) * kwargs.get("alpha", 1)
    else:
        places, source = numbers.gather(args[1], args[2]), read(args[3])
        values = graph.view(source, tuple(places.shape), row_major(source.shape))
    return read(args[0]) + graph.accumulate([graph.put_at(values, graph.constant(places))], tuple(numbers.shape))


def dynamic_index(name: str, args: Sequence[Any], read: Callable[[Any], Node]) -> Node:
    """Indexing by values known only at run time, such as the rows of a minibatch."""
    fills = "index_put" in name and not adds_at_indices(name, args) and len(args[1]) == args[2].numel() == 1
    if fills and (mask := args[1][0]).dtype == torch.bool:  # x[mask] = number
        condition = graph.reshape(read(mask), (*mask.shape, *[1] * (args[0].ndim - mask.ndim)))
        return f.where(condition, graph.reshape(read(args[2]), ()), read(args[0]))
    if name not in ("gather", "index_select", "index"):
        raise Unsupported(f"the indices of {name} depend on a parameter")
    base = read(args[0])
    strides = row_major(base.shape)
    if name == "index":
        indices = {axis: index for axis, index in enumerate(args[1]) if index is not None}
    else:
        indices = {args[1] % len(base.shape): args[2]}
    low, high = min(indices), max(indices) + 1
    if high - low != len(indices) or any(index.dtype == torch.bool for index in indices.values()):
        raise Unsupported("it indexes by a mask, or by scattered axes, that depend on a parameter")
    chosen = graph.constant(0.0)
    for axis, index in indices.items():
        place = read(index)
        place = f.where(f.less(place, 0), place + base.shape[axis], place)
        if name != "gather" and len(indices) == len(place.shape) == 1:
            return select_rows(base, axis, place)
        chosen = chosen + place * strides[axis]
    # The other axes contribute their own coordinates.
    if name == "gather":
        others = [(axis, axis, size) for axis, size in enumerate(chosen.shape) if axis != low]
    else:
        shift = len(chosen.shape) - len(indices)
        others = [(a, a if a < low else a + shift, size) for a, size in enumerate(base.shape) if a not in indices]
        chosen = graph.reshape(chosen, (1,) * low + chosen.shape + (1,) * (len(base.shape) - high))
    for axis, result_axis, size in others:
        trailing = (1,) * (len(chosen.shape) - result_axis - 1)
        chosen = chosen + graph.constant(strides[axis] * np.arange(size).reshape(size, *trailing))
    return graph.gather(base, chosen)
