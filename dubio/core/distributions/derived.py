"""Predictives made of other predictives: in other units, side by side, or averaged over rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture, RegressionPredictive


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
        self._parts, self._has_atoms = parts, any(part._has_atoms for part in parts)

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

    def _below(self, y: Tensor) -> Tensor:
        return torch.cat([part._below(own) for part, own in zip(self._parts, y.split(1, -1), strict=True)], -1)

    def _quantile(self, probability: Any) -> Tensor:
        each = probability.split(1, -1) if isinstance(probability, Tensor) else [probability] * len(self._parts)
        return torch.cat([part._quantile(own) for part, own in zip(self._parts, each, strict=True)], -1)

    def _interval(self, level: float) -> tuple[Tensor, Tensor]:
        lows, highs = zip(*(part.interval(level) for part in self._parts), strict=True)
        return torch.cat(lows, -1), torch.cat(highs, -1)


class Averaged(RegressionPredictive):
    """For each row, the equal mixture of those rows of `base` whose `owners` entry is its position."""

    def __init__(self, base: RegressionPredictive, owners: Tensor) -> None:
        self._base, self._owners, self._has_atoms = base, owners, base._has_atoms

    def _flattened(self) -> "Averaged":
        return Averaged(self._base._flattened(), self._owners)

    @property
    def _discrete(self) -> bool:
        return self._base._discrete

    @property
    def mean(self) -> Tensor:
        return _by_owner(self._base.mean, self._owners)

    @property
    def epistemic_variance(self) -> Tensor:
        return _by_owner(self._base.epistemic_variance, self._owners)

    @property
    def aleatoric_variance(self) -> Tensor:
        """With the spread between the rows, since more training data would not tell which is right."""
        spread = (self._base.mean - self.mean[self._owners]).square()
        return _by_owner(self._base.aleatoric_variance + spread, self._owners)

    def _log_probs(self, y: Tensor) -> Tensor:
        each = self._base.log_prob(y[self._owners])
        top = _by_owner(each, self._owners, "amax").nan_to_num(neginf=0.0)
        return (top + _by_owner((each - top[self._owners]).exp(), self._owners).log())[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return _by_owner(self._base._cdf(y[self._owners]), self._owners)

    def _below(self, y: Tensor) -> Tensor:
        return _by_owner(self._base._below(y[self._owners]), self._owners)

    def _quantile(self, probability: Any) -> Tensor:
        each = self._base._quantile(probability[self._owners] if isinstance(probability, Tensor) else probability)
        low, high = (_by_owner(each, self._owners, end) for end in ("amin", "amax"))
        found = low.where(self._cdf(low) >= probability, self._bisect(probability, low, high))
        return found.round() if self._discrete else found


def _by_owner(values: Tensor, owners: Tensor, how: str = "mean") -> Tensor:
    index = owners.reshape(-1, *[1] * (values.ndim - 1)).expand_as(values)
    result = values.new_zeros(int(owners.max()) + 1, *values.shape[1:])
    return result.scatter_reduce(0, index, values, how, include_self=False)


def averaged(predictive: Any, owners: Tensor) -> Any:
    """The predictive for rows that each stand for several of those in `predictive`."""
    if isinstance(predictive, ClassPredictive):
        probs, entropy = (_by_owner(field, owners) for field in (predictive.probs, predictive.mutual_information))
        return ClassPredictive(probs, torch.special.entr(probs).sum(-1) - entropy)
    return Averaged(predictive, owners)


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
