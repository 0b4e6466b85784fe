"""Monotone transforms of a target, and the predictive that a Gaussian mixture becomes through one.

As in warped Gaussian processes (Snelson, Rasmussen and Ghahramani 2004), but a transform is chosen before the fit.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive
from dubio.core.records import Record
from dubio.core.scaling import Units

MARGIN = 0.5  # in u, by which the curve goes on beyond the data
_POWER_SD = 1.0  # of the prior on a power, around 1, which changes nothing


@cache
def _gauss_hermite(count: int) -> tuple[Tensor, Tensor]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    with torch.inference_mode(False):  # the cache outlives that mode, and autograd refuses its tensors
        return torch.from_numpy(nodes), torch.from_numpy(weights / weights.sum())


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

    _nodes: ClassVar[int] = 20

    @classmethod
    def affine(cls, y: Tensor) -> Self:
        units, zero = Units.of(y), y.new_zeros(1)
        return cls(units.shift, units.scale, zero, zero, zero, zero + 1)

    @classmethod
    def around(cls, y: Tensor, anchor: Tensor, width: Tensor) -> Self:
        u = ((y - anchor) / width).asinh()
        units = Units.of(u)
        return cls(
            anchor.reshape(1), width.reshape(1), u.amin(0) - MARGIN, u.amax(0) + MARGIN, units.shift, units.scale
        )

    @property
    def is_nonlinear(self) -> bool:
        return bool((self.high > self.low).any())

    @property
    def quadrature(self) -> tuple[Tensor, Tensor]:
        """Nodes and weights for averages over N(0, 1). Through a straight line, two are exact."""
        return self._curved_quadrature() if self.is_nonlinear else _gauss_hermite(2)

    def _curved_quadrature(self) -> tuple[Tensor, Tensor]:
        return _gauss_hermite(self._nodes)

    def _curve(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """The curve, and its derivative."""
        return u.sinh(), u.cosh()

    def _inverse(self, relative: Tensor) -> Tensor:
        return relative.asinh()

    def to_model(self, y: Tensor) -> Tensor:
        relative = (y - self.anchor) / self.width
        value, derivative = self._curve(u := self._inverse(relative).clamp(self.low, self.high))
        return (u + (relative - value) / derivative - self.centre) / self.spread

    def to_user(self, z: Tensor) -> Tensor:
        return self.anchor + self._from_anchor(z)

    def derivative(self, z: Tensor) -> Tensor:
        """dy / dz."""
        return self.width * self.spread * self._curve((self.centre + self.spread * z).clamp(self.low, self.high))[1]

    def moments(self, means: Tensor, variances: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The mean less the anchor, and the variance, of y when z is a Gaussian mixture along the first axis."""
        weights, values = self.quadrature[1], self._from_anchor(self._nodes_of(means, variances, shares))
        mean = (shares * torch.tensordot(weights, values, 1)).sum(0)
        return mean, (shares * torch.tensordot(weights, (values - mean).square(), 1)).sum(0)

    def _nodes_of(self, means: Tensor, variances: Tensor, shares: Tensor) -> Tensor:
        return means + variances.sqrt() * self.quadrature[0].reshape(-1, *[1] * means.ndim)

    def _from_anchor(self, z: Tensor) -> Tensor:
        u = self.centre + self.spread * z
        value, derivative = self._curve(inside := u.clamp(self.low, self.high))
        return self.width * (value + derivative * (u - inside))


@dataclass(frozen=True, eq=False)
class YeoJohnsonWarp(Warp):
    """Yeo and Johnson's (2000) power transform of the standardised target, between the least and greatest seen."""

    power: float

    _nodes = 48

    @classmethod
    def of(cls, y: Tensor) -> Self:
        """With the most probable power from 0 to 4, if the transformed `y` `[N, 1]` is Gaussian."""
        units, powers, zero = Units.of(y), torch.linspace(0, 4, 81, dtype=torch.float64), y.new_zeros(1)
        z = units.to_model(y)
        each = _yeo_johnson(z, powers)
        log_jacobian = (powers - 1) * (z.sign() * z.abs().log1p()).sum()
        log_likelihood = log_jacobian - len(z) * (each.std(0, correction=0) + 1e-300).log()
        best = int((log_likelihood - 0.5 * ((powers - 1) / _POWER_SD) ** 2).argmax())
        low, high = each[:, best, None].aminmax(dim=0)
        return cls(units.shift, units.scale, low, high, zero, zero + 1, float(powers[best]))

    def _curve(self, u: Tensor) -> tuple[Tensor, Tensor]:
        power = _one_sided(self.power, u)
        logarithm = (power * u.abs()).log1p() / power
        return u.sign() * logarithm.expm1(), ((1 - power) * logarithm).exp()

    def _inverse(self, relative: Tensor) -> Tensor:
        return _yeo_johnson(relative, self.power)


def _one_sided(power: Tensor | float, z: Tensor) -> Tensor:
    """The Box-Cox power on each side of zero. At 0 the transform is a logarithm, which a tiny power stands for."""
    powers = 1 + (power - 1) * torch.ones_like(z).copysign(z)
    return powers.where(powers != 0, 1e-12)


def _yeo_johnson(z: Tensor, power: Tensor | float) -> Tensor:
    powers = _one_sided(power, z)
    return z.sign() * (powers * z.abs().log1p()).expm1() / powers


class WarpedMixture(RegressionPredictive):
    """`f ~ N(mean, latent)` and `z = f + e`, where e is a mixture of Gaussians; y is z through the `warp`.

    `means`, which include e's own, and `noises` are `[J, N, 1]`, `shares` is `[J, 1, 1]` and `latent` `[N, 1]`.
    The noise-free function is the mean of y given f.
    """

    def __init__(self, warp: Warp, means: Tensor, latent: Tensor, noises: Tensor, shares: Tensor) -> None:
        self._warp, self._means, self._latent, self._noises, self._shares = warp, means, latent, noises, shares

    def _flattened(self) -> "WarpedMixture":
        fields = self._means, self._latent, self._noises, self._shares
        return type(self)(self._warp, *(field[..., 0] for field in fields))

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
        return ((each + self._shares.log()).logsumexp(0) - self._warp.derivative(z).log())[None]

    def _cdf(self, y: Tensor) -> Tensor:
        each = torch.special.ndtr((self._warp.to_model(y) - self._means) / self._sds)
        return (self._shares * each).sum(0).clamp(0, 1)

    def _quantile(self, probability: Any) -> Tensor:
        sds = self._sds
        each = self._means + sds * torch.special.ndtri(torch.as_tensor(probability, dtype=torch.float64))

        def cdf(z: Tensor) -> Tensor:
            return (self._shares * torch.special.ndtr((z - self._means) / sds)).sum(0)

        return self._warp.to_user(self._bisect(probability, each.amin(0), each.amax(0), cdf))
