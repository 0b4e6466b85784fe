"""The default model's figures: its Gaussian processes, noise alone and wild results, each by its probability."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtr, ndtri
from torch import Tensor

from dubio.agents.optimization.fitting.hyperparameters import NoiseAlone
from dubio.agents.optimization.fitting.mixture import ProcessMixture
from dubio.core.scaling import Scaling

_MOST_STEPS = 100


@dataclass(frozen=True, eq=False)
class Forecast:
    """A Gaussian mixture for a measurement at each of N points. Fields are `[C, N]`, and results `[N, 1]`."""

    weights: np.ndarray
    means: np.ndarray
    sds: np.ndarray

    def with_share_for(self, other: "Forecast", share: np.ndarray | float) -> "Forecast":
        """This mixture, or with the probability `share` the `other`, whose fields may be `[C, 1]`."""
        fields = (share * other.weights, other.means, other.sds)
        added = (np.broadcast_to(field, (len(other.means), self.means.shape[1])) for field in fields)
        own = ((1 - share) * self.weights, self.means, self.sds)
        return Forecast(*(np.concatenate(pair) for pair in zip(own, added, strict=True)))

    def cdf(self, y: float) -> Tensor:
        return torch.from_numpy((self.weights * ndtr((y - self.means) / self.sds)).sum(0).clip(0, 1))[:, None]

    def interval(self, level: float) -> tuple[Tensor, ...]:
        """By Newton's method, with a bisection in place of each step that leaves the bracket."""
        tails = np.array([[(1 - level) / 2], [(1 + level) / 2]])
        each = self.means + self.sds * ndtri(tails)[:, None]
        low, high, ends = each.min(1), each.max(1), (self.weights * each).sum(1)
        for _ in range(_MOST_STEPS):
            z = (ends[:, None] - self.means) / self.sds
            error = (self.weights * ndtr(z)).sum(1) - tails
            if (settled := np.abs(error) < 1e-11).all():
                break
            density = (self.weights / self.sds * np.exp(-0.5 * z * z)).sum(1) / math.sqrt(2 * math.pi)
            low, high = np.where(error < 0, ends, low), np.where(error < 0, high, ends)
            newton = ends - error / (density + 1e-200)
            ends = np.where(settled, ends, np.where((low < newton) & (newton < high), newton, (low + high) / 2))
        return torch.from_numpy(ends)[..., None].unbind()


@dataclass(frozen=True, eq=False)
class ModelAverage:
    """Bayesian model averaging. `signal` is the probability of the `processes`, from even odds with `noise`.

    Acquisitions use the few draws `for_choosing`.
    """

    processes: ProcessMixture
    noise: NoiseAlone
    signal: float
    scaling: Scaling
    for_choosing: ProcessMixture

    def forecast(self, inputs: Tensor) -> Forecast:
        means, variances = self.processes.marginals(self.scaling.x.to_model(inputs).numpy())
        found = self._equal(means, variances + self.processes.draws.noise[:, None])
        alone = self._equal(self.noise.means[:, None], (self.noise.latent + self.noise.noise)[:, None])
        return found.with_share_for(alone, 1 - self.signal)

    def _equal(self, means: np.ndarray, variances: np.ndarray) -> Forecast:
        shift, scale = float(self.scaling.y.shift), float(self.scaling.y.scale)
        return Forecast(np.full_like(means, 1 / len(means)), shift + scale * means, scale * np.sqrt(variances))
