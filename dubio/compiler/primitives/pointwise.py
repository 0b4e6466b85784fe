"""The primitives that act element by element. Truth values are 0 and 1."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from dubio.compiler import elementary, graph
from dubio.compiler import functions as f
from dubio.compiler.assembly import Value
from dubio.compiler.gradient import by_argument
from dubio.compiler.graph import PRIMITIVES, Node, Primitive, pointwise

_ERF_SCALE = 2 / math.sqrt(math.pi)


def define(
    name: str,
    evaluate: Callable[..., Any],
    instruction: Callable[..., Value] | None,
    *rules: Callable[..., Node] | None,
    stepwise: bool = False,
) -> None:
    """With no `instruction` it calls the C function `name`. The `rules` are those of `by_argument`."""
    PRIMITIVES[name] = Primitive(
        evaluate=lambda node, *values: np.asarray(evaluate(*values), np.float64),
        vjp=by_argument(*rules) if rules else None,
        instruction=instruction or partial(elementary.library, name),
        stepwise=stepwise,
    )


def in_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda *values: function(*(torch.from_numpy(np.array(value)) for value in values)).numpy()


def _times(g: Node, x: Node) -> Node:
    """`g * x`, with a scalar factor of `g` kept outermost, where a later sum can lift it out of the loop."""
    if g.op == "mul" and g.size > 1:
        for scalar, rest in (g.args, g.args[::-1]):
            if graph.uniform_along(scalar, range(len(g.shape))):
                return scalar * (rest * x)
    return g * x


def _comparison(condition: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.binary(f"fcmp {condition}", b).select(1, 0)


def _same(g: Node, *_: Node) -> Node:
    return g


define("add", np.add, Value.__add__, _same, _same)
define("sub", np.subtract, Value.__sub__, _same, lambda g, *_: -g)
define("mul", np.multiply, Value.__mul__, lambda g, y, a, b: _times(g, b), lambda g, y, a, b: _times(g, a))
define("div", np.divide, Value.__truediv__, lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b)
define("neg", np.negative, lambda x: x.code.value(f"fneg {x.code.contract} {x}", x.width), lambda g, *_: -g)
define("square", np.square, lambda x: x * x, lambda g, y, x: _times(g * 2, x))
define("reciprocal", np.reciprocal, lambda x: x.like(1) / x, lambda g, y, x: -g * y * y)
define("copy", np.copy, lambda x: x, _same)
define("stop_gradient", np.copy, lambda x: x, None)
define(
    "float32",
    lambda x: np.float64(np.float32(x)),
    lambda x: x.convert("fptrunc", "float").convert("fpext", "double"),
    _same,
)

define("lt", np.less, _comparison("olt"), stepwise=True)
define("le", np.less_equal, _comparison("ole"), stepwise=True)
define("eq", np.equal, _comparison("oeq"), stepwise=True)
define("floor", np.floor, lambda x: x.code.intrinsic("floor", x), stepwise=True)
define("round", np.round, lambda x: x.code.intrinsic("roundeven", x), stepwise=True)
define(
    "where",
    np.where,
    lambda condition, a, b: condition.binary("fcmp une", 0).select(a, b),
    None,
    lambda g, y, condition, a, b: f.where(condition, g, 0),
    lambda g, y, condition, a, b: f.where(condition, 0, g),
)

define("abs", np.abs, lambda x: x.code.intrinsic("fabs", x), lambda g, y, x: g * f.sign(x))
define("sqrt", np.sqrt, lambda x: x.code.intrinsic("sqrt", x), lambda g, y, x: g * 0.5 / y)
define("exp", np.exp, elementary.exp, lambda g, y, x: g * y)
define("expm1", np.expm1, None, lambda g, y, x: g * (y + 1))
define("log", np.log, elementary.log, lambda g, y, x: g / x)
define("log2", np.log2, None, lambda g, y, x: g / (x * math.log(2)))
define("log10", np.log10, None, lambda g, y, x: g / (x * math.log(10)))
define("log1p", np.log1p, elementary.log1p, lambda g, y, x: g / (x + 1))
define(
    "pow",
    np.power,
    None,
    lambda g, y, a, b: f.where(f.equal(b, 0), 0, g * b * f.power(a, b - 1)),
    lambda g, y, a, b: f.where(f.equal(a, 0), 0, g * y * f.log(a)),
)
define("sin", np.sin, None, lambda g, y, x: g * pointwise("cos", x))
define("cos", np.cos, None, lambda g, y, x: -g * pointwise("sin", x))
define("atan", np.arctan, None, lambda g, y, x: g / (x * x + 1))
define("asin", np.arcsin, None, lambda g, y, x: g / f.sqrt(1 - x * x))
define("acos", np.arccos, None, lambda g, y, x: -g / f.sqrt(1 - x * x))
define("asinh", np.arcsinh, None, lambda g, y, x: g / f.sqrt(x * x + 1))
define("acosh", np.arccosh, None, lambda g, y, x: g / f.sqrt(x * x - 1))
define(
    "atan2", np.arctan2, None, lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)
)
define("fmod", np.fmod, None, _same, lambda g, y, a, b: -g * pointwise("round", (a - y) / b))
define("erf", in_torch(torch.erf), None, lambda g, y, x: g * _ERF_SCALE * f.exp(-(x * x)))
define("erfc", in_torch(torch.erfc), None, lambda g, y, x: g * -_ERF_SCALE * f.exp(-(x * x)))
define("lgamma", in_torch(torch.lgamma), elementary.lgamma, lambda g, y, x: g * pointwise("digamma", x))
define("digamma", in_torch(torch.digamma), elementary.digamma, lambda g, y, x: g * f.hurwitz_zeta(2, x))

# Both take exp(-|x|) as a second argument, so that a value and its derivative share one exponential.
define(
    "softplus",
    lambda x, decay: np.maximum(x, 0) + np.log1p(decay),
    elementary.softplus,
    lambda g, y, x, decay: g * pointwise("sigmoid", x, decay),
    None,
)
define(
    "sigmoid",
    lambda x, decay: np.where(x >= 0, 1, decay) / (1 + decay),
    lambda x, decay: (x < 0).select(decay, 1) * (x.like(1) / (decay + 1)),
    lambda g, y, x, decay: g * decay * f.square(1 / (decay + 1)),
    None,
)
