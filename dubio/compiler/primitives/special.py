"""Special functions, lowered to calls of SciPy's own C functions. SciPy is imported only when one is used."""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
from numba.extending import get_cython_function_address

from dubio.compiler import elementary, graph
from dubio.compiler import functions as f
from dubio.compiler.assembly import Value
from dubio.compiler.graph import Node, pointwise
from dubio.compiler.primitives import continued_fractions
from dubio.compiler.primitives.pointwise import define
from dubio.compiler.primitives.routine import define_routine

_MODULE = "scipy.special.cython_special"


@cache
def _link(name: str) -> None:
    """A function with several signatures is exported under a prefix for each."""
    exported = import_module(_MODULE).__pyx_capi__.items()
    found = next(
        key
        for key, capsule in exported
        if key.removeprefix("__pyx_fuse_").lstrip("0123456789_") == name and '"double (double' in repr(capsule)
    )
    llvm.add_symbol(f"scipy_{name}", get_cython_function_address(_MODULE, found))


def _define(name: str, *rules: Callable[..., Node] | None) -> None:
    def evaluate(*values: Any) -> Any:
        return getattr(import_module("scipy.special"), name)(*values)

    def instruction(*values: Value) -> Value:
        _link(name)
        return elementary.library(f"scipy_{name}", *values)

    define(name, evaluate, instruction, *rules)


def gammainc_in_shape(g: Node, y: Node, a: Node, x: Node) -> Node:
    """Through the logarithm of the smaller tail, which keeps its digits."""
    is_lower, is_end = f.less(x, a + 1), f.equal(x, 0) + f.equal(x, math.inf)
    tail = f.where(is_lower, pointwise("gammainc", a, x), -pointwise("gammaincc", a, x))
    fraction = graph.procedure("gamma_fraction_slope", [a, x], a.shape, a.size)
    return g * f.where(is_end, 0, tail * (f.log(x) - pointwise("digamma", a + is_lower) + fraction))


def _betainc_in_first(a: Node, b: Node, x: Node, rest: Node) -> Node:
    """The derivative of I(a, b, x) in a, where `rest` is 1 - x; or of -I(b, a, rest), if that converges faster."""
    is_lower = f.less(x * (a + b + 2), a + 1)
    ordered = [f.where(is_lower, own, other) for own, other in ((a, b), (b, a), (x, rest))]
    in_first, in_second = (graph.procedure("beta_fraction_slope", ordered, a.shape, a.size, side) for side in (0, 1))
    factor = f.where(f.less(rest, x), f.log1p(-rest), f.log(x)) + pointwise("digamma", a + b)
    slope = factor - pointwise("digamma", a + is_lower) + f.where(is_lower, in_first, in_second)
    return f.where(f.equal(x * rest, 0), 0, pointwise("betainc", *ordered) * (2 * is_lower - 1) * slope)


def _beta_density(a: Node, b: Node, x: Node) -> Node:
    ends = f.where(f.equal(a, 1), 0, (a - 1) * f.log(x)) + f.where(f.equal(b, 1), 0, (b - 1) * f.log1p(-x))
    return _finite(f.exp(ends - pointwise("betaln", a, b)))


def gamma_density(a: Node, x: Node) -> Node:
    return _finite(f.exp(f.where(f.equal(a, 1), 0, (a - 1) * f.log(x)) - x - pointwise("lgamma", a)))


def _finite(density: Node) -> Node:
    """A cdf can be infinitely steep at an end, where its argument is pinned, as `rate * 0` is."""
    return f.where(f.equal(density, math.inf), 0, density)


def _i1e_derivative(y: Node, x: Node) -> Node:
    return f.where(f.equal(x, 0), 0.5, pointwise("i0e", x) - y * (f.sign(x) + 1 / x))


BETAINC_RULES = (
    lambda g, y, a, b, x: g * _betainc_in_first(a, b, x, 1 - x),
    lambda g, y, a, b, x: -g * _betainc_in_first(b, a, 1 - x, x),
    lambda g, y, a, b, x: g * _beta_density(a, b, x),
)

define_routine(continued_fractions.beta_fraction_slope, None)
define_routine(continued_fractions.gamma_fraction_slope, None)
_define("betaln")
_define("betainc", *BETAINC_RULES)
_define("gammainc", gammainc_in_shape, lambda g, y, a, x: g * gamma_density(a, x))
_define("gammaincc", lambda g, *args: gammainc_in_shape(-g, *args), lambda g, y, a, x: -g * gamma_density(a, x))
_define("i0e", lambda g, y, x: g * (pointwise("i1e", x) - f.sign(x) * y))
_define("i1e", lambda g, y, x: g * _i1e_derivative(y, x))
_define("j0", lambda g, y, x: -g * pointwise("j1", x))
_define("j1", lambda g, y, x: g * f.where(f.equal(x, 0), 0.5, pointwise("j0", x) - y / x))
_define("y0", lambda g, y, x: -g * pointwise("y1", x))
_define("y1", lambda g, y, x: g * (pointwise("y0", x) - y / x))
_define("k0e", lambda g, y, x: g * (y - pointwise("k1e", x)))
_define("k1e", lambda g, y, x: g * (y - pointwise("k0e", x) - y / x))
_define("erfcx", lambda g, y, x: g * 2 * (x * y - 1 / math.sqrt(math.pi)))
_define("erfinv", lambda g, y, x: g * (math.sqrt(math.pi) / 2) * f.exp(y * y))
_define("ndtri", lambda g, y, x: g * math.sqrt(2 * math.pi) * f.exp(y * y * 0.5))
