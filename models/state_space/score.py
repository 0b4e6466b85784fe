"""The Kalman log likelihood as a differentiable torch function, which a compiled program calls in one piece."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.compiler import graph
from dubio.compiler.graph import Node
from dubio.compiler.primitives.routine import define_routine, link
from dubio.models.state_space.marginal import is_live, running_tracer
from dubio.models.state_space.score_loop import kalman_score

_DOUBLINGS = 30  # enough for a memory of 1 - 1e-7


def _vjp(node: Node, cotangent: Node, varies: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    """The routine's result holds its own derivatives."""
    weight, start = graph.view(cotangent, (), ()), 1
    for argument in node.args:
        if varies(argument):
            yield argument, weight * graph.reshape(graph.view(node, (argument.size,), (1,), start), argument.shape)
        start += argument.size


define_routine(kalman_score, _vjp)


@cache
def routine() -> Callable[..., None]:
    """`kalman_score` on the addresses of its arrays. It is the very code that compiled programs call."""
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 6)(link(kalman_score, 3, 6).address)


def _evaluate(packed: Tensor, y: Tensor, sizes: Sequence[int]) -> Tensor:
    arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in (packed, y)]
    result = np.empty(2 + packed.numel() + y.numel())
    routine()(*(array.ctypes.data for array in (result, *arrays)), *sizes)
    return torch.from_numpy(result)


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, packed: Tensor, y: Tensor, sizes: Sequence[int]) -> Tensor:
        result = _evaluate(packed, y, sizes)
        context.derivatives = result[1 : 1 + len(packed)], result[1 + len(packed) : -1].reshape(y.shape)
        return result[0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return *(cotangent * derivative for derivative in context.derivatives), None


def _node(sizes: Sequence[int], packed: Node, y: Node) -> list[Node]:
    result = graph.procedure(kalman_score.__name__, [packed, y], (2 + packed.size + y.size,), *sizes)
    return [graph.view(result, (), ())]


def log_likelihood(start: Sequence[Tensor], slotted: Sequence[Tensor], y: Tensor, moving: int | None = None) -> Tensor:
    """The log density of `y` `[T, M]`. `start` and `slotted` are the arrays that `kalman_score` lists, in its order.

    If only the leading rows and columns of the transition depend on parameters, `moving` counts them.
    """
    states, varying = len(start[0]), sum((len(array) > 1) << bit for bit, array in enumerate(slotted))
    moving = (states if moving is None else moving) * is_live(slotted[0])
    sizes = (len(y), states, y.shape[1], varying, moving, int(is_live(slotted[3])))
    packed = torch.cat([array.reshape(-1) for array in (*start, *slotted)])
    if (tracer := running_tracer()) is None or not tracer.varies([packed, y]):
        return _LogLikelihood.apply(packed, y, sizes)
    with tracer.paused(), torch._C._DisableTorchDispatch():
        value = _evaluate(packed, y, sizes)[0].clone()
    tracer.emit((kalman_score.__name__, sizes), partial(_node, sizes), [packed, y], [value])
    return value


def stationary_covariance(transition: Tensor, noise: Tensor) -> Tensor:
    """The solution of `P = F P F' + Q`, by doubling (Smith, 1968). It overflows if the transition is unstable."""
    if len(transition) == 1:
        return noise / (1 - transition.square())
    for _ in range(_DOUBLINGS):
        noise, transition = noise + transition @ noise @ transition.T, transition @ transition
    return noise
