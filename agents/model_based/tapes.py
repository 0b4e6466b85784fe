"""Forward passes that keep what their backward passes need, so that a gradient can run back through a rollout."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_based import network_loops
from dubio.agents.model_based.regression import NativeNetworks, ParticleFunctions
from dubio.agents.model_free import passes
from dubio.native.dense import CHUNK, bias_units, unit_count, workspace
from dubio.native.products import WIDTH

# At rows [S, N, I]: values and noise sds [S, N, L], and the map from derivatives in the values to those in the rows.
Recorded = tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]


def recorded_by_torch(function: Callable[[Tensor], tuple[Tensor, Tensor]], x: np.ndarray) -> Recorded:
    """The plain twin of `recorded_natively`, which takes any function."""
    values, sds = function(rows := torch.tensor(x, requires_grad=True))

    def pull_back(upstream: np.ndarray) -> np.ndarray:
        return derivatives([values], [upstream], [rows])[0]

    return values.detach().numpy(), sds.detach().numpy(), pull_back


def derivatives(outputs: list[Any], upstream: list[np.ndarray], inputs: list[Tensor]) -> list[np.ndarray]:
    """By autograd, where an output may be a constant and an input may go unused."""
    pairs = [pair for pair in zip(outputs, upstream, strict=True) if getattr(pair[0], "requires_grad", False)]
    if not pairs:
        return [np.zeros(each.shape) for each in inputs]
    weights = [torch.from_numpy(weight) for _, weight in pairs]
    found = torch.autograd.grad([output for output, _ in pairs], inputs, weights, materialize_grads=True)
    return [each.nan_to_num(0, 0, 0).numpy() for each in found]


def recorded_natively(native: NativeNetworks, x: np.ndarray) -> Recorded:
    networks, members, work = native.networks, native.members, native.work
    assert (len(x), x.shape[2]) == (len(members), networks.widths[0]), "native loops do not check their bounds"
    values, sds = np.empty((2, *x.shape[:2], networks.outputs.shape[1]))
    tape = np.empty((len(x), -(-x.shape[1] // CHUNK), len(work)), np.float32)
    network_loops.apply_and_record(networks, members, np.ascontiguousarray(x), values, sds, work, tape)

    def pull_back(upstream: np.ndarray) -> np.ndarray:
        result = np.empty(x.shape)
        network_loops.pull_back(networks, members, np.ascontiguousarray(upstream), result, work, tape)
        return result

    return values, sds, pull_back


class _NativeStep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, native: NativeNetworks) -> tuple[Tensor, Tensor]:
        values, sds, context.pull_back = recorded_natively(native, x.detach().numpy())
        context.mark_non_differentiable(spreads := torch.from_numpy(sds))
        return torch.from_numpy(values), spreads

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(context.pull_back(upstream[0].numpy())), None


class TapedFunctions(ParticleFunctions):
    """Plain networks run natively even where a gradient is wanted. None runs through the size of the noise."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(self._native, NativeNetworks):
            return _NativeStep.apply(x, self._native)
        values, sds = super().__call__(x)
        return values, sds.detach()

    def recorded(self, x: np.ndarray) -> Recorded:
        if isinstance(self._native, NativeNetworks):
            return recorded_natively(self._native, x)
        return recorded_by_torch(self, x)


class UnrolledActor:
    """A ReLU network with these `widths`, applied to as many `rows` at each of some `steps`."""

    def __init__(self, widths: tuple[int, ...], steps: int, rows: int) -> None:
        self._widths, self._rows = np.array(widths), rows
        capacity = (-(-rows // WIDTH) | 1) * WIDTH
        self._values, self._deltas = workspace(2, steps, unit_count(widths), capacity)
        self._values[:, bias_units(self._widths)] = 1
        self._scratch = np.empty((1, unit_count(widths)), np.int64)

    def forward(self, weights: np.ndarray, step: int, x: np.ndarray) -> np.ndarray:
        """Float32 `[1, P]` and `[B, D]` to `[B, A]`."""
        assert x.shape == (self._rows, self._widths[0]), "native loops do not check their bounds"
        outputs = np.empty((1, self._rows, self._widths[-1]), np.float32)
        passes.forward(weights, self._widths, x, self._values[step : step + 1], outputs, 0, 1)
        return outputs[0]

    def backward(self, weights: np.ndarray, step: int, upstream: np.ndarray) -> np.ndarray:
        """From derivatives in that step's outputs `[B, A]` to those in its inputs `[B, D]`."""
        values, deltas, inputs = self._values[step : step + 1], self._deltas[step : step + 1], int(self._widths[0])
        upstream = np.ascontiguousarray(upstream[None], np.float32)
        passes.backward(weights, self._widths, upstream, values, deltas, inputs, self._scratch, 0, 1)
        return deltas[0, :inputs, : self._rows].T

    def weight_gradient(self, weights: np.ndarray, steps: int) -> np.ndarray:
        """`[P]`, summed over the first `steps`, after their `backward`."""
        each = np.empty((steps, weights.size), np.float32)
        passes.weight_gradient(each, self._widths, self._values, self._deltas, self._rows, self._scratch, 0, 1)
        return each.sum(0)
