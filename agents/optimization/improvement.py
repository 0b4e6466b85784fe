"""Expected improvement under the default model, in closed form in each scenario of `Fantasies`.

With several objectives it is the expected hypervolume improvement (Emmerich, Giannakoglou and Naujoks 2006). Then the
pending runs come out as predicted, so that there is one front.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr
from torch import Tensor

from dubio.agents.optimization.acquisitions import _log_improvement
from dubio.agents.optimization.fantasies import Believer, Fantasies
from dubio.agents.optimization.fitting.outcomes import OutcomeModel
from dubio.agents.optimization.pareto import undominated, undominated_boxes
from dubio.core.randomness import numpy_stream

MOST_OBJECTIVES = 4  # beyond which the boxes are too many
_SCENARIOS, _BLOCK = 48, 256
_DIFFERENCE = 1e-6  # of an sd
_DOUBT, _DOUBTED_SD = 1e-4, 0.5  # the chance that the model is wrong, and by how much of the outcome's sd
_NARROW = 1e-2  # sds, within which the density counts as flat


class Objective(NamedTuple):
    fit: OutcomeModel
    aim: float | None  # the standardised value to match

    def turned(self, values: np.ndarray) -> np.ndarray:
        return values if self.aim is None else -np.abs(values - self.aim)

    def log_excess(self, mean: np.ndarray, sd: np.ndarray, level: np.ndarray) -> np.ndarray:
        """`log E[max(turned(f) - level, 0)]` for a Gaussian f."""
        if self.aim is None:
            return np.log(sd) + _log_improvement((mean - level) / sd)
        # The gain is a triangle around the aim: a second difference of ramps.
        z, width = self.turned(mean) / sd, np.maximum(-level / sd, 1e-100)
        near, middle, far = (_log_improvement(at) for at in (z + width, z, z - width))
        wide = near + np.log(np.maximum(1 - 2 * np.exp(middle - near) + np.exp(far - near), 1e-300))
        narrow = 2 * np.log(width) - 0.5 * (z * z + math.log(2 * math.pi))
        return np.log(sd) + np.where(width * (1 - z) < _NARROW, narrow, wide)


class Limit(NamedTuple):
    fit: OutcomeModel
    low: float  # standardised
    high: float

    def log_chance(self, mean: np.ndarray, sd: np.ndarray) -> np.ndarray:
        below, above = (self.low - mean) / sd, (self.high - mean) / sd
        near = log_ndtr(np.minimum(above, -below))  # mirrored into the lower tail, where logarithms keep their digits
        if math.isinf(self.high - self.low):
            return near
        return near + np.log(np.maximum(-np.expm1(log_ndtr(np.minimum(below, -above)) - near), 1e-300))


class IntegratedImprovement:
    """The log of what a run adds, within the `limits`, to the `front` `[R, M]` and the `pending` points `[P, F]`.

    Among settings that have no hope, Gaussian tails prefer a little more variance to a much better mean. A list soon
    runs out of the others, so for one it is `hedged` by a small chance that the model is wrong.
    """

    def __init__(
        self,
        objectives: Sequence[Objective],
        limits: Sequence[Limit],
        front: np.ndarray,
        pending: np.ndarray,
        seed: int,
        hedged: bool = False,
    ) -> None:
        self._hedged = hedged
        self._objectives, self._limits, fits = (
            objectives,
            limits,
            [o.fit for o in objectives] + [each.fit for each in limits],
        )
        self._models = _fantasies(fits, pending, seed) if len(objectives) == 1 else [Believer(f, pending) for f in fits]
        values = [model.at_pending for model in self._models]
        gains = np.stack([objective.turned(each) for objective, each in zip(objectives, values, strict=False)], -1)
        for limit, each in zip(limits, values[len(objectives) :], strict=True):
            gains[(each < limit.low) | (each > limit.high)] = -np.inf
        if len(objectives) == 1:
            self._best = gains[..., 0].max(0, initial=front.max())
        else:
            front = np.concatenate([front, gains[:, 0, 0]])
            self._levels, self._lower, self._upper = undominated_boxes(
                front[undominated(torch.from_numpy(front)).numpy()]
            )

    def _log_gains(self, means: Sequence[np.ndarray], sds: Sequence[np.ndarray]) -> np.ndarray:
        """In each scenario, `[..., K, S]`, from each outcome's moments in it."""
        gains, count = self._gaussian_log_gains(means, sds), len(self._objectives)
        if not self._hedged:
            return gains
        wider = [*(np.hypot(sd, _DOUBTED_SD) for sd in sds[:count]), *sds[count:]]
        return np.logaddexp(gains, math.log(_DOUBT) + self._gaussian_log_gains(means, wider))

    def _gaussian_log_gains(self, means: Sequence[np.ndarray], sds: Sequence[np.ndarray]) -> np.ndarray:
        count, moments = len(self._objectives), list(zip(means, sds, strict=True))
        total = sum(limit.log_chance(*each) for limit, each in zip(self._limits, moments[count:], strict=True))
        if count == 1:
            return total + self._objectives[0].log_excess(*moments[0], self._best)
        volumes = 1.0
        for m, (objective, (mean, sd)) in enumerate(zip(self._objectives, moments, strict=False)):
            logs = objective.log_excess(mean[..., None], sd[..., None], self._levels[:-1, m])
            shares = np.concatenate([np.exp(logs - logs[..., :1]), np.zeros_like(logs[..., :1])], -1)
            volumes = volumes * (shares[..., self._lower[:, m]] - shares[..., self._upper[:, m]])
            total = total + logs[..., 0]
        return total + np.log(np.maximum(np.sum(volumes, -1), 1e-300))

    def __call__(self, points: Tensor) -> Tensor:
        blocks = (zip(*(m.moments(block.numpy()) for m in self._models), strict=True) for block in points.split(_BLOCK))
        return torch.from_numpy(np.concatenate([_log_mean(self._log_gains(*moments))[0] for moments in blocks]))

    def value_and_gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Scenarios do not interact, so one difference in all their means, or sds, gives each one's derivative."""
        means, sds, pullbacks = zip(*(model.differentiated(points) for model in self._models), strict=True)
        moves = _DIFFERENCE * np.eye(1 + 2 * len(means))[1:].reshape(len(means), 2, -1, 1, 1, 1)
        gains = self._log_gains(
            [mean + sd * move[0] for mean, sd, move in zip(means, sds, moves, strict=True)],
            [sd + sd * move[1] for sd, move in zip(sds, moves, strict=True)],
        )
        values, weights = _log_mean(gains[0])
        slopes = (weights * (gains[1:] - gains[0]) / _DIFFERENCE).reshape(len(means), 2, *weights.shape)
        return values, np.sum([pull(*(each / sd)) for pull, each, sd in zip(pullbacks, slopes, sds, strict=True)], 0)


def _fantasies(fits: list[OutcomeModel], pending: np.ndarray, seed: int) -> list[Fantasies]:
    """In antithetic pairs. An objective that has limits too is there twice, with the same fantasies."""
    draws = max(len(fit.average.for_choosing.draws.noise) for fit in fits if fit.average)
    half = numpy_stream(seed, "fantasies").standard_normal((len(fits), draws, len(pending), _SCENARIOS // draws // 2))
    shocks = np.concatenate([half, -half], 3)[..., : None if len(pending) else 1]
    return [Fantasies(fit, pending, shocks[fits.index(fit)]) for fit in fits]


def _log_mean(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the scenarios of `[N, K, S]`; and each one's share of it."""
    top = logs.max((1, 2), keepdims=True)
    total = (terms := np.exp(logs - top)).sum((1, 2), keepdims=True)
    return (top + np.log(total / math.prod(logs.shape[1:])))[:, 0, 0], terms / total
