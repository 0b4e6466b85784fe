"""A torch function's Jacobian, and its values at many points, as parts of the graph that is being traced.

Call these with torch's function modes disabled; the function may enable them again. The tensors that they return have
the right shapes, but only stand in for the values.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import graph, long_scan
from dubio.compiler.gradient import pullback
from dubio.compiler.graph import Node
from dubio.compiler.loops import Iterations
from dubio.compiler.tracing import TRACER

Function = Callable[[Tensor], Tensor]


def is_tracing() -> bool:
    return (tracer := TRACER.get()) is not None and not tracer.is_paused


def value_and_jacobian(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    """`function(x)` `[M]` and its Jacobian `[M, N]`, which can be differentiated in turn."""
    tracer = TRACER.get()
    assert tracer is not None
    with torch._C._DisableTorchDispatch():
        point = x.clone(memory_format=torch.contiguous_format)
    tracer.emit(object(), _apart, [x], [point])
    source = tracer.read(point)  # before the function can overwrite it
    value = function(point)
    with torch._C._DisableTorchDispatch():
        jacobian = value.new_zeros(len(value), len(x))
    tracer.track(jacobian, tracer.record.add(object(), _jacobian, [tracer.read(value), source], jacobian.shape)[0])
    return value, jacobian


def _apart(x: Node) -> list[Node]:
    """A copy that nothing else shares and that is never folded, so that there is a node to differentiate by."""
    node = graph.make("copy", [x], x.shape, identity=object())
    node.stepwise = False
    return [node]


def _jacobian(value: Node, x: Node) -> list[Node]:
    """One reverse pass, vectorised over the rows of the identity."""
    seed = graph.variable(value.shape)
    (row,) = pullback([(value, seed)], [graph.access(x)[0]])
    return [Iterations(value.size, {seed: graph.constant(np.eye(value.size))}).stacked(row)]


def mapped(function: Function, points: Tensor) -> Tensor:
    """`function` of each of the `points` `[K, N]`, traced once. All must take the first one's branches."""
    first: list[Tensor] = []

    def body(arguments: list[Tensor]) -> list[Tensor]:
        first.append(function(arguments[0]))
        return first

    (values,) = long_scan.record(body, [], [points])
    with torch._C._DisableTorchDispatch():
        values.copy_(first[0])
    return values
