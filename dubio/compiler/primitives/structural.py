"""The primitives that hold or move elements. They need no lowering: the fused loops do their addressing."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.gradient import by_argument
from dubio.compiler.graph import PRIMITIVES, Node, Primitive
from dubio.compiler.strides import positions, row_major


def _unbound(node: Node) -> None:
    raise KeyError(f"there is no value for the {node.op} of shape {node.shape}")


def _view_vjp(g: Node, view: Node, base: Node) -> Node:
    strides, offset = view.detail
    g = f.reduce_sum(g, [axis for axis, stride in enumerate(strides) if stride == 0])
    is_reshape = g.size == base.size and strides == row_major(g.shape)
    return graph.reshape(g, base.shape) if is_reshape else graph.put(g, strides, offset)


def _accumulated(node: Node, *terms: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    combined = np.full(node.size, 0.0 if node.detail == "add" else -np.inf)
    for values, index in terms:
        (np.add if node.detail == "add" else np.maximum).at(combined, index.ravel(), np.ravel(values))
    return combined.reshape(node.shape)


def _accumulate_vjp(node: Node, g: Node, varies: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    for term in node.args:
        if varies(value := term.args[0]):
            if node.detail == "add":
                yield value, _read_back(term, g)
            else:  # elements that tie for a maximum share its cotangent
                is_peak = f.equal(value, _read_back(term, node))
                ties = graph.put(is_peak, *term.detail) if term.op == "put" else graph.put_at(is_peak, term.args[1])
                yield value, is_peak * _read_back(term, g / graph.accumulate([ties], node.shape))


def _read_back(term: Node, array: Node) -> Node:
    """The elements of `array` at the positions to which a term goes."""
    return graph.view(array, term.shape, *term.detail) if term.op == "put" else graph.gather(array, term.args[1])


def _whole(index: Any) -> np.ndarray:
    return np.asarray(index).astype(np.int64)


PRIMITIVES["input"] = PRIMITIVES["variable"] = Primitive(_unbound)
PRIMITIVES["constant"] = Primitive(lambda node: node.detail, stepwise=True)
PRIMITIVES["view"] = Primitive(
    lambda node, base: graph.strided(np.ascontiguousarray(base, np.float64), node.shape, *node.detail),
    by_argument(_view_vjp),
)
PRIMITIVES["gather"] = Primitive(
    lambda node, base, index: np.ravel(base)[_whole(index)],
    by_argument(lambda g, y, base, index: graph.put_at(g, index), None),
)
# A term is its values with their positions. Only its accumulation gives it a meaning, or a derivative.
PRIMITIVES["put"] = Primitive(lambda node, values: (values, positions(node.shape, *node.detail)))
PRIMITIVES["put_at"] = Primitive(lambda node, values, index: (values, _whole(index)))
PRIMITIVES["accumulate"] = Primitive(_accumulated, _accumulate_vjp)
