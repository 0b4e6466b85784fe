"""Backpropagation and Adam for a fully connected network, as native float32 loops.

Activations are `[units, rows]`, so that every loop runs along the batch. Each layer's input carries that layer's scale
and a constant last row, which makes its matrix and its bias one block of the flat weights.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from dubio.inference.networks.products import WIDTH, dots, product
from dubio.native.jit import inner, native

CONSTANT_NOISE, PREDICTED_NOISE, CLASSES = range(3)
MOMENTUM, MEMORY, EPSILON = 0.9, 0.995, 1e-8  # Adam's
SPIKE = 3.0  # a gradient is cut to this many times the usual length
AVERAGING = 10.0  # the running average of the parameters spans about one in this many of the steps so far

_F = np.float32
_EXP_SERIES = tuple(_F(1 / math.factorial(power)) for power in range(6, -1, -1))


class Problem(NamedTuple):
    """A member's parameters are its weights, then the log noise variance of each target."""

    x: np.ndarray  # [N, D]
    y: np.ndarray  # [N, L]
    widths: np.ndarray
    scales: np.ndarray  # [layers, 2], of each matrix and bias
    likelihood: int
    least_noise: float
    centre: np.ndarray  # of each parameter's normal prior
    precision: np.ndarray  # of the same
    free: np.ndarray  # 0 for a parameter that is held
    dropout: float


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return types.float32(types.int32), generate


@numba.njit(inline="always")
def _exp(x: Any) -> Any:
    """A polynomial that vectorises, where libm's call does not. It is flat beyond 30, well clear of denormals."""
    x = min(max(x, _F(-30)), _F(30))
    doublings = np.floor(x * _F(1 / math.log(2)) + _F(0.5))
    rest, series = x - doublings * _F(math.log(2)), _F(0)
    for coefficient in _EXP_SERIES:
        series = series * rest + coefficient
    return series * _from_bits(np.int32((doublings + _F(127)) * _F(2**23)))


@inner
def _activate(values: Any, slopes: Any, scale: Any) -> None:
    """SiLU in place, and its derivative."""
    for i in range(len(values)):
        value = values[i]
        gate = _F(1) / (_F(1) + _exp(-value))
        values[i] = scale * value * gate
        slopes[i] = scale * gate * (_F(1) + value * (_F(1) - gate))


@inner
def _drop(values: Any, slopes: Any, rate: float, key: int) -> None:
    """Each position's mask is a hash of it and the key, which vectorises where a generator would not."""
    limit, kept = np.uint32(rate * 2**32), _F(1 / (1 - rate))
    for i in range(len(values)):
        bits = np.uint32(key + i)
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
        mask = kept if bits >= limit else _F(0)
        values[i] *= mask
        slopes[i] *= mask


@inner
def _output_gradient(problem: Any, rows: Any, outputs: Any, log_noise: Any, by_noise: Any) -> None:
    """Replace the outputs by the derivative in them of the batch's mean loss."""
    targets, share = len(log_noise), 1 / len(rows)
    for target in range(targets):
        by_noise[target] = 0
    for output in range(len(outputs)):
        for b in range(len(rows), outputs.shape[1]):  # the padding
            outputs[output, b] = 0
    if problem.likelihood == CLASSES:
        for b in range(len(rows)):
            top, total = outputs[0, b], _F(0)
            for c in range(len(outputs)):
                top = max(top, outputs[c, b])
            for c in range(len(outputs)):
                outputs[c, b] = _exp(outputs[c, b] - top)
                total += outputs[c, b]
            for c in range(len(outputs)):
                outputs[c, b] *= share / total
            outputs[int(problem.y[rows[b], 0]), b] -= share
        return
    for target in range(targets):
        precision = math.exp(-log_noise[target])
        for b in range(len(rows)):
            error = outputs[target, b] - problem.y[rows[b], target]
            if problem.likelihood == PREDICTED_NOISE:
                raw = outputs[targets + target, b]
                grown = _exp(raw)
                sd = raw if raw > 15 else math.log(1.0 + grown)
                precision = 1 / (sd * sd + problem.least_noise)
                by_sd = sd * precision * (1 - error * error * precision)
                outputs[targets + target, b] = share * by_sd * grown / (1 + grown)
            else:
                by_noise[target] += share * 0.5 * (1 - error * error * precision)
            outputs[target, b] = share * error * precision


@inner
def _adam(state: Any, rate: float, step: int) -> None:
    parameters, gradient, momentum, squares, average = state[0], state[1], state[2], state[3], state[4]
    length, usual = _F(0), _F(0)
    for i in range(len(gradient)):
        length += gradient[i] * gradient[i]
        usual += squares[i]
    cut = _F(min(1.0, SPIKE * math.sqrt(usual / (1 - MEMORY ** (step - 1.0)) / (length + 1e-30))) if step > 1 else 1.0)
    unbias, size = _F(1 / (1 - MEMORY ** float(step))), _F(rate)
    for i in range(len(gradient)):
        momentum[i] += _F(1 - MOMENTUM) * (cut * gradient[i] - momentum[i])
        squares[i] += _F(1 - MEMORY) * ((cut * gradient[i]) ** 2 - squares[i])
        parameters[i] -= size * momentum[i] / (np.sqrt(squares[i] * unbias) + _F(EPSILON))
    recent = _F(AVERAGING / (step + AVERAGING - 1))
    for i in range(len(gradient)):
        average[i] += recent * (parameters[i] - average[i])


@native
def run(problem: Any, state: Any, batches: Any, sizes: Any, rates: Any, done: int, keys: Any) -> None:
    """For each of K members, a gradient on each of its `batches` `[K, T, B]`, and a step of Adam at each of `rates`.

    `state` `[K, 5, P]` holds the parameters, their last gradient, Adam's two moments and the parameters' average, after
    `done` steps. The loss is minus the log joint over the member's rows, which number `sizes`. With no rates, it stays.
    """
    widths, scales, count = problem.widths, problem.scales, -(-batches.shape[2] // WIDTH) * WIDTH
    layers, weights = len(widths) - 1, state.shape[2] - problem.y.shape[1]
    tops = np.zeros(layers + 2, np.int64)  # where each layer's units start
    for layer in range(layers + 1):
        tops[layer + 1] = tops[layer] + widths[layer] + 1
    values, slopes = np.zeros((tops[-1], count), _F), np.zeros((tops[-1], count), _F)
    flat_values, flat_slopes = values.reshape(-1), slopes.reshape(-1)
    for layer in range(layers):
        for b in range(count):
            values[tops[layer + 1] - 1, b] = scales[layer, 1]
    for member in range(len(state)):
        parameters, gradient = state[member, 0], state[member, 1]
        for step in range(batches.shape[1]):
            rows, at = batches[member, step], 0
            for b in range(len(rows)):
                for column in range(widths[0]):
                    values[column, b] = scales[0, 0] * problem.x[rows[b], column]
            if problem.dropout and layers == 1:
                _drop(flat_values[: widths[0] * count], flat_slopes, problem.dropout, keys[member, step])
            for layer in range(layers):
                low, top, end = tops[layer], tops[layer + 1], tops[layer + 2] - 1
                block = parameters[at : at + (top - low) * (end - top)].reshape(top - low, end - top)
                product(block.T, values[low:top], values[top:end])
                at += block.size
                if layer + 1 < layers:
                    units, gates = flat_values[top * count : end * count], flat_slopes[top * count : end * count]
                    _activate(units, gates, scales[layer + 1, 0])
                    if problem.dropout:
                        _drop(units, gates, problem.dropout, keys[member, step] + top * count)
            _output_gradient(problem, rows, values[tops[-2] : tops[-1] - 1], parameters[weights:], gradient[weights:])
            for layer in range(layers - 1, -1, -1):
                low, top, end = tops[layer], tops[layer + 1], tops[layer + 2] - 1
                size = (top - low) * (end - top)
                at -= size
                dots(values[low:top], values[top:end], gradient[at : at + size].reshape(top - low, end - top))
                if layer:
                    block = parameters[at : at + size].reshape(top - low, end - top)
                    product(block[:-1], values[top:end], values[low : top - 1])
                    _multiply(flat_values[low * count : (top - 1) * count], flat_slopes[low * count :])
            _add_prior(problem, parameters, gradient, _F(1 / sizes[member]))
            if len(rates):
                _adam(state[member], rates[step], done + step + 1)


@inner
def _multiply(values: Any, factors: Any) -> None:
    for i in range(len(values)):
        values[i] *= factors[i]


@inner
def _add_prior(problem: Any, parameters: Any, gradient: Any, share: Any) -> None:
    centre, precision, free = problem.centre, problem.precision, problem.free
    for i in range(len(gradient)):
        gradient[i] = free[i] * (gradient[i] + share * precision[i] * (parameters[i] - centre[i]))
