"""Loop fusion: groups a graph's work into as few loops as it can, and decides what is stored and in what layout."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.strides import Shape, axis_last, axis_steps, row_major, strides_under

LANES = 8
_SHORT = 2048  # rows; longer loops are shared among threads along their vector axis


class LoopStatement(NamedTuple):
    """Compute `node`; or, with a `target`, add the term `node` to that accumulation."""

    node: Node
    target: Node | None = None


@dataclass
class Loop:
    """Statements that run together over the elements of one shape. Scalars and procedures have an empty domain."""

    domain: Shape
    statements: list[LoopStatement] = field(default_factory=list)


@dataclass
class Schedule:
    loops: list[Loop]
    stored: dict[Node, Shape | None]  # the arrays kept in memory, with their strides; None means row-major

    def locate(self, array: Node, shape: Shape, strides: Shape, offset: int) -> tuple[Shape, int]:
        """The strides over a loop's axes, and the offset, of an access to `array` as it is really laid out."""
        if (layout := self.stored.get(array)) is not None:
            strides, offset = strides_under(axis_steps(array.shape, shape, strides, offset) or [], layout)
        return tuple(stride for stride, size in zip(strides, shape, strict=True) if size > 1), offset


def domain_of(node: Node) -> Shape:
    return () if node.primitive.procedure else tuple(size for size in node.shape if size > 1)


def vector_axis(shape: Shape) -> int:
    """The axis that the innermost, vectorised loop runs along: the longest, and the last of equals.

    In a matrix that is neither long nor thin it is the last, in which order BLAS reads and writes it.
    """
    longest = max(range(len(shape)), key=lambda axis: (shape[axis], axis))
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=longest)
    return last if shape[last] >= 2 * LANES and shape[longest] <= min(32 * shape[last], _SHORT) else longest


def addressed_whole(node: Node) -> tuple[Node, ...]:
    """The arguments that `node` addresses as whole arrays rather than element by element."""
    return node.args if node.primitive.procedure else node.args[:1] if node.op == "gather" else ()


def is_elementwise_use(node: Node, arg: Node) -> bool:
    """Whether each element of `node` needs only the same element of a computed `arg`, so that one loop can do both."""
    base, strides, _ = graph.access(arg)
    if not (base.primitive.instruction or base.op == "gather") or arg in addressed_whole(node):
        return False
    return domain_of(base) == domain_of(node) and strides == row_major(arg.shape)


def schedule(output: Node, given: Collection[Node] = ()) -> Schedule:
    """The `given` arrays are in memory already."""
    statements = []
    for node in graph.topological_order([output], lambda node: node not in given):
        if node in given:
            continue
        if node.op == "accumulate":
            statements += [LoopStatement(term, node) for term in node.args]
        elif node.op not in ("input", "constant", "view", "put", "put_at"):
            statements.append(LoopStatement(node))
    loops = _fuse(statements)
    return Schedule(loops, _layouts(loops, output, given))


def _fuse(statements: list[LoopStatement]) -> list[Loop]:
    """Small loops go first, so that each long loop finds as much of its work ready as possible."""
    unfinished: dict[Node, int] = defaultdict(int)
    for statement in statements:
        unfinished[statement.target or statement.node] += 1
    # Who waits for each array: within the loop that computes it, or only after that loop.
    within: dict[Node, list[int]] = defaultdict(list)
    after: dict[Node, list[int]] = defaultdict(list)
    waiting = [0] * len(statements)
    ready: dict[Shape, list[LoopStatement]] = defaultdict(list)
    for number, statement in enumerate(statements):
        for arg in statement.node.args:
            if (base := graph.access(arg)[0]) in unfinished:
                (within if is_elementwise_use(statement.node, arg) else after)[base].append(number)
                waiting[number] += 1
        if not waiting[number]:
            ready[domain_of(statement.node)].append(statement)

    def release(numbers: list[int]) -> None:
        for number in numbers:
            waiting[number] -= 1
            if not waiting[number]:
                ready[domain_of(statements[number].node)].append(statements[number])

    loops = []
    while ready:
        domain = min(ready, key=math.prod)
        for statement in ready[domain]:  # the list grows as its own statements release others
            if statement.target is None:
                release(within[statement.node])
        loops.append(Loop(domain, ready.pop(domain)))
        for statement in loops[-1].statements:
            array = statement.target or statement.node
            unfinished[array] -= 1
            if not unfinished[array]:
                release(after[array])
    return loops


def _layouts(loops: list[Loop], output: Node, given: Collection[Node]) -> dict[Node, Shape | None]:
    home = {statement.node: loop for loop in loops for statement in loop.statements}
    stored: dict[Node, Shape | None] = {output: None}

    def keep(array: Node, shape: Shape | None = None, strides: Shape = (), offset: int = 0) -> None:
        """Store `array` with its longest axis innermost, unless some use needs it row-major."""
        movable = shape is not None and len(domain_of(array)) > 1 and not array.primitive.procedure
        if movable and axis_steps(array.shape, shape, strides, offset) is not None:
            stored.setdefault(array, axis_last(array.shape, vector_axis(array.shape)))
        else:
            stored[array] = None

    for loop in loops:
        for node, target in loop.statements:
            if target is not None and node.op == "put":
                keep(target, node.shape, *node.detail)
            elif target is not None or node.primitive.procedure:
                keep(target or node)
            for arg in node.args:
                base, strides, offset = graph.access(arg)
                if base.op in ("input", "constant") or base in given:
                    continue
                if arg in addressed_whole(node):
                    keep(base)
                elif base.size > 1 and not (is_elementwise_use(node, arg) and home[base] is loop):
                    keep(base, arg.shape, strides, offset)
    return stored
