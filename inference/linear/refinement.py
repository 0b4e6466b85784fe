"""Iterative refinement of least squares, with residuals in twice the working precision.

A backward-stable solver still loses digits in proportion to the condition number, or to its square where the residual
is large. Refinement wins them back, as long as that number is below about 1e15.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.native.jit import native_as_written

_MAX_ITERATIONS = 6


def refine(columns: Tensor, y: Tensor, root: Tensor, weights: Tensor) -> tuple[Tensor, float]:
    """Better `weights` `[P]` for `columns` `[N, P]` and `y` `[N]`, and their sum of squared residuals.

    `root` is the triangular factor of `columns`.
    """
    best = weights, np.inf, np.inf
    for _ in range(_MAX_ITERATIONS):
        residual, squares = _normal_residual(*(array.contiguous().numpy() for array in (columns, y, weights)))
        step = torch.cholesky_solve(torch.from_numpy(residual)[:, None], root, upper=True)[:, 0]
        if not (size := float(step.norm())) < best[2]:
            break
        best, weights = (weights, squares, size), weights + step
        if torch.equal(weights, best[0]):
            break
    return best[0], best[1]


@native_as_written
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    """`high + low + a * b` as two floats, by Dekker's exact product and Knuth's exact sum."""
    split_a, split_b = 134217729.0 * a, 134217729.0 * b
    a1, b1 = split_a - (split_a - a), split_b - (split_b - b)
    a2, b2, product = a - a1, b - b1, a * b
    total = high + product
    part = total - high
    lost = (high - (total - part)) + (product - part)
    return total, low + lost + (a2 * b2 - (((product - a1 * b1) - a2 * b1) - a1 * b2))


@native_as_written
def _normal_residual(columns: Any, y: Any, weights: Any) -> tuple[Any, float]:
    """`X' r` and `r' r`, for `r = y - X w`."""
    highs, lows, squares = np.zeros(len(weights)), np.zeros(len(weights)), 0.0
    for row in range(len(y)):
        high, low = y[row], 0.0
        for j in range(len(weights)):
            high, low = _add_product(high, low, columns[row, j], -weights[j])
        high, low = _add_product(high, 0.0, low, 1.0)
        squares += high * high
        for j in range(len(weights)):
            highs[j], lows[j] = _add_product(highs[j], lows[j] + columns[row, j] * low, columns[row, j], high)
    for j in range(len(weights)):
        highs[j] += lows[j]
    return highs, squares
