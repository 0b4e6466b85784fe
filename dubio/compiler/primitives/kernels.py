"""The Numba kernels of the matrix primitives, on row-major arrays. Large matrices go to BLAS and LAPACK."""

from typing import Any

import numpy as np
from numba import carray, types
from numba.core.cgutils import alloca_once_value
from numba.extending import intrinsic

LETTER, SIZE, ARRAY = (types.CPointer(element) for element in (types.uint8, types.int32, types.float64))
_dpotrf = types.ExternalFunction("dubio_dpotrf", types.void(LETTER, SIZE, ARRAY, SIZE, SIZE))
_dtrsm = types.ExternalFunction("dubio_dtrsm", types.void(*[LETTER] * 4, SIZE, SIZE, ARRAY, ARRAY, SIZE, ARRAY, SIZE))
_TAYLOR_TERMS = 14
_UPPER, _RIGHT, _PLAIN, _TRANSPOSED = (np.uint8(ord(letter)) for letter in "URNT")


@intrinsic
def pointer_to(_: Any, value: Any) -> Any:
    """Fortran takes every argument by reference."""
    return types.CPointer(value)(value), lambda context, builder, signature, args: alloca_once_value(builder, args[0])


def cumsum(result: Any, source: Any, outer: int, length: int, inner: int, axis: int) -> None:
    sums, values = carray(result, (outer, length, inner)), carray(source, (outer, length, inner))
    for i in range(outer):
        for k in range(inner):
            running = 0.0
            for j in range(length):
                running += values[i, j, k]
                sums[i, j, k] = running


def matmul(
    result: Any, left: Any, right: Any, batch: int, rows: int, inner: int, columns: int, turn_left: int, turn_right: int
) -> None:
    """An argument that is to be turned is stored transposed."""
    products = carray(result, (batch, rows, columns))
    a = carray(left, (batch, inner, rows) if turn_left else (batch, rows, inner))
    b = carray(right, (batch, columns, inner) if turn_right else (batch, inner, columns))
    for item in range(batch):
        if turn_left and turn_right:
            np.dot(a[item].T, b[item].T, products[item])
        elif turn_left:
            np.dot(a[item].T, b[item], products[item])
        elif turn_right:
            np.dot(a[item], b[item].T, products[item])
        else:
            np.dot(a[item], b[item], products[item])


def cholesky(result: Any, source: Any, batch: int, n: int) -> None:
    factors, matrices = carray(result, (batch, n, n)), carray(source, (batch, n, n))
    for item in range(batch):
        for j in range(n):
            inverse = 0.0
            for i in range(j, n):
                rest = matrices[item, i, j]
                for k in range(j):
                    rest -= factors[item, i, k] * factors[item, j, k]
                if i == j:
                    inverse = 1 / np.sqrt(rest) if rest > 0 else np.nan
                factors[item, j, i] = 0.0
                factors[item, i, j] = rest * inverse
        if np.isnan(factors[item, n - 1, n - 1]):
            factors[item] = np.nan


def solve(result: Any, lower: Any, right: Any, batch: int, n: int, columns: int, transposed: int) -> None:
    x, factors = carray(result, (batch, n, columns)), carray(lower, (batch, n, n))
    for position in range(batch * n * columns):
        result[position] = right[position]
    for item in range(batch):
        for step in range(n):
            i = n - 1 - step if transposed else step
            inverse = 1 / factors[item, i, i]
            for column in range(columns):
                x[item, i, column] *= inverse
            for j in range(i) if transposed else range(i + 1, n):
                weight = factors[item, i, j] if transposed else factors[item, j, i]
                for column in range(columns):
                    x[item, j, column] -= weight * x[item, i, column]


def invert(result: Any, source: Any, batch: int, n: int) -> None:
    """Gauss-Jordan elimination with row pivoting. Each inverse is followed by log |determinant| and its sign."""
    packed, matrices, work = carray(result, (batch, n * n + 2)), carray(source, (batch, n, n)), np.empty((n, 2 * n))
    for item in range(batch):
        log_det, sign = 0.0, 1.0
        for i in range(n):
            for j in range(n):
                work[i, j], work[i, n + j] = matrices[item, i, j], i == j
        for k in range(n):
            best = k
            for i in range(k + 1, n):
                best = i if abs(work[i, k]) > abs(work[best, k]) else best
            pivot = work[best, k]
            log_det, sign = log_det + np.log(abs(pivot)), sign * np.sign(pivot) * (1 if best == k else -1)
            for j in range(2 * n):
                work[best, j], work[k, j] = work[k, j], work[best, j] / pivot
            for i in range(n):
                weight = work[i, k] if i != k else 0.0
                for j in range(2 * n):
                    work[i, j] -= weight * work[k, j]
        for position in range(n * n):
            packed[item, position] = work[position // n, n + position % n]
        packed[item, -2], packed[item, -1] = log_det, sign


def argsort(result: Any, source: Any, batch: int, n: int) -> None:
    order, values = carray(result, (batch, n)), carray(source, (batch, n))
    for item in range(batch):
        for position, origin in enumerate(np.argsort(values[item], kind="mergesort")):
            order[item, position] = origin


def matrix_exp(result: Any, source: Any, batch: int, n: int) -> None:
    """Scaling and squaring (Moler and Van Loan, 2003), with a Taylor series at a norm of at most 1/2."""
    powers, matrices, work = carray(result, (batch, n, n)), carray(source, (batch, n, n)), np.empty((n, n))
    for item in range(batch):
        a, total, norm = matrices[item], powers[item], 0.0
        for i in range(n):
            row = 0.0
            for j in range(n):
                row, total[i, j] = row + abs(a[i, j]), i == j
            norm = max(norm, row)
        squarings = int(np.ceil(np.log2(2 * norm))) if 0.5 < norm < np.inf else 0
        for step in range(_TAYLOR_TERMS, -squarings, -1):  # Horner's rule, and from step 0 the squarings
            left, weight = (a, 0.5**squarings / step) if step > 0 else (total, 1.0)
            for i in range(n):
                for j in range(n):
                    work[i, j] = step > 0 and i == j
                for k in range(n):
                    for j in range(n):
                        work[i, j] += weight * left[i, k] * total[k, j]
            for i in range(n):
                for j in range(n):
                    total[i, j] = work[i, j]


def fft(result: Any, source: Any, factors: Any, batch: int, n: int) -> None:
    """Cooley and Tukey's radix-2 transform, decimated in time."""
    spectra, signals = (
        carray(result, (batch, 2 * n)).view(np.complex128),
        carray(source, (batch, 2 * n)).view(np.complex128),
    )
    twiddles = carray(factors, 2 * max(n // 2, 1)).view(np.complex128)
    for item in range(batch):
        x, reversed_bits = spectra[item], 0
        for i in range(n):
            x[reversed_bits], bit = signals[item, i], n >> 1
            while reversed_bits & bit:
                reversed_bits, bit = reversed_bits ^ bit, bit >> 1
            reversed_bits |= bit
        half = 1
        while half < n:
            for start in range(0, n, 2 * half):
                for k in range(start, start + half):
                    turned = twiddles[(k - start) * (n // (2 * half))] * x[k + half]
                    x[k], x[k + half] = x[k] + turned, x[k] - turned
            half *= 2


# LAPACK sees the transposes of our arrays, so our lower triangle is its upper one, and our left side its right.
def large_cholesky(result: Any, source: Any, batch: int, n: int) -> None:
    factors, matrices = carray(result, (batch, n, n)), carray(source, (batch, n, n))
    for item in range(batch):
        for i in range(n):
            for j in range(n):
                factors[item, i, j] = matrices[item, i, j] if j <= i else 0.0
        size, failed = pointer_to(np.int32(n)), pointer_to(np.int32(0))
        _dpotrf(pointer_to(_UPPER), size, factors[item].ctypes, size, failed)
        if failed[0]:
            factors[item] = np.nan


def large_solve(result: Any, lower: Any, right: Any, batch: int, n: int, columns: int, transposed: int) -> None:
    x, factors = carray(result, (batch, n, columns)), carray(lower, (batch, n, n))
    for position in range(batch * n * columns):
        result[position] = right[position]
    side, upper, plain = pointer_to(_RIGHT), pointer_to(_UPPER), pointer_to(_PLAIN)
    transpose, one = pointer_to(_TRANSPOSED if transposed else _PLAIN), pointer_to(1.0)
    width, height = pointer_to(np.int32(columns)), pointer_to(np.int32(n))
    for item in range(batch):
        _dtrsm(side, upper, transpose, plain, width, height, one, factors[item].ctypes, height, x[item].ctypes, width)
