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
from dubio.compiler.graph import Node, Operand, lift, pointwise
from dubio.compiler.loops import Carry, Iterations
from dubio.compiler.primitives.markov import path_sum
from dubio.compiler.strides import row_major

Axes = int | Sequence[int] | None
_UNROLLED = 16  # the longest cumulative operation that is written out
_SAME_NAME: tuple[str, ...] = ("mul", "neg", "lt", "le", "eq", "where", "abs", "floor", "reciprocal", "sqrt")
_SAME_NAME += ("exp", "expm1", "log", "log1p")
_SAME_NAME += ("sin", "cos", "atan", "erf", "erfc", "lgamma", "digamma")
_SAME_NAME += ("asin", "acos", "asinh", "acosh", "atan2", "fmod", "erfinv")


def _axes(x: Node, dim: Axes) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return [axis % len(x.shape) for axis in dims] if x.shape else []


def _truth(x: Operand) -> Node:
    return 1 - f.equal(x, 0)


def _truncate(x: Node) -> Node:
    return f.sign(x) * pointwise("floor", pointwise("abs", x))


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":  # as torch and Python do, so that 1 // 0.1 is 9
        return pointwise("round", (a - _remainder(a, b)) / b)
    return _truncate(pointwise("div", a, b)) if rounding_mode else lift(a) / b


def _remainder(a: Operand, b: Operand) -> Node:
    rest = pointwise("fmod", a, b)
    return f.where(f.less(f.sign(rest) * b, 0), rest + b, rest)


def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else f.maximum(x, min)
    return x if max is None else f.minimum(x, max)


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return f.where(f.less(threshold, x * beta), x, f.softplus(x * beta) / beta)


def _times_log(x: Operand, logarithm: Node) -> Node:
    weights = graph.known(lift(x))
    if weights is not None and weights.all():
        return logarithm * x
    return f.where(f.equal(x, 0) * f.equal(pointwise("abs", logarithm), math.inf), 0, logarithm * x)


def _logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return f.log(x / (1 - x))


def _logaddexp(a: Node, b: Node) -> Node:
    high, low = f.maximum(a, b), f.minimum(b, a)  # at a tie these choose different arguments, as the gradient needs
    return high + f.softplus(f.where(f.less(pointwise("abs", high), math.inf), low - high, -math.inf))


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
    if ord == 0:
        return _sum(_truth(x), dim)
    if math.isinf(ord):
        return _amax(pointwise("abs", x) * np.sign(ord), dim) * np.sign(ord)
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


def _cumulative(combine: Callable[[Node, Node], Node], empty: float, x: Node, dim: int, dtype: Any = None) -> Node:
    if x.size <= 1:
        return x
    if x.shape[axis := dim % len(x.shape)] <= _UNROLLED:
        return f.concatenate(list(accumulate(f.slices(x, axis), combine)), axis)
    items = f.from_last(f.to_last(x, axis), 0)
    item, total = (graph.variable(items.shape[1:], stepwise=x.stepwise) for _ in range(2))
    loop, following = Iterations(x.shape[axis], {item: items}), combine(total, item)
    loop.recur([Carry(total, graph.constant(np.full(total.shape, empty)), following)])
    return f.from_last(f.to_last(loop.stacked(following), 0), axis)


def _product(x: Node, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Node:
    x = graph.reshape(x, (x.size,)) if dim is None or not x.shape else x
    axis = (dim or 0) % len(x.shape)
    if x.shape[axis] <= _UNROLLED:
        return reduce(Node.__mul__, f.slices(x, axis))
    return graph.first(f.flip(_cumulative(Node.__mul__, 1, x, axis), [axis]), [axis])


def _argmax(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    """The first position of the maximum."""
    x = f.to_last(x, dim % len(x.shape)) if dim is not None and x.shape else graph.reshape(x, (x.size,))
    earlier = graph.constant(-np.arange(x.shape[-1]))
    return -_amax(f.where(f.equal(x, _amax(x, -1)), earlier, 1 - x.shape[-1]), -1)


def _running_maximum(x: Node, dim: int) -> tuple[Node, Node]:
    """With the last position at which it was reached."""
    peaks, axis = _cumulative(f.maximum, -math.inf, x, dim), dim % max(len(x.shape), 1)
    places = graph.constant(np.indices(x.shape or (1,), sparse=True)[axis])
    return peaks, _cumulative(f.maximum, 0, f.equal(x, peaks) * places, dim)


def _search(edges: Node, x: Operand, right: bool = False, side: str | None = None, **_: Any) -> Node:
    """It counts the edges below, which needs no `sorter`."""
    below = f.at_most if right or side == "right" else f.less
    edges = graph.reshape(edges, (*edges.shape[:-1], 1, edges.shape[-1]))
    return _sum(below(edges, graph.reshape(lift(x), (*lift(x).shape, 1))), -1)


def _eigh(a: Node, UPLO: str = "L", compute_v: bool = True) -> tuple[Node, Node]:
    packed = f.eigh(f.transpose(a) if UPLO.upper() == "U" else a)
    return f.rows_of(packed, 0, 1), f.rows_of(packed, 1, a.shape[-1] + 1)


def _scaled_by_exp(name: str, sign: int) -> Callable[[Node], Node]:
    return lambda x: pointwise(name, x) * f.exp(pointwise("abs", x) * sign)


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


def _sort(
    x: Node, dim: int = -1, descending: bool = False, stable: bool = False, most: int | None = None
) -> tuple[Node, Node]:
    axis = dim % max(len(x.shape), 1)
    rows = f.to_last(x if x.shape else graph.reshape(x, (1,)), axis)
    order = graph.procedure(
        "argsort", [-rows if descending else rows], rows.shape, math.prod(rows.shape[:-1]), rows.shape[-1]
    )
    order = graph.view(order, (*rows.shape[:-1], most or rows.shape[-1]), row_major(rows.shape))
    return f.from_last(f.take_along_last(rows, order), axis), f.from_last(order, axis)


def _log_normal_cdf(x: Node) -> Node:
    """Below -30 erfc nears underflow, and the asymptotic series is exact to rounding."""
    usual, far = f.maximum(x, -30), f.minimum(x, -30)
    series = reduce(lambda tail, odd: 1 - tail * odd / f.square(far), (11, 9, 7, 5, 3, 1), lift(1))
    asymptotic = f.log(series / -far) - f.square(far) * 0.5 - 0.5 * math.log(2 * math.pi)
    return f.where(f.less(x, -30), asymptotic, f.log(pointwise("erfc", usual * -math.sqrt(0.5)) * 0.5))


def _draw(name: str, counters: Node, *parameters: Node) -> Node:
    return graph.procedure(name, [counters, *parameters], counters.shape, counters.size)


def _sine_of_half_turns(x: Node) -> Node:
    """sin(pi x) for |x| up to 1/2. Unlike the C library's, its Taylor polynomial vectorises."""
    terms = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in reversed(range(10))]
    return reduce(lambda total, term: total * f.square(x) + term, terms[1:], lift(terms[0])) * x


def cast(x: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if target == torch.bool and source != torch.bool:
        return _truth(x)
    return _truncate(x) if source.is_floating_point and not target.is_floating_point else x


# A result need only have the right elements in row-major order: the tracer gives it torch's shape.
# None stands for an output that cannot be computed, which matters only if the function uses it.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(pointwise, name) for name in _SAME_NAME},
    "add": lambda a, b, alpha=1: lift(a) + lift(b) * alpha,
    "sub": lambda a, b, alpha=1: lift(a) - lift(b) * alpha,
    "rsub": lambda a, b, alpha=1: lift(b) - lift(a) * alpha,
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
    "pow": f.power,
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "exp2": lambda x: f.exp(x * math.log(2)),
    "log2": lambda x: pointwise("log2", x) if x.stepwise else f.log(x) / math.log(2),
    "log10": lambda x: pointwise("log10", x) if x.stepwise else f.log(x) / math.log(10),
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
    "argmax": _argmax,
    "argmin": lambda x, *args, **kwargs: _argmax(-x, *args, **kwargs),
    "max": lambda x, *args, **kwargs: (_amax(x, *args, **kwargs), _argmax(x, *args, **kwargs)),
    "min": lambda x, *args, **kwargs: (-_amax(-x, *args, **kwargs), _argmax(-x, *args, **kwargs)),
    "any": lambda x, *args, **kwargs: _truth(_sum(_truth(x), *args, **kwargs)),
    "all": lambda x, *args, **kwargs: f.equal(_sum(f.equal(x, 0), *args, **kwargs), 0),
    "logsumexp": lambda x, dim, keepdim=False: f.logsumexp(x, _axes(x, dim)),
    "_log_softmax": _log_softmax,
    "_softmax": lambda *args: f.exp(_log_softmax(*args)),
    "prod": _product,
    "cumprod": partial(_cumulative, Node.__mul__, 1),
    "logcumsumexp": partial(_cumulative, _logaddexp, -math.inf),
    "cummax": _running_maximum,
    "cummin": lambda x, dim: (-(found := _running_maximum(-x, dim))[0], found[1]),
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
    "cholesky_inverse": lambda a, upper=False: _cholesky_solve(graph.constant(np.eye(a.shape[-1])), a, upper),
    "linalg_inv_ex": lambda a, check_errors=False: (f.inverted(a)[0], None),
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda a: (f.inverted(a)[2], f.inverted(a)[1], None, None),
    "_linalg_det": lambda a: (f.inverted(a)[2] * f.exp(f.inverted(a)[1]), None, None),
    "trace": lambda x: _sum(graph.view(x, (min(x.shape),), [x.shape[1] + 1])),
    "sort": _sort,
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: _sort(x, dim, largest, most=k),
    "searchsorted": _search,
    "bucketize": lambda x, edges, **kwargs: _search(edges, x, **kwargs),
    "linalg_matrix_exp": f.matrix_exp,
    "_linalg_eigh": _eigh,
    "remainder": _remainder,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "round": lambda x, decimals=0: pointwise("div", pointwise("round", x * 10.0**decimals), 10.0**decimals),
    "hypot": lambda a, b: f.sqrt(a * a + b * b),
    "logical_xor": lambda a, b: 1 - f.equal(_truth(a), _truth(b)),
    **{f"dubio.{name}": partial(pointwise, name) for name in ("betainc", "uniform", "stop_gradient")},
    **{f"dubio.draw_{name}": partial(_draw, f"draw_{name}") for name in ("gamma", "poisson", "binomial")},
    "dubio.path_sum": path_sum,
    "dubio.sine": _sine_of_half_turns,
    "igamma": partial(pointwise, "gammainc"),
    "igammac": partial(pointwise, "gammaincc"),
    "polygamma": lambda n, x: (
        f.hurwitz_zeta(n + 1, x) * (-((-1) ** n) * math.factorial(n)) if n else pointwise("digamma", x)
    ),
    "special_zeta": lambda s, x: f.where(f.less(s, 1), math.nan, f.hurwitz_zeta(s, lift(x))),
    **{f"special_{name}": partial(pointwise, name) for name in ("i0e", "i1e", "erfcx", "ndtri")},
    **{f"special_bessel_{name}": partial(pointwise, name) for name in ("j0", "j1", "y0", "y1")},
    **dict.fromkeys(("i0", "special_modified_bessel_i0"), _scaled_by_exp("i0e", 1)),
    **dict.fromkeys(("special_i1", "special_modified_bessel_i1"), _scaled_by_exp("i1e", 1)),
    **{f"special_modified_bessel_{name}": _scaled_by_exp(f"{name}e", -1) for name in ("k0", "k1")},
    **{f"special_scaled_modified_bessel_{name}": partial(pointwise, f"{name}e") for name in ("k0", "k1")},
    "special_log_ndtr": _log_normal_cdf,
}
