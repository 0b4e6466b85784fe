"""Where a target can lie, and the warps and predictives that keep it there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from dubio.core.errors import InputError, counted, listing
from dubio.inference.warping import MARGIN, Warp, WarpedMixture

_FEWEST_TO_INFER = 10  # rows
_FEWEST_AT_LIMIT, _LEAST_SHARE_AT_LIMIT = 5, 0.02  # for a limit to get a probability of its own
_WIDE = 1.2  # an sd of the logarithm; the moments of narrower predictives are hardly winsorised
_SUMMED = 12  # the smallest whole numbers, whose probabilities are summed; an integral serves for the rest


@dataclass(frozen=True)
class Support:
    least: float = -math.inf
    most: float = math.inf
    whole: bool = False

    @classmethod
    def given(cls, setting: Any, y: Tensor) -> Self:
        """From `Auto.support`, checked against `y` `[N, 1]`."""
        named = {"real": cls(), "positive": cls(0.0), "count": cls(0.0, whole=True)}
        support = named[setting] if isinstance(setting, str) else cls(float(setting[0]), float(setting[1]))
        wrong = (y < support.least) | (y > support.most) | (support.whole & (y != y.round()))
        if wrong.any():
            raise InputError(
                f"y has {counted(int(wrong.sum()), 'value')} outside support={setting!r}, such as {y[wrong][0]:.6g} "
                f"(rows {listing(wrong.nonzero()[:, 0].tolist())}); correct them, or give another support"
            )
        return support

    @classmethod
    def inferred(cls, y: Tensor) -> Self:
        if len(y) < _FEWEST_TO_INFER or y.min() < 0 or y.min() == y.max():
            return cls()
        # Whole numbers that keep well away from zero, such as marks or years, are a scale and not a count.
        whole = bool((y == y.round()).all() and y.min() < 3 * y.std() and y.max() < 2**50)
        for top in (1.0, 100.0):
            # A single value at the very top is the mark of a column that was divided by its largest.
            if y.max() <= top and (y > 0.95 * top).sum() >= _FEWEST_AT_LIMIT and (y == top).sum() != 1:
                return cls(0.0, top, whole)
        return cls(0.0, whole=whole)

    def atoms(self, y: Tensor) -> list[float]:
        """The limits at which `y` piles up, unless it has no other values."""
        fewest = max(_FEWEST_AT_LIMIT, _LEAST_SHARE_AT_LIMIT * len(y))
        found = [limit for limit in (self.least, self.most) if (y == limit).sum() >= fewest]
        return found if not torch.isin(y, y.new_tensor(found)).all() else found[:-1]

    def without(self, atoms: list[float]) -> "Support":
        if not self.whole:
            return self
        return replace(self, least=self.least + (self.least in atoms), most=self.most - (self.most in atoms))

    def limited(self, y: Tensor, softness: float = 0.0) -> tuple[Callable[[Warp], Warp], Tensor]:
        """A function that keeps a `Warp` within this support, and `y` as that warp should be shaped for."""
        if self.whole:
            return lambda warp: RoundedWarp(**_fields(warp), least=self.least, most=self.most), y
        if self == Support():
            unlimited: dict[str, Any] = {"least": -math.inf, "most": math.inf, "softness": 1.0, "gap": 0.0}
            return lambda warp: ClippedWarp(**_fields(warp), **unlimited) if warp.is_nonlinear else warp, y
        gaps = torch.minimum(y - self.least, self.most - y)
        gap = float(gaps[gaps > 0].min()) if (gaps > 0).any() else 1e-9 * min(1.0, self.most - self.least)
        spread = float((y - y.median()).abs().median()) or gap
        limits: dict[str, Any] = {
            "least": self.least,
            "most": self.most,
            "softness": softness or min(gap, spread) / 16,
            "gap": gap / 2,
        }
        plain = ClippedWarp(**_fields(Warp.affine(y)), **limits)
        return lambda warp: ClippedWarp(**_fields(warp), **limits), plain.unclipped(plain.inside(y))


def _fields(warp: Warp) -> dict[str, Any]:
    return warp._state()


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


class ClippedMixture(WarpedMixture):
    _warp: ClippedWarp

    def _log_probs(self, y: Tensor) -> Tensor:
        outside = (y < self._warp.least) | (y > self._warp.most)
        return super()._log_probs(self._warp.inside(y)).masked_fill(outside, -math.inf)


class RoundedMixture(WarpedMixture):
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
