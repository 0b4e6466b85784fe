"""Scores of predictions on held-out rows."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture, RegressionPredictive
from dubio.inference.calibration.diagrams import as_predictive, inside, positions, reliability, targets

_PAIRWISE_COMPONENTS = 100
_NODES = 96
_REACH = 12.0  # the integral runs to sinh(12) = 80,000 quartile distances on each side
_WHOLE_NUMBERS = 2000


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    log_likelihood: Tensor

    def __repr__(self) -> str:
        shown = (
            f"{field.name}={np.array2string(getattr(self, field.name).numpy(), formatter={'all': '{:.4g}'.format})}"
            for field in fields(self)
        )
        return f"Scores({', '.join(shown)})"


@dataclass(frozen=True, eq=False, repr=False)
class RegressionScores(Scores):
    """Means over the rows, in the target's units: one number each, or `[M]` for several targets."""

    rmse: Tensor
    crps: Tensor
    coverage: Tensor
    width: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class ClassScores(Scores):
    """Means over the rows. `brier` sums over the classes, so it runs from 0 to 2."""

    accuracy: Tensor
    brier: Tensor
    ece: Tensor


def score(predictive: Any, y: Any, *, level: float = 0.9, bins: int = 10) -> Any:
    """How well predictions foretold held-out rows. Gneiting and Raftery (2007) define the proper scores.

    Regression: `log_likelihood`, `rmse`, `crps`, and the `coverage` and `width` of intervals. Classes:
    `log_likelihood`, `accuracy`, `brier` and `ece`.

    Args:
        predictive: What `posterior.predict` returned, or class probabilities `[N, C]`.
        y: The true targets or labels.
        level: The probability of the central intervals.
        bins: How many equal bins of confidence the `ece` has.
    """
    predictive = as_predictive(predictive)
    if isinstance(predictive, ClassPredictive):
        probs, truth = predictive.probs, positions(predictive, y)
        return ClassScores(
            predictive.log_prob(y).mean(),
            (probs.argmax(1) == truth).double().mean(),
            (probs - torch.nn.functional.one_hot(truth, probs.shape[1])).square().sum(1).mean(),
            reliability(predictive, y, bins).error,
        )
    truth, (low, high) = targets(predictive, y), predictive.interval(level)
    return RegressionScores(
        predictive.log_prob(truth).mean(0),
        (predictive.mean - truth).square().mean(0).sqrt(),
        crps(predictive, truth).mean(0),
        inside(truth, low, high).mean(0),
        (high - low).mean(0),
    )


def crps(predictive: RegressionPredictive, y: Tensor) -> Tensor:
    """The integral over t of `(cdf(t) - [y <= t])^2`, for each value in `y`."""
    if type(predictive) is GaussianMixture and len(predictive._means) <= _PAIRWISE_COMPONENTS:
        # E|Y - y| - E|Y - Y'| / 2
        means, variances = torch.broadcast_tensors(predictive._means, predictive._sds**2)
        apart = [_mean_absolute(means - m, variances + v).mean(0) for m, v in zip(means, variances, strict=True)]
        return _mean_absolute(means - y, variances).mean(0) - torch.stack(apart).mean(0) / 2
    if predictive._discrete:
        low, high = predictive.interval(1 - 1e-6)
        if (count := int((high - low).max())) <= _WHOLE_NUMBERS:
            total = (low - y).clamp_min(0) + (y - low - count).clamp_min(0)
            for step in range(count):
                # Rows that are past their own range ask about a negative count, which costs nothing.
                within, above = low + step < high, (low + step + 1 - y).clamp(0, 1)
                cdf = predictive.cdf((low + step).where(within, -1.0)).where(within, 1.0)
                total = total + (1 - above) * cdf**2 + above * (1 - cdf) ** 2
            return total
    return _crps_by_quadrature(predictive, y)


def _mean_absolute(mean: Tensor, variance: Tensor) -> Tensor:
    """E|X| for X ~ N(mean, variance)."""
    z = mean / (2 * variance).sqrt()
    return mean * z.erf() + (2 * variance / math.pi).sqrt() * (-z * z).exp()


def _crps_by_quadrature(predictive: RegressionPredictive, y: Tensor) -> Tensor:
    """Gauss-Legendre on each side of `y`, after `t = centre + width sinh(u)`, which brings heavy tails in."""
    low, high = predictive.quantile(0.25), predictive.quantile(0.75)
    centre, width = (low + high) / 2, (high - low) / 2
    width = width.where(width > 0, 1.0)
    split = ((y - centre) / width).asinh().clamp(-_REACH, _REACH)
    total = (y - centre - width * split.sinh()).abs()
    for node, weight in zip(*np.polynomial.legendre.leggauss(_NODES), strict=True):
        for end, step in ((-_REACH, 0), (_REACH, 1)):
            half = (end - split) / 2
            u = split + half * (1 + node)
            gap = predictive.cdf(centre + width * u.sinh()) - step
            total = total + weight * half.abs() * width * u.cosh() * gap**2
    return total
