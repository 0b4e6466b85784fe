"""Special functions that torch lacks. They are differentiable torch functions, and compile with a program."""

from functools import reduce
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor

# As an operation of its own, it reaches the compiler in one piece.
_LIBRARY = torch.library.Library("dubio", "FRAGMENT")
_LIBRARY.define("betainc(Tensor a, Tensor b, Tensor x) -> Tensor")
_LIBRARY.impl(
    "betainc", lambda *args: torch.as_tensor(scipy.special.betainc(*(arg.numpy(force=True) for arg in args))), "CPU"
)


class _IncompleteBeta(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, x: Tensor) -> Tensor:
        context.save_for_backward(a, b, x)
        return torch.ops.dubio.betainc(a, b, x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        from dubio.compiler import graph  # it loads Numba, which the function's value does not need
        from dubio.compiler.primitives.special import BETAINC_RULES

        g, *args = (graph.constant(tensor.numpy(force=True)) for tensor in (cotangent, *context.saved_tensors))
        value = graph.pointwise("betainc", *args)
        return tuple(
            torch.tensor(np.array(graph.evaluate(rule(g, value, *args), {}))) if is_needed else None
            for rule, is_needed in zip(BETAINC_RULES, context.needs_input_grad, strict=True)
        )


def betainc(a: Any, b: Any, x: Any) -> Tensor:
    """The regularised incomplete beta function, which is the cdf of `Beta(a, b)` at `x`.

    It gives the cdfs of the Student-t, F, binomial and negative binomial distributions too. It has first derivatives in
    all three arguments, which broadcast together. Outside their ranges it is NaN.

    Args:
        a: The first shape, above 0.
        b: The second shape, above 0.
        x: The upper limit of the integral, from 0 to 1.
    """
    given = [arg for arg in (a, b, x) if isinstance(arg, Tensor) and arg.is_floating_point()]
    dtype = reduce(torch.promote_types, (arg.dtype for arg in given)) if given else torch.float64
    wide = torch.broadcast_tensors(*(torch.as_tensor(arg, dtype=torch.float64) for arg in (a, b, x)))
    return _IncompleteBeta.apply(*wide).to(dtype)
