"""SWAG: a Gaussian fitted to the iterates of training at a constant rate."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Data, Method
from dubio.core.settings import Count, Positive
from dubio.inference.networks.validation import ScoredBelief, ValidationFit, antithetic_normals, most_uncertain
from dubio.models.neural_network import NeuralNetwork

_RATES = (0.05, 0.015, 0.004)


class IterateMoments:
    """The running mean and variance of iterates `[K, P]`, and their last `rank` deviations from that mean."""

    def __init__(self, first: Tensor, rank: int) -> None:
        self.mean, self._sum_of_squares, self._count = first.double(), torch.zeros_like(first, dtype=torch.float64), 1
        self._deviations: deque[Tensor] = deque(maxlen=rank)

    def add(self, iterate: Tensor) -> None:
        self._count += 1
        before, self.mean = iterate - self.mean, self.mean + (iterate - self.mean) / self._count
        self._deviations.append(iterate - self.mean)
        self._sum_of_squares += before * self._deviations[-1]

    def draw(self, member: int, count: int, generator: torch.Generator) -> Tensor:
        """With the covariance `(diag(variance) + D D^T / (K - 1)) / 2`, where D holds the K deviations."""
        deviations = torch.stack([each[member] for each in self._deviations])
        sd = (self._sum_of_squares[member] / self._count).sqrt()
        noise = antithetic_normals(generator, count, len(sd) + len(deviations)).to(sd)
        own, shared = noise.split([len(sd), len(deviations)], 1)
        return self.mean[member] + (sd * own + shared @ deviations / math.sqrt(len(deviations) - 1)) / math.sqrt(2)


@dataclass(frozen=True, kw_only=True)
class SWAG(Method, kind="swag"):
    """SWA-Gaussian (Maddox et al., 2019): a Gaussian fitted to the iterates of training at a constant rate.

    Its covariance is half diagonal and half of low rank. Unlike theirs, the iterates are Adam's and not SGD's, and are
    collected from the early stop on, for about half as long again, rather than once an epoch.

    Args:
        rank: The rank of the covariance's second half.
        learning_rate: The constant rate. None tries 0.05, 0.015 and 0.004 on held-out rows.
        steps: The most steps of Adam before collecting. None is as in `Ensemble`.
        batch_size: The rows in a minibatch. It is small, because its noise is what spreads the iterates.
    """

    rank: Annotated[Count, Field(ge=2)] = 20
    learning_rate: Positive | None = None
    steps: Count | None = None
    batch_size: Count = 32


@fits(SWAG, NeuralNetwork)
def fit_swag(method: SWAG, model: NeuralNetwork, data: Data, seed: int, start: Belief | None) -> Belief:
    fit = ValidationFit(model, data, seed, "SWAG", steps=method.steps, batch_size=method.batch_size)
    # Going on for much longer than it took to reach the early stop would overfit.
    snapshots = method.rank + method.rank // 2
    spacing = max(1, fit.stop.step // (2 * snapshots))

    def at(rate: float) -> ScoredBelief:
        fit.trainer.parameters.copy_(fit.stop.parameters)
        summary = IterateMoments(fit.weights, method.rank)
        with progress("collecting for SWAG", snapshots, "snapshot") as bar:
            for _ in range(snapshots):
                fit.trainer.advance(np.full(spacing, rate))
                summary.add(fit.trainer.parameters[:, : fit.network.size])
                bar.update()
        return fit.evaluate(lambda member, count: (summary.draw(member, count, fit.generator), None))

    return most_uncertain(map(at, [method.learning_rate] if method.learning_rate else _RATES))
