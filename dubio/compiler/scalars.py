"""Writes out a small graph element by element, so that its values stay in registers and its zeros fold away.

Arithmetic on tiny matrices is then two or three times as fast. A product with a constant zero is zero even where the
other factor is not finite.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.strides import positions

_MOST_ELEMENTS = 15_000  # beyond which loops compile much sooner, and run as fast


def as_scalars(outputs: Sequence[Node]) -> list[Node]:
    """Nodes with the same elements in the same order: one for each, or the `outputs` themselves if that is too many."""
    order = graph.topological_order(outputs, _is_expanded)
    if sum(node.size for node in order if node.op not in ("view", "put", "put_at", "constant")) > _MOST_ELEMENTS:
        return list(outputs)
    elements: dict[Node, list[Node]] = {}
    for node in order:
        elements[node] = _elements(node, elements)
    return [element for output in outputs for element in elements[output]]


def _is_expanded(node: Node) -> bool:
    if node.op == "accumulate":
        return all(map(_is_expanded, node.args))
    if node.op in ("gather", "put_at"):
        return graph.known(node.args[1]) is not None
    return node.op in ("view", "put") or node.primitive.instruction is not None


def _places(node: Node) -> list[int]:
    """Where each element of a read comes from, or each element of a term goes."""
    places = positions(node.shape, *node.detail) if node.op in ("view", "put") else graph.known(node.args[1])
    return np.ravel(np.asarray(places)).astype(np.int64).tolist()


def _elements(node: Node, found: dict[Node, list[Node]]) -> list[Node]:
    if node.op == "constant":
        return [graph.lift(value) for value in node.detail.ravel().tolist()]
    if not _is_expanded(node):
        return [graph.view(node, (), (), at) for at in range(node.size)]
    if node.op in ("view", "gather"):
        return [found[node.args[0]][at] for at in _places(node)]
    if node.op in ("put", "put_at", "copy"):
        return found[node.args[0]]
    if node.op != "accumulate":
        return [_pointwise(node.op, args) for args in zip(*(found[arg] for arg in node.args), strict=True)]
    terms: list[list[Node]] = [[] for _ in range(node.size)]
    for term in node.args:
        for at, element in zip(_places(term), found[term], strict=True):
            terms[at].append(element)
    combine, empty = (Node.__add__, 0.0) if node.detail == "add" else (f.maximum, -np.inf)
    return [reduce(combine, each) if each else graph.lift(empty) for each in terms]


def _pointwise(op: str, args: tuple[Node, ...]) -> Node:
    if op == "mul" and (graph.equals(args[0], 0) or graph.equals(args[1], 0)):
        return graph.lift(0)
    return args[1] if op == "where" and args[1] is args[2] else graph.pointwise(op, *args)
