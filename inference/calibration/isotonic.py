"""Isotonic recalibration: any rising map from what was claimed to what was observed."""

from collections.abc import Sequence
from dataclasses import dataclass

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
    Regression: the standardised residual takes its held-out distribution, which corrects bias, skew and tails.
    Kuleshov, Fenner and Ermon (2018) map the cdf instead, which is the same for a Gaussian, but for the smoothing.
    """

    def _for_classes(self, probs: Tensor, labels: Tensor) -> ClassCorrection:
        from sklearn.isotonic import IsotonicRegression

        # n rows cannot show that a class is impossible or certain.
        least, knots, values = 0.5 / (len(labels) + 1), [], []
        for position, column in enumerate(probs.T):
            line = IsotonicRegression(y_min=least, y_max=1 - least)
            line.fit(column.numpy(), (labels == position).double().numpy())
            # Flat pieces at both ends hold the map's value outside the held-out range.
            knots.append(torch.tensor([-1, *line.X_thresholds_, 2], dtype=torch.float64))
            values.append(torch.tensor([line.y_thresholds_[0], *line.y_thresholds_, line.y_thresholds_[-1]]))
        return IsotonicMap(tuple(knots), tuple(values))

    def _for_regression(self, predictive: RegressionPredictive, y: Tensor) -> RegressionCorrection:
        return EmpiricalResiduals(tuple(ResidualDistribution.of(column) for column in residuals(predictive, y).T))


@dataclass(frozen=True, eq=False)
class IsotonicMap(ClassCorrection, kind="mapped"):
    knots: Sequence[Tensor]  # for each class
    values: Sequence[Tensor]

    def __call__(self, probs: Tensor) -> Tensor:
        found = torch.stack([interpolate(*line)[0] for line in zip(probs.T, self.knots, self.values, strict=True)], -1)
        return found / found.sum(-1, keepdim=True)
