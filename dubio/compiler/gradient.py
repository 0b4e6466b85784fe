"""Reverse-mode automatic differentiation of a graph, by each primitive's vector-Jacobian product (VJP)."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from dubio.compiler import graph
from dubio.compiler.graph import Node, Unsupported


def gradient(output: Node, source: Node) -> Node:
    """The gradient of the scalar `output` with respect to the input `source`."""
    return pullback([(output, graph.constant(np.ones(output.shape)))], [source])[0]


def pullback(seeds: Sequence[tuple[Node, Node]], sources: Sequence[Node], leaves: Iterable[Node] = ()) -> list[Node]:
    """The cotangents of `sources`, given pairs of an output and its cotangent. Other `leaves` are held fixed."""
    varies, stops = set(sources), {*sources, *leaves}
    order = graph.topological_order([output for output, _ in seeds], lambda node: node not in stops)
    for node in order:
        if node not in stops and not node.stepwise and node.op != "stop_gradient" and not varies.isdisjoint(node.args):
            varies.add(node)
    incoming: dict[Node, list[Node]] = defaultdict(list)
    for output, cotangent in seeds:
        incoming[output].append(cotangent)
    for node in reversed(order):
        if node not in stops and node in varies and node in incoming:
            if node.primitive.vjp is None:
                raise Unsupported(f"the derivative of {node.op} is not implemented")
            for arg, cotangent in node.primitive.vjp(node, _total(incoming.pop(node), node), varies.__contains__):
                incoming[arg].append(cotangent)
    return [_total(incoming[source], source) for source in sources]


def _total(cotangents: list[Node], node: Node) -> Node:
    """Cotangents come as whole arrays, or as terms that touch only some positions."""
    terms = [cotangent for cotangent in cotangents if cotangent.op in ("put", "put_at")]
    whole = [cotangent for cotangent in cotangents if cotangent.op not in ("put", "put_at")]
    if node.size == 1:
        whole += [graph.accumulate([term], node.shape) for term in terms]
        terms = []
    return reduce(Node.__add__, whole, graph.accumulate(terms, node.shape))


def by_argument(*rules: Callable[..., Node] | None) -> Callable[..., Iterator[tuple[Node, Node]]]:
    """A VJP from a rule `(g, y, *arguments)` for each argument, where g is the cotangent of the result y.

    An argument whose rule is None gets no cotangent.
    """

    def vjp(node: Node, g: Node, varies: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
        for arg, rule in zip(node.args, rules, strict=True):
            if rule is not None and varies(arg):
                yield arg, rule(g, node, *node.args)

    return vjp
