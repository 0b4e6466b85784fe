"""Random numbers as pure functions of counters, which are whole numbers from 2^52 up.

A counter's uniform is SplitMix64 (Steele, Lea and Flood, 2014) at that position. A rejection sampler runs a stream of
its own from each counter, so that no element's rejections move another's draw.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from dubio.compiler import functions as f
from dubio.compiler.assembly import Value
from dubio.compiler.gradient import by_argument
from dubio.compiler.graph import Node
from dubio.compiler.primitives.pointwise import define
from dubio.compiler.primitives.routine import define_routine
from dubio.compiler.primitives.special import gamma_density, gammainc_in_shape
from dubio.native.jit import inner

_STEP = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # each a shift and a multiplier
_UNSIGNED_ROUNDS = tuple((np.uint64(shift), np.uint64(factor)) for shift, factor in _ROUNDS)
_TINY = np.finfo(np.float64).tiny
_SEARCHED_BELOW = 10  # the mean below which a count is found by walking along its cdf


def _mixed(position: Any) -> Any:
    bits = position * _STEP
    for shift, factor in _UNSIGNED_ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    return bits


def _uniform_in_numpy(counters: Any) -> Any:
    with np.errstate(over="ignore"):
        return ((_mixed(np.array(counters, np.float64).view(np.uint64)) >> np.uint64(12)) + 0.5) * 2.0**-52


def _uniform_instruction(counter: Value) -> Value:
    bits = counter.convert("bitcast", "i64") * int(_STEP)
    for shift, factor in _ROUNDS:
        bits = bits.binary("xor", bits.binary("lshr", shift)) * factor
    return bits.binary("lshr", 12).binary("or", 0x3FF << 52).convert("bitcast", "double") - (1 - 2.0**-53)


_native_mixed = inner(_mixed)


@inner
def _uniform(counter: Any, number: int) -> float:
    """That of this `number` in the counter's own stream."""
    return ((_native_mixed(_native_mixed(counter) + np.uint64(number)) >> np.uint64(12)) + 0.5) * 2.0**-52


@inner
def _gamma(counter: Any, shape: float) -> float:
    """Marsaglia and Tsang (2000)."""
    d, used = shape + (shape < 1) - 1 / 3, 1
    while True:
        x = math.sqrt(-2 * math.log(_uniform(counter, used))) * math.cos(2 * math.pi * _uniform(counter, used + 1))
        v, u, used = (1 + x / math.sqrt(9 * d)) ** 3, _uniform(counter, used + 2), used + 3
        if v > 0 and (u < 1 - 0.0331 * x**4 or math.log(u) < x * x / 2 + d * (1 - v + math.log(v))):
            return max(d * v * (_uniform(counter, 0) ** (1 / shape) if shape < 1 else 1.0), _TINY)


@inner
def _poisson(counter: Any, rate: float) -> float:
    """Transformed rejection with squeeze (Hörmann, 1993)."""
    if rate < _SEARCHED_BELOW:
        k, mass, rest = 0.0, math.exp(-rate), _uniform(counter, 0)
        while rest > mass > 0:
            k, mass, rest = k + 1, mass * rate / (k + 1), rest - mass
        return k
    b, used = 0.931 + 2.53 * math.sqrt(rate), 0
    a, height, squeeze = 0.02483 * b - 0.059, 1.1239 + 1.1328 / (b - 3.4), 0.9277 - 3.6224 / (b - 2)
    while True:
        u, v, used = _uniform(counter, used) - 0.5, _uniform(counter, used + 1), used + 2
        margin = 0.5 - abs(u)
        k = np.floor((2 * a / margin + b) * u + rate + 0.43)
        if margin >= 0.07 and v <= squeeze:
            return k
        if k >= 0 and math.log(v * height / (a / margin**2 + b)) <= k * math.log(rate) - rate - math.lgamma(k + 1):
            return k


@inner
def _binomial(counter: Any, n: float, p: float) -> float:
    """The same method, for `p` up to a half."""
    odds = p / (1 - p)
    if n * p < _SEARCHED_BELOW:
        k, mass, rest = 0.0, math.exp(n * math.log1p(-p)), _uniform(counter, 0)
        while rest > mass > 0 and k < n:
            k, mass, rest = k + 1, mass * odds * (n - k) / (k + 1), rest - mass
        return k
    sd, mode, used = math.sqrt(n * p * (1 - p)), np.floor((n + 1) * p), 0
    b = 1.15 + 2.53 * sd
    a, height, squeeze = 0.0248 * b + 0.01 * p - 0.0873, (2.83 + 5.1 / b) * sd, 0.92 - 4.2 / b
    while True:
        u, v, used = _uniform(counter, used) - 0.5, _uniform(counter, used + 1), used + 2
        margin = 0.5 - abs(u)
        k = np.floor((2 * a / margin + b) * u + n * p + 0.5)
        if 0 <= k <= n:
            if margin >= 0.07 and v <= squeeze:
                return k
            ways = math.lgamma(mode + 1) + math.lgamma(n - mode + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
            if math.log(v * height / (a / margin**2 + b)) <= ways + (k - mode) * math.log(odds):
                return k


def draw_gamma(result: Any, counters: Any, shapes: Any, size: int) -> None:
    for i, counter in enumerate(carray(counters, size).view(np.uint64)):
        result[i] = _gamma(counter, shapes[i]) if 0 <= shapes[i] < np.inf else np.nan


def draw_poisson(result: Any, counters: Any, rates: Any, size: int) -> None:
    for i, counter in enumerate(carray(counters, size).view(np.uint64)):
        result[i] = _poisson(counter, rates[i]) if 0 <= rates[i] < np.inf else np.nan


def draw_binomial(result: Any, counters: Any, trials: Any, chances: Any, size: int) -> None:
    for i, counter in enumerate(carray(counters, size).view(np.uint64)):
        n, p = trials[i], chances[i]
        rarer = _binomial(counter, n, min(p, 1 - p)) if 0 <= n < np.inf and 0 <= p <= 1 else np.nan
        result[i] = rarer if p <= 0.5 else n - rarer


def _implicit_slope(g: Node, x: Node, counters: Node, shape: Node) -> Node:
    """How a draw moves with its shape at a fixed quantile (Figurnov, Mohamed and Mnih, 2018)."""
    density = gamma_density(shape, x)
    return f.where(f.equal(density, 0), 0, gammainc_in_shape(-g, x, shape, x) / density)


define("uniform", _uniform_in_numpy, _uniform_instruction, None)
define_routine(draw_gamma, by_argument(None, _implicit_slope))
define_routine(draw_poisson, None, stepwise=True)
define_routine(draw_binomial, None, stepwise=True)
