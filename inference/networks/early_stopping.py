"""Early stopping on held-out rows, whose errors also give the noise variance."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import warn
from dubio.core.progress import progress
from dubio.core.randomness import balanced_choice, torch_stream
from dubio.inference.networks.belief import in_blocks
from dubio.inference.networks.trainer import Trainer, cosine_rates, row_losses
from dubio.models.neural_network import mean_and_noise

BATCH_SIZE, LEARNING_RATE = 128, 0.05
_CHECKS, _PATIENCE = 40, 400  # in a full run; steps
_MAX_HELD_OUT = 2000  # rows for each member
_SHRINKAGE_ROWS = 15  # with this many rows, half of a heteroscedastic network's noise is a constant


class Noise(NamedTuple):
    """Each target's variance is `constant`, plus `factor` times what a heteroscedastic network predicts."""

    constant: Tensor
    factor: Tensor


class EarlyStop(NamedTuple):
    loss: float
    step: int
    parameters: Tensor  # [K, P + L]
    noise: Noise


def default_steps(rows: int) -> int:
    return round(2400 * max(1.0, rows / 2000) ** 0.5)


def fold_counts(members: int, rows: int, seed: int, folds: int = 5) -> Tensor:
    """`[K, N]`, 0 where a row is in the member's own fold. A row keeps its fold when more rows are added."""
    fold = balanced_choice(torch_stream(seed, "rows"), folds, rows)
    return ((fold != torch.arange(members)[:, None] % folds) | (rows == 1)).double()


class ValidationRows:
    """Each member's held-out rows: `x` `[K, M, D]` and `y`, with a `mask` that is false in padding."""

    def __init__(self, trainer: Trainer) -> None:
        unseen = (trainer.counts == 0).to(trainer.x.device)
        most = min(int(unseen.sum(1).max()), _MAX_HELD_OUT)
        rows = unseen.byte().argsort(dim=1, descending=True, stable=True)[:, :most]
        self.x, self.y, self.mask = trainer.x[rows], trainer.y[rows], unseen.gather(1, rows)
        self._trainer = trainer

    def score(self, parameters: Tensor) -> tuple[float, Noise]:
        """The mean held-out loss, and the noise that achieves it."""
        trainer, model, rows = self._trainer, self._trainer.model, len(self._trainer.x)
        function = trainer.network.bound(parameters[:, : trainer.network.size])
        outputs, y = in_blocks(function, len(parameters), self.x)[self.mask].double(), self.y[self.mask].double()
        given = None if trainer.given_noise is None else trainer.given_noise.to(y).expand(y.shape[1])
        plain = Noise(y.new_ones(y.shape[1]) if given is None else given, y.new_zeros(y.shape[1]))
        if len(y) == 0:
            return 0.0, plain
        if model.classifies or given is not None:
            return float(row_losses(model, outputs, y, plain.constant).mean()), plain
        mean, shape = mean_and_noise(outputs) if model.heteroscedastic else (outputs, torch.ones_like(y))
        # The added term keeps the noise positive, and matters only where there are very few rows.
        errors = (y - mean).square() + rows**-3.0
        share = _SHRINKAGE_ROWS / (_SHRINKAGE_ROWS + rows) if model.heteroscedastic else 1.0
        constant, factor = share * errors.mean(0), (1 - share) * errors.mean(0) / shape.mean(0)
        noise = constant + factor * shape
        excess = (errors / noise).mean(0)
        return 0.5 * float((excess.log() + noise.log().mean(0)).sum()), Noise(constant * excess, factor * excess)


def may_overfit(trainer: Trainer) -> bool:
    """A prior that the user chose is taken at its word, and a linear network with rows to spare needs no help."""
    linear = trainer.model.module is None and not trainer.model.hidden and len(trainer.x) > 10 * trainer.network.size
    return trainer.model.prior_scale is None and not linear


def train(trainer: Trainer, steps: int, learning_rate: float, name: str, checks: int = _CHECKS) -> EarlyStop:
    """The members' averaged parameters at the step where they did best, together, on their held-out rows."""
    held_out, rates, stops_early = ValidationRows(trainer), cosine_rates(learning_rate, steps), may_overfit(trainer)
    best = EarlyStop(math.inf, 0, trainer.average.clone(), held_out.score(trainer.average)[1])
    with progress(f"training for {name}", steps) as bar:
        step = 0
        while step < steps and not (stops_early and step > 2 * best.step + _PATIENCE):
            length = min(max(5, step // 2), max(20, min(steps // checks, 400)), steps - step)
            trainer.advance(np.ascontiguousarray(rates[step : step + length]))
            step += length
            bar.update(length)
            if stops_early or step == steps:
                loss, noise = held_out.score(trainer.average)
                best = EarlyStop(loss, step, trainer.average.clone(), noise) if loss < best.loss else best
    if not (math.isfinite(best.loss) and trainer.parameters.isfinite().all()):
        warn(f"do not trust this {name} fit: training diverged; lower its learning_rate, or look at the module")
    return best
