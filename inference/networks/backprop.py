"""Minibatch training of a SiLU network with a Gaussian prior, as one native float32 loop.

Each layer's input carries the scales of that layer's matrix and bias, so the weights are used as they are stored.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.native import dense
from dubio.native.adam import BETA1, adam_step, lerp
from dubio.native.exponential import exp
from dubio.native.jit import inner, native_in_place
from dubio.native.products import WIDTH

CONSTANT_NOISE, PREDICTED_NOISE, CLASSES = range(3)
PARAMETERS, GRADIENT, FIRST_MOMENT, SECOND_MOMENT, AVERAGE = range(5)  # along the first axis of a state `[5, K, P]`
BETA2 = 0.995
CLIP = 3.0  # a gradient's norm is clipped at this many times its recent root mean square
AVERAGING = 10.0  # the running average of the parameters spans about one in this many of the steps so far

_F = np.float32


class TrainingProblem(NamedTuple):
    """A member's parameters are its weights, then the log noise variance of each target."""

    x: np.ndarray  # [N, D]
    y: np.ndarray  # [N, L]
    sizes: np.ndarray  # [K]: each member's number of rows, by which its log joint is divided
    widths: np.ndarray
    scales: np.ndarray  # for each unit, that of the matrix or bias that it feeds
    likelihood: int
    least_noise: float
    centre: np.ndarray  # of each parameter's normal prior
    precision: np.ndarray  # of the same
    free: np.ndarray  # 0 for a parameter that is held
    dropout: float

    def workspace(self, rows: int) -> tuple[np.ndarray, ...]:
        """Activations, deltas, derivatives and scratch space, for one thread. Deltas stay zero in the padding."""
        values, deltas, derivatives = dense.workspace(3, len(self.scales), -(-rows // WIDTH) * WIDTH)
        biases = dense.bias_units(self.widths)
        values[biases] = self.scales[biases, None]
        return values, deltas, derivatives.reshape(-1), np.empty(len(values), np.int64)


@inner
def _silu(units: Any, first_unit: int, rows: slice, context: Any) -> None:
    """With dropout. It keeps the derivatives for the backward pass."""
    scales, kept_derivatives, rate, key = context
    values, scale = dense.flattened(units), scales[first_unit]
    derivatives = kept_derivatives[first_unit * units.shape[1] :]
    for i in range(len(values)):
        value = values[i]
        gate = _F(1) / (_F(1) + exp(-value))
        values[i] = scale * value * gate
        derivatives[i] = scale * gate * (_F(1) + value * (_F(1) - gate))
    if rate:
        _dropout(values, derivatives, rate, key + first_unit * units.shape[1])


@inner
def times_derivative(units: Any, first_unit: int, rows: slice, kept_derivatives: Any) -> None:
    deltas, derivatives = dense.flattened(units), kept_derivatives[first_unit * units.shape[1] :]
    for i in range(len(deltas)):
        deltas[i] *= derivatives[i]


@inner
def _dropout(values: Any, derivatives: Any, rate: float, key: int) -> None:
    """Each position's mask is a hash of it and the key, which vectorises where a generator would not."""
    limit, kept = np.uint32(rate * 2**32), _F(1 / (1 - rate))
    for i in range(len(values)):
        bits = np.uint32(key + i)
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
        bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
        mask = kept if bits >= limit else _F(0)
        values[i] *= mask
        derivatives[i] *= mask


@inner
def _softmax_deltas(y: Any, rows: Any, logits: Any, deltas: Any) -> None:
    """The derivative of the batch's mean cross-entropy."""
    for b in range(len(rows)):
        top, total = logits[0, b], _F(0)
        for c in range(len(logits)):
            top = max(top, logits[c, b])
        for c in range(len(logits)):
            deltas[c, b] = exp(logits[c, b] - top)
            total += deltas[c, b]
        for c in range(len(logits)):
            deltas[c, b] *= 1 / len(rows) / total
        deltas[int(y[rows[b], 0]), b] -= 1 / len(rows)


@inner
def _gaussian_deltas(problem: Any, rows: Any, outputs: Any, deltas: Any, log_noise: Any, noise_gradient: Any) -> None:
    """The derivatives of the batch's mean negative log likelihood, in the outputs and in `log_noise`."""
    targets, share = len(log_noise), 1 / len(rows)
    for target in range(targets):
        precision, total = math.exp(-log_noise[target]), 0.0
        for b in range(len(rows)):
            error = outputs[target, b] - problem.y[rows[b], target]
            if problem.likelihood == PREDICTED_NOISE:
                raw = outputs[targets + target, b]
                grown = exp(raw)
                sd = raw if raw > 15 else math.log(1.0 + grown)
                precision = 1 / (sd * sd + problem.least_noise)
                sd_gradient = sd * precision * (1 - error * error * precision)
                deltas[targets + target, b] = share * sd_gradient * grown / (1 + grown)
            else:
                total += share * 0.5 * (1 - error * error * precision)
            deltas[target, b] = share * error * precision
        noise_gradient[target] = total


@inner
def _add_prior(problem: Any, parameters: Any, gradient: Any, share: Any) -> None:
    centre, precision, free = problem.centre, problem.precision, problem.free
    for i in range(len(gradient)):
        gradient[i] = free[i] * (gradient[i] + share * precision[i] * (parameters[i] - centre[i]))


@native_in_place
def update(state: Any, member: int, rate: float, step: int) -> None:
    """Clip a member's gradient, take a step of Adam, and move the average."""
    parameters, gradient = state[PARAMETERS, member], state[GRADIENT, member]
    first, second = state[FIRST_MOMENT, member], state[SECOND_MOMENT, member]
    squared_norm, recent = _F(0), _F(0)
    for i in range(len(gradient)):
        squared_norm += gradient[i] * gradient[i]
        recent += second[i]
    factor = _F(CLIP * math.sqrt(recent / (1 - BETA2 ** (step - 1.0)) / (squared_norm + 1e-30)))
    if step > 1 and factor < 1:
        for i in range(len(gradient)):
            gradient[i] *= factor
    adam_step(parameters, gradient, first, second, rate * (1 - BETA1 ** float(step)), step, BETA2)
    lerp(state[AVERAGE, member], parameters, AVERAGING / (step + AVERAGING - 1))


@native_in_place
def run(problem: Any, state: Any, member: int, batches: Any, rates: Any, done: int, keys: Any, work: Any) -> None:
    """A member's gradient on each of its `batches` `[T, B]`, and an update at each of `rates`, if there are any.

    It has had `done` steps. `keys` `[T]` seed the dropout masks.
    """
    widths, (values, deltas, derivatives, scratch) = problem.widths, work
    parameters, gradient = state[PARAMETERS, member], state[GRADIENT, member]
    inputs, columns, size = values[: widths[0]], slice(0, values.shape[1]), len(parameters) - problem.y.shape[1]
    outputs, output_deltas = values[-widths[-1] :], deltas[-widths[-1] :]
    for step in range(len(batches)):
        rows, context = batches[step], (problem.scales, derivatives, problem.dropout, keys[step])
        for b in range(len(rows)):
            for column in range(len(inputs)):
                inputs[column, b] = problem.scales[0] * problem.x[rows[b], column]
        if problem.dropout and len(widths) == 2:
            _dropout(dense.flattened(inputs), derivatives, problem.dropout, keys[step])
        dense.forward(parameters, widths, True, values, columns, _silu, context)
        if problem.likelihood == CLASSES:
            _softmax_deltas(problem.y, rows, outputs, output_deltas)
            dense.clear(gradient[size:])
        else:
            _gaussian_deltas(problem, rows, outputs, output_deltas, parameters[size:], gradient[size:])
        dense.backward(parameters[:size], widths, True, deltas, columns, times_derivative, derivatives, 0, None)
        dense.weight_gradient(gradient, widths, True, values, deltas, columns, scratch, 0, 1)
        _add_prior(problem, parameters, gradient, _F(1 / problem.sizes[member]))
        if len(rates):
            update(state, member, rates[step], done + step + 1)
