"""Several networks that train side by side, each on its own rows: natively, or in plain torch."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.protocols import Data
from dubio.core.randomness import numpy_stream, torch_stream
from dubio.inference.networks import backprop
from dubio.inference.networks.backprop import AVERAGE, AVERAGING, BETA2, CLIP, GRADIENT, PARAMETERS
from dubio.models.architectures import Dense
from dubio.models.linear import LOG_NOISE_PRIOR
from dubio.models.neural_network import LEAST_NOISE, WEAK_PRIOR_SCALE, NeuralNetwork, mean_and_noise
from dubio.native.adam import BETA1, torch_adam_step

_GRID = 2.0**-11  # of a standard deviation
# Work is the multiplications in a forward pass, over all of a call's steps.
_MIN_WORK_PER_THREAD, _MAX_WORK_PER_CALL = 10**7, 4 * 10**9


def quantised(values: Tensor) -> Tensor:
    """Training amplifies the smallest difference, so the rounding errors of a change of units must not reach it."""
    return (values / _GRID).round() * _GRID


def row_losses(model: NeuralNetwork, outputs: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """Minus the log likelihood of each row under each member, `[K, N]`, without its constant."""
    if model.classifies:
        # A mask rather than a gather, whose derivative on a GPU adds in a random order.
        is_label = y == torch.arange(outputs.shape[-1], device=y.device)
        return -outputs.log_softmax(-1).where(is_label, 0.0).sum(-1)
    mean, noise = mean_and_noise(outputs) if model.heteroscedastic else (outputs, noise)
    return 0.5 * ((y - mean).square() / noise + noise.log()).sum(-1)


@contextmanager
def deterministic_cudnn(device: torch.device) -> Iterator[None]:
    """Left to itself, cuDNN picks algorithms that add in a random order, and rounds to TF32.

    `cudnn.flags` would read `allow_tf32`, which raises once a user has set an `fp32_precision`.
    """
    cudnn: Any = torch.backends.cudnn
    wanted: list[tuple[Any, str, Any]] = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    wanted += [(operation, "fp32_precision", "ieee") for operation in (cudnn.conv, cudnn.rnn)]
    with ExitStack() as restoring:
        for owner, flag, value in wanted if device.type == "cuda" else ():
            restoring.callback(setattr, owner, flag, getattr(owner, flag))
            setattr(owner, flag, value)
        yield


class Trainer:
    """K members, of which each trains `counts` `[K, N]` times on each row, starting from `weights` `[K, P]`.

    A member's parameters are its weights and then its log noise variances, in float32 on the data's device. Its loss
    is minus the log joint of `model.program`, divided by its number of rows.

    It follows Adam (Kingma and Ba, 2015), with these departures: gradients are clipped against their recent norm, the
    first moment is not corrected for its bias, which adds to the warm-up, and the answer is a running average of the
    iterates (Polyak and Juditsky, 1992).
    """

    def __init__(
        self,
        model: NeuralNetwork,
        data: Data,
        counts: Tensor,
        weights: Tensor,
        batch_size: int,
        seed: int,
        dropout: float = 0.0,
    ) -> None:
        self.model, self.counts, self.widths = model, counts, model._widths(data.x, data.y)
        self.network = model._architecture(self.widths)
        self.native = isinstance(self.network, Dense) and data.device == CPU
        self.x, self.y = (quantised(values).to(data.device, torch.float32).contiguous() for values in (data.x, data.y))
        self.sizes = counts.sum(1).to(self.x)
        self.batch_size = min(batch_size, int(counts.sum(1).max()))
        self.given_noise, self.steps, self.dropout = model._given_noise(data.scaling), 0, dropout

        size, targets = self.network.size, data.y.shape[1]
        self.centre, self.precision, self.free = self.x.new_zeros(3, size + targets)
        self.centre[size:], self.precision[size:] = LOG_NOISE_PRIOR[0], LOG_NOISE_PRIOR[1] ** -2
        self.precision[:size], self.free[:size] = (model.prior_scale or WEAK_PRIOR_SCALE) ** -2, 1
        self.free[size:] = self.given_noise is None
        self._state = self.x.new_zeros(5, len(counts), size + targets)
        self.parameters, self.average = self._state[PARAMETERS], self._state[AVERAGE]
        self.parameters[:, :size] = weights
        self.parameters[:, size:] = -1.0 if self.given_noise is None else self.given_noise.log()
        self.average.copy_(self.parameters)

        self._rows = [np.repeat(np.arange(counts.shape[1]), row.long().numpy()) for row in counts]
        self._queues = [rows[:0] for rows in self._rows]
        self._rng, self._masks = numpy_stream(seed, "batches"), torch_stream(seed, "masks")

    def batches(self, steps: int) -> np.ndarray:
        """The next rows `[K, steps, B]`. Each member passes over all of its own in turn."""
        needed, taken = steps * self.batch_size, []
        for member, (rows, queue) in enumerate(zip(self._rows, self._queues, strict=True)):
            if len(queue) < needed:
                passes = np.tile(rows, (-(-needed // len(rows)), 1))
                passes = passes if len(rows) == self.batch_size else self._rng.permuted(passes, axis=1)
                queue = np.concatenate([queue, passes.reshape(-1)])
            taken.append(queue[:needed])
            self._queues[member] = queue[needed:]
        return np.stack(taken).reshape(-1, steps, self.batch_size)

    def advance(self, rates: np.ndarray) -> None:
        """A step of Adam at each rate."""
        batches = self.batches(len(rates))
        if self.native:
            # Ctrl-C is heard only between native calls.
            length = max(1, _MAX_WORK_PER_CALL // (batches[:, 0].size * self.network.size))
            for part in (slice(first, first + length) for first in range(0, len(rates), length)):
                self._run(self._state.numpy(), np.ascontiguousarray(batches[:, part]), rates[part])
                self.steps += len(rates[part])
            return
        for rate, rows in zip(rates.tolist(), torch.from_numpy(batches).to(self.x.device).unbind(1), strict=True):
            self.steps += 1
            self.update(self._state, self._autograd_gradient(self.parameters, rows), rate, self.steps)

    def update(self, state: Tensor, gradient: Tensor, rate: float, step: int) -> None:
        """Clip the `gradient` `[K, P]`, take a step of Adam on any `state` `[5, K, P]`, and move its average."""
        if self.native:
            state[GRADIENT], array = gradient, state.numpy()
            for member in range(len(gradient)):
                backprop.update(array, member, rate, step)
            return
        parameters, _, first, second, average = state.unbind()
        if step > 1:
            recent = second.sum(1, keepdim=True) / (1 - BETA2 ** (step - 1))
            factor = CLIP * (recent / (gradient.square().sum(1, keepdim=True) + 1e-30)).sqrt()
            gradient = gradient * factor.clamp_max(1)
        torch_adam_step(parameters, gradient, first, second, rate * (1 - BETA1**step), step, BETA2)
        average.lerp_(parameters, AVERAGING / (step + AVERAGING - 1))

    def gradient(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        """Of each member's loss on its `rows` `[K, B]`, at any `parameters`. Training's own state is not touched."""
        if not self.native:
            return self._autograd_gradient(parameters, torch.from_numpy(rows).to(self.x.device))
        state = torch.stack([parameters, parameters])
        self._run(state.numpy(), np.ascontiguousarray(rows[:, None]), np.zeros(0))
        return state[GRADIENT]

    def losses(self, parameters: Tensor, rows: Tensor) -> Tensor:
        weights, log_noise = parameters.split([self.network.size, self.y.shape[1]], 1)
        weights = self.network.dropped(weights, self.dropout, self._masks) if self.dropout else weights
        outputs = self.network.bound(weights)(self.x[rows])
        prior = 0.5 * (self.precision * (parameters - self.centre).square()).sum(1)
        return row_losses(self.model, outputs, self.y[rows], log_noise.exp()[:, None]).mean(1) + prior / self.sizes

    def _autograd_gradient(self, parameters: Tensor, rows: Tensor) -> Tensor:
        with torch.enable_grad(), deterministic_cudnn(self.x.device):
            parameters = parameters.detach().requires_grad_()
            return torch.autograd.grad(self.losses(parameters, rows).sum(), parameters)[0] * self.free

    @cached_property
    def _problem(self) -> backprop.TrainingProblem:
        assert isinstance(self.network, Dense)
        kind = backprop.PREDICTED_NOISE if self.model.heteroscedastic else backprop.CONSTANT_NOISE
        repeats = [count for width in self.widths[:-1] for count in (width, 1)]
        return backprop.TrainingProblem(
            x=self.x.numpy(),
            y=self.y.numpy(),
            sizes=self.sizes.numpy(),
            widths=np.array(self.widths),
            scales=np.repeat(np.append(self.network.scales, 1), [*repeats, self.widths[-1]]).astype(np.float32),
            likelihood=backprop.CLASSES if self.model.classifies else kind,
            least_noise=LEAST_NOISE,
            centre=self.centre.numpy(),
            precision=self.precision.numpy(),
            free=self.free.numpy(),
            dropout=float(self.dropout),
        )

    @cached_property
    def _workspace(self) -> tuple[np.ndarray, ...]:
        return self._problem.workspace(self.batch_size)

    def _run(self, state: np.ndarray, batches: np.ndarray, rates: np.ndarray) -> None:
        assert batches.shape[::2] == (state.shape[1], self.batch_size), "native loops do not check their bounds"
        problem, shape = self._problem, batches.shape[:2]
        keys = self._rng.integers(2**32, size=shape) if self.dropout else np.zeros(shape, np.int64)
        workers = min(len(batches), torch.get_num_threads(), batches.size * self.network.size // _MIN_WORK_PER_THREAD)

        def train(member: int) -> None:
            work = self._workspace if workers < 2 else problem.workspace(self.batch_size)
            backprop.run(problem, state, member, batches[member], rates, self.steps, keys[member], work)

        with ThreadPoolExecutor(workers) if workers > 1 else nullcontext() as pool:
            list((pool.map if pool else map)(train, range(len(batches))))


def cosine_rates(peak: float, steps: int) -> np.ndarray:
    """A short warm-up, and then a fall to zero."""
    step = np.arange(1, steps + 1)
    return peak * np.minimum(step / 20, 0.5 + 0.5 * np.cos(math.pi * (step - 1) / steps))
