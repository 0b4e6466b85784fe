"""The native passes of ReLU networks, for a batch and for a single row.

A workspace is `[members, units, rows]`, laid out as in `native.dense`. A pass does one `part` of `parts`; no sum is
split between parts, so results do not depend on the number of threads.
"""

from typing import Any

import numpy as np

from dubio.native import dense
from dubio.native.dense import CHUNK, clear
from dubio.native.jit import copy, inner, native_in_place
from dubio.native.products import WIDTH

WEIGHTS, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, TARGET, AVERAGE = range(6)  # the rows of a network's state

_F = np.float32


@inner
def _span(length: int, part: int, parts: int) -> tuple[int, int]:
    tiles = -(-length // WIDTH)
    return tiles * part // parts * WIDTH, tiles * (part + 1) // parts * WIDTH


@inner
def _relu(units: Any, first_unit: int, rows: slice, context: None) -> None:
    for unit in range(len(units)):
        values = units[unit][rows]
        for i in range(len(values)):
            values[i] = _F(0) if values[i] < 0 else values[i]


@inner
def _times_relu_derivative(units: Any, first_unit: int, rows: slice, activations: Any) -> None:
    for unit in range(len(units)):
        deltas, values = units[unit][rows], activations[first_unit + unit][rows]
        for i in range(len(deltas)):
            deltas[i] = deltas[i] if values[i] > 0 else _F(0)


@inner
def _transpose(source: Any, result: Any) -> None:
    for i in range(len(source)):
        for j in range(source.shape[1]):
            result[j, i] = source[i, j]


@native_in_place
def forward(weights: Any, widths: Any, x: Any, values: Any, outputs: Any, part: int, parts: int) -> None:
    """Fill `outputs` `[K, B, L]` for `weights` `[K, P]` and `x` `[B, D]`, and keep the activations in `values`."""
    start, stop = _span(len(x), part, parts)
    for member in range(len(weights)):
        own = values[member]
        for first in range(start, stop, CHUNK):
            last = min(first + CHUNK, stop)
            _transpose(x[first:last, :], own[:, first:last])
            dense.forward(weights[member], widths, False, own, slice(first, last), _relu, None)
            _transpose(own[-widths[-1] :, first : min(last, len(x))], outputs[member][first:last, :])


@native_in_place
def backward(
    weights: Any, widths: Any, upstream: Any, values: Any, deltas: Any, inputs: int, scratch: Any, part: int, parts: int
) -> None:
    """Fill `deltas`, down to the last `inputs` inputs, from the `upstream` derivative `[K, B, L]` in the outputs."""
    first, last = _span(upstream.shape[1], part, parts)
    for member in range(len(weights)):
        own, rows, outputs = deltas[member], slice(first, last), deltas[member][-widths[-1] :]
        _transpose(upstream[member][first:last, :], outputs[:, first:last])
        for unit in range(len(outputs)):
            clear(outputs[unit][max(upstream.shape[1], first) : last])  # the padding
        dense.backward(
            weights[member], widths, False, own, rows, _times_relu_derivative, values[member], inputs, scratch[part]
        )


@native_in_place
def weight_gradient(
    gradient: Any, widths: Any, values: Any, deltas: Any, count: int, scratch: Any, part: int, parts: int
) -> None:
    """The derivatives in the weights, `[K, P]`, after `backward` on `count` rows."""
    rows = slice(0, -(-count // WIDTH) * WIDTH)
    for member in range(len(gradient)):
        dense.weight_gradient(
            gradient[member], widths, False, values[member], deltas[member], rows, scratch[part], part, parts
        )


@native_in_place
def forward_one(weights: Any, widths: Any, x: Any, values: Any) -> None:
    """`forward` for one member and one row, which a tile would pad to sixteen. The outputs end `values`."""
    copy(x, values)
    at, low = 0, 0
    for layer in range(len(widths) - 1):
        top, width = low + widths[layer] + 1, widths[layer + 1]
        below, values[top - 1] = values[low:top], 1
        for unit in range(top, top + width):
            total, row = _F(0), weights[at:]
            for i in range(len(below)):
                total += row[i] * below[i]
            values[unit], at = _F(0) if total < 0 and layer + 2 < len(widths) else total, at + len(below)
        low = top


@native_in_place
def backward_one(weights: Any, widths: Any, upstream: Any, values: Any, deltas: Any, gradient: Any) -> None:
    """The derivatives in the weights, after `forward_one`."""
    at, top = len(weights), len(deltas) - widths[-1]
    clear(deltas)
    copy(upstream, deltas[top:])
    for layer in range(len(widths) - 2, -1, -1):
        low = top - widths[layer] - 1
        below, deltas_below = values[low:top], deltas[low : top - 1]
        for unit in range(top + widths[layer + 1] - 1, top - 1, -1):
            at -= len(below)
            delta, row, row_gradient = deltas[unit], weights[at:], gradient[at:]
            for i in range(len(below)):
                row_gradient[i] = delta * below[i]
            for i in range(len(deltas_below) if layer and delta != 0 else 0):
                deltas_below[i] += delta * row[i]
        for i in range(len(deltas_below)):
            deltas_below[i] = deltas_below[i] if below[i] > 0 else _F(0)
        top = low
