"""Array functions written in the graph's few primitives."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from dubio.compiler import graph
from dubio.compiler.elementary import BERNOULLI
from dubio.compiler.graph import Node, Operand, pointwise
from dubio.compiler.least_squares import compress_squares
from dubio.compiler.row_selection import merge_equal_rows
from dubio.compiler.strides import Shape, row_major

exp, log, log1p, sqrt, square, where = (
    partial(pointwise, op) for op in ("exp", "log", "log1p", "sqrt", "square", "where")
)
less, at_most, equal = (partial(pointwise, op) for op in ("lt", "le", "eq"))
_ZETA_TERMS = 16
_BLAS_FROM, _LAPACK_FROM = 12, 24  # below this length on any side, our own loops beat a library call
_THIN_BLAS_FROM = 4  # unless both other sides are long


def maximum(a: Operand, b: Operand) -> Node:
    """NaN in either argument gives NaN."""
    return where(less(a, b), b, where(equal(b, b), a, b))


def minimum(a: Operand, b: Operand) -> Node:
    return where(less(b, a), b, where(equal(b, b), a, b))


def sign(x: Node) -> Node:
    return less(0, x) - less(x, 0)


def _decay(x: Node) -> Node:
    return exp(-pointwise("abs", x))


def softplus(x: Node) -> Node:
    return pointwise("softplus", x, _decay(x))


def sigmoid(x: Node) -> Node:
    return pointwise("sigmoid", x, _decay(x))


def log_sigmoid(x: Node) -> Node:
    return -pointwise("softplus", -x, _decay(x))


def power(x: Operand, exponent: Operand) -> Node:
    x, exponent = graph.lift(x), graph.lift(exponent)
    if (base := graph.access(exponent)[0]).op == "constant" and base.size == 1:
        x = graph.broadcast(x, np.broadcast_shapes(x.shape, exponent.shape))
        number = base.detail.item()
        if x.stepwise and number not in (0.5, 1, 2, 3):  # torch multiplies out only these
            return pointwise("pow", x, exponent)
        if number in (0.5, 1):
            return x if number == 1 else sqrt(x)
        if number in range(2, 9):
            return square(power(x, number // 2)) * (x if number % 2 else 1)
        if -number == 0.5 or -number in range(1, 9):
            return 1 / power(x, -number)
    return pointwise("pow", x, exponent)


def _reduced(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduce_sum(x: Node, axes: Sequence[int]) -> Node:
    """The sum over `axes`, which stay with length 1. Whatever does not vary along them moves outside the sum."""
    axes = [axis for axis in axes if x.shape[axis] != 1]
    shape = _reduced(x.shape, axes)
    if not axes or x.size == 0:
        return x if not axes else graph.constant(np.zeros(shape))
    if invariant := [axis for axis in axes if graph.uniform_along(x, [axis])]:
        return reduce_sum(graph.first(x, invariant), axes) * math.prod(x.shape[axis] for axis in invariant)
    base, strides, _ = graph.access(x)
    if base is not x and math.prod(shape) == 1 and base.size == x.size and strides == row_major(x.shape):
        return graph.reshape(reduce_sum(base, range(len(base.shape))), shape)
    if x.stepwise:  # a change of order could move it across a threshold
        return graph.accumulate([graph.put(x, row_major(shape))], shape)
    if x.op == "neg":
        return -reduce_sum(x.args[0], axes)
    if x.op in ("add", "sub") and any(graph.uniform_along(a, axes) or graph.known(a) is not None for a in x.args):
        return pointwise(x.op, *(reduce_sum(arg, axes) for arg in x.args))
    if x.op == "mul":
        for factor, rest in (x.args, x.args[::-1]):
            if graph.uniform_along(factor, axes):
                return graph.first(factor, axes) * reduce_sum(rest, axes)
    if math.prod(shape) == 1 and (short := compress_squares(x)) is not None:
        return graph.accumulate([graph.put(short, [0])], shape)
    x = merge_equal_rows(x, max(axes, key=x.shape.__getitem__)) or x
    return graph.accumulate([graph.put(x, row_major(shape))], shape)


def reduce_max(x: Node, axes: Sequence[int]) -> Node:
    shape = _reduced(x.shape, axes)
    return graph.accumulate([graph.put(x, row_major(shape))], shape, "max")


def logsumexp(x: Node, axes: Sequence[int]) -> Node:
    peak = reduce_max(x, axes)
    peak = pointwise("stop_gradient", where(less(pointwise("abs", peak), math.inf), peak, 0))
    return log(reduce_sum(exp(x - peak), axes)) + peak


def transpose(x: Node) -> Node:
    rank = len(x.shape)
    return graph.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def flip(x: Node, axes: Sequence[int]) -> Node:
    strides = list(row_major(x.shape))
    offset = sum((x.shape[axis] - 1) * strides[axis] for axis in axes)
    for axis in axes:
        strides[axis] *= -1
    return graph.view(x, x.shape, strides, offset)


def slices(x: Node, axis: int) -> list[Node]:
    """The slices along `axis`, which stays with length 1."""
    strides = row_major(x.shape)
    return [graph.view(x, _reduced(x.shape, [axis]), strides, at * strides[axis]) for at in range(x.shape[axis])]


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    strides = row_major(shape)
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()
    terms = [graph.put(part, strides, start * strides[axis]) for part, start in zip(parts, starts, strict=False)]
    return graph.accumulate(terms, shape)


def cumsum(x: Node, axis: int) -> Node:
    if not x.shape or x.shape[axis] <= 1:
        return x
    sizes = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return graph.procedure("cumsum", [x], x.shape, *sizes, axis)


def _is_transposed(x: Node) -> bool:
    """Whether it reads row-major matrices across, which BLAS can do without a copy."""
    return x.op == "view" and graph.access(flipped := transpose(x))[1] == row_major(flipped.shape)


def matmul(a: Node, b: Node) -> Node:
    """`[..., I, K]` times `[..., K, J]`, with equal leading axes."""
    *batch, rows, inner = a.shape
    columns = b.shape[-1]
    thinnest, middle, _ = sorted((rows, inner, columns))
    if thinnest >= _BLAS_FROM or (thinnest >= _THIN_BLAS_FROM and middle >= 4 * _BLAS_FROM):
        flags = [int(_is_transposed(x)) for x in (a, b)]
        stored = [transpose(x) if flag else x for x, flag in zip((a, b), flags, strict=True)]
        sizes = math.prod(batch), rows, inner, columns
        return graph.procedure("matmul", stored, (*batch, rows, columns), *sizes, *flags)
    products = graph.reshape(a, (*batch, rows, inner, 1)) * graph.reshape(b, (*batch, 1, inner, columns))
    return graph.reshape(reduce_sum(products, [len(batch) + 1]), (*batch, rows, columns))


def lower_triangle(x: Node) -> Node:
    return where(graph.constant(np.tri(x.shape[-1])), x, 0)


def _sized(name: str, matrix: Node) -> str:
    return f"large_{name}" if matrix.shape[-1] >= _LAPACK_FROM else name


def cholesky(a: Node) -> Node:
    """The lower factor, from the lower triangle of `a`; NaN if that is not positive definite."""
    return graph.procedure(_sized("cholesky", a), [a], a.shape, math.prod(a.shape[:-2]), a.shape[-1])


def solve_triangular(a: Node, b: Node, *, transposed: bool = False) -> Node:
    """`L^-1 b`, or `L^-T b`, where `L` is the lower triangle of `a`."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = graph.broadcast(a, batch + a.shape[-2:]), graph.broadcast(b, batch + b.shape[-2:])
    return graph.procedure(_sized("solve", a), [a, b], b.shape, math.prod(batch), *b.shape[-2:], int(transposed))


def inverted(a: Node) -> tuple[Node, Node, Node]:
    """A square matrix's inverse, the log of its determinant's size, and that determinant's sign."""
    n = a.shape[-1]
    return unpacked(graph.procedure("invert", [a], (*a.shape[:-2], n * n + 2), math.prod(a.shape[:-2]), n), n)


def unpacked(packed: Node, n: int) -> tuple[Node, Node, Node]:
    """The three results of the primitive "invert", each with two trailing axes."""
    batch, strides = packed.shape[:-1], (*row_major(packed.shape)[:-1], n, 1)
    inverse, log_det, sign = (
        graph.view(packed, (*batch, size, size), strides, start) for size, start in ((n, 0), (1, n * n), (1, n * n + 1))
    )
    return inverse, log_det, pointwise("stop_gradient", sign)


def hurwitz_zeta(s: Operand, x: Node) -> Node:
    """The sum of (x + k)^-s over k from 0: its first terms, and then the Euler-Maclaurin formula."""
    s, z = graph.lift(s), x + _ZETA_TERMS
    total = sum((power(x + k, -s) for k in range(_ZETA_TERMS)), power(z, -s) * (z / (s - 1) + 0.5))
    term = power(z, -s) * s / z
    for k, bernoulli in enumerate(BERNOULLI, 1):
        total = total + term * (bernoulli / math.factorial(2 * k))
        term = term * (s + (2 * k - 1)) * (s + 2 * k) / square(z)
    return total


def to_last(x: Node, axis: int) -> Node:
    return graph.permute(x, [other for other in range(len(x.shape)) if other != axis] + [axis])


def from_last(x: Node, axis: int) -> Node:
    last = len(x.shape) - 1
    return graph.permute(x, [*range(axis), last, *range(axis, last)])


def take_along_last(x: Node, index: Node) -> Node:
    starts = x.shape[-1] * np.arange(x.size // x.shape[-1]).reshape(*x.shape[:-1], 1)
    return graph.gather(x, index + graph.constant(starts))


def matrix_exp(a: Node) -> Node:
    return graph.procedure("matrix_exp", [a], a.shape, math.prod(a.shape[:-2]), a.shape[-1])


def eigh(a: Node) -> Node:
    """From the lower triangle of `a`: a row of the eigenvalues, above the eigenvectors in columns."""
    n = a.shape[-1]
    return graph.procedure("eigh", [a], (*a.shape[:-2], n + 1, n), math.prod(a.shape[:-2]), n)


def rows_of(x: Node, start: int, stop: int) -> Node:
    return graph.view(x, (*x.shape[:-2], stop - start, x.shape[-1]), row_major(x.shape), start * x.shape[-1])


def fft(x: Node) -> Node:
    """The discrete Fourier transform of `[..., N, 2]`, real and imaginary parts, where N is a power of two."""
    n = x.shape[-2]
    angles = -2 * math.pi * np.arange(max(n // 2, 1)) / n
    twiddles = graph.constant(np.stack([np.cos(angles), np.sin(angles)], -1))
    return graph.procedure("fft", [x, twiddles], x.shape, math.prod(x.shape[:-2]), n)
