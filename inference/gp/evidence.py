"""The fused evidence: one pass for the kernel, LAPACK's factor and inverse, and one pass for every gradient."""

import math
from typing import Any

import numpy as np

from dubio.compiler.native import exp_of_negative, native

_ROOT_FIVE = math.sqrt(5)


@native
def _fill(columns: Any, signal: float, noise: float, matrix: Any, slopes: Any) -> None:
    """The lower triangles of the Matern 5/2 covariance, and of its derivative in minus half the squared distance."""
    for i in range(columns.shape[1]):
        row, slope = matrix[i], slopes[i]
        for j in range(i):
            row[j] = 0.0
        for column in columns:
            here = column[i]
            for j in range(i):
                row[j] += (here - column[j]) ** 2
        for j in range(i):
            z = _ROOT_FIVE * math.sqrt(row[j])
            decay = signal * exp_of_negative(z)
            row[j] = (1 + z + z * z * (1 / 3)) * decay
            slope[j] = 5 / 3 * (1 + z) * decay
        row[i] = signal + noise


@native
def _lengthscale_gradient(columns: Any, inverse: Any, slopes: Any, solution: Any, result: Any) -> None:
    """`tr((a a^T - K^-1) dK) / 2` for each log lengthscale, from the strict lower triangle."""
    result[:] = 0.0
    for i in range(columns.shape[1]):
        row, weights = inverse[i], slopes[i]
        for j in range(i):
            weights[j] *= solution[i] * solution[j] - row[j]
        for d in range(len(columns)):
            column, total = columns[d], 0.0
            for j in range(i):
                total += weights[j] * (column[i] - column[j]) ** 2
            result[d] += total


class FusedEvidence:
    """The log marginal likelihood of `y` `[N]` at `x` `[N, D]`, under the default kernel and a constant mean.

    Its parameters are the D log lengthscales, the log signal variance, the log noise variance and the mean.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        from scipy.linalg import lapack

        self._lapack = lapack
        self._columns, self._y = np.ascontiguousarray((x - x[0]).T), y
        self._matrix, self._slopes = np.zeros((len(y), len(y))), np.zeros((len(y), len(y)))

    def __call__(self, parameters: np.ndarray, *, gradient: bool = True) -> tuple[float, np.ndarray]:
        """The value and its gradient. The value is NaN where rounding has made the covariance indefinite."""
        signal, noise, rows = math.exp(parameters[-3]), math.exp(parameters[-2]), len(self._y)
        columns, residual = self._columns * np.exp(-parameters[:-3, None]), self._y - parameters[-1]
        result = np.zeros(len(parameters))
        _fill(columns, signal, noise, self._matrix, self._slopes)
        # LAPACK reads columns, so it finds our lower triangle in the upper one of the transpose, with no copy.
        factor, failed = self._lapack.dpotrf(self._matrix.T, lower=0, clean=0, overwrite_a=1)
        if failed:
            return math.nan, result
        solution = self._lapack.dpotrs(factor, residual, lower=0)[0]
        fit = residual @ solution
        value = -0.5 * (fit + rows * math.log(2 * math.pi)) - np.log(factor.diagonal()).sum()
        if gradient:
            inverse = self._lapack.dpotri(factor, lower=0, overwrite_c=1)[0].T
            _lengthscale_gradient(columns, inverse, self._slopes, solution, result[:-3])
            result[-2] = 0.5 * noise * (solution @ solution - inverse.trace())
            # Scaling both variances scales the whole covariance, whose derivative needs no pass.
            result[-3] = 0.5 * (fit - rows) - result[-2]
            result[-1] = solution.sum()
        return float(value), result
