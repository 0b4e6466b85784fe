"""Fully connected networks, applied to rows and rolled forward in time, as native loops.

Rows come and go as float64 in the user's units. Only standardised numbers are float32, so offsets cost no digits.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.networks.backprop import _exp
from dubio.inference.networks.products import WIDTH, product
from dubio.native.jit import inner, native

_F = np.float32
_BLOCK = 4 * WIDTH  # rows at a time, whose activations stay in the nearest cache
_LOG_SERIES = tuple(_F(2 / power) for power in (11, 9, 7, 5, 3, 1))


class Networks(NamedTuple):
    """K networks from D inputs to L outputs, and then L noise scales if the last width is 2 L."""

    weights: np.ndarray  # [K, P]: each layer's matrix, with its bias as a last row
    widths: np.ndarray
    inputs: np.ndarray  # [2, D]: the shift, and one over the scale
    outputs: np.ndarray  # [2, L]: the shift and the scale
    noise: np.ndarray  # [K, 2, L]: a constant variance, and a factor on the predicted one, before the scale


@inner
def _silu(values: Any) -> None:
    for i in range(len(values)):
        values[i] = values[i] / (_F(1) + _exp(-values[i]))


@inner
def _noise_sds(raw: Any, constant: Any, factor: Any) -> None:
    """In place, through a softplus whose logarithm is a series, which vectorises where libm's call does not."""
    for i in range(len(raw)):
        small = _exp(-abs(raw[i]))
        z, series = small / (_F(2) + small), _F(0)
        for coefficient in _LOG_SERIES:
            series = series * z * z + coefficient
        spread = max(raw[i], _F(0)) + z * series
        raw[i] = np.sqrt(constant + factor * spread * spread)


@inner
def _forward(networks: Any, member: int, x: Any, values: Any, sds: Any, work: Any) -> None:
    """At most a block of rows `x` `[B, D]`, to their `values` and noise `sds` `[B, L]`."""
    widths, weights, count = networks.widths, networks.weights[member], -(-len(x) // WIDTH) * WIDTH
    for column in range(widths[0]):
        shift, factor, units = networks.inputs[0, column], networks.inputs[1, column], work[0, column * count :]
        for b in range(len(x)):
            units[b] = (x[b, column] - shift) * factor
        for b in range(len(x), count):
            units[b] = 0
    at, layers = 0, len(widths) - 1
    for layer in range(layers):
        narrow, wide, source, target = widths[layer] + 1, widths[layer + 1], work[layer % 2], work[1 - layer % 2]
        ones = source[(narrow - 1) * count : narrow * count]
        for b in range(count):
            ones[b] = 1
        block = weights[at : at + narrow * wide].reshape(narrow, wide)
        product(block.T, source[: narrow * count].reshape(narrow, count), target[: wide * count].reshape(wide, count))
        at += block.size
        if layer + 1 < layers:
            _silu(target[: wide * count])
    last, size = work[layers % 2], values.shape[1]
    for output in range(size):
        shift, scale, units = networks.outputs[0, output], networks.outputs[1, output], last[output * count :]
        constant, factor = networks.noise[member, 0, output], networks.noise[member, 1, output]
        if widths[layers] > size:
            spreads = last[(size + output) * count : (size + output + 1) * count]
            _noise_sds(spreads, constant, factor)
            for b in range(len(x)):
                values[b, output], sds[b, output] = shift + scale * units[b], scale * spreads[b]
        else:
            for b in range(len(x)):
                values[b, output], sds[b, output] = shift + scale * units[b], scale * math.sqrt(constant)


@native
def apply(networks: Any, members: Any, x: Any, values: Any, sds: Any) -> None:
    """Each of S `members` at its own rows `x` `[S, N, D]`, into `values` and `sds` `[S, N, L]`."""
    work = np.empty((2, (networks.widths.max() + 1) * _BLOCK), _F)
    for s in range(len(members)):
        for first in range(0, x.shape[1], _BLOCK):
            rows = slice(first, first + _BLOCK)
            _forward(networks, members[s], x[s, rows], values[s, rows], sds[s, rows], work)


@native
def roll(networks: Any, members: Any, shocks: Any, box: Any, x: Any, values: Any, ends: Any) -> None:
    """Fill in the states of `x` `[S, H, N, D + A]` after its first, and the last ones in `ends` `[S, N, D]`.

    The first D `values` `[S, H, N, L]` are changes of state. `shocks` are `[S, H, D]`, and `box` `[2, D]` holds states.
    """
    work = np.empty((2, (networks.widths.max() + 1) * _BLOCK), _F)
    sds, horizon = np.empty((_BLOCK, values.shape[3])), x.shape[1]
    for s in range(len(members)):
        for first in range(0, x.shape[2], _BLOCK):
            rows = slice(first, first + _BLOCK)
            for step in range(horizon):
                now, changes = x[s, step, rows], values[s, step, rows]
                following = x[s, step + 1, rows] if step + 1 < horizon else ends[s, rows]
                _forward(networks, members[s], now, changes, sds[:], work)
                for d in range(ends.shape[2]):
                    shock, low, high = shocks[s, step, d], box[0, d], box[1, d]
                    for b in range(len(now)):
                        following[b, d] = min(max(now[b, d] + changes[b, d] + sds[b, d] * shock, low), high)
