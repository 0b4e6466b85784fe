"""Monotone transforms of a target, and the predictive that a Gaussian mixture becomes through one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive
from dubio.core.records import Record
from dubio.core.scaling import Units


@dataclass(frozen=True, eq=False)
class Warp(Record, kind="warp"):
    """`y = anchor + width * sinh(u)`, where `u = centre + spread * z` and z is what the models see. Fields are `[1]`.

    A few widths from the anchor this is a logarithm, but unlike one it takes any y. Where u leaves `[low, high]` it
    goes on in a straight line, so that an extrapolation cannot explode; with both at 0 it is a plain change of units.
    """

    anchor: Tensor
    width: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    spread: Tensor

    @classmethod
    def straight(cls, y: Tensor) -> Self:
        units, zero = Units.of(y), y.new_zeros(1)
        return cls(units.shift, units.scale, zero, zero, zero, zero + 1)

    @classmethod
    def around(cls, y: Tensor, anchor: Tensor, width: Tensor) -> Self:
        u = ((y - anchor) / width).asinh()
        units = Units.of(u)
        return cls(anchor.reshape(1), width.reshape(1), u.amin(0) - 0.5, u.amax(0) + 0.5, units.shift, units.scale)

    @property
    def bends(self) -> bool:
        return bool((self.high > self.low).any())

    @cached_property
    def quadrature(self) -> tuple[Tensor, Tensor]:
        """Nodes and weights for averages over N(0, 1). Through a straight line, two are exact."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(20 if self.bends else 2)
        return torch.from_numpy(nodes), torch.from_numpy(weights / weights.sum())

    def to_model(self, y: Tensor) -> Tensor:
        relative = (y - self.anchor) / self.width
        u = relative.asinh().clamp(self.low, self.high)
        return (u + (relative - u.sinh()) / u.cosh() - self.centre) / self.spread

    def to_user(self, z: Tensor) -> Tensor:
        return self.anchor + self._from_anchor(z)

    def slope(self, z: Tensor) -> Tensor:
        """dy / dz."""
        return self.width * self.spread * (self.centre + self.spread * z).clamp(self.low, self.high).cosh()

    def moments(self, means: Tensor, variances: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The mean less the anchor, and the variance, of y when z is a Gaussian mixture along the first axis."""
        nodes, weights = self.quadrature
        values = self._from_anchor(means + variances.sqrt() * nodes.reshape(-1, *[1] * means.ndim))
        mean = (shares * torch.tensordot(weights, values, 1)).sum(0)
        return mean, (shares * torch.tensordot(weights, (values - mean).square(), 1)).sum(0)

    def _from_anchor(self, z: Tensor) -> Tensor:
        u = self.centre + self.spread * z
        inside = u.clamp(self.low, self.high)
        return self.width * (inside.sinh() + inside.cosh() * (u - inside))


class WarpedMixture(RegressionPredictive):
    """`f ~ N(mean, latent)` and `z = f + e`, where e is a mixture of Gaussians; y is z through the `warp`.

    `means`, which include e's own, and `noises` are `[J, N, 1]`, `shares` is `[J, 1, 1]` and `latent` `[N, 1]`.
    The noise-free function is the mean of y given f.
    """

    def __init__(self, warp: Warp, means: Tensor, latent: Tensor, noises: Tensor, shares: Tensor) -> None:
        self._warp, self._means, self._latent, self._noises, self._shares = warp, means, latent, noises, shares

    def _flattened(self) -> "WarpedMixture":
        fields = self._means, self._latent, self._noises, self._shares
        return WarpedMixture(self._warp, *(field[..., 0] for field in fields))

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        nodes, weights = self._warp.quadrature
        given = [self._warp.moments(self._means + self._latent.sqrt() * at, self._noises, self._shares) for at in nodes]
        values, noises = map(torch.stack, zip(*given, strict=True))
        mean = torch.tensordot(weights, values, 1)
        epistemic = torch.tensordot(weights, (values - mean).square(), 1)
        return self._warp.anchor + mean, epistemic, torch.tensordot(weights, noises, 1)

    @property
    def mean(self) -> Tensor:
        return self._moments[0].clone()

    @property
    def epistemic_variance(self) -> Tensor:
        return self._moments[1].clone()

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._moments[2].clone()

    @property
    def _sds(self) -> Tensor:
        return (self._latent + self._noises).sqrt()

    def _log_probs(self, y: Tensor) -> Tensor:
        z = self._warp.to_model(y)
        each = GaussianMixture(self._means, self._latent, self._noises)._log_probs(z)
        return ((each + self._shares.log()).logsumexp(0) - self._warp.slope(z).log())[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return (
            (self._shares * torch.special.ndtr((self._warp.to_model(y) - self._means) / self._sds)).sum(0).clamp(0, 1)
        )

    def _quantile(self, probability: float) -> Tensor:
        each = self._means + self._sds * torch.special.ndtri(torch.tensor(probability, dtype=torch.float64))
        return self._bisect(probability, self._warp.to_user(each.amin(0)), self._warp.to_user(each.amax(0)))
