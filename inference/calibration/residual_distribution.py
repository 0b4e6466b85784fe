"""The distribution of a standardised residual, learned from held-out rows, and the predictive that it gives."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from dubio.core.distributions.predictive import RegressionPredictive
from dubio.core.errors import InputError, warn
from dubio.core.records import Record
from dubio.inference.calibration.protocols import interpolate

_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True, eq=False)
class ResidualDistribution(Record, kind="residual_law"):
    """The residual is `g(Z)` for a standard normal Z, where g rises piecewise linearly from `scores` to `knots`.

    `sizes` are the sorted held-out absolute residuals, where intervals are conformal.
    """

    scores: Tensor
    knots: Tensor
    sizes: Tensor | None = None

    @classmethod
    def of(cls, residuals: Tensor) -> Self:
        """The isotonic fit of the observed share of residuals below each, which is their ranks.

        A knot at every rank would give a spiky density, so they are 8 or more ranks apart, and evenly in Z.
        """
        count, ordered = len(residuals), residuals.sort().values
        reach = float(ndtri(torch.tensor(max(1 - 2 / (count + 1), 0.8))))
        grid = torch.linspace(0, reach, 2 + int(count ** (1 / 3) / 2), dtype=torch.float64)
        ranks = (ndtr(grid) * (count + 1)).ceil().clamp_max(count).long().tolist()
        upper = [ranks[-1]]
        for rank in reversed(ranks[:-1]):
            if upper[-1] - rank >= 8 and 2 * rank - count - 1 >= 8:
                upper.append(rank)
        chosen = torch.tensor([count + 1 - rank for rank in upper] + upper[::-1])
        # Equal residuals share one knot, at the middle of their ranks.
        knots, group = ordered[chosen - 1].unique(return_inverse=True)
        if len(knots) < 2:
            raise InputError("nearly all held-out residuals are equal, so they show no spread to match")
        return cls(group.bincount(ndtri(chosen.double() / (count + 1))) / group.bincount(), knots)

    @classmethod
    def conformal(cls, residuals: Tensor) -> Self:
        mirrored = cls.of(torch.cat([-residuals, residuals]))
        return cls(mirrored.scores, mirrored.knots, residuals.abs().sort().values)

    @cached_property
    def moments(self) -> tuple[float, float]:
        """The mean and the standard deviation, from those of a normal on each piece."""
        slope = self.knots.diff() / self.scores.diff()
        offset = self.knots[:-1] - slope * self.scores[:-1]
        edges = torch.cat([self.scores.new_tensor([-40]), self.scores[1:-1], self.scores.new_tensor([40])])
        density = (-0.5 * edges**2 - _LOG_ROOT_2PI).exp()
        mass, first = ndtr(edges).diff(), -density.diff()
        second = mass - (edges * density).diff()
        mean = (offset * mass + slope * first).sum()
        offset = offset - mean
        return float(mean), float((offset**2 * mass + 2 * offset * slope * first + slope**2 * second).sum().sqrt())


class ResidualPredictive(RegressionPredictive):
    """`y = mean + sd * residual`, for one output whose uncalibrated moments are given."""

    def __init__(self, distribution: ResidualDistribution, mean: Tensor, epistemic: Tensor, aleatoric: Tensor) -> None:
        self._residual, self._centre, self._epistemic, self._aleatoric = distribution, mean, epistemic, aleatoric
        self._sd = (epistemic + aleatoric).sqrt()

    def _flattened(self) -> "ResidualPredictive":
        return ResidualPredictive(
            self._residual, self._centre[..., 0], self._epistemic[..., 0], self._aleatoric[..., 0]
        )

    @property
    def mean(self) -> Tensor:
        return self._centre + self._residual.moments[0] * self._sd

    @property
    def epistemic_variance(self) -> Tensor:
        return self._residual.moments[1] ** 2 * self._epistemic

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._residual.moments[1] ** 2 * self._aleatoric

    def _score(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return interpolate((y - self._centre) / self._sd, self._residual.knots, self._residual.scores)

    def _log_probs(self, y: Tensor) -> Tensor:
        z, slope = self._score(y)
        return (-0.5 * z**2 - _LOG_ROOT_2PI + (slope / self._sd).log())[None]

    def _cdf(self, y: Tensor) -> Tensor:
        return ndtr(self._score(y)[0])

    def _quantile(self, probability: float) -> Tensor:
        z = ndtri(torch.tensor(probability, dtype=torch.float64))
        return self._centre + self._sd * interpolate(z, self._residual.scores, self._residual.knots)[0]

    def _interval(self, level: float) -> tuple[Tensor, Tensor]:
        if (sizes := self._residual.sizes) is None:
            return super()._interval(level)
        # The allowance keeps a product such as 100 * 0.55 = 55.00000000000001 from rounding up.
        rank = max(math.ceil((len(sizes) + 1) * level - 1e-9), 1)
        if rank > len(sizes):
            needed = math.ceil(level / (1 - level) - 1e-6)
            message = f"a conformal interval at level {level} takes {needed} held-out rows, not {len(sizes)}"
            warn(f"{message}, so it is infinite", UserWarning)
        half = self._sd * (sizes[rank - 1] if rank <= len(sizes) else math.inf)
        return self._centre - half, self._centre + half
