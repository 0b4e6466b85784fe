"""exp as a polynomial, which vectorises where libm's call does not: exp(x) = 2^k exp(r), with |r| <= log(2) / 2."""

import math
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13))  # Taylor's, lowest power first

# The degree, and where the result turns flat. Products of anything smaller would be denormal, which is slow.
_DEGREE_AND_LIMIT = {types.float32: (6, 30.0), types.float64: (12, 230.0)}


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """For native loops, in the precision of `x`. It is flat beyond +-30 in float32, and beyond +-230 in float64."""
    (degree, limit), precision = _DEGREE_AND_LIMIT[x], np.finfo(x.name)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, real, integer = args[0], args[0].type, ir.IntType(x.bitwidth)
        # Numba would let an operation that has no flag be reassociated, which undoes the rounding below.
        add, multiply = (partial(operation, flags=("contract",)) for operation in (builder.fadd, builder.fmul))
        for comparison, bound in (("<", real(-limit)), (">", real(limit))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), bound, value)
        # Adding this rounds to a whole number, and leaves the biased exponent of 2^k in the low bits.
        rounder = 1.5 * 2.0**precision.nmant + precision.maxexp - 1
        rounded = add(multiply(value, real(1 / math.log(2))), real(rounder))
        rest = add(multiply(add(rounded, real(-rounder)), real(-math.log(2))), value)
        series = real(EXP_SERIES[degree])
        for coefficient in reversed(EXP_SERIES[:degree]):
            series = add(multiply(series, rest), real(coefficient))
        power = builder.shl(builder.bitcast(rounded, integer), integer(precision.nmant))
        return multiply(series, builder.bitcast(power, real))

    return x(x), generate
