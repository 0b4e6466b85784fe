"""Isotonic recalibration: any rising map from what was claimed to what was observed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import RegressionPredictive
from dubio.inference.calibration.protocols import (
    ClassCorrection,
    ForClasses,
    ForRegression,
    RegressionCorrection,
    interpolate,
)
from dubio.inference.calibration.residual_distribution import ResidualDistribution
from dubio.inference.calibration.residuals import EmpiricalResiduals, residuals


@dataclass(frozen=True, kw_only=True)
class Isotonic(ForClasses, ForRegression, kind="isotonic"):
    """A rising map from what was claimed to what was observed.

    Classes: one map for each class's probability, after which they are scaled to sum to 1 (Zadrozny and Elkan 2002).
    A class that no held-out row has gets no map.
    Regression: the standardised residual takes its held-out distribution, which corrects bias, skew and tails.
    Kuleshov, Fenner and Ermon (2018) map the cdf instead, which is the same for a Gaussian, but for the smoothing.
    """

    def _for_classes(self, probs: Tensor, labels: Tensor) -> ClassCorrection:
        knots, values = zip(*(_rising_map(column, labels == own) for own, column in enumerate(probs.T)), strict=True)
        return IsotonicMap(knots, values)

    def _for_regression(self, predictive: RegressionPredictive, y: Tensor) -> RegressionCorrection:
        return EmpiricalResiduals(tuple(ResidualDistribution.of(column) for column in residuals(predictive, y).T))


def _rising_map(claimed: Tensor, hits: Tensor) -> tuple[Tensor, Tensor]:
    """The knots and values of one class's map. What the held-out rows do not show, it leaves nearly as it was."""
    from sklearn.isotonic import IsotonicRegression

    least, x, y = 0.5 / (len(hits) + 1), np.array([0.0, 1.0]), np.array([0.0, 1.0])
    if hits.any():
        line = IsotonicRegression().fit(claimed.numpy(), hits.double().numpy())
        x, y = line.X_thresholds_, line.y_thresholds_
    # Beyond the held-out claims it heads for 0 and for 1, from just outside them so that it is never steep.
    x, y = np.array([-least, *x, 1 + least]), np.array([0, *y, 1])
    knots = np.union1d(x, [least**2, least, 1 - least, 1 - least**2])
    # n rows cannot show that a class is rarer than about 1 / n, but neither do they refute a claim that it is.
    lowest, highest = knots.clip(least**2, least), knots.clip(1 - least, 1 - least**2)
    return torch.from_numpy(knots), torch.from_numpy(np.interp(knots, x, y).clip(lowest, highest))


@dataclass(frozen=True, eq=False)
class IsotonicMap(ClassCorrection, kind="mapped"):
    knots: Sequence[Tensor]  # for each class
    values: Sequence[Tensor]

    def __call__(self, probs: Tensor) -> Tensor:
        found = torch.stack([interpolate(*line)[0] for line in zip(probs.T, self.knots, self.values, strict=True)], -1)
        return found / found.sum(-1, keepdim=True)
