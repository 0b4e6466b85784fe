"""A Gaussian process's mean and kernel at one setting of its hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.isolation import exact_gpytorch
from dubio.inference.gp.kernels.native import evaluate_kernel
from dubio.models.kernels.expression import KernelExpression, in_matrices

BLOCK = 2**22  # kernel entries computed at a time
NO_VALUES, NO_POINTS = np.zeros(0), np.zeros((0, 0))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _NativeCovariance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, expression: KernelExpression, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        context.expression, context.arrays = expression, _arrays(values, a, b)
        result = a.new_empty(len(a), len(b))
        evaluate_kernel(expression.instructions, *context.arrays, result.numpy(), False, NO_VALUES, NO_POINTS)
        return result

    @staticmethod
    def backward(context: Any, weights: Tensor) -> Any:
        (values, a, b), steps = context.arrays, context.expression.instructions
        by_value, by_a, by_b = np.zeros_like(values), np.zeros_like(a), None
        evaluate_kernel(steps, values, a, b, *_arrays(weights), False, by_value, by_a)
        if context.needs_input_grad[3]:
            by_b = torch.zeros(b.shape, dtype=torch.float64)
            evaluate_kernel(steps, values, b, a, *_arrays(weights.T), False, np.zeros_like(values), by_b.numpy())
        return None, torch.from_numpy(by_value), torch.from_numpy(by_a), by_b


@dataclass(frozen=True, eq=False)
class PriorProcess:
    """The kernel is `expression` at `values`, or if there is none the function `kernel`, which runs GPyTorch.

    While `learning`, gradients are native too. Otherwise they are torch's own, which all its transforms can use.
    """

    mean: Callable[[Tensor], Tensor]
    expression: KernelExpression | None
    values: Tensor
    kernel: Any = None  # of two matrices of points to their covariance, or of one to its variances
    learning: bool = False

    def variance(self, x: Tensor) -> Tensor:
        if self.expression is not None:
            return self.expression.variance(self.values, x)
        with exact_gpytorch():
            return self.kernel(x.flatten(0, -2)).reshape(x.shape[:-1]) if x.numel() else x.new_zeros(x.shape[:-1])

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Between `a` `[..., N, D]` and `b` `[..., M, D]`, or `[M, D]`."""
        if not (a.numel() and b.numel()):
            return a.new_zeros(*a.shape[:-1], b.shape[-2])
        if self.expression is None:
            with exact_gpytorch():
                return in_matrices(self.kernel, a, b)
        traced = not self.learning and (a.requires_grad or b.requires_grad)
        if b.ndim > 2 or a.is_cuda or traced or not self.expression.is_native:
            return self.expression.covariance(self.values, a, b)
        return _NativeCovariance.apply(self.expression, self.values, a.flatten(0, -2), b).unflatten(0, a.shape[:-1])

    def gram(self, x: Tensor) -> Tensor:
        """The covariance of `x` `[N, D]` with itself, with no gradient and little memory beyond its own."""
        with torch.no_grad():
            result, rows = x.new_empty(len(x), len(x)), block_rows(len(x))
            for begin in range(0, len(x), rows):
                result[begin : begin + rows] = self.covariance(x[begin : begin + rows], x)
        return result


def block_rows(width: int) -> int:
    return max(1, BLOCK // max(width, 1))
