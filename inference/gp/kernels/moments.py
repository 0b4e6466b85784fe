"""A Gaussian process's mean and kernel at one setting of its hyperparameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.isolation import exact_gpytorch
from dubio.inference.gp.kernels.native import sweep
from dubio.models.gp.expression import Form

BLOCK = 2**22  # kernel entries computed at a time
NO_VALUES, NO_POINTS = np.zeros(0), np.zeros((0, 0))


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _NativeCovariance(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, form: Form, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        context.form, context.arrays = form, _arrays(values, a, b)
        result = a.new_empty(len(a), len(b))
        sweep(form.tape, *context.arrays, result.numpy(), False, NO_VALUES, NO_POINTS)
        return result

    @staticmethod
    def backward(context: Any, weights: Tensor) -> Any:
        values, a, b = context.arrays
        by_value, by_a, by_b = np.zeros_like(values), np.zeros_like(a), None
        sweep(context.form.tape, values, a, b, *_arrays(weights), False, by_value, by_a)
        if context.needs_input_grad[3]:
            by_b = torch.zeros(b.shape, dtype=torch.float64)
            sweep(context.form.tape, values, b, a, *_arrays(weights.T), False, np.zeros_like(values), by_b.numpy())
        return None, torch.from_numpy(by_value), torch.from_numpy(by_a), by_b


@dataclass(frozen=True, eq=False)
class Moments:
    """The kernel is `form` at `values`, or if there is no form the GPyTorch kernel `module`.

    While `learning`, gradients are native too. Otherwise they are torch's own, which all its transforms can use.
    """

    mean: Callable[[Tensor], Tensor]
    form: Form | None
    values: Tensor
    module: Any = None
    learning: bool = False

    def variance(self, x: Tensor) -> Tensor:
        if self.form is not None:
            return self.form.variance(self.values, x)
        with exact_gpytorch():
            return (
                self.module(x.flatten(0, -2), diag=True).reshape(x.shape[:-1])
                if x.numel()
                else x.new_zeros(x.shape[:-1])
            )

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """Between `a` `[..., N, D]` and `b` `[..., M, D]`, or `[M, D]`."""
        if not (a.numel() and b.numel()):
            return a.new_zeros(*a.shape[:-1], b.shape[-2])
        if self.form is None:
            with exact_gpytorch():
                return self._through_module(a, b)
        if b.ndim > 2 or a.is_cuda or (not self.learning and (a.requires_grad or b.requires_grad)):
            return self.form.covariance(self.values, a, b)
        return _NativeCovariance.apply(self.form, self.values, a.flatten(0, -2), b).unflatten(0, a.shape[:-1])

    def _through_module(self, a: Tensor, b: Tensor) -> Tensor:
        """One pair of matrices at a time, which is all that many users' kernels are written for."""
        if b.ndim > 2:
            return torch.stack([self._through_module(*pair) for pair in zip(a, b, strict=True)])
        return self.module(a.flatten(0, -2), b).to_dense().unflatten(0, a.shape[:-1])

    def gram(self, x: Tensor) -> Tensor:
        """The covariance of `x` `[N, D]` with itself, with no gradient and little memory beyond its own."""
        with torch.no_grad():
            result, rows = x.new_empty(len(x), len(x)), block_rows(len(x))
            for begin in range(0, len(x), rows):
                result[begin : begin + rows] = self.covariance(x[begin : begin + rows], x)
        return result


def block_rows(width: int) -> int:
    return max(1, BLOCK // max(width, 1))
