"""The primitives that are routines, with the derivatives of Giles (2008) and, for Cholesky, Murray (2016)."""

import numpy as np

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.gradient import by_argument
from dubio.compiler.graph import Node
from dubio.compiler.primitives import kernels, spectral
from dubio.compiler.primitives.routine import define_routine
from dubio.compiler.strides import row_major


def _cumsum_vjp(g: Node, y: Node, x: Node) -> Node:
    axis = y.detail[-1]
    return f.flip(f.cumsum(f.flip(g, [axis]), axis), [axis])


def _left_factor_vjp(g: Node, y: Node, a: Node, b: Node) -> Node:
    right = f.transpose(b) if y.detail[-1] else b
    return f.matmul(right, f.transpose(g)) if y.detail[-2] else f.matmul(g, f.transpose(right))


def _right_factor_vjp(g: Node, y: Node, a: Node, b: Node) -> Node:
    left = f.transpose(a) if y.detail[-2] else a
    return f.matmul(f.transpose(g), left) if y.detail[-1] else f.matmul(f.transpose(left), g)


def _invert_vjp(g: Node, y: Node, a: Node) -> Node:
    inverse = f.transpose(f.unpacked(y, a.shape[-1])[0])
    inverse_bar, log_det_bar, _ = f.unpacked(g, a.shape[-1])
    return inverse * log_det_bar - f.matmul(inverse, f.matmul(inverse_bar, inverse))


def _right_side_vjp(g: Node, y: Node, a: Node, b: Node) -> Node:
    return f.solve_triangular(a, g, transposed=not y.detail[-1])


def _triangle_vjp(g: Node, y: Node, a: Node, b: Node) -> Node:
    b_bar = _right_side_vjp(g, y, a, b)
    left, right = (y, b_bar) if y.detail[-1] else (b_bar, y)
    return -f.lower_triangle(f.matmul(left, f.transpose(right)))


def _cholesky_vjp(g: Node, factor: Node, a: Node) -> Node:
    """L^-T P L^-1, symmetrised, with P the lower triangle of L^T g and its diagonal halved."""
    size = factor.shape[-1]
    inner = f.matmul(f.transpose(factor), f.lower_triangle(g)) * graph.constant(np.tri(size) - np.eye(size) / 2)
    half = f.solve_triangular(factor, inner, transposed=True)
    full = f.solve_triangular(factor, f.transpose(half), transposed=True)
    return (full + f.transpose(full)) * 0.5


def _matrix_exp_vjp(g: Node, y: Node, a: Node) -> Node:
    """The upper right block of exp([[A^T, G], [0, A^T]]) (Mathias, 1996). It is linear in G, which is scaled to 1."""
    n, rank, transposed = a.shape[-1], len(a.shape), f.transpose(a)
    size = f.reduce_sum(graph.pointwise("abs", g), [rank - 2, rank - 1]) + 1e-300
    upper, lower = (f.concatenate(row, rank - 1) for row in ([transposed, g / size], [transposed * 0, transposed]))
    block = f.matrix_exp(f.concatenate([upper, lower], rank - 2))
    return graph.view(block, a.shape, row_major(block.shape), n) * size


def _eigh_vjp(g: Node, y: Node, a: Node) -> Node:
    n = a.shape[-1]
    values, vectors, values_bar, vectors_bar = (f.rows_of(x, *rows) for x in (y, g) for rows in ((0, 1), (1, n + 1)))
    turns = f.matmul(f.transpose(vectors), vectors_bar)
    turns = (turns - f.transpose(turns)) * 0.5
    # Equal eigenvalues do no harm where the result does not depend on their vectors.
    inner = (
        f.where(f.equal(turns, 0), 0, turns / (values - f.transpose(values))) + graph.constant(np.eye(n)) * values_bar
    )
    return f.matmul(vectors, f.matmul(inner, f.transpose(vectors)))


def _fft_vjp(g: Node, y: Node, x: Node, twiddles: Node) -> Node:
    conjugate = graph.constant([1.0, -1.0])
    return f.fft(g * conjugate) * conjugate


define_routine(kernels.argsort, None, stepwise=True)
define_routine(kernels.matrix_exp, by_argument(_matrix_exp_vjp))
define_routine(spectral.eigh, by_argument(_eigh_vjp), ("torch.dsyevd",))
# Their decompositions supply the derivatives of these two.
define_routine(spectral.svd, by_argument(None), ("torch.dgesdd",))
define_routine(spectral.eig, by_argument(None), ("torch.dgeev",))
define_routine(kernels.fft, by_argument(_fft_vjp, None))
define_routine(kernels.cumsum, by_argument(_cumsum_vjp))
define_routine(kernels.matmul, by_argument(_left_factor_vjp, _right_factor_vjp))
define_routine(kernels.invert, by_argument(_invert_vjp))
define_routine(kernels.solve, by_argument(_triangle_vjp, _right_side_vjp))
define_routine(kernels.large_solve, by_argument(_triangle_vjp, _right_side_vjp), ("blas.dtrsm",))
define_routine(kernels.cholesky, by_argument(_cholesky_vjp))
define_routine(kernels.large_cholesky, by_argument(_cholesky_vjp), ("lapack.dpotrf",))
