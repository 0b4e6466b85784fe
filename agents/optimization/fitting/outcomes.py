"""The fitted model of one measured outcome."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import LEAST_VARIANCE
from dubio.agents.optimization.fitting.forecast import Forecast, ModelAverage
from dubio.agents.optimization.fitting.inputs import ModelInputs
from dubio.agents.optimization.surrogates.adapter import surrogate_of
from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import Conjugate
from dubio.core.randomness import normal, torch_stream
from dubio.core.scaling import Units
from dubio.inference.warping import Warp

if TYPE_CHECKING:
    from dubio.agents.optimization.surrogates.base import Surrogate

LEVEL = 0.9
UNBOUNDED = (-math.inf, math.inf)
_CLEAR_SIGNAL = 0.9
_DRAWS = 120
_PENDING_LENGTHSCALE = 0.2  # of the cube's diagonal, for a model with no covariance between points
_NODES, _WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(24))
_BLOCK = 512  # rows of a quadrature
_WILD_SDS = 4  # where draws put a region of wild results: clearly the worst, but not so far as to hide the rest


@dataclass(frozen=True, eq=False)
class WildResults:
    """The bad `values` that a model left out, and a regression of where such results come."""

    values: Tensor
    regression: "OutcomeModel"

    def share(self, features: Tensor) -> Tensor:
        """Their chance, where they cluster. A small chance of a huge value would swamp a mean, so it counts as 0.

        A few such results never make another certain: the most is that of Laplace's rule of succession.
        """
        return (2 * self.regression.mean(features) - 0.5).clamp(0, 1 - 1 / (len(self.values) + 2))


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A posterior over the target `warp(orientation * outcome)`. BoTorch sees that in `standard` units.

    The default model has an `average`, from which its figures come. Its `posterior`, for acquisitions, leaves out noise
    alone, which favours no setting. `ordinary` `[N]` marks the runs that it was fitted to, or that have no result.
    """

    posterior: Posterior
    inputs: ModelInputs
    orientation: float
    warp: Warp | None
    standard: Units
    average: ModelAverage | None = None
    bounds: tuple[float, float] = UNBOUNDED
    wild: WildResults | None = None
    ordinary: Tensor | None = None
    inflation: float = 1.0  # of the variances that are reported
    on_log_scale: bool = False

    @property
    def lacks_signal(self) -> bool:
        return self.average is not None and self.average.signal < _CLEAR_SIGNAL

    def predict(self, features: Tensor) -> Any:
        """The distribution of a measurement's target, with `cdf` and `interval`."""
        if self.average is None:
            found = self.posterior.predict(self.inputs(features))
            return (
                found
                if self.inflation == 1
                else GaussianMixture(found.mean[None], 0.0, self.inflation * found.variance)
            )
        forecast = self.average.forecast(self.inputs(features))
        if self.wild is None:
            return forecast
        targets = self._targets(self.wild.values).numpy()[:, None]
        sds = 0.05 * np.abs(targets - float(self.standard.shift))
        wild = Forecast(np.full_like(targets, 1 / len(targets)), targets, sds)
        return forecast.with_share_for(wild, self.wild.share(features).numpy())

    def _targets(self, values: Tensor) -> Tensor:
        return self.warp.to_model(self.orientation * values) if self.warp else self.orientation * values

    def _target(self, value: float) -> float:
        return float(self._targets(torch.tensor([value], dtype=torch.float64)))

    def _outcome(self, targets: Tensor) -> Tensor:
        """What lies beyond a bound is measured at it, as in Tobin's (1958) censored regression."""
        return (self.orientation * (self.warp.to_user(targets) if self.warp else targets)).clamp(*self.bounds)

    def expectation(self, predictive: Any, function: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The mean `[N]` of a measurement, or of a `function` of it."""
        if isinstance(predictive, Forecast):
            fields = [torch.from_numpy(field) for field in (predictive.weights, predictive.means, predictive.sds)]
        elif self.warp is None and self.bounds == UNBOUNDED and function is None:
            return self.orientation * predictive.mean[:, 0]
        else:
            fields = [torch.ones_like(predictive.mean.T), predictive.mean.T, predictive.variance.sqrt().T]
        blocks = []
        for weights, means, sds in zip(*(field.split(_BLOCK, 1) for field in fields), strict=True):
            values = self._outcome(means[..., None] + sds[..., None] * _NODES)
            blocks.append((weights * ((function(values) if function else values) @ _WEIGHTS)).sum(0) / _WEIGHTS.sum())
        return torch.cat(blocks) if function else torch.cat(blocks).clamp(*self.bounds)

    def summary(self, predictive: Any) -> Tensor:
        """The mean, and the ends of the interval for a measurement: `[N, 3]`."""
        ends = self._outcome(torch.cat(predictive.interval(LEVEL), 1))
        return torch.cat([self.expectation(predictive)[:, None], ends.sort(1).values], 1)

    def mean(self, features: Tensor) -> Tensor:
        return self.expectation(self.predict(features))

    def trend(self, features: Tensor) -> Tensor:
        """A cheap and differentiable prediction `[..., 1]` at `[..., F]`, for another model to build on."""
        assert self.average is not None
        scaling, rows = self.average.scaling, self.inputs(features.reshape(-1, features.shape[-1]))
        targets = scaling.y.to_user(self.average.processes.first_mean(scaling.x.to_model(rows)))
        return self._outcome(targets).reshape(*features.shape[:-1], 1)

    def chance_between(self, predictive: Any, low: float, high: float, *, strictly: bool = False) -> Tensor:
        """That a measurement falls from `low` to `high`. Whether the ends count matters for counts, and at bounds."""
        least, most = self.bounds
        if strictly:
            low, high = (math.inf if low >= most else low), (-math.inf if high <= least else high)
            low, high = (-math.inf if low < least else low), (math.inf if high > most else high)
        else:
            low, high = (math.inf if low > most else low), (-math.inf if high < least else high)
            low, high = (-math.inf if low <= least else low), (math.inf if high >= most else high)
        if low > high or (strictly and low == high):
            return torch.zeros_like(predictive.cdf(0.0)[:, 0])
        low, high = sorted(map(self._target, (low, high)))
        if strictly:
            high = high if high == math.inf else math.nextafter(high, -math.inf)
        else:
            low = math.nextafter(low, -math.inf)
        if low == -math.inf and high == math.inf:
            return torch.ones_like(predictive.cdf(0.0)[:, 0])
        below = [predictive.cdf(end)[:, 0] if math.isfinite(end) else float(end > 0) for end in (low, high)]
        return (below[1] - below[0]).clamp_min(0)  # type: ignore[union-attr]

    def standardised(self, value: float) -> float:
        return (self._target(value) - float(self.standard.shift)) / float(self.standard.scale)

    def draws(self, features: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor] | None:
        """Joint draws `[S, N]` of the noise-free outcome, and of a measurement. None if the model has no functions."""
        posterior = self.posterior if self.average is None else self.posterior._with_beliefs([self.average.processes])
        try:
            functions = posterior.draw(count, seed)
        except InputError:
            return None
        values, noise = functions._evaluate(self.inputs(features)[None])
        values, noise = values[..., 0], noise.expand_as(values)[..., 0]
        generator, shift, scale = torch_stream(seed, "measurements"), self.standard.shift, self.standard.scale.abs()
        if self.average is not None:
            alone = (torch.arange(count) < round(count * (1 - self.average.signal)))[:, None]
            values, noise = torch.where(alone, shift, values), torch.where(alone, scale**2, noise)
        if self.wild is not None:
            side = (self._targets(self.wild.values).median() - shift).sign()
            values = torch.where(self.wild.share(features) > 0.5, shift + side * _WILD_SDS * scale, values)
        return self._outcome(values), self._outcome(values + noise.sqrt() * normal(generator, *values.shape))

    def believing(self, features: Tensor) -> "OutcomeModel | None":
        """The kriging believer: as if runs at these settings had come out as predicted. None with no exact update."""
        if not self.posterior._offers(Conjugate):
            return None
        x = self.inputs(features)
        return replace(self, posterior=self.posterior.condition(x, self.posterior.predict(x).mean))

    def surrogate(self, seed: int) -> "Surrogate":
        expand = None if self.inputs.plain else self.inputs
        source = RescaledPosterior(self.posterior, self.inputs.space._cube, self.standard, LEAST_VARIANCE, expand)
        return surrogate_of(source, _DRAWS, seed, _PENDING_LENGTHSCALE)
