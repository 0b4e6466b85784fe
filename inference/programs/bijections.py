"""Unconstrained coordinates for the supports that torch and Pyro have none for."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import IndependentTransform, Transform, biject_to, constraints


def bijection(support: Any) -> Transform:
    if isinstance(support, constraints.independent):
        return IndependentTransform(bijection(support.base_constraint), support.reinterpreted_batch_ndims)
    if support is constraints.positive_definite or support is constraints.lower_cholesky:
        return _LogCholesky(support)
    return biject_to(support)


class _LogCholesky(Transform):
    """The rows of a Cholesky factor, with the logarithms of its diagonal (Pinheiro and Bates, 1996)."""

    domain, bijective = constraints.real_vector, True

    def __init__(self, codomain: Any) -> None:
        super().__init__()
        self.codomain, self._squared = codomain, codomain is constraints.positive_definite

    def _triangle(self, x: Tensor) -> Tensor:
        matrix = x.new_zeros(shape := self.forward_shape(x.shape))
        matrix[(..., *torch.tril_indices(*shape[-2:]))] = x
        return matrix

    def _call(self, x: Tensor) -> Tensor:
        matrix = self._triangle(x)
        factor = matrix.tril(-1) + matrix.diagonal(0, -2, -1).exp().diag_embed()
        return factor @ factor.mT if self._squared else factor

    def _inverse(self, y: Tensor) -> Tensor:
        factor = torch.linalg.cholesky_ex(y).L if self._squared else y
        matrix = factor.tril(-1) + factor.diagonal(0, -2, -1).log().diag_embed()
        return matrix[(..., *torch.tril_indices(*y.shape[-2:]))]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs, size = self._triangle(x).diagonal(0, -2, -1), y.shape[-1]
        return (logs * torch.arange(size + 1, 1, -1) + math.log(2) if self._squared else logs).sum(-1)

    def forward_shape(self, shape: Any) -> Any:
        return (*shape[:-1], *[math.isqrt(2 * shape[-1])] * 2)

    def inverse_shape(self, shape: Any) -> Any:
        return (*shape[:-2], shape[-1] * (shape[-1] + 1) // 2)
