"""Fully connected networks, applied to rows by native loops.

Rows come and go as float64 in the user's units. Only standardised numbers are float32, so offsets cost no digits.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.inference.networks.backprop import times_derivative
from dubio.native import dense
from dubio.native.dense import CHUNK
from dubio.native.exponential import exp
from dubio.native.jit import inner, native_in_place
from dubio.native.products import WIDTH

_F = np.float32
_LOG_SERIES = tuple(_F(2 / power) for power in (11, 9, 7, 5, 3, 1))


class NativeEnsemble(NamedTuple):
    """K networks from D inputs to L outputs, and then L noise scales if the last width is 2 L."""

    weights: np.ndarray  # [K, P]: each layer's matrix, with its bias as a last row
    widths: np.ndarray
    inputs: np.ndarray  # [2, D]: the shift, and one over the scale
    outputs: np.ndarray  # [2, L]: the shift and the scale
    noise: np.ndarray  # [K, 2, L]: a constant variance, and a factor on the predicted one, before the scale

    def workspace(self) -> np.ndarray:
        return dense.workspace(dense.unit_count(self.widths) * CHUNK)


@inner
def _silu(units: Any, first_unit: int, rows: slice, derivatives: Any) -> None:
    values = dense.flattened(units)
    if derivatives is None:
        for i in range(len(values)):
            values[i] = values[i] / (_F(1) + exp(-values[i]))
    else:
        kept = derivatives[first_unit * units.shape[1] :]
        for i in range(len(values)):
            gate = _F(1) / (_F(1) + exp(-values[i]))
            values[i] *= gate
            kept[i] = gate + values[i] * (_F(1) - gate)


@inner
def _noise_sds(raw: Any, constant: Any, factor: Any) -> None:
    """In place, through a softplus whose logarithm is a series, which vectorises where libm's call does not."""
    for i in range(len(raw)):
        small = exp(-abs(raw[i]))
        z, series = small / (_F(2) + small), _F(0)
        for coefficient in _LOG_SERIES:
            series = series * z * z + coefficient
        spread = max(raw[i], _F(0)) + z * series
        raw[i] = np.sqrt(constant + factor * spread * spread)


@inner
def _forward(networks: Any, member: int, x: Any, values: Any, sds: Any, work: Any, derivatives: Any) -> None:
    """At most a chunk of rows `x` `[B, D]`, to their `values` and noise `sds` `[B, L]`."""
    widths, count, size = networks.widths, -(-len(x) // WIDTH) * WIDTH, values.shape[1]
    units = work[: len(work) // CHUNK * count].reshape(len(work) // CHUNK, count)
    for column in range(widths[0]):
        shift, factor = networks.inputs[0, column], networks.inputs[1, column]
        for b in range(len(x)):
            units[column, b] = (x[b, column] - shift) * factor
        dense.clear(units[column][len(x) :])
    top = 0
    for width in widths[:-1]:
        top += width + 1
        for b in range(count):
            units[top - 1, b] = 1
    dense.forward(networks.weights[member], widths, True, units, slice(0, count), _silu, derivatives)
    for output in range(size):
        shift, scale, means = networks.outputs[0, output], networks.outputs[1, output], units[top + output]
        constant, factor = networks.noise[member, 0, output], networks.noise[member, 1, output]
        if widths[-1] > size:
            spreads = units[top + size + output]
            _noise_sds(spreads, constant, factor)
            for b in range(len(x)):
                values[b, output], sds[b, output] = shift + scale * means[b], scale * spreads[b]
        else:
            for b in range(len(x)):
                values[b, output], sds[b, output] = shift + scale * means[b], scale * math.sqrt(constant)


@native_in_place
def apply(networks: Any, members: Any, x: Any, values: Any, sds: Any, work: Any) -> None:
    """Each of S `members` at its own rows `x` `[S, N, D]`, into `values` and `sds` `[S, N, L]`."""
    for s in range(len(members)):
        for first in range(0, x.shape[1], CHUNK):
            rows = slice(first, first + CHUNK)
            _forward(networks, members[s], x[s, rows], values[s, rows], sds[s, rows], work, None)


@native_in_place
def apply_and_record(networks: Any, members: Any, x: Any, values: Any, sds: Any, work: Any, tape: Any) -> None:
    """`apply`, which keeps the activations' derivatives in a `tape` `[S, chunks, len(work)]`."""
    for s in range(len(members)):
        for first in range(0, x.shape[1], CHUNK):
            rows = slice(first, first + CHUNK)
            _forward(networks, members[s], x[s, rows], values[s, rows], sds[s, rows], work, tape[s, first // CHUNK])


@native_in_place
def pull_back(networks: Any, members: Any, upstream: Any, result: Any, work: Any, tape: Any) -> None:
    """From derivatives in the values `[S, N, L]` to those in the rows, in `result` `[S, N, D]`."""
    widths, height = networks.widths, len(work) // CHUNK
    for s in range(len(members)):
        for first in range(0, upstream.shape[1], CHUNK):
            given, found = upstream[s, first : first + CHUNK], result[s, first : first + CHUNK]
            count, top = -(-len(given) // WIDTH) * WIDTH, height - widths[-1]
            deltas, kept = work[: height * count].reshape(height, count), tape[s, first // CHUNK]
            dense.clear(work[top * count : height * count])
            for output in range(given.shape[1]):
                for b in range(len(given)):
                    deltas[top + output, b] = given[b, output] * networks.outputs[1, output]
            weights = networks.weights[members[s]]
            dense.backward(weights, widths, True, deltas, slice(0, count), times_derivative, kept, widths[0], None)
            for column in range(widths[0]):
                for b in range(len(given)):
                    found[b, column] = deltas[column, b] * networks.inputs[1, column]
