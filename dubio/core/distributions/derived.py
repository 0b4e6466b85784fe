"""Predictives made of other predictives: in other units, or side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive


class Affine(RegressionPredictive):
    """The distribution of `shift + scale * y`, for a positive `scale`. Both broadcast to the predictions."""

    def __init__(self, base: RegressionPredictive, shift: Tensor, scale: Tensor) -> None:
        self._base, self._shift, self._scale = base, shift, scale

    def _flattened(self) -> "Affine":
        return Affine(self._base._flattened(), self._shift[..., 0], self._scale[..., 0])

    @property
    def mean(self) -> Tensor:
        return self._shift + self._scale * self._base.mean

    @property
    def epistemic_variance(self) -> Tensor:
        return self._scale**2 * self._base.epistemic_variance

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._scale**2 * self._base.aleatoric_variance

    def _log_probs(self, y: Tensor) -> Tensor:
        return (self._base.log_prob((y - self._shift) / self._scale) - self._scale.log())[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return self._base._cdf((y - self._shift) / self._scale)

    def _quantile(self, probability: float) -> Tensor:
        return self._shift + self._scale * self._base._quantile(probability)

    def _interval(self, level: float) -> tuple[Tensor, Tensor]:
        low, high = self._base.interval(level)
        return self._shift + self._scale * low, self._shift + self._scale * high


class SideBySide(RegressionPredictive):
    """The predictives of separately fitted targets, each `[N, 1]`, as one."""

    def __init__(self, parts: Sequence[RegressionPredictive]) -> None:
        self._parts = parts

    def _flattened(self) -> RegressionPredictive:
        return self._parts[0]._flattened()

    @property
    def _discrete(self) -> bool:
        return all(part._discrete for part in self._parts)

    @property
    def mean(self) -> Tensor:
        return torch.cat([part.mean for part in self._parts], -1)

    @property
    def epistemic_variance(self) -> Tensor:
        return torch.cat([part.epistemic_variance for part in self._parts], -1)

    @property
    def aleatoric_variance(self) -> Tensor:
        return torch.cat([part.aleatoric_variance for part in self._parts], -1)

    def _log_probs(self, y: Tensor) -> Tensor:
        return torch.cat([part.log_prob(own) for part, own in zip(self._parts, y.split(1, -1), strict=True)], -1)[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return torch.cat([part._cdf(own) for part, own in zip(self._parts, y.split(1, -1), strict=True)], -1)

    def _quantile(self, probability: float) -> Tensor:
        return torch.cat([part._quantile(probability) for part in self._parts], -1)

    def _interval(self, level: float) -> tuple[Tensor, Tensor]:
        lows, highs = zip(*(part.interval(level) for part in self._parts), strict=True)
        return torch.cat(lows, -1), torch.cat(highs, -1)


def joined(parts: Sequence[RegressionPredictive]) -> RegressionPredictive:
    """One predictive whose outputs are those of the parts."""
    if len(parts) == 1:
        return parts[0]
    mixtures = [part for part in parts if type(part) is GaussianMixture]
    if len(mixtures) == len(parts) and len({len(mixture._means) for mixture in mixtures}) == 1:
        return GaussianMixture.side_by_side(mixtures)
    return SideBySide(parts)


def rescaled(predictive: RegressionPredictive, shift: Tensor, scale: Tensor) -> RegressionPredictive:
    """The distribution of `shift + scale * y`, by the predictive's own rule if it has one."""
    if hasattr(predictive, "_rescaled"):
        return predictive._rescaled(shift, scale)
    return Affine(predictive, shift, scale) if shift.any() or (scale != 1).any() else predictive
