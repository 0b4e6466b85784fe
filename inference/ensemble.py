"""Deep ensembles whose members train together, as batched products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.errors import warn
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data, Method, Model
from dubio.core.randomness import balanced_choice, normal, torch_stream
from dubio.core.settings import Count, Positive
from dubio.inference.beliefs.network import NetworkBelief
from dubio.models.linear import LOG_NOISE_PRIOR
from dubio.models.neural_network import (
    WEIGHT_PRIOR_SD,
    NeuralNetwork,
    forward,
    mean_and_noise,
    unpack,
    weight_count,
)

_CHECK_EVERY, _PATIENCE = 20, 400  # steps
_MOST_HELD_OUT = 2000  # rows for each member
_GRID = 2.0**-11  # of a standard deviation
_SHRINKAGE_ROWS = 15  # with this many rows, half of a heteroscedastic network's noise is a constant
_WARM_SHARE = 6  # a warm start takes this many times fewer steps


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method, kind="ensemble"):
    """`members` networks, each started elsewhere and trained towards its MAP by at most `steps` steps of Adam.

    Each member holds out other rows: a fold, or with `bootstrap` those that its resample misses. Their errors
    decide when training stops and how large the noise is, so that intervals do not rest on training errors.
    """

    members: Count = 5
    steps: Count = 2400
    batch_size: Count = 128
    learning_rate: Positive = 0.05
    bootstrap: bool = False

    def _supports(self, model: Model) -> bool:
        return isinstance(model, NeuralNetwork)

    def _fit(self, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
        # Training amplifies the smallest difference, so the rounding errors of a change of units must not reach it.
        data = Data((data.x / _GRID).round() * _GRID, (data.y / _GRID).round() * _GRID, data.scaling)
        widths, steps = model._widths(data.x, data.y), self.steps
        weights = normal(torch_stream(seed, "weights"), self.members, weight_count(widths))
        if isinstance(start, NetworkBelief) and start.members.shape == weights.shape:
            weights, steps = start.members, max(1, steps // _WARM_SHARE)
        counts = self._row_counts(len(data.x), torch_stream(seed, "rows"))
        held_out = _HeldOut(model, widths, data, counts == 0)
        with torch.enable_grad():
            self._train(model, widths, data, weights, counts, steps, held_out, torch_stream(seed, "batches"))
        return NetworkBelief(model, widths, held_out.best_weights, *held_out.best_noise)

    def _row_counts(self, rows: int, generator: torch.Generator) -> Tensor:
        """How often each member trains on each row, `[K, N]`. A row keeps its fold when more rows are added."""
        if self.bootstrap:
            picks = torch.randint(rows, (self.members, rows), generator=generator)
            return torch.zeros(picks.shape, dtype=torch.float64).scatter_add(1, picks, torch.ones(picks.shape).double())
        folds = balanced_choice(generator, max(self.members, 5), rows)
        return ((folds != torch.arange(self.members)[:, None]) | (rows == 1)).double()

    def _train(
        self,
        model: NeuralNetwork,
        widths: tuple[int, ...],
        data: Data,
        weights: Tensor,
        counts: Tensor,
        steps: int,
        held_out: "_HeldOut",
        generator: torch.Generator,
    ) -> None:
        rows, targets = data.y.shape
        parameters = torch.cat([weights, weights.new_full((self.members, targets), -1.0)], 1).requires_grad_()
        momentum, squares = torch.zeros_like(parameters), torch.zeros_like(parameters)
        batches = balanced_batches(rows, self.batch_size, generator)
        with progress("training the ensemble", steps) as bar:
            for step, batch in zip(range(1, steps + 1), batches, strict=False):
                scaled = counts[:, batch] * (rows / len(batch))
                loss = negative_log_joint(model, widths, parameters, data.x[batch], data.y[batch], scaled).sum() / rows
                (gradient,) = torch.autograd.grad(loss, parameters)
                # Adam, written out: importing torch.optim takes longer than a small fit.
                rate = self.learning_rate * min(step / 20, 0.5 + 0.5 * math.cos(math.pi * (step - 1) / steps))
                momentum.lerp_(gradient, 0.1)
                squares.lerp_(gradient.square(), 0.001)
                parameters.data.addcdiv_(momentum, (squares / (1 - 0.999**step)).sqrt_().add_(1e-8), value=-rate)
                bar.update()
                if step % _CHECK_EVERY == 0 or step in (5, 10, steps):
                    held_out.consider(parameters.detach()[:, :-targets], step)
                    if step > 2 * held_out.best_step + _PATIENCE:
                        break
        if not math.isfinite(held_out.best_loss):
            warn("do not trust this Ensemble fit: training diverged; lower its learning_rate")


def balanced_batches(rows: int, size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Endless minibatches that pass over all rows in turn."""
    while True:
        yield from torch.randperm(rows, generator=generator).tensor_split(-(-rows // size))


def _losses(model: NeuralNetwork, outputs: Tensor, y: Tensor, noise: Tensor) -> Tensor:
    """Minus the log likelihood of each row under each member, `[K, N]`, without its constant."""
    if model._classifies:
        return -outputs.log_softmax(-1).gather(-1, y.long().expand(*outputs.shape[:-1], 1))[..., 0]
    mean, noise = mean_and_noise(outputs) if model.heteroscedastic else (outputs, noise)
    return 0.5 * ((y - mean).square() / noise + noise.log()).sum(-1)


def negative_log_joint(
    model: NeuralNetwork, widths: tuple[int, ...], parameters: Tensor, x: Tensor, y: Tensor, counts: Tensor
) -> Tensor:
    """That of `model.program`, for each member's weights and log noise variances, with rows counted `counts` times."""
    weights, log_noise = parameters.split([weight_count(widths), y.shape[1]], 1)
    losses = _losses(model, forward(unpack(weights, widths), x[None]), y, log_noise.exp()[:, None])
    centre, sd = LOG_NOISE_PRIOR
    prior = weights.square().sum(1) / (2 * WEIGHT_PRIOR_SD**2) + (log_noise - centre).square().sum(1) / (2 * sd**2)
    return (counts * losses).sum(1) + prior


class _HeldOut:
    """Keeps the weights at the step where the members, together, did best on the rows that they do not train on."""

    def __init__(self, model: NeuralNetwork, widths: tuple[int, ...], data: Data, unseen: Tensor) -> None:
        most = min(int(unseen.sum(1).max()), _MOST_HELD_OUT)
        rows = unseen.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
        self._model, self._widths, self._rows = model, widths, len(data.x)
        self._x, self._y, self._real = data.x[rows], data.y[rows], unseen.gather(1, rows)
        self.best_loss, self.best_step = math.inf, 0
        self.best_weights = data.x.new_zeros(len(rows), weight_count(widths))
        self.best_noise = torch.ones_like(data.y[0]), torch.zeros_like(data.y[0])

    def consider(self, weights: Tensor, step: int) -> None:
        loss, noise = self._score(forward(unpack(weights, self._widths), self._x)[self._real], self._y[self._real])
        if loss < self.best_loss:
            self.best_loss, self.best_step, self.best_weights, self.best_noise = loss, step, weights.clone(), noise

    def _score(self, outputs: Tensor, y: Tensor) -> tuple[float, tuple[Tensor, Tensor]]:
        """The held-out loss, with the constant noise variance and the factor on a predicted one that achieve it."""
        if len(y) == 0:
            return 0.0, self.best_noise
        if self._model._classifies:
            return float(_losses(self._model, outputs, y, self.best_noise[0]).mean()), self.best_noise
        mean, shape = mean_and_noise(outputs) if self._model.heteroscedastic else (outputs, torch.ones_like(y))
        # The added term keeps the noise positive, and matters only where there are very few rows.
        errors = (y - mean).square() + self._rows**-3.0
        share = _SHRINKAGE_ROWS / (_SHRINKAGE_ROWS + self._rows) if self._model.heteroscedastic else 1.0
        constant, factor = share * errors.mean(0), (1 - share) * errors.mean(0) / shape.mean(0)
        noise = constant + factor * shape
        excess = (errors / noise).mean(0)
        return float((excess.log() + noise.log().mean(0)).sum()), (constant * excess, factor * excess)
