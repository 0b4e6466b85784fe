"""The Cholesky factor of a covariance, and solves with it."""

import torch
from torch import Tensor

from dubio.core.errors import InputError

_LEAF = 48


def jittered_cholesky(covariance: Tensor, noise: Tensor | float) -> tuple[Tensor, float]:
    """The factor of `covariance` `[..., N, N]` with `noise` on its diagonal, and what more had to be added there.

    The covariance is overwritten.
    """
    if not covariance.numel():
        return covariance, 0.0
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    size, noisy = float(diagonal.mean()), diagonal + noise
    for jitter in (0.0, *(size * 10.0**power for power in range(-12, -3))):
        diagonal.copy_(noisy + jitter)
        factor, failed = torch.linalg.cholesky_ex(covariance)
        # A pivot at the level of rounding succeeds by luck, and is no more use than a failure.
        if not failed.any() and (factor.diagonal(dim1=-2, dim2=-1) ** 2 > 1e-14 * noisy).all():
            return factor, jitter
    raise InputError("the kernel's covariance is not positive definite on these rows, even with jitter")


def whitened(factor: Tensor, columns: Tensor, *, transposed: bool = False) -> Tensor:
    """`factor^-1 columns`, or `factor^-T columns`, for a lower triangular `factor`."""
    triangle = factor.mT if transposed else factor
    traced = torch.is_grad_enabled() and (factor.requires_grad or columns.requires_grad)
    if traced or factor.is_cuda or factor.ndim > 2 or min(columns.shape) <= 2 * _LEAF:
        return torch.linalg.solve_triangular(triangle, columns, upper=transposed)
    _solve_in_place(triangle, result := columns.clone(memory_format=torch.contiguous_format), transposed)
    return result


def _solve_in_place(triangle: Tensor, columns: Tensor, upper: bool) -> None:
    """By halves, which turns most of the work into products: on some processors they run three times as fast."""
    if len(triangle) <= _LEAF:
        columns.copy_(torch.linalg.solve_triangular(triangle, columns, upper=upper))
        return
    first, second = (slice(len(triangle) // 2), slice(len(triangle) // 2, None))[:: -1 if upper else 1]
    _solve_in_place(triangle[first, first], columns[first], upper)
    columns[second].addmm_(triangle[second, first], columns[first], alpha=-1)
    _solve_in_place(triangle[second, second], columns[second], upper)
