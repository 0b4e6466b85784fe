"""Special functions, lowered to calls of SciPy's own C functions. SciPy is imported only when one is used."""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm
from numba.extending import get_cython_function_address

from dubio.compiler import elementary
from dubio.compiler import functions as f
from dubio.compiler.assembly import Value
from dubio.compiler.graph import Node, Unsupported, pointwise
from dubio.compiler.primitives.pointwise import define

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


def _no_derivative_in_shape(*_: Node) -> Node:
    raise Unsupported("torch has no derivative of the incomplete gamma function in its first argument")


def _gamma_density(a: Node, x: Node) -> Node:
    return f.exp((a - 1) * f.log(x) - x - pointwise("lgamma", a))


def _i1e_derivative(y: Node, x: Node) -> Node:
    return f.where(f.equal(x, 0), 0.5, pointwise("i0e", x) - y * (f.sign(x) + 1 / x))


_define("gammainc", _no_derivative_in_shape, lambda g, y, a, x: g * _gamma_density(a, x))
_define("gammaincc", _no_derivative_in_shape, lambda g, y, a, x: -g * _gamma_density(a, x))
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
