"""Several networks that train side by side, each on its own rows: natively, or in plain torch."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.protocols import Data
from dubio.core.randomness import numpy_stream, torch_stream
from dubio.inference.networks import backprop
from dubio.inference.networks.backprop import AVERAGING, EPSILON, MEMORY, MOMENTUM, SPIKE
from dubio.models.architectures import Dense
from dubio.models.linear import LOG_NOISE_PRIOR
from dubio.models.neural_network import LEAST_NOISE, WEAK_PRIOR_SCALE, NeuralNetwork, mean_and_noise

_GRID = 2.0**-11  # of a standard deviation
_WORTH_A_THREAD, _MOST_IN_A_CALL = 10**7, 4 * 10**9  # multiplications in a forward pass, over all of a call's steps


def on_grid(values: Tensor) -> Tensor:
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
def repeatable() -> Iterator[None]:
    """Left to itself, cuDNN picks algorithms that add in a random order."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Trainer:
    """K members, of which each trains `counts` `[K, N]` times on each row, starting from `weights` `[K, P]`.

    A member's parameters are its weights and then its log noise variances, in float32 on the data's device. Its loss
    is minus the log joint of `model.program`, divided by its number of rows.
    """

    def __init__(
        self, model: NeuralNetwork, data: Data, counts: Tensor, weights: Tensor, batch_size: int, seed: int
    ) -> None:
        self.model, self.counts, self.widths = model, counts, model._widths(data.x, data.y)
        self.network = model._architecture(self.widths)
        self.native = isinstance(self.network, Dense) and data.device == CPU
        self.x, self.y = (on_grid(values).to(data.device, torch.float32).contiguous() for values in (data.x, data.y))
        self.sizes = counts.sum(1).to(self.x)
        self.batch_size = min(batch_size, int(counts.sum(1).max()))
        self.given_noise, self.steps, self.dropout = model._given_noise(data.scaling), 0, 0.0

        size, targets = self.network.size, data.y.shape[1]
        self.centre, self.precision, self.free = self.x.new_zeros(3, size + targets)
        self.centre[size:], self.precision[size:] = LOG_NOISE_PRIOR[0], LOG_NOISE_PRIOR[1] ** -2
        self.precision[:size], self.free[:size] = (model.prior_scale or WEAK_PRIOR_SCALE) ** -2, 1
        self.free[size:] = self.given_noise is None
        self._state = self.x.new_zeros(len(counts), 5, size + targets)
        self.parameters, self.average = self._state[:, 0], self._state[:, 4]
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
            length = max(1, _MOST_IN_A_CALL // (batches[:, 0].size * self.network.size))
            for part in (slice(first, first + length) for first in range(0, len(rates), length)):
                self._run(self._state, np.ascontiguousarray(batches[:, part]), rates[part])
                self.steps += len(rates[part])
            return
        for rate, rows in zip(rates.tolist(), torch.from_numpy(batches).to(self.x.device).unbind(1), strict=True):
            self.steps += 1
            adam_step(self._state, self._by_autograd(self.parameters, rows), rate, self.steps)

    def gradient(self, parameters: Tensor, rows: np.ndarray) -> Tensor:
        """Of each member's loss on its `rows` `[K, B]`, at any `parameters`. Training's own state is not touched."""
        if not self.native:
            return self._by_autograd(parameters, torch.from_numpy(rows).to(self.x.device))
        state = parameters[:, None].repeat(1, 2, 1)
        self._run(state, np.ascontiguousarray(rows[:, None]), np.zeros(0))
        return state[:, 1]

    def losses(self, parameters: Tensor, rows: Tensor) -> Tensor:
        weights, log_noise = parameters.split([self.network.size, self.y.shape[1]], 1)
        weights = self.network.dropped(weights, self.dropout, self._masks) if self.dropout else weights
        outputs = self.network.bound(weights)(self.x[rows])
        prior = 0.5 * (self.precision * (parameters - self.centre).square()).sum(1)
        return row_losses(self.model, outputs, self.y[rows], log_noise.exp()[:, None]).mean(1) + prior / self.sizes

    def _by_autograd(self, parameters: Tensor, rows: Tensor) -> Tensor:
        with torch.enable_grad(), repeatable():
            parameters = parameters.detach().requires_grad_()
            return torch.autograd.grad(self.losses(parameters, rows).sum(), parameters)[0] * self.free

    def _run(self, state: Tensor, batches: np.ndarray, rates: np.ndarray) -> None:
        assert isinstance(self.network, Dense)
        kind = backprop.PREDICTED_NOISE if self.model.heteroscedastic else backprop.CONSTANT_NOISE
        problem = backprop.Problem(
            x=self.x.numpy(),
            y=self.y.numpy(),
            widths=np.array(self.widths),
            scales=np.array(self.network.scales, np.float32),
            likelihood=backprop.CLASSES if self.model.classifies else kind,
            least_noise=LEAST_NOISE,
            centre=self.centre.numpy(),
            precision=self.precision.numpy(),
            free=self.free.numpy(),
            dropout=float(self.dropout),
        )
        arrays, sizes, keys = state.numpy(), self.sizes.numpy(), np.zeros(batches.shape[:2], np.int64)
        keys = self._rng.integers(2**32, size=keys.shape) if self.dropout else keys

        def work(members: slice) -> None:
            backprop.run(problem, arrays[members], batches[members], sizes[members], rates, self.steps, keys[members])

        workers = min(len(state), torch.get_num_threads(), batches.size * self.network.size // _WORTH_A_THREAD)
        if workers < 2:
            return work(slice(None))
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(work, [slice(member, member + 1) for member in range(len(state))]))


def adam_step(state: Tensor, gradient: Tensor, rate: float, step: int) -> None:
    """On a `state` as in `backprop.run`. It is written out, as importing torch.optim takes longer than a small fit."""
    parameters, _, momentum, squares, average = state.unbind(1)
    if step > 1:
        usual = squares.sum(1, keepdim=True) / (1 - MEMORY ** (step - 1))
        gradient = gradient * (SPIKE * (usual / (gradient.square().sum(1, keepdim=True) + 1e-30)).sqrt()).clamp_max(1)
    momentum.lerp_(gradient, 1 - MOMENTUM)
    squares.lerp_(gradient.square(), 1 - MEMORY)
    parameters.addcdiv_(momentum, (squares / (1 - MEMORY**step)).sqrt_().add_(EPSILON), value=-rate)
    average.lerp_(parameters, AVERAGING / (step + AVERAGING - 1))


def cosine_rates(peak: float, steps: int) -> np.ndarray:
    """A short warm-up, and then a fall to zero."""
    step = np.arange(1, steps + 1)
    return peak * np.minimum(step / 20, 0.5 + 0.5 * np.cos(math.pi * (step - 1) / steps))
