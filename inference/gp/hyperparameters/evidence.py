"""The log marginal likelihood and its gradient (Rasmussen and Williams, 2006, equations 5.8 and 5.9).

It is fused on the CPU, and goes through torch for other kernels and devices.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.inference.gp.cholesky import jittered_cholesky
from dubio.inference.gp.kernels.native import derivatives_times, evaluate_kernel, evidence_weights
from dubio.inference.gp.kernels.prior_process import NO_POINTS, NO_VALUES, PriorProcess, block_rows
from dubio.inference.gp.observations import TrainingRows
from dubio.models.kernels.expression import KernelExpression


class EvidenceGradient(NamedTuple):
    """The evidence, and its derivatives in the kernel's values, in a common noise variance and in each row's mean."""

    evidence: float
    values: np.ndarray
    noise: float
    mean: np.ndarray
    information: np.ndarray | None = None  # about the values, the noise variance and a constant mean, in that order


class FusedEvidence:
    """One pass for the kernel, LAPACK's factor and inverse in place, and one pass for every gradient."""

    def __init__(self, expression: KernelExpression, x: np.ndarray) -> None:
        from scipy.linalg import lapack

        self._lapack, self._instructions, self._x = lapack, expression.instructions, np.ascontiguousarray(x)
        self._matrix = np.zeros((len(x), len(x)))
        self._diagonal = self._matrix.reshape(-1)[:: len(x) + 1]
        self._constant = len(x) * math.log(2 * math.pi)

    def __call__(
        self,
        values: np.ndarray,
        noise: np.ndarray | float,
        residual: np.ndarray,
        gradient: bool = True,
        information: bool = False,
    ) -> EvidenceGradient:
        """The evidence is NaN where rounding has made the covariance indefinite."""
        x, matrix, by_value = self._x, self._matrix, np.zeros(len(values))
        evaluate_kernel(self._instructions, values, x, x, matrix, True, NO_VALUES, NO_POINTS)
        self._diagonal += noise
        # LAPACK reads columns, so it finds our lower triangle in the upper one of the transpose, with no copy.
        factor, failed = self._lapack.dpotrf(matrix.T, 0, 0, 1)
        if failed:
            return EvidenceGradient(math.nan, by_value, 0.0, residual)
        solution = self._lapack.dpotrs(factor, residual)[0]
        evidence = float(-0.5 * (residual @ solution + self._constant) - np.log(self._diagonal).sum())
        if not gradient:
            return EvidenceGradient(evidence, by_value, 0.0, solution)
        curvature = self._information(values, factor, solution) if information else None
        self._lapack.dpotri(factor, 0, 1)
        evidence_weights(matrix, solution)
        evaluate_kernel(self._instructions, values, x, x, matrix, True, by_value, NO_POINTS)
        return EvidenceGradient(evidence, by_value, self._diagonal.sum(), solution, curvature)

    def _information(self, values: np.ndarray, factor: np.ndarray, solution: np.ndarray) -> np.ndarray:
        """The average of the observed and expected information (Gilmour et al., 1995), in which the traces cancel.

        With `a = K^-1 (y - mean)` it is `a' dK_i K^-1 dK_j a / 2`, which takes no work of cubic order.
        """
        products = np.zeros((len(solution), len(values) + 2))
        derivatives_times(self._instructions, values, self._x, solution, products)
        products[:, -2], products[:, -1] = solution, math.sqrt(2)
        whitened = self._lapack.dtrtrs(factor, products, 0, 1)[0]
        information = whitened.T @ whitened / 2
        information[-1, :-1] = information[:-1, -1] = 0.0
        return information


def evidence_through_torch(process: PriorProcess, noise: Tensor, rows: TrainingRows, gradient: bool = True) -> float:
    """The plain twin. It adds the gradient to that of whatever `process` and `noise` were computed from."""
    residual = rows.y - process.mean(rows.x)
    try:
        factor, _ = jittered_cholesky(process.gram(rows.x), noise.detach())
    except InputError:
        return math.nan
    solution = torch.cholesky_solve(residual.detach()[:, None], factor)[:, 0]
    fit = residual.detach() @ solution + len(solution) * math.log(2 * math.pi)
    evidence = float(-0.5 * fit - factor.diagonal().log().sum())
    if gradient:
        weights = torch.cholesky_inverse(factor).addr_(solution, solution, beta=-0.5, alpha=0.5)
        add_gradient((weights.diagonal() * noise).sum() - residual @ solution)
        size = block_rows(len(solution))
        for points, block in zip(rows.x.split(size), weights.split(size), strict=True):
            add_gradient((process.covariance(points, rows.x) * block).sum())
    return evidence


def add_gradient(value: Tensor) -> None:
    if value.requires_grad:
        value.backward(retain_graph=True)
