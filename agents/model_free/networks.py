"""The networks that all these agents train, and their native implementation.

An agent works out its loss's derivative in a network's few outputs, and the network does the rest. So each algorithm
is written once, in float32 NumPy, whether its networks run natively or in torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.model_free import passes
from dubio.agents.model_free.passes import AVERAGE, GRADIENT, TARGET, WEIGHTS
from dubio.native.adam import BETA2, adam_step, lerp
from dubio.native.dense import bias_units, unit_count, workspace
from dubio.native.products import WIDTH

AVERAGING = 30.0  # the average of the weights spans about one in this many of the steps so far
_LAST_LAYER = 0.1  # small first outputs: a flat policy, and values near their common level
_MIN_WORK_PER_THREAD = 3_000_000  # multiplications in a pass


def initial_weights(widths: tuple[int, ...], members: int, rng: np.random.Generator) -> np.ndarray:
    """`[members, P]`, each uniform within one over the root of its layer's inputs."""
    blocks = [rng.uniform(-1, 1, (members, (below + 1) * above)) / below**0.5 for below, above in pairwise(widths)]
    blocks[-1] *= _LAST_LAYER
    return np.concatenate(blocks, 1).astype(np.float32)


def dense(weights: Tensor, widths: tuple[int, ...], x: Tensor) -> Tensor:
    """The plain twin of `passes.forward`: `[K, P]` and `[B, D]` to `[K, B, L]`."""
    x = x.to(weights).expand(len(weights), -1, -1)
    for depth, piece in enumerate(weights.split([(below + 1) * above for below, above in pairwise(widths)], 1)):
        block = piece.unflatten(1, (widths[depth + 1], -1)).mT
        x = torch.baddbmm(block[:, -1:], x.relu() if depth else x, block[:, :-1])
    return x


class Network(ABC):
    """K `members` with layers of these `widths`, with their optimiser, their target and their average.

    A member takes normalised states `[B, D]`, and a critic takes choices `[B, A]` as well.
    """

    widths: tuple[int, ...]
    members: int
    state: Tensor  # [6, P], with the rows named in `passes`
    steps = 0

    @abstractmethod
    def forward(
        self, states: np.ndarray, choices: np.ndarray | None = None, *, target: bool = False, members: int | None = None
    ) -> np.ndarray:
        """The outputs `[K, B, L]` of all members, or of the first `members`. Derivatives are of the last call."""

    @abstractmethod
    def backward(self, upstream: np.ndarray) -> None:
        """Set the gradient of a loss, from its derivative `[K, B, L]` in the outputs."""

    @abstractmethod
    def choice_gradient(self, upstream: np.ndarray, size: int) -> np.ndarray:
        """The loss's derivative `[B, size]` in the last inputs, which are the choices."""

    @abstractmethod
    def step(self, rate: float) -> None:
        """Descend the gradient by Adam."""

    @abstractmethod
    def move_target(self, share: float) -> None:
        """Polyak averaging; a share of 1 is a copy."""

    def regress(self, states: np.ndarray, choices: np.ndarray | None, targets: np.ndarray, rate: float) -> None:
        """A step of each member of a critic down half its mean squared error from the `targets` `[B]`."""
        self.backward((self.forward(states, choices) - targets[:, None]) / len(targets))
        self.step(rate)

    def forward_one(self, state: np.ndarray) -> np.ndarray:
        """`forward` for one member and one state: `[D]` to `[L]`."""
        return self.forward(state[None])[0, 0]

    def backward_one(self, upstream: np.ndarray) -> None:
        """`backward` after `forward_one`."""
        self.backward(upstream[None, None])

    def differentiable(self, weights: Tensor, states: Tensor, choices: Tensor | None = None) -> Tensor:
        """`forward` in torch, for any flat `weights` `[P]`, such as a row of `state`. Not for an encoder."""
        x = states if choices is None else torch.cat([states.to(choices), choices], 1)
        return dense(weights.view(self.members, -1), self.widths, x)

    def count_step(self) -> float:
        """Count a step, and give its share of the average."""
        self.steps += 1
        return AVERAGING / (self.steps + AVERAGING - 1)

    def snapshot(self) -> dict[str, Any]:
        return {"state": self.state, "steps": self.steps}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.state.copy_(snapshot["state"])
        self.steps = snapshot["steps"]


class NativeNetwork(Network):
    """On the CPU, with no encoder. `state` is shared with torch, so `dense` can differentiate the same weights."""

    def __init__(self, widths: tuple[int, ...], weights: np.ndarray) -> None:
        self.widths, self.members, self._widths = widths, len(weights), np.array(widths)
        self._state = np.zeros((6, weights.size), np.float32)
        self._state[[WEIGHTS, TARGET, AVERAGE]] = weights.ravel()
        self.state = torch.from_numpy(self._state)
        self._flat_rows, self._rows = list(self._state), list(self._state.reshape(6, *weights.shape))
        self._units, self._capacity, self._parts = unit_count(widths), 0, 1
        self._one_values, self._one_deltas = np.zeros((2, self._units), np.float32)

    def forward(
        self, states: np.ndarray, choices: np.ndarray | None = None, *, target: bool = False, members: int | None = None
    ) -> np.ndarray:
        x = states if choices is None else np.concatenate((states, choices), 1)
        x = self._checked(x, (len(x), self.widths[0]))
        if len(x) > self._capacity:
            self._allocate(len(x))
        outputs = np.empty((members or self.members, len(x), self.widths[-1]), np.float32)
        weights = self._rows[TARGET if target else WEIGHTS][: len(outputs)]
        self._shape, worth = outputs.shape, len(x) * weights.size // _MIN_WORK_PER_THREAD
        self._parts = min(worth, torch.get_num_threads()) if worth > 1 else 1
        self._run(passes.forward, weights, self._widths, x, self._values, outputs)
        return outputs

    def backward(self, upstream: np.ndarray) -> None:
        self._backpropagate(upstream, 0)
        gradient, count = self._rows[GRADIENT], self._shape[1]
        self._run(passes.weight_gradient, gradient, self._widths, self._values, self._deltas, count, self._scratch)

    def choice_gradient(self, upstream: np.ndarray, size: int) -> np.ndarray:
        self._backpropagate(upstream, size)
        return self._deltas[: self._shape[0], self.widths[0] - size : self.widths[0], : self._shape[1]].sum(0).T

    def forward_one(self, state: np.ndarray) -> np.ndarray:
        state = self._checked(state, self.widths[:1])
        passes.forward_one(self._flat_rows[WEIGHTS], self._widths, state, self._one_values)
        return self._one_values[-self.widths[-1] :].copy()

    def backward_one(self, upstream: np.ndarray) -> None:
        upstream, state = self._checked(upstream, self.widths[-1:]), self._flat_rows
        passes.backward_one(state[WEIGHTS], self._widths, upstream, self._one_values, self._one_deltas, state[GRADIENT])

    def step(self, rate: float) -> None:
        share, (weights, gradient, first, second, _, average) = self.count_step(), self._flat_rows
        adam_step(weights, gradient, first, second, rate, self.steps, BETA2)
        lerp(average, weights, share)

    def move_target(self, share: float) -> None:
        lerp(self._flat_rows[TARGET], self._flat_rows[WEIGHTS], float(share))

    @staticmethod
    def _checked(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        assert values.shape == shape, "native loops do not check their bounds"
        return np.ascontiguousarray(values, np.float32)

    def _backpropagate(self, upstream: np.ndarray, inputs: int) -> None:
        self._scratch = np.empty((self._parts, self._units), np.int64)
        upstream, weights = self._checked(upstream, self._shape), self._rows[WEIGHTS][: self._shape[0]]
        self._run(passes.backward, weights, self._widths, upstream, self._values, self._deltas, inputs, self._scratch)

    def _allocate(self, rows: int) -> None:
        # Each unit gets an odd number of whole cache lines, or all units would compete for the same few.
        self._capacity = (-(-rows // WIDTH) | 1) * WIDTH
        self._values, self._deltas = workspace(2, self.members, self._units, self._capacity)
        self._values[:, bias_units(self._widths)] = 1

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(max(torch.get_num_threads() - 1, 1))

    def _run(self, function: Callable[..., None], *arguments: Any) -> None:
        others = [self._pool.submit(function, *arguments, part, self._parts) for part in range(1, self._parts)]
        function(*arguments, 0, self._parts)
        for other in others:
            other.result()
