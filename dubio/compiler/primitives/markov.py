"""The sum over all paths of a hidden Markov chain. One pass forwards and back gives its gradient too."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import carray

from dubio.compiler import graph
from dubio.compiler.gradient import by_argument
from dubio.compiler.graph import Node
from dubio.compiler.primitives.routine import define_routine
from dubio.compiler.strides import row_major
from dubio.native.markov import MOST_UNROLLED, path_sum_and_gradient, unrolling


def path_sum(chain: Node, scores: Node, ends: Node) -> Node:
    """The flat result of `path_sum_and_gradient`. Only its first entry has a derivative."""
    name, shape = f"path_sum_{len(unrolling(scores.shape[0]))}", (1 + chain.size + scores.size,)
    return graph.procedure(name, [chain, scores, ends], shape, *scores.shape, ends.size)


def _kernel(unrolled: tuple[int, ...]) -> Callable[..., None]:
    def kernel(result: Any, chain: Any, scores: Any, ends: Any, size: int, steps: int, sequences: int) -> None:
        flat, stops = carray(result, 1 + size * (size + 1 + steps)), carray(ends, sequences).astype(np.int64)
        path_sum_and_gradient(carray(chain, (size + 1, size)), carray(scores, (size, steps)), stops, flat, unrolled)

    kernel.__name__ = f"path_sum_{len(unrolled)}"
    return kernel


def _slope(g: Node, y: Node, like: Node, offset: int) -> Node:
    return graph.view(g, (), ()) * graph.view(y, like.shape, row_major(like.shape), offset)


_VJP = by_argument(
    lambda g, y, chain, scores, ends: _slope(g, y, chain, 1),
    lambda g, y, chain, scores, ends: _slope(g, y, scores, 1 + chain.size),
    None,
)
for _size in range(MOST_UNROLLED + 1):
    define_routine(_kernel(unrolling(_size)), _VJP)
