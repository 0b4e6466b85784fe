"""Cuts runs of long loops into chunks that threads can take in any order.

The chunks depend on the graph alone, and their sums are added in order, so the thread count changes no bit of a result.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from dubio.compiler import graph
from dubio.compiler.codegen.schedule import LANES, Loop, Schedule, addressed_whole, vector_axis
from dubio.compiler.graph import Node
from dubio.compiler.strides import Shape, row_major

MAX_CHUNKS = 16
MIN_WORK = 100_000  # operations in a chunk; fewer do not pay for waking a thread
_COPY_COST = 50  # a chunk does this many operations for each element that it needs a copy of

# Position `i` along the loop touches only elements `p` with `p // stride - shift = i`, modulo the loop's length.
Ownership = tuple[int, int] | None


@dataclass
class Uses:
    """The arrays that some loops touch, and how."""

    owners: dict[Node, set[Ownership]] = field(default_factory=dict)
    read: set[Node] = field(default_factory=set)
    written: set[Node] = field(default_factory=set)

    def __or__(self, other: "Uses") -> "Uses":
        arrays = self.owners | other.owners
        owners = {array: self.owners.get(array, set()) | other.owners.get(array, set()) for array in arrays}
        return Uses(owners, self.read | other.read, self.written | other.written)


@dataclass
class Region:
    """Loops with vector axes of one `length`. A chunk runs them all on its part, which then stays in the cache."""

    length: int
    loops: list[Loop]
    uses: Uses

    @cached_property
    def shared(self) -> list[Node]:
        """The arrays in which two chunks could write one element. Each chunk adds to a copy of its own."""
        owners, written = self.uses.owners, self.uses.written
        return [array for array in owners if array in written and (None in owners[array] or len(owners[array]) > 1)]

    @cached_property
    def span(self) -> int:
        """The length of a chunk. The last one takes what is left over."""
        work = sum(len(loop.statements) * math.prod(loop.domain) for loop in self.loops)
        worth = work // (MIN_WORK + _COPY_COST * sum(array.size for array in self.shared))
        count = 2 ** int(math.log2(max(1, min(MAX_CHUNKS, worth))))
        return LANES * math.ceil(self.length // LANES / count)

    @property
    def chunks(self) -> int:
        return math.ceil((self.length - self.length % LANES) / self.span)

    def tile(self, array: Node) -> int:
        """How many neighbouring elements each position owns, if together they own the whole array; otherwise 0."""
        (owner, *others) = self.uses.owners[array]
        return owner[0] if owner and not others and not owner[1] and not array.size % (owner[0] * self.length) else 0


def in_regions(schedule: Schedule) -> Iterator[Loop | Region]:
    """The schedule's loops. One that lies between two of a region's is put off until after it, where it can be."""
    region: Region | None = None
    put_off: list[Loop] = []
    unready: set[Node] = set()

    def finished() -> list[Loop | Region]:
        return [*([region] if region.chunks > 1 else region.loops), *put_off] if region else []

    for loop in schedule.loops:
        length = max(loop.domain, default=1)
        if length < LANES * MAX_CHUNKS or len(loop.statements) * math.prod(loop.domain) < MIN_WORK // 4:
            if region is None:
                yield loop
            else:
                put_off.append(loop)
                unready.update(target or node for node, target in loop.statements)
            continue
        uses = _uses(loop, schedule)
        if region and region.length == length and unready.isdisjoint(uses.read):
            longer = Region(length, [*region.loops, loop], region.uses | uses)
            if longer.uses.read.isdisjoint(longer.shared) and longer.chunks >= region.chunks:
                region = longer
                continue
        yield from finished()
        region, put_off, unready = Region(length, [loop], uses), [], set()
    yield from finished()


def _uses(loop: Loop, schedule: Schedule) -> Uses:
    uses = Uses()

    def note(kind: set[Node], array: Node, shape: Shape, place: tuple[Shape, int] | None) -> None:
        kind.add(array)
        owner = place and _ownership(loop.domain, *schedule.locate(array, shape, *place))
        uses.owners.setdefault(array, set()).add(owner)

    for node, target in loop.statements:
        if target is not None:
            note(uses.written, target, node.shape, node.detail if node.op == "put" else None)
        elif node in schedule.stored:
            note(uses.written, node, node.shape, (row_major(node.shape), 0))
        for arg in node.args:
            base, strides, offset = graph.access(arg)
            note(uses.read, base, arg.shape, None if arg in addressed_whole(node) else (strides, offset))
    return uses


def _ownership(domain: Shape, strides: Shape, offset: int) -> Ownership:
    axis = vector_axis(domain)
    if (stride := strides[axis]) <= 0:
        return None
    others = [(size, step) for other, (size, step) in enumerate(zip(domain, strides, strict=True)) if other != axis]
    reaches = [(size - 1) * step for size, step in others if step % (stride * domain[axis])]
    if min(reaches, default=0) < 0 or offset % stride + sum(reaches) >= stride:
        return None
    return stride, offset // stride % domain[axis]
