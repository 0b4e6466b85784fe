"""The Numba kernels of the eigenvalue and singular value decompositions. LAPACK is called just as torch calls it."""

from typing import Any

import numpy as np
from numba import carray, types

from dubio.compiler.primitives.kernels import ARRAY, LETTER, SIZE, pointer_to

_MATRIX = ARRAY, SIZE  # its elements in column-major order, and the length of a column
_dsyevd = types.ExternalFunction(
    "dubio_dsyevd", types.void(LETTER, LETTER, SIZE, *_MATRIX, ARRAY, *_MATRIX, *[SIZE] * 3)
)
_dgesdd = types.ExternalFunction(
    "dubio_dgesdd", types.void(LETTER, SIZE, SIZE, *_MATRIX, ARRAY, *_MATRIX * 3, SIZE, SIZE)
)
_dgeev = types.ExternalFunction(
    "dubio_dgeev", types.void(LETTER, LETTER, SIZE, *_MATRIX, ARRAY, ARRAY, *_MATRIX * 3, SIZE)
)
_BLOCK = 128  # numbers of work space for each row, beyond the least, so that LAPACK can work in blocks
_ALL, _SOME, _NONE, _VECTORS, _LOWER = (np.uint8(ord(letter)) for letter in "ASNVL")


def eigh(result: Any, source: Any, batch: int, n: int) -> None:
    packed, matrices = carray(result, (batch, n + 1, n)), carray(source, (batch, n, n))
    a, work, counts = np.empty((n, n)), np.empty(n * (2 * n + _BLOCK)), np.empty(3 + 5 * n, np.int32)
    size, failed = pointer_to(np.int32(n)), pointer_to(np.int32(0))
    room, more = pointer_to(np.int32(len(work))), pointer_to(np.int32(len(counts)))
    job, side = pointer_to(_VECTORS), pointer_to(_LOWER)
    for item in range(batch):
        own, total, failed[0] = packed[item], 0.0, 1
        for i in range(n):
            for j in range(i + 1):
                a[j, i], total = matrices[item, i, j], total + matrices[item, i, j]
        if np.isfinite(total):
            _dsyevd(job, side, size, a.ctypes, size, own.ctypes, work.ctypes, room, counts.ctypes, more, failed)
        for i in range(n):
            for j in range(n):
                own[1 + i, j] = a[j, i]
        if failed[0]:
            packed[item] = np.nan


def svd(result: Any, source: Any, batch: int, m: int, n: int, full: int) -> None:
    """For each matrix the transpose of U, then the singular values, and then V."""
    k = min(m, n)
    left, right = (m, n) if full else (k, k)
    packed, matrices = carray(result, (batch, m * left + k + right * n)), carray(source, (batch, m, n))
    a, work, counts = np.empty((n, m)), np.empty(k * (4 * k + m + n) + _BLOCK * (m + n)), np.empty(8 * k, np.int32)
    rows, columns, kept = pointer_to(np.int32(m)), pointer_to(np.int32(n)), pointer_to(np.int32(right))
    job, room, failed = pointer_to(_ALL if full else _SOME), pointer_to(np.int32(len(work))), pointer_to(np.int32(0))
    for item in range(batch):
        own, total, failed[0] = packed[item], 0.0, 1
        for i in range(m):
            for j in range(n):
                a[j, i], total = matrices[item, i, j], total + matrices[item, i, j]
        if np.isfinite(total):
            u, s, vh, w = own.ctypes, own[m * left :].ctypes, own[m * left + k :].ctypes, work.ctypes
            _dgesdd(job, rows, columns, a.ctypes, rows, s, u, rows, vh, kept, w, room, counts.ctypes, failed)
        if failed[0]:
            packed[item] = np.nan


def eig(result: Any, source: Any, batch: int, n: int, _: int) -> None:
    """For each matrix, rows of the eigenvalues' real and imaginary parts, and then those of the eigenvectors."""
    packed, matrices = carray(result, (batch, 2 + 2 * n, n)), carray(source, (batch, n, n))
    a, vectors, work = np.empty((n, n)), np.empty((n, n)), np.empty(_BLOCK * n)
    size, room, failed = pointer_to(np.int32(n)), pointer_to(np.int32(len(work))), pointer_to(np.int32(0))
    left, right = pointer_to(_NONE), pointer_to(_VECTORS)
    for item in range(batch):
        own, total, failed[0] = packed[item], 0.0, 1
        for i in range(n):
            for j in range(n):
                a[j, i], total = matrices[item, i, j], total + matrices[item, i, j]
        if np.isfinite(total):
            real, imaginary, v = own[0].ctypes, own[1].ctypes, vectors.ctypes
            _dgeev(left, right, size, a.ctypes, size, real, imaginary, v, size, v, size, work.ctypes, room, failed)
        if failed[0]:
            packed[item] = np.nan
            continue
        for j in range(n):  # a conjugate pair shares two of LAPACK's vectors, which are its real and imaginary parts
            first, sign = j - (own[1, j] < 0), np.sign(own[1, j])
            for i in range(n):
                own[2 + i, j], own[2 + n + i, j] = vectors[first, i], sign * vectors[first + (sign != 0), i]
