"""The passes of fully connected ReLU networks, and Adam, as native float32 loops.

A workspace is `[members, units, rows]`, so that every loop runs along the batch. Each layer's input ends in a constant
1, which makes its matrix and its bias one block `[outputs, inputs + 1]` of the flat weights. A pass does one `part` of
`parts`; no sum is split between parts, so results do not depend on the number of threads.
"""

from typing import Any

import numpy as np

from dubio.inference.networks.products import WIDTH, list_live, live_dots, live_product, product
from dubio.native.jit import inner, native_in_place

MOMENTUM, MEMORY, EPSILON = 0.9, 0.999, 1e-8  # Adam's
WEIGHTS, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, TARGET, AVERAGE = range(6)  # the rows of a network's state

_F = np.float32
_STRIP = 4 * WIDTH  # this many rows go through all the layers together, and so stay in the cache
_BAND = 12  # likewise, of the units below a layer, for its gradient
_TINY = _F(1e-25)  # keeps a dead unit's moments from becoming denormal, which some processors handle slowly


@inner
def _span(length: int, part: int, parts: int) -> tuple[int, int]:
    tiles = -(-length // WIDTH)
    return tiles * part // parts * WIDTH, tiles * (part + 1) // parts * WIDTH


@inner
def _rectify(values: Any) -> None:
    for i in range(len(values)):
        values[i] = _F(0) if values[i] < 0 else values[i]


@inner
def _clear(values: Any) -> None:
    for i in range(len(values)):
        values[i] = 0


@inner
def _gate(slopes: Any, values: Any) -> None:
    for i in range(len(slopes)):
        slopes[i] = slopes[i] if values[i] > 0 else _F(0)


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
        for first in range(start, stop, _STRIP):
            last, at, low = min(first + _STRIP, stop), 0, 0
            _transpose(x[first:last, :], own[:, first:last])
            for layer in range(len(widths) - 1):
                top, width = low + widths[layer] + 1, widths[layer + 1]
                block = weights[member][at : at + (top - low) * width].reshape(width, top - low)
                product(block[:, :], own[low:top, first:last], own[top : top + width, first:last])
                if layer + 2 < len(widths):
                    for unit in range(top, top + width):
                        _rectify(own[unit][first:last])
                at, low = at + block.size, top
            _transpose(own[low : low + widths[-1], first : min(last, len(x))], outputs[member][first:last, :])


@native_in_place
def backward(
    weights: Any, widths: Any, by_outputs: Any, values: Any, slopes: Any, inputs: int, room: Any, part: int, parts: int
) -> None:
    """Fill `slopes` with a loss's derivatives in the hidden units and in the last `inputs` inputs.

    `room` `[parts, units]` holds lists of units while it works.
    """
    rows = by_outputs.shape[1]
    first, last = _span(rows, part, parts)
    for member in range(len(weights)):
        own, at, top = slopes[member], weights.shape[1], slopes.shape[1] - widths[-1]
        _transpose(by_outputs[member][first:last, :], own[top:, first:last])
        for unit in range(top, len(own)):
            _clear(own[unit][max(rows, first) : last])  # the padding
        for layer in range(len(widths) - 2, -1, -1):
            low, width, skipped = top - widths[layer] - 1, widths[layer + 1], 0 if layer else widths[0] - inputs
            block = weights[member][at - (top - low) * width : at].reshape(width, top - low)
            above, below = own[top : top + width, first:last], own[low + skipped : top - 1, first:last]
            live_product(block[:, skipped:-1], above, below, room[part][: list_live(above, room[part])])
            if layer:
                for unit in range(low, top - 1):
                    _gate(own[unit][first:last], values[member, unit][first:last])
            at, top = at - block.size, low


@native_in_place
def gather_gradient(
    gradient: Any, widths: Any, values: Any, slopes: Any, rows: int, room: Any, part: int, parts: int
) -> None:
    """The derivatives in the weights, `[K, P]`, after `backward`."""
    count = -(-rows // WIDTH) * WIDTH
    for member in range(len(gradient)):
        at, low = 0, 0
        for layer in range(len(widths) - 1):
            top, width = low + widths[layer] + 1, widths[layer + 1]
            block = gradient[member][at : at + (top - low) * width].reshape(width, top - low)
            first, last = width * part // parts, width * (part + 1) // parts
            above = slopes[member][top + first : top + last, :count]
            live = room[part][: list_live(above, room[part])]
            _clear(gradient[member][at + first * (top - low) : at + last * (top - low)])
            for unit in range(low, top, _BAND):
                end = min(unit + _BAND, top)
                live_dots(above, values[member][unit:end, :count], block[first:last, unit - low : end - low], live)
            at, low = at + block.size, top


@inner
def _add_multiple(result: Any, factor: Any, values: Any) -> None:
    for i in range(len(result)):
        result[i] += factor * values[i]


@inner
def _set_multiple(result: Any, factor: Any, values: Any) -> None:
    for i in range(len(result)):
        result[i] = factor * values[i]


@native_in_place
def forward_one(weights: Any, widths: Any, x: Any, values: Any) -> None:
    """`forward` for one member and one row, which a tile would pad to sixteen. The outputs end `values`."""
    _set_multiple(values[: len(x)], _F(1), x)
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
def backward_one(weights: Any, widths: Any, by_outputs: Any, values: Any, slopes: Any, gradient: Any) -> None:
    """The derivatives in the weights, after `forward_one`."""
    at, top = len(weights), len(slopes) - widths[-1]
    _set_multiple(slopes[top:], _F(1), by_outputs)
    for layer in range(len(widths) - 2, -1, -1):
        low = top - widths[layer] - 1
        below, by_below = values[low:top], slopes[low : top - 1]
        _set_multiple(by_below, _F(0), below)
        for unit in range(top + widths[layer + 1] - 1, top - 1, -1):
            at -= len(below)
            _set_multiple(gradient[at : at + len(below)], slopes[unit], below)
            if layer and slopes[unit] != 0:
                _add_multiple(by_below, slopes[unit], weights[at:])
        _gate(by_below, below)
        top = low


@native_in_place
def adam(state: Any, rate: float, step: int, recent: float) -> None:
    """One step on a network's `state` `[6, P]`. The new weights get the share `recent` of the average."""
    weights, gradient, average = state[WEIGHTS], state[GRADIENT], state[AVERAGE]
    first, second = state[FIRST_MOMENT], state[SECOND_MOMENT]
    size, unbias, share = _F(rate / (1 - MOMENTUM ** float(step))), _F(1 / (1 - MEMORY ** float(step))), _F(recent)
    for i in range(len(weights)):
        first[i] += _F(1 - MOMENTUM) * (gradient[i] + _TINY - first[i])
        second[i] += _F(1 - MEMORY) * (gradient[i] * gradient[i] + _TINY - second[i])
        weights[i] -= size * first[i] / (np.sqrt(second[i] * unbias) + _F(EPSILON))
    blend(average, weights, share)


@native_in_place
def blend(trailing: Any, leading: Any, share: Any) -> None:
    for i in range(len(trailing)):
        trailing[i] += share * (leading[i] - trailing[i])
