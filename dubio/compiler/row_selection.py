"""Gather pushdown: moves a choice of rows to the start of a computation, so a minibatch costs only its own rows."""

from collections.abc import Callable

import numpy as np

from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.strides import Shape, axis_steps, positions, row_major, strides_under

_MIN_ROWS, _MIN_REPEATS = 64, 2.5  # on average; other sums may need the same values for all rows


class _RowsDiffer(Exception):
    """In more than their data."""


def merge_equal_rows(node: Node, axis: int) -> Node | None:
    """An array with the same sum along `axis` and far fewer rows, if the rows differ only by data that often repeat."""
    length, columns = node.shape[axis], list[np.ndarray]()

    def note_data(leaf: Node, axis: int) -> None:
        if (values := graph.known(leaf)) is None:
            raise _RowsDiffer
        columns.append(np.moveaxis(values, axis, -1))

    if length < _MIN_ROWS or node.free:
        return None
    try:
        select_rows(node, axis, graph.variable((2,)), note_data)
    except (_RowsDiffer, RecursionError):
        return None
    labels = np.zeros(length, np.int64)
    for column in (column for array in columns for column in array.reshape(-1, length)):
        labels = np.unique(labels * length + np.unique(column, return_inverse=True)[1], return_inverse=True)[1]
        if _MIN_REPEATS * (labels.max() + 1) > length:
            return None
    _, firsts, counts = np.unique(labels, return_index=True, return_counts=True)
    weights = graph.constant(counts.reshape(-1, *[1] * (len(node.shape) - axis - 1)))
    return select_rows(node, axis, graph.constant(firsts)) * weights


def select_rows(node: Node, axis: int, rows: Node, on_leaf: Callable[[Node, int], None] | None = None) -> Node:
    """`node` at the run-time positions `rows` `[B]` along `axis`. `on_leaf` sees each array that is then indexed."""
    done: dict[tuple[Node, int], Node] = {}

    def shortened(shape: Shape, axis: int) -> Shape:
        return (*shape[:axis], rows.size, *shape[axis + 1 :])

    def select(node: Node, axis: int) -> Node:
        if (node, axis) not in done:
            done[node, axis] = pushed(node, axis) or dynamic_index(node, axis)
        return done[node, axis]

    def pushed(node: Node, axis: int) -> Node | None:
        shape, (base, strides, offset) = shortened(node.shape, axis), graph.access(node)
        if strides[axis] == 0:
            return graph.view(base, shape, strides, offset)
        if node.primitive.instruction:
            return graph.pointwise(node.op, *(select(arg, axis) for arg in node.args))
        if node.op == "gather":
            return graph.gather(node.args[0], select(node.args[1], axis))
        if node.op == "matmul" and axis == len(shape) - 2 and not node.detail[-2]:
            batch, _, *sizes = node.detail
            return graph.procedure(
                "matmul", [select(node.args[0], axis), node.args[1]], shape, batch, rows.size, *sizes
            )
        if node.op == "view":
            steps, pairs = _paired_axes(base.shape, node)
            if axis in pairs:
                fewer = select(base, pairs[axis])
                return graph.view(fewer, shape, *strides_under(steps, row_major(fewer.shape)))
        if node.op == "accumulate" and all(term.op == "put" for term in node.args):
            terms = []
            for term in node.args:
                steps, pairs = _paired_axes(node.shape, term)
                if not (own := [mine for mine, theirs in pairs.items() if theirs == axis]):
                    return None
                terms.append(graph.put(select(term.args[0], own[0]), *strides_under(steps, row_major(shape))))
            return graph.accumulate(terms, shape, node.detail)
        return None

    def dynamic_index(node: Node, axis: int) -> Node:
        if on_leaf:
            on_leaf(node, axis)
        base, strides, offset = graph.access(node)
        others = positions((*node.shape[:axis], 1, *node.shape[axis + 1 :]), strides, offset)
        chosen = graph.reshape(rows, shortened((1,) * len(node.shape), axis))
        return graph.gather(base, chosen * strides[axis] + graph.constant(others))

    return select(node, axis)


def _paired_axes(array: Shape, use: Node) -> tuple[list[list[int]], dict[int, int]]:
    """The steps of a strided use of `array`, and which of its axes run over exactly one whole axis of the array."""
    steps = axis_steps(array, use.shape, *use.detail) or [[]]
    pairs = {}
    for axis, step in enumerate(steps[1:]):
        moved = [position for position, distance in enumerate(step) if distance]
        if len(moved) == 1 and step[moved[0]] == 1 and array[moved[0]] == use.shape[axis]:
            pairs[axis] = moved[0]
    return steps, pairs
