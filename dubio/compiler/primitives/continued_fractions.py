"""Numba kernels for the derivatives of the incomplete beta and gamma functions in their shapes, which SciPy lacks.

Each function is a closed-form factor times a continued fraction or a series (DLMF 8.17.22, 8.7.1 and 8.9.2). These give
the derivative of the logarithm of that second part, by a complex step (Squire and Trapp, 1998) through Lentz's method.
"""

from typing import Any

import numpy as np

_STEP = 1e-30
_TOLERANCE = 1e-15
_MOST_TERMS = 100_000  # about the square root of the largest shape is needed


def beta_fraction_slope(result: Any, a: Any, b: Any, x: Any, count: int, in_b: int) -> None:
    """In `a`, or `in_b`. It converges quickly where x < (a + 1) / (a + b + 2)."""
    for i in range(count):
        p, q = complex(a[i], _STEP * (1 - in_b)), complex(b[i], _STEP * in_b)
        c, d, slope, result[i] = 1 + 0j, 0j, 0.0, np.nan
        for term in range(1, _MOST_TERMS if a[i] > 0 and b[i] > 0 and 0 <= x[i] <= 1 else 0):
            m = term // 2
            numerator = x[i] * (-(p + m) * (p + q + m) if term % 2 else m * (q - m)) / ((p + term - 1) * (p + term))
            c, d = 1 + numerator / c, 1 / (1 + numerator * d)
            change = (c * d).imag / (c * d).real / _STEP
            slope -= change
            if not abs(c * d - 1) + abs(change) * min(a[i], b[i], 1.0) > _TOLERANCE:
                result[i] = slope
                break


def gamma_fraction_slope(result: Any, a: Any, x: Any, count: int) -> None:
    """Of the lower function's series where x < a + 1, and elsewhere of the upper function's continued fraction."""
    for i in range(count):
        p, result[i] = complex(a[i], _STEP), np.nan
        if not (a[i] > 0 and 0 <= x[i] < np.inf):
            continue
        if x[i] < a[i] + 1:
            term = total = 1 + 0j
            for k in range(1, _MOST_TERMS):
                term *= x[i] / (p + k)
                total += term
                if term.real <= _TOLERANCE * total.real / k:
                    result[i] = total.imag / total.real / _STEP
                    break
            continue
        c, d = x[i] + 1 - p, 0j
        slope = 1 / c.real
        for k in range(1, _MOST_TERMS):
            numerator, denominator = k * (p - k), x[i] + 2 * k + 1 - p
            c, d = denominator + numerator / c, 1 / (denominator + numerator * d)
            change = (c * d).imag / (c * d).real / _STEP
            slope -= change
            if not abs(c * d - 1) + abs(change) > _TOLERANCE:
                result[i] = slope
                break
