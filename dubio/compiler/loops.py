"""Loops in the graph. Only the recurrence itself stays sequential; all else in a body is vectorised over iterations.

A body is an ordinary expression in loop variables. `Iterations.stacked` gives any such expression's value in every
iteration, along a first axis. A loop's outputs, and the gradients of what it reads, are found that way.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.strides import row_major

_ADDRESSING = ("view", "put", "put_at")  # done by whoever uses them, and so never stored


class Carry(NamedTuple):
    variable: Node  # its value on entering an iteration
    initial: Node
    following: Node  # its value on leaving


@dataclass(frozen=True, eq=False)
class Step:
    """The detail of a "scan" node, whose arguments are the first state, the `sequences` stacked, and the `invariants`.

    The node has a row of all carries for the start and for each iteration. In `reverse`, the start is its last row.
    """

    iterations: "Iterations"
    carries: tuple[Carry, ...]
    sequences: tuple[Node, ...]
    invariants: tuple[Node, ...]
    state: Node  # the next row
    reverse: bool

    @property
    def offsets(self) -> list[int]:
        return _offsets([carry.variable for carry in self.carries])

    def unpack(self, rows: Node, *, leaving: bool) -> list[Node]:
        """Each carry's part of an array like the node, on entering or on leaving each iteration."""
        length, width = self.iterations.length, rows.shape[1]
        first = width * (leaving != self.reverse)
        return [
            graph.view(rows, (length, *shape), (width, *row_major(shape)), first + offset)
            for shape, offset in zip((carry.variable.shape for carry in self.carries), self.offsets, strict=False)
        ]


def _offsets(nodes: Sequence[Node]) -> list[int]:
    return [0, *accumulate(node.size for node in nodes)]


def packed(nodes: Sequence[Node]) -> Node:
    """One flat array of its own that holds all the nodes' elements in turn."""
    *starts, size = _offsets(nodes)
    terms = [graph.put(node, row_major(node.shape), start) for node, start in zip(nodes, starts, strict=True)]
    return graph.make("accumulate", [term for term in terms if term.size], (size,), "add")


def leaves_of(body: Node, is_sequential: Callable[[Node], bool]) -> list[Node]:
    """The arrays that a loop's body reads, and that are computed before the loop."""

    def is_inside(node: Node) -> bool:
        return node is body or node.op in _ADDRESSING or is_sequential(node)

    return [
        node for node in graph.topological_order([body], is_inside) if not is_inside(node) and node.op != "constant"
    ]


class Iterations:
    """One loop of `length` iterations, with the values `[length, ...]` that its variables take."""

    def __init__(self, length: int, values: Mapping[Node, Node]) -> None:
        self.length, self.values = length, dict(values)  # which may hold other expressions too, as a cache
        self._variables = {node for node in values if node.op == "variable"}

    def varies(self, node: Node) -> bool:
        return not self._variables.isdisjoint(node.free)

    def stacked(self, root: Node) -> Node:
        """The value of `root` in each iteration."""

        def is_new(node: Node) -> bool:
            return node not in self.values and self.varies(node)

        for node in filter(is_new, graph.topological_order([root], is_new)):
            if node.op not in ("put", "put_at"):
                self.values[node] = self._vectorised(node)
        return self.values[root] if self.varies(root) else graph.broadcast(root, (self.length, *root.shape))

    def total(self, node: Node) -> Node:
        """The sum of `node` over the iterations, without holding each one's where it is itself a scatter."""
        if node.op == "add":
            return self.total(node.args[0]) + self.total(node.args[1])
        if node.op == "accumulate" and node.detail == "add":
            return graph.accumulate([self._term(term, 0) for term in node.args], node.shape)
        return graph.reshape(f.reduce_sum(self.stacked(node), [0]), node.shape)

    def recur(self, carries: Sequence[Carry], *, reverse: bool = False) -> None:
        """Give these carries' variables their values. Those that do not feed one another get loops of their own."""
        pending = {carry.variable: carry for carry in carries}
        while pending:
            # The smallest set that needs no other is a strongly connected component.
            group = min((_needed_by(variable, pending) for variable in pending), key=len)
            members = [pending.pop(variable) for variable in list(pending) if variable in group]
            if group.isdisjoint(members[0].following.free):
                (variable, initial, _), later = members[0], self.stacked(members[0].following)
                rest = graph.view(
                    later, (self.length - 1, *variable.shape), row_major(later.shape), variable.size * reverse
                )
                parts = [graph.reshape(initial, (1, *variable.shape)), rest]
                self.values[variable] = f.concatenate(parts[::-1] if reverse else parts, 0)
                self._variables.add(variable)
                continue
            is_sequential = partial(_depends_on, group)
            # What the procedures in the loop give is kept, because it would be costly to find again.
            inside = graph.topological_order([carry.following for carry in members], is_sequential)
            members += [_keeping(node) for node in inside if node.primitive.procedure and is_sequential(node)]
            rows = self._scan(members, is_sequential, reverse)
            self._variables |= group
            self.values |= zip(
                (carry.following for carry in members), rows.detail.unpack(rows, leaving=True), strict=True
            )
            self.values |= zip(
                (carry.variable for carry in members), rows.detail.unpack(rows, leaving=False), strict=True
            )

    def _scan(self, carries: list[Carry], is_sequential: Callable[[Node], bool], reverse: bool) -> Node:
        state = packed([carry.following for carry in carries])
        leaves = leaves_of(state, is_sequential)
        sequences, invariants = ([node for node in leaves if self.varies(node) is varies] for varies in (True, False))
        args = [packed([carry.initial for carry in carries]), *map(graph.contiguous, map(self.stacked, sequences))]
        step = Step(self, tuple(carries), tuple(sequences), tuple(invariants), state, reverse)
        return graph.make("scan", [*args, *invariants], (self.length + 1, state.size), step)

    def _vectorised(self, node: Node) -> Node:
        shape = (self.length, *node.shape)
        if node.primitive.instruction:
            return graph.pointwise(node.op, *map(self.stacked, node.args))
        if node.op == "view":
            base, strides, offset = graph.access(node)
            return graph.view(self.stacked(base), shape, (base.size, *strides), offset)
        if node.op == "gather":
            base, index = node.args
            if not self.varies(base):
                return graph.gather(base, self.stacked(index))
            return graph.gather(self.stacked(base), self._spaced(index, base.size))
        if node.op == "accumulate":
            return graph.accumulate([self._term(term, node.size) for term in node.args], shape, node.detail)
        # A procedure is called once for each iteration.
        rows = self._scan([_keeping(node)], lambda other: other is node, reverse=False)
        return rows.detail.unpack(rows, leaving=True)[0]

    def _term(self, term: Node, spacing: int) -> Node:
        """Each iteration's copy of an accumulation's term, `spacing` positions after the last."""
        values = self.stacked(term.args[0])
        if term.op == "put":
            return graph.put(values, (spacing, *term.detail[0]), term.detail[1])
        return graph.put_at(values, self._spaced(term.args[1], spacing))

    def _spaced(self, index: Node, spacing: int) -> Node:
        starts = spacing * np.arange(self.length).reshape(-1, *[1] * len(index.shape))
        return self.stacked(index) + graph.constant(starts)


def _keeping(node: Node) -> Carry:
    """A carry that nothing reads, so that a scan stores this node's value in each iteration."""
    return Carry(graph.variable(node.shape), graph.constant(np.zeros(node.shape)), node)


def _depends_on(variables: set[Node], node: Node) -> bool:
    return not variables.isdisjoint(node.free)


def _needed_by(variable: Node, carries: Mapping[Node, Carry]) -> set[Node]:
    found, pending = {variable}, [variable]
    while pending:
        new = (carries[pending.pop()].following.free & carries.keys()) - found
        found |= new
        pending += new
    return found
