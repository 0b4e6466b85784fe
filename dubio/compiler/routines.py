"""The operations that do not fit a fused loop. Compiled functions call them by name, on row-major arrays.

Each takes pointers to its result and to two arguments, then four sizes. Large matrices go to BLAS and LAPACK.
"""

from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import carray, types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import signature
from numba.extending import get_cython_function_address

from dubio.compiler.native import CheckedCache

_LIBRARY_FROM = 32
_SIGNATURE = signature(types.void, *[types.CPointer(types.float64)] * 3, *[types.int64] * 4)
_dpotrf = types.ExternalFunction("dubio_dpotrf", types.void(*[types.uintp] * 5))
_dtrsm = types.ExternalFunction("dubio_dtrsm", types.void(*[types.uintp] * 11))
_UPPER, _RIGHT, _PLAIN, _TRANSPOSED = (ord(letter) for letter in "URNT")


def cumsum(result: Any, source: Any, _: Any, outer: int, length: int, inner: int, axis: int) -> None:
    sums, values = carray(result, (outer, length, inner)), carray(source, (outer, length, inner))
    for i in range(outer):
        for k in range(inner):
            running = 0.0
            for j in range(length):
                running += values[i, j, k]
                sums[i, j, k] = running


def matmul(result: Any, left: Any, right: Any, batch: int, rows: int, inner: int, columns: int) -> None:
    products = carray(result, (batch, rows, columns))
    a, b = carray(left, (batch, rows, inner)), carray(right, (batch, inner, columns))
    for item in range(batch):
        np.dot(a[item], b[item], products[item])


def cholesky(result: Any, source: Any, _: Any, batch: int, n: int, unused: int, unused_too: int) -> None:
    factors, matrices = carray(result, (batch, n, n)), carray(source, (batch, n, n))
    for item in range(batch):
        factor, failed = factors[item], False
        for i in range(n):
            for j in range(n):
                factor[i, j] = matrices[item, i, j] if j <= i else 0.0
        if n >= _LIBRARY_FROM:
            # LAPACK sees the transpose, so our lower triangle is its upper one.
            letter, numbers = np.full(1, _UPPER, np.uint8), np.full(2, n, np.int32)
            _dpotrf(letter.ctypes.data, numbers.ctypes.data, factor.ctypes.data, numbers.ctypes.data,
                    numbers[1:].ctypes.data)  # fmt: skip
            failed = numbers[1] != 0 or letter[0] != _UPPER
        else:
            for j in range(n):
                inverse = 0.0
                for i in range(j, n):
                    rest = factor[i, j]
                    for k in range(j):
                        rest -= factor[i, k] * factor[j, k]
                    if i == j:
                        failed = failed or not rest > 0
                        inverse = 1 / np.sqrt(rest)
                    factor[i, j] = rest * inverse
        if failed:
            factor[:] = np.nan


def solve(result: Any, lower: Any, right: Any, batch: int, n: int, columns: int, transposed: int) -> None:
    solutions, factors = carray(result, (batch, n, columns)), carray(lower, (batch, n, n))
    for position in range(batch * n * columns):
        result[position] = right[position]
    for item in range(batch):
        x, factor = solutions[item], factors[item]
        if n >= _LIBRARY_FROM:
            letters = np.array((_RIGHT, _UPPER, _TRANSPOSED if transposed else _PLAIN, _PLAIN), np.uint8)
            sizes, one = np.array((columns, n), np.int32), np.ones(1)
            at, width, height = letters.ctypes.data, sizes.ctypes.data, sizes[1:].ctypes.data
            _dtrsm(at, letters[1:].ctypes.data, letters[2:].ctypes.data, letters[3:].ctypes.data, width, height,
                   one.ctypes.data, factor.ctypes.data, height, x.ctypes.data, width)  # fmt: skip
            # Numba frees an array after its last use, and a bare address does not count as one.
            one[0] = letters[0] + sizes[0]
            continue
        for step in range(n):
            i = n - 1 - step if transposed else step
            inverse = 1 / factor[i, i]
            for column in range(columns):
                x[i, column] *= inverse
            for j in range(i) if transposed else range(i + 1, n):
                weight = factor[i, j] if transposed else factor[j, i]
                for column in range(columns):
                    x[j, column] -= weight * x[i, column]


@cache
def link(name: str) -> CFunc:
    """Make the routine available to compiled functions as `dubio_NAME`."""
    if name in ("cholesky", "solve"):
        llvm.add_symbol("dubio_dpotrf", get_cython_function_address("scipy.linalg.cython_lapack", "dpotrf"))
        llvm.add_symbol("dubio_dtrsm", get_cython_function_address("scipy.linalg.cython_blas", "dtrsm"))
    function = {"cumsum": cumsum, "matmul": matmul, "cholesky": cholesky, "solve": solve}[name]
    routine = CFunc(function, (_SIGNATURE.args, _SIGNATURE.return_type), {}, {"error_model": "numpy"})
    routine._cache = CheckedCache(function)
    routine.compile()
    llvm.add_symbol(f"dubio_{name}", routine.address)
    return routine
