"""The elementary functions as instructions: polynomials, which vectorise where libm's calls do not."""

import math
from collections.abc import Sequence

from dubio.compiler.assembly import Value
from dubio.native.exponential import EXP_SERIES

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first times any exponent is exact
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to a whole number, which then sits in the low bits
_ROOT_HALF_BITS, _ONE_BITS = 0x3FE6A09E667F3BCD, 0x3FF0000000000000
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 8  # the gamma functions move their argument up by this much, to where Stirling's series is accurate


def library(name: str, *args: Value) -> Value:
    code = args[0].code
    return code.vector([code.call(name, *lane) for lane in zip(*(arg.lanes() for arg in args), strict=True)])


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first. The even and odd terms are separate chains, which halves the latency."""
    square, chains = x * x, []
    for terms in (coefficients[0::2], coefficients[1::2]):
        chain = x.like(terms[-1])
        for coefficient in reversed(terms[:-1]):
            chain = chain * square + coefficient
        chains.append(chain)
    return chains[1] * x + chains[0]


def _power_of_two(biased: Value) -> Value:
    return biased.binary("shl", 52).convert("bitcast", "double")


def exp(x: Value) -> Value:
    if x.width == 1 or not x.code.contract:
        return library("exp", x)
    x = (x < -746.0).select(-746.0, x)
    x = (x > 710.0).select(710.0, x)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    exponent = rounded - _ROUNDER
    rest = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    series = _polynomial(rest, EXP_SERIES)
    # Scaling in two halves lets the result overflow and underflow by itself.
    both = (rounded.convert("bitcast", "i64") + 2 * 1023).binary("and", 4095)
    half = both.binary("lshr", 1)
    return series * _power_of_two(half) * _power_of_two(both - half)


def _twice_atanh(s: Value) -> Value:
    """log((1 + s) / (1 - s)), for |s| < 0.172."""
    return s * _polynomial(s * s, [2 / (2 * power + 1) for power in range(10)])


def log(x: Value) -> Value:
    if x.width == 1 or not x.code.contract:
        return library("log", x)
    bits = x.convert("bitcast", "i64")
    biased = (bits + (_ONE_BITS - _ROOT_HALF_BITS)).binary("lshr", 52)
    mantissa = (bits - biased.binary("shl", 52) + _ONE_BITS).convert("bitcast", "double")
    exponent = biased.binary("or", 0x4330000000000000).convert("bitcast", "double") - (2.0**52 + 1023)
    usual = exponent * math.log(2) + _twice_atanh((mantissa - 1) / (mantissa + 1))
    abnormal = x.binary("fcmp ult", 2.0**-1022).binary("or", x > 1e308)
    return x.code.unless_any(usual, abnormal, lambda: library("log", x))


def log1p(x: Value) -> Value:
    if x.width == 1 or not x.code.contract:
        return library("log1p", x)
    total = x + 1
    correction = (x - (total - 1)) / total
    return log(total) + correction.binary("fcmp ord", 0).select(correction, 0)


def softplus(x: Value, decay: Value) -> Value:
    large = decay > math.sqrt(2) - 1
    ratio = (decay - large.select(1, 0)) / (decay + large.select(3, 2))
    return (x < 0).select(0, x) + (_twice_atanh(ratio) + large.select(math.log(2), 0))


def _rising_factorial(x: Value) -> tuple[Value, Value]:
    """x (x + 1) ... (x + 7), and its derivative."""
    product, derivative = x, x.like(1)
    for step in range(1, _SHIFT):
        product, derivative = product * (x + step), derivative * (x + step) + product
    return product, derivative


def _outside_series(x: Value) -> Value:
    return x.binary("fcmp ule", 1e-300).binary("or", x > 1e30)


def lgamma(x: Value) -> Value:
    z = x + _SHIFT
    inverse = x.like(1) / z
    series = _polynomial(inverse * inverse, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)])
    usual = (z - 0.5) * log(z) - z + 0.5 * math.log(2 * math.pi) + series * inverse - log(_rising_factorial(x)[0])
    return x.code.unless_any(usual, _outside_series(x), lambda: library("lgamma", x))


def digamma(x: Value) -> Value:
    def for_positive(x: Value) -> Value:
        z = x + _SHIFT
        inverse = x.like(1) / z
        square = inverse * inverse
        series = _polynomial(square, [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)])
        product, derivative = _rising_factorial((x > 1e30).select(1e30, x))
        return log(z) - inverse * 0.5 - series * square - derivative / product

    def reflected() -> Value:
        return for_positive(x.like(1) - x) - x.like(math.pi) / library("tan", x * math.pi)

    return x.code.unless_any(for_positive(x), x < 0, reflected)


def greater_or_nan(a: Value, b: Value) -> Value:
    return (a > b).binary("or", a.binary("fcmp uno", 0)).select(a, b)
