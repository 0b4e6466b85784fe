"""One network on all the rows, beside validation fits of the same method that each hold a fold out.

Those decide when to stop, the noise variance and the method's hyperparameters, so the answer loses no rows.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dubio.core.protocols import Data
from dubio.core.randomness import normal, torch_stream
from dubio.inference.networks.belief import NetworkBelief, forward, in_blocks, network_belief
from dubio.inference.networks.early_stopping import (
    BATCH_SIZE,
    LEARNING_RATE,
    Noise,
    ValidationRows,
    default_steps,
    fold_counts,
    train,
)
from dubio.inference.networks.trainer import Trainer
from dubio.models.neural_network import NeuralNetwork, mean_and_noise

_ENOUGH_HELD_OUT = 300  # rows
_MAX_DRAWS, _MIN_DRAWS, _MAX_NUMBERS = 256, 16, 2**22
_VALIDATION_DRAWS = 32
_LOSS_TOLERANCE = 0.02  # nats for each row
_NOISE_FACTORS = torch.logspace(-1, 2, 241, dtype=torch.float64)

# From a member's position and a count to that many weights, and the centre to linearise them around, if any.
WeightSampler = Callable[[int, int], tuple[Tensor, Tensor | None]]


def draw_count(size: int, most: int) -> int:
    """How many networks of this size a posterior keeps."""
    return min(most, max(_MIN_DRAWS, min(_MAX_DRAWS, _MAX_NUMBERS // size // 2 * 2)))


def antithetic_normals(generator: torch.Generator, count: int, size: int) -> Tensor:
    """`[count, size]`, with their moments matched: unit variances and, if there are enough, no correlation."""
    half = normal(generator, -(-count // 2), size)
    if len(half) >= size:
        half = torch.linalg.solve_triangular(torch.linalg.cholesky(half.T @ half / len(half)), half.T, upper=False).T
    elif len(half) > 1:
        half = half / half.square().mean(0).sqrt()
    return torch.cat([half, -half])[:count]


class ScoredBelief(NamedTuple):
    loss: float
    belief: Callable[[], NetworkBelief]  # built only for the one that is chosen


def most_uncertain(candidates: Iterable[ScoredBelief]) -> NetworkBelief:
    """Of options in order of falling epistemic variance, the first that is about as good as the best.

    Held-out rows lie among the others, so they cannot ask for the uncertainty that is needed far from the data.
    """
    options = list(candidates)
    least = min(option.loss if math.isfinite(option.loss) else math.inf for option in options)
    return next((option for option in options if option.loss <= least + _LOSS_TOLERANCE), options[-1]).belief()


class ValidationFit:
    """Trains to the early stop. The first `copies` members see every row."""

    def __init__(
        self,
        model: NeuralNetwork,
        data: Data,
        seed: int,
        name: str,
        *,
        copies: int = 1,
        steps: int | None = None,
        batch_size: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        rows = len(data.x)
        folds = fold_counts(min(5, math.ceil(5 * _ENOUGH_HELD_OUT / rows)), rows, seed)
        counts = torch.cat([folds.new_ones(copies, rows), folds])
        self.model, self.network = model, model._architecture(model._widths(data.x, data.y))
        weights = self.network.initial(len(counts), seed)
        self.trainer = Trainer(model, data, counts, weights, batch_size or BATCH_SIZE, seed, dropout)
        self.generator = torch_stream(seed, "draws")
        self.stop = train(self.trainer, steps or default_steps(rows), LEARNING_RATE, name)
        self.weights = self.stop.parameters[:, : self.network.size]

    def evaluate(self, sampler: WeightSampler, most_draws: int = _MAX_DRAWS) -> ScoredBelief:
        """The held-out loss, and the first member's belief, with the noise that epistemic variance leaves over."""
        held_out, outputs, targets = ValidationRows(self.trainer), [], []
        for member in held_out.mask.any(1).nonzero()[:, 0].tolist():
            (weights, centre), mask = sampler(member, _VALIDATION_DRAWS), held_out.mask[member]
            function = forward(self.network, weights.double(), None if centre is None else centre.double())
            outputs.append(in_blocks(function, len(weights), held_out.x[member, mask][None].double()))
            targets.append(held_out.y[member, mask].double())
        loss, noise = self._score(torch.cat(outputs, 1), torch.cat(targets)) if outputs else (0.0, self.stop.noise)

        def belief() -> NetworkBelief:
            weights, centre = sampler(0, draw_count(self.network.size, most_draws))
            return network_belief(self.model, self.trainer.widths, weights, *noise, centre)

        return ScoredBelief(loss, belief)

    def _score(self, outputs: Tensor, y: Tensor) -> tuple[float, Noise]:
        constant, factor = self.stop.noise
        if self.model.classifies:
            return -float(outputs.softmax(-1).mean(0).gather(1, y.long()).log().mean()), self.stop.noise
        means, shapes = mean_and_noise(outputs) if self.model.heteroscedastic else (outputs, 0 * outputs)
        errors, noise = (y - means.mean(0)).square() + len(self.trainer.x) ** -3.0, constant + factor * shapes.mean(0)
        factors = (_NOISE_FACTORS if self.model.noise_variance is None else torch.ones(1)).to(y)
        variances = means.var(0, correction=0) + factors[:, None, None] * noise
        losses, best = (0.5 * (errors / variances + variances.log()).mean(1)).min(0)
        return float(losses.sum()), Noise(factors[best] * constant, factors[best] * factor)
