"""The record of one traced run: a list of calls, each of which can later be made on nodes.

Nothing is simplified or shared yet, so the iterations of a loop all look alike, whatever their data.
"""

import math
from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.strides import Shape, as_strides, positions, row_major


class Read(NamedTuple):
    """A strided view of one result of an earlier call."""

    call: int
    result: int
    shape: Shape
    strides: Shape
    offset: int = 0


Argument = Read | Node  # a node is a constant


class Call(NamedTuple):
    build: Callable[..., Sequence[Any]]  # from its arguments' nodes to its results'
    arguments: Sequence[Argument]


class Record:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.signatures: list[int] = []  # equal where two calls do the same thing to arrays of the same shapes
        self._numbers: dict[Hashable, int] = {}

    def add(
        self, key: Hashable, build: Callable[..., Sequence[Any]], arguments: Sequence[Argument], *shapes: Shape
    ) -> list[Read]:
        """A call with results of these shapes. Calls with an equal `key` must build the same expression."""
        layouts = tuple(argument[1:4] if isinstance(argument, Read) else argument.shape for argument in arguments)
        self.signatures.append(self._numbers.setdefault((key, shapes, layouts), len(self._numbers)))
        self.calls.append(Call(build, arguments))
        return [Read(len(self.calls) - 1, result, shape, row_major(shape)) for result, shape in enumerate(shapes)]

    def select(self, sources: Sequence[Argument], numbers: np.ndarray) -> Read:
        """A call that picks elements by their serial `numbers`, which count through `sources` from 1."""
        return self.add("select", _select, [graph.constant(numbers), *sources], numbers.shape)[0]


def _select(numbers: Node, *sources: Node) -> list[Node]:
    if (fixed := graph.known(numbers)) is not None:
        return [picked(sources, fixed.astype(np.int64))]
    flat = [graph.reshape(source, (source.size,)) for source in (graph.lift(0), *sources)]
    return [graph.gather(f.concatenate(flat, 0), numbers)]


def picked(sources: Sequence[Node], numbers: np.ndarray) -> Node:
    """The elements with these serial numbers, which count through `sources` from 1. Number 0 is a zero."""
    if len(sources) == 1 and numbers.all():
        return graph.take(sources[0], numbers - 1)
    # Views of one array are read together, as the many steps of a rolled loop are when they are stacked.
    bases, owners, places = dict[Node, int](), [], []
    for source in (graph.lift(0), *sources):
        base, strides, offset = graph.access(source)
        owners.append(bases.setdefault(base, len(bases)))
        places.append(positions(source.shape, strides, offset).reshape(-1))
    owner, place = np.repeat(owners, [len(own) for own in places])[numbers], np.concatenate(places)[numbers]
    order, arrays = np.argsort(owner, axis=None, kind="stable"), list(bases)
    owner, place, fixed, terms = np.ravel(owner), np.ravel(place), np.zeros(numbers.size), []
    for chosen in np.split(order, np.flatnonzero(np.diff(owner[order])) + 1) if numbers.size else []:
        if (base := arrays[owner[chosen[0]]]).op == "constant":
            fixed[chosen] = base.detail.reshape(-1)[place[chosen]]
        elif len(chosen) == numbers.size:
            return graph.take(base, place.reshape(numbers.shape))
        else:
            # A solid block keeps its axes, so that it can be copied with strides.
            block = tuple(np.ptp(coordinates) + 1 for coordinates in np.unravel_index(chosen, numbers.shape))
            chosen = chosen.reshape(block if np.prod(block) == chosen.size else -1)
            terms.append(graph.put_at(graph.take(base, place[chosen]), graph.constant(chosen)))
    terms.append(graph.put(graph.constant(fixed.reshape(numbers.shape)), row_major(numbers.shape)))
    return graph.accumulate(terms, numbers.shape)


def stack(nodes: Sequence[Node]) -> Node:
    """Nodes of one shape, along a new first axis."""
    return picked(nodes, 1 + np.arange(len(nodes) * nodes[0].size).reshape(len(nodes), *nodes[0].shape))


class Storage:
    """What a block of memory holds: one whole result, or after partial writes the serial number of each element."""

    def __init__(self, record: Record, contents: Argument, owner: Any) -> None:
        self._record, self._owner = record, owner  # which keeps the address from being reused
        self._fill(contents)

    def _fill(self, contents: Argument) -> None:
        self._pieces, self._starts = [contents], [0, math.prod(contents.shape)]
        self._numbers: np.ndarray | None = None

    def read(self, shape: Shape, strides: Shape, offset: int) -> Argument:
        if self._numbers is None or 0 in shape:
            return _view(self._pieces[0], shape, strides, offset)
        numbers = np.asarray(self._numbers[positions(shape, strides, offset)])
        owner = bisect(self._starts, numbers.min()) - 1
        if numbers.max() < self._starts[owner + 1] and (layout := as_strides(numbers - self._starts[owner])):
            return _view(self._pieces[owner], shape, *layout)
        starts = np.array(self._starts)
        owners = np.searchsorted(starts, numbers, "right") - 1
        used, ranks = np.unique(owners, return_inverse=True)
        local = np.cumsum([1, *np.diff(starts)[used]])[ranks.reshape(shape)] + numbers - starts[owners]
        return self._record.select([self._pieces[owner] for owner in used], local)

    def write(self, contents: Read, shape: Shape, strides: Shape, offset: int) -> None:
        size = math.prod(shape)
        if size == self._starts[1] and _normal(shape, strides) == row_major(shape):
            self._fill(contents)
            return
        self._numbers = np.arange(self._starts[1]) if self._numbers is None else self._numbers
        self._numbers[positions(shape, strides, offset)] = self._starts[-1] + np.arange(size).reshape(shape)
        self._pieces.append(contents)
        self._starts.append(self._starts[-1] + size)


@lru_cache(maxsize=4096)
def _normal(shape: Shape, strides: Shape) -> Shape:
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def _view(whole: Argument, shape: Shape, strides: Shape, offset: int) -> Argument:
    if isinstance(whole, Node):
        return graph.view(whole, shape, strides, offset)
    return Read(whole.call, whole.result, shape, _normal(shape, strides), offset)
