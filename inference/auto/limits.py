"""Warps and predictives that keep a target within limits, or to whole numbers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dubio.inference.warping import MARGIN, Warp, WarpedMixture

_WIDE = 1.2  # an sd of the logarithm; the moments of narrower predictives are hardly winsorised
_SUMMED = 12  # the smallest whole numbers, whose probabilities are summed; an integral serves for the rest


@dataclass(frozen=True, eq=False)
class LimitedWarp(Warp):
    least: float
    most: float

    @property
    def quadrature(self) -> tuple[Tensor, Tensor]:
        return self._curved_quadrature()

    def _nodes_of(self, means: Tensor, variances: Tensor, shares: Tensor) -> Tensor:
        """Winsorised at the extremes seen, since a wide Gaussian through an exponential has its mean in its tail."""
        z = super()._nodes_of(means, variances, shares)
        if not self.is_nonlinear:
            return z
        centre = (shares * means).sum(0)
        sd = (shares * (variances + (means - centre).square())).sum(0).sqrt()
        slack = 3 * (_WIDE - sd * self.spread).clamp_min(0) - MARGIN
        least, most = ((end - self.centre) / self.spread for end in (self.low - slack, self.high + slack))
        return z.clamp(least.minimum(centre - 2 * sd), most.maximum(centre + 2 * sd))


@dataclass(frozen=True, eq=False)
class ClippedWarp(LimitedWarp, kind="clipped_warp"):
    """A warp followed by a soft clip, which is a straight line far from the limits and, if very soft, a logistic."""

    softness: float
    gap: float  # a value at a limit is taken to lie this far inside

    def inside(self, y: Tensor) -> Tensor:
        return y + self.gap * ((y == self.least).double() - (y == self.most).double())

    def unclipped(self, y: Tensor) -> Tensor:
        below, above = ((distance / -self.softness).clamp_max(0) for distance in (y - self.least, self.most - y))
        return y + self.softness * ((-below.expm1()).log() - (-above.expm1()).log())

    def _clipped(self, v: Tensor) -> Tensor:
        def beyond(distance: Tensor) -> Tensor:
            return softplus(distance, 1 / self.softness, 40.0)

        if self.least == -math.inf:
            return v if self.most == math.inf else self.most - beyond(self.most - v)
        y = self.least + beyond(v - self.least)
        return y if self.most == math.inf else (y - beyond(v - self.most)).clamp(self.least, self.most)

    def to_model(self, y: Tensor) -> Tensor:
        v = self.unclipped(y)
        return super().to_model(v.nan_to_num(0.0, 0.0, 0.0)).where(v.isfinite(), v)

    def to_user(self, z: Tensor) -> Tensor:
        return self._clipped(self.anchor + super()._from_anchor(z))

    def _from_anchor(self, z: Tensor) -> Tensor:
        return self.to_user(z) - self.anchor

    def derivative(self, z: Tensor) -> Tensor:
        v = self.anchor + super()._from_anchor(z)
        slope = ((v - self.least) / self.softness).sigmoid() * ((self.most - v) / self.softness).sigmoid()
        return super().derivative(z) * slope * -math.expm1((self.least - self.most) / self.softness)


@dataclass(frozen=True, eq=False)
class RoundedWarp(LimitedWarp, kind="rounded_warp"):
    """A warp followed by rounding to a whole number within the limits, as in Kowal and Canale (2020)."""

    def edge(self, y: Tensor) -> Tensor:
        """The z below which the result is at most `y`."""
        z = self.to_model(y.floor().clamp(self.least - 1, 2.0**60) + 0.5)
        return z.masked_fill(y < self.least, -math.inf).masked_fill(y >= self.most, math.inf)

    def moments(self, means: Tensor, variances: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        weights, sds = self.quadrature[1], variances.sqrt()
        summed = int(min(_SUMMED, self.most - self.least))
        first = second = torch.zeros_like(means + sds)
        for step in range(summed):
            above = torch.special.ndtr((means - self.edge(means.new_tensor([self.least + step]))) / sds)
            first, second = first + above, second + (2 * step + 1) * above
        values = self.to_user(self._nodes_of(means, variances, shares))
        rest = (values.clamp_max(self.most) - self.least - summed).clamp_min(0)
        first = (shares * (first + torch.tensordot(weights, rest, 1))).sum(0)
        second = (shares * (second + torch.tensordot(weights, rest * (rest + 2 * summed), 1))).sum(0)
        return self.least + first - self.anchor, (second - first.square()).clamp_min(1e-12)


def log_cell_probability(low: Tensor, high: Tensor) -> Tensor:
    """Of a standard normal between two values, however far out in a tail."""
    flipped = low + high > 0
    low, high = (-high).where(flipped, low), (-low).where(flipped, high)
    low, high = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    return high + (-(low - high).clamp_max(-1e-14).expm1()).log()


class LimitedMixture(WarpedMixture):
    """The mean and variance take one integral. The variance's two parts take a double one, which waits until wanted."""

    @cached_property
    def _totals(self) -> tuple[Tensor, Tensor]:
        return self._warp.moments(self._means, self._latent + self._noises, self._shares)

    @property
    def mean(self) -> Tensor:
        return self._warp.anchor + self._totals[0]

    @property
    def variance(self) -> Tensor:
        return self._totals[1].clone()

    @property
    def epistemic_variance(self) -> Tensor:
        _, epistemic, noise = self._moments
        return self.variance * (epistemic / (epistemic + noise).clamp_min(1e-300))

    @property
    def aleatoric_variance(self) -> Tensor:
        return self.variance - self.epistemic_variance


class ClippedMixture(LimitedMixture):
    _warp: ClippedWarp

    def _log_probs(self, y: Tensor) -> Tensor:
        outside = (y < self._warp.least) | (y > self._warp.most)
        return super()._log_probs(self._warp.inside(y)).masked_fill(outside, -math.inf)


class RoundedMixture(LimitedMixture):
    """Whole numbers. Any other value has the log probability of the nearest one."""

    _warp: RoundedWarp
    _has_atoms = True

    @property
    def _discrete(self) -> bool:
        return True

    def _standardised(self, y: Tensor) -> Tensor:
        return (self._warp.edge(y) - self._means) / self._sds

    def _log_probs(self, y: Tensor) -> Tensor:
        low, high = (self._standardised(y.round() + step).clamp(-1e6, 1e6) for step in (-1, 0))
        found = (log_cell_probability(low, high) + self._shares.log()).logsumexp(0)
        return found.masked_fill((y.round() < self._warp.least) | (y.round() > self._warp.most), -math.inf)[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return (self._shares * torch.special.ndtr(self._standardised(y))).sum(0).clamp(0, 1)

    def _below(self, y: Tensor) -> Tensor:
        return self._cdf(y.ceil() - 1)

    def _quantile(self, probability: Any) -> Tensor:
        return (super()._quantile(probability) - 0.5).ceil().clamp(self._warp.least, self._warp.most) + 0.0


def mixture_through(warp: Warp, *fields: Tensor) -> WarpedMixture:
    kinds: dict[type, type[WarpedMixture]] = {ClippedWarp: ClippedMixture, RoundedWarp: RoundedMixture}
    return kinds.get(type(warp), WarpedMixture)(warp, *fields)
