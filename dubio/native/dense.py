"""A fully connected network, forwards and backwards, as float32 loops. Nothing here checks bounds.

A workspace is `[units, rows]`, so that every loop runs along the batch, and `rows` is a slice of whole tiles. Each
layer's input ends in a constant unit, which makes its matrix and its bias one block `[outputs, inputs + 1]` of the
flat weights, or that block `transposed`. A delta is the loss's derivative in a unit before its activation.

The caller supplies the activation, as a native function of `(units, first_unit, rows, context)` that works in place.
"""

from typing import Any

import numpy as np
import torch
from numba.core import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from dubio.native.jit import inner
from dubio.native.products import WIDTH, dots, nonzero_rows, product

CHUNK = 4 * WIDTH  # this many rows can go through all the layers together, and stay in the cache
_BAND = 12  # likewise, of the units below a layer, for its gradient


def unit_count(widths: Any) -> int:
    """The height of a workspace."""
    return int(sum(widths)) + len(widths) - 1


def bias_units(widths: Any) -> np.ndarray:
    """Where the constants go in a workspace."""
    return np.cumsum(np.add(widths[:-1], 1)) - 1


def workspace(*shape: int) -> np.ndarray:
    """Zeros that start on a cache line, as torch's do and NumPy's do not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


@inner
def clear(values: Any) -> None:
    for i in range(len(values)):
        values[i] = 0


def _view(context: Any, builder: Any, signature: Any, array: Any, shape: list[Any], steps: list[Any]) -> Any:
    """Code for another shape of the same data. It compiles much faster than `reshape` and `.T` do."""
    source = context.make_array(signature.args[0])(context, builder, array)
    view = context.make_array(signature.return_type)(context, builder)
    strides = [builder.mul(step, source.itemsize) for step in steps]
    return populate_array(view, source.data, shape, strides, source.itemsize, meminfo=None)._getvalue()


@intrinsic
def flattened(_: Any, units: Any) -> Any:
    """Whole rows of a workspace, as one axis."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = context.make_array(units)(context, builder, args[0]).nitems
        return _view(context, builder, signature, args[0], [size], [size.type(1)])

    return (units.copy(ndim=1)(units), generate) if units.layout == "C" else None


@intrinsic
def _block(_: Any, flat: Any, inputs: Any, outputs: Any, transposed: Any) -> Any:
    """The start of `flat` as a matrix `[outputs, inputs]`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (array, inputs, outputs, transposed), one = args, args[1].type(1)
        steps = [builder.select(transposed, one, inputs), builder.select(transposed, outputs, one)]
        return _view(context, builder, signature, array, [outputs, inputs], steps)

    return flat.copy(ndim=2, layout="A")(flat, types.intp, types.intp, types.boolean), generate


@inner
def forward(weights: Any, widths: Any, transposed: bool, values: Any, rows: slice, activate: Any, context: Any) -> None:
    """From the inputs at the start of `values`, fill in the hidden units, and the outputs at its end."""
    at, low = 0, 0
    for layer in range(len(widths) - 1):
        top, width = low + widths[layer] + 1, widths[layer + 1]
        block = _block(weights[at:], top - low, width, transposed)
        product(block, values[low:top, rows], values[top : top + width, rows], None)
        if layer + 2 < len(widths):
            activate(values[top : top + width], top, rows, context)
        at, low = at + block.size, top


@inner
def backward(
    weights: Any,
    widths: Any,
    transposed: bool,
    deltas: Any,
    rows: slice,
    times_derivative: Any,
    context: Any,
    inputs: int,
    scratch: Any,
) -> None:
    """From the outputs' `deltas`, fill in those of the hidden units and of the last `inputs` inputs.

    Given `scratch`, with room for an integer for each unit, it passes over units whose deltas are all zero.
    """
    at, top = len(weights), len(deltas) - widths[-1]
    for layer in range(len(widths) - 2, -1, -1):
        low, width, skipped = top - widths[layer] - 1, widths[layer + 1], 0 if layer else widths[0] - inputs
        at -= (top - low) * width
        block = _block(weights[at:], width, top - low, not transposed)[skipped:-1]
        above, below = deltas[top : top + width, rows], deltas[low + skipped : top - 1, rows]
        if scratch is None:
            product(block, above, below, None)
        else:
            product(block, above, below, scratch[: nonzero_rows(above, scratch)])
        if layer:
            times_derivative(deltas[low : top - 1], low, rows, context)
        top = low


@inner
def weight_gradient(
    gradient: Any,
    widths: Any,
    transposed: bool,
    values: Any,
    deltas: Any,
    rows: slice,
    scratch: Any,
    part: int,
    parts: int,
) -> None:
    """The derivatives in the weights, after `backward`. Unless `transposed`, threads can share it in `parts`."""
    at, low = 0, 0
    for layer in range(len(widths) - 1):
        top, width = low + widths[layer] + 1, widths[layer + 1]
        first, last = width * part // parts, width * (part + 1) // parts
        block, above = _block(gradient[at:], top - low, width, transposed), deltas[top + first : top + last, rows]
        active = scratch[: nonzero_rows(above, scratch)]
        clear(gradient[at + first * (top - low) : at + last * (top - low)])
        for unit in range(low, top, _BAND):
            end = min(unit + _BAND, top)
            dots(above, values[unit:end, rows], block[first:last, unit - low : end - low], active)
        at, low = at + block.size, top
