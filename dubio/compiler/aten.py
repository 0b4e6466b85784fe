"""Each ATen operation in the graph's terms. A rule takes ATen's arguments, with nodes in place of tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from dubio.compiler import functions as f
from dubio.compiler import graph
from dubio.compiler.graph import Node, Operand, Unsupported, lift, pointwise

Axes = int | Sequence[int] | None
_MAX_SORT = 256


def _axes(x: Node, dim: Axes) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [axis % len(x.shape) for axis in dims] if x.shape else []


def _truth(x: Operand) -> Node:
    return 1 - f.equal(x, 0)


def _truncate(x: Node) -> Node:
    return f.sign(x) * pointwise("floor", pointwise("abs", x))


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise Unsupported("it rounds a quotient of parameters")
    return lift(a) / b


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return f.where(f.less(threshold, x * beta), x, f.softplus(x * beta) / beta)


def _times_log(x: Operand, logarithm: Node) -> Node:
    weights = graph.known(lift(x))
    if weights is not None and weights.all():
        return logarithm * x
    return f.where(f.equal(x, 0) * f.equal(logarithm, logarithm), 0, logarithm * x)


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return f.log(x / (1 - x))


def _logaddexp(a: Node, b: Node) -> Node:
    high = f.maximum(a, b)
    return f.where(f.less(pointwise("abs", high), math.inf), high + f.softplus(f.minimum(a, b) - high), high)


def _binary_cross_entropy(
    logits: Node, target: Node, weight: Node | None = None, pos_weight: Node | None = None, reduction: int = 1
) -> Node:
    boost = 1 if pos_weight is None else (pos_weight - 1) * target + 1
    loss = ((1 - target) * logits - f.log_sigmoid(logits) * boost) * (weight or 1)
    return (loss, _mean(loss), _sum(loss))[reduction]


def _sum(x: Node, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return f.reduce_sum(x, _axes(x, dim))


def _mean(x: Node, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Node:
    return _sum(x, dim) / math.prod(x.shape[axis] for axis in _axes(x, dim))


def _variance(x: Node, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Node:
    count = math.prod(x.shape[axis] for axis in _axes(x, dim))
    return _sum(f.square(x - _mean(x, dim)), dim) / (count - (1 if correction is None else correction))


def _norm(x: Node, ord: float = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None) -> Node:
    if not 1 <= ord < math.inf:
        raise Unsupported(f"it takes a norm of order {ord}")
    powers = _sum(f.power(x if ord == 2 else pointwise("abs", x), ord), dim)
    # torch takes the gradient at a zero vector to be zero, as on the diagonal of a matrix of distances.
    return f.where(f.equal(powers, 0), 0, f.power(f.where(f.equal(powers, 0), 1, powers), 1 / ord))


def _distances(a: Node, b: Node, p: float = 2, compute_mode: Any = None) -> Node:
    a, b = graph.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), graph.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return _norm(a - b, p, -1)


def _amax(x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return f.reduce_max(x, _axes(x, dim))


def _log_softmax(x: Node, dim: int, half_to_float: bool = False) -> Node:
    return x - f.logsumexp(x, _axes(x, dim))


def _product(x: Node, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Node:
    x = graph.reshape(x, (x.size,)) if dim is None or not x.shape else x
    return reduce(Node.__mul__, f.slices(x, (dim or 0) % len(x.shape)))


def _cumprod(x: Node, dim: int, dtype: Any = None) -> Node:
    axis = dim % max(len(x.shape), 1)
    return f.concatenate(list(accumulate(f.slices(x, axis), Node.__mul__)), axis) if x.size > 1 else x


def _times_vector(a: Node, b: Node) -> Node:
    return f.reduce_sum(a * b, [len(a.shape) - 1])


def _add_product(product: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    def rule(bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
        result = graph.reshape(product(a, b), a.shape[:-1] + b.shape[len(a.shape) - 1 :]) * alpha
        return result + bias * beta if beta else result

    return rule


def _cholesky(a: Node, upper: bool = False, check_errors: bool = False) -> tuple[Node, Node]:
    factor = f.cholesky(f.transpose(a) if upper else a)
    return f.transpose(factor) if upper else factor, 1 - f.equal(_sum(factor, [-1, -2]) * 0, 0)


def _solve_triangular(a: Node, b: Node, upper: bool, left: bool = True, unitriangular: bool = False) -> Node:
    if not left:
        return f.transpose(_solve_triangular(f.transpose(a), f.transpose(b), not upper, True, unitriangular))
    a = f.where(graph.constant(np.eye(a.shape[-1])), 1, a) if unitriangular else a
    return f.solve_triangular(f.transpose(a) if upper else a, b, transposed=upper)


def _cholesky_solve(b: Node, factor: Node, upper: bool = False) -> Node:
    factor = f.transpose(factor) if upper else factor
    return f.solve_triangular(factor, f.solve_triangular(factor, b), transposed=True)


def _solve(a: Node, b: Node, left: bool = True, check_errors: bool = False) -> tuple[Node | None, ...]:
    inverse = f.inverted(a)[0]
    if len(b.shape) == 1 or b.shape == a.shape[:-1]:
        b = graph.reshape(b, (*b.shape, 1))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    inverse, b = (graph.broadcast(x, batch + x.shape[-2:]) for x in (inverse, b))
    return f.matmul(inverse, b) if left else f.matmul(b, inverse), None, None, None


def _sort(x: Node, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Node, None]:
    """Each value goes to its rank, which is a count of the values before it."""
    axis = dim % max(len(x.shape), 1)
    outer, length = math.prod(x.shape[:axis]), x.shape[axis] if x.shape else 1
    if length > _MAX_SORT:
        raise Unsupported(f"it sorts more than {_MAX_SORT} values")
    inner, keys = x.size // (outer * length), -x if descending else x
    mine, others = graph.reshape(keys, (outer, length, 1, inner)), graph.reshape(keys, (outer, 1, length, inner))
    earlier = graph.constant(np.tri(length, k=-1)[..., None])
    ranks = f.reduce_sum(f.less(others, mine) + f.equal(others, mine) * earlier, [2])
    places = ranks * inner + graph.constant(np.arange(x.size).reshape(outer, length, 1, inner)[:, :1])
    return graph.accumulate([graph.put_at(graph.reshape(x, places.shape), places)], x.shape), None


def _log_normal_cdf(x: Node) -> Node:
    """Below -30 erfc nears underflow, and the asymptotic series is exact to rounding."""
    usual, far = f.maximum(x, -30), f.minimum(x, -30)
    series = reduce(lambda tail, odd: 1 - tail * odd / f.square(far), (11, 9, 7, 5, 3, 1), lift(1))
    asymptotic = f.log(series / -far) - f.square(far) * 0.5 - 0.5 * math.log(2 * math.pi)
    return f.where(f.less(x, -30), asymptotic, f.log(pointwise("erfc", usual * -math.sqrt(0.5)) * 0.5))


def cast(x: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if target == torch.bool and source != torch.bool:
        return _truth(x)
    return _truncate(x) if source.is_floating_point and not target.is_floating_point else x


# A result need only have the right elements in row-major order: the tracer gives it torch's shape.
# None stands for an output that cannot be computed, which matters only if the function uses it.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in graph.POINTWISE.keys() - {"copy"}},
    "add": lambda a, b, alpha=1: lift(a) + lift(b) * alpha,
    "sub": lambda a, b, alpha=1: lift(a) - lift(b) * alpha,
    "rsub": lambda a, b, alpha=1: lift(b) - lift(a) * alpha,
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "pow": f.power,
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "exp2": lambda x: f.exp(x * math.log(2)),
    "log2": lambda x: f.log(x) / math.log(2),
    "log10": lambda x: f.log(x) / math.log(10),
    "tan": lambda x: pointwise("sin", x) / pointwise("cos", x),
    "sinh": lambda x: (pointwise("expm1", x) - pointwise("expm1", -x)) * 0.5,
    "cosh": lambda x: (f.exp(x) + f.exp(-x)) * 0.5,
    "tanh": lambda x: f.sigmoid(x * 2) * 2 - 1,
    "atanh": lambda x: (f.log1p(x) - f.log1p(-x)) * 0.5,
    "sigmoid": f.sigmoid,
    "silu": lambda x: x * f.sigmoid(x),
    "relu": lambda x: f.where(f.at_most(x, 0), 0, x),
    "leaky_relu": lambda x, slope=0.01: f.where(f.at_most(x, 0), x * slope, x),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (f.log_sigmoid(x), None),
    "logit": _logit,
    "logaddexp": _logaddexp,
    "xlogy": lambda x, y: _times_log(x, f.log(y)),
    "special_xlog1py": lambda x, y: _times_log(x, f.log1p(y)),
    "binary_cross_entropy_with_logits": _binary_cross_entropy,
    "sign": f.sign,
    "sgn": f.sign,
    "ceil": lambda x: -pointwise("floor", -x),
    "trunc": _truncate,
    "maximum": f.maximum,
    "minimum": f.minimum,
    "clamp": _clamp,
    "clamp_min": f.maximum,
    "clamp_max": f.minimum,
    "masked_fill": lambda x, mask, value: f.where(mask, value, x),
    "gt": lambda a, b: f.less(b, a),
    "ge": lambda a, b: f.at_most(b, a),
    "ne": lambda a, b: 1 - f.equal(a, b),
    "isnan": lambda x: 1 - f.equal(x, x),
    "isinf": lambda x: f.equal(pointwise("abs", x), math.inf),
    "logical_not": lambda x: f.equal(x, 0),
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: _truth(_truth(a) + _truth(b)),
    "clone": lambda x, **_: x,
    "_to_copy": lambda x, **_: x,
    "lift_fresh_copy": lambda x: x,
    "copy": lambda x, source, non_blocking=False: graph.broadcast(source, x.shape),
    "fill": lambda x, value: graph.broadcast(lift(value), x.shape),
    "zero": lambda x: graph.broadcast(lift(0), x.shape),
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **kwargs: f.sqrt(_variance(*args, **kwargs)),
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "amax": _amax,
    "amin": lambda x, *args, **kwargs: -_amax(-x, *args, **kwargs),
    "max": lambda x, *args, **kwargs: (_amax(x, *args, **kwargs), None),
    "min": lambda x, *args, **kwargs: (-_amax(-x, *args, **kwargs), None),
    "any": lambda x, *args, **kwargs: _truth(_sum(_truth(x), *args, **kwargs)),
    "all": lambda x, *args, **kwargs: f.equal(_sum(f.equal(x, 0), *args, **kwargs), 0),
    "logsumexp": lambda x, dim, keepdim=False: f.logsumexp(x, _axes(x, dim)),
    "_log_softmax": _log_softmax,
    "_softmax": lambda *args: f.exp(_log_softmax(*args)),
    "prod": _product,
    "cumprod": _cumprod,
    "cumsum": lambda x, dim, dtype=None: f.cumsum(x, dim % max(len(x.shape), 1)),
    "dot": _times_vector,
    "mv": _times_vector,
    "mm": f.matmul,
    "bmm": f.matmul,
    "addmv": _add_product(_times_vector),
    "addmm": _add_product(f.matmul),
    "baddbmm": _add_product(f.matmul),
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper)[0],
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "linalg_inv_ex": lambda a, check_errors=False: (f.inverted(a)[0], None),
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda a: (f.inverted(a)[2], f.inverted(a)[1], None, None),
    "_linalg_det": lambda a: (f.inverted(a)[2] * f.exp(f.inverted(a)[1]), None, None),
    "trace": lambda x: _sum(graph.view(x, (min(x.shape),), [x.shape[1] + 1])),
    "sort": _sort,
    "remainder": lambda a, b: a - pointwise("floor", lift(a) / b) * b,
    "special_log_ndtr": _log_normal_cdf,
}

# On truth values these are the logical operations; on integers they are not supported.
BITWISE = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_not": "logical_not"}
