"""One model for each measured outcome, fitted again as results arrive."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import LEAST_VARIANCE
from dubio.agents.optimization.spaces import Space
from dubio.agents.optimization.surrogates.adapter import surrogate_of
from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.agents.optimization.threads import threads_for
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.posterior import Posterior
from dubio.core.protocols import Conjugate, Method, Model
from dubio.core.randomness import derive
from dubio.core.scaling import Units
from dubio.core.storage import uses_own_class
from dubio.inference.fitting import refit
from dubio.inference.warping import YeoJohnsonWarp
from dubio.models import GaussianProcess, kernels

if TYPE_CHECKING:
    from dubio.agents.optimization.surrogates.base import Surrogate

LEVEL = 0.9
_FIRST_CHECKPOINT = 8
_MOST_INFLATION = 3.0
_DRAWS = 120
_PENDING_LENGTHSCALE = 0.2  # of the cube's diagonal, for a model with no covariance between points


def default_model(space: Space) -> Model:
    """Tighter hyperpriors than regression needs: a campaign has few runs, and chooses them by the fit itself."""
    kernel = kernels.Matern(lengthscale_prior=(0.7 * math.sqrt(len(space._owners)), 0.8), variance_prior=(1, 1))
    return GaussianProcess(kernel=kernel, noise_prior=(0.01, 2.5), relative_priors=True, restarts=1)


@dataclass(frozen=True, eq=False)
class OutcomeModel:
    """A posterior over `warp(orientation * outcome)` at a space's features. BoTorch sees that in `standard` units."""

    posterior: Posterior
    orientation: float
    warp: YeoJohnsonWarp | None
    standard: Units
    inflation: float = 1.0  # of the variances that are reported

    def predict(self, features: Tensor) -> Any:
        predictive = self.posterior.predict(features)
        if self.inflation == 1:
            return predictive
        return GaussianMixture(predictive.mean[None], self.inflation * predictive.variance, 0.0)

    def _target(self, value: float) -> float:
        oriented = torch.tensor([self.orientation * value], dtype=torch.float64)
        return float(self.warp.to_model(oriented) if self.warp else oriented)

    def _outcome(self, targets: Tensor) -> Tensor:
        return self.orientation * (self.warp.to_user(targets) if self.warp else targets)

    def _mean(self, predictive: Any) -> Tensor:
        if self.warp is None:
            return self.orientation * predictive.mean
        nodes, weights = self.warp.quadrature
        return self._outcome(predictive.mean + predictive.variance.sqrt() * nodes) @ weights[:, None]

    def summary(self, predictive: Any) -> Tensor:
        """The mean, and the ends of the interval for a measurement: `[N, 3]`."""
        ends = self._outcome(torch.cat(predictive.interval(LEVEL), 1))
        return torch.cat([self._mean(predictive), ends.sort(1).values], 1)

    def mean(self, features: Tensor) -> Tensor:
        return self._mean(self.predict(features))[:, 0]

    def chance_between(self, predictive: Any, low: float, high: float, *, strictly: bool = False) -> Tensor:
        """That a measurement falls from `low` to `high`. Whether the ends count matters for counts."""
        low, high = sorted(map(self._target, (low, high)))
        if strictly:
            high = high if high == math.inf else math.nextafter(high, -math.inf)
        else:
            low = math.nextafter(low, -math.inf)
        below = [predictive.cdf(end)[:, 0] if math.isfinite(end) else float(end > 0) for end in (low, high)]
        return torch.zeros_like(predictive.mean[:, 0]) + below[1] - below[0]

    def standardised(self, value: float) -> float:
        return (self._target(value) - float(self.standard.shift)) / float(self.standard.scale)

    def unit_near(self, value: float) -> float:
        """One standard unit in the outcome's own, where the outcome is near `value`."""
        ends = self._outcome(self._target(value) + self.standard.scale * torch.tensor([-0.01, 0.01]))
        return abs(float(ends.diff())) / 0.02

    def believing(self, features: Tensor) -> "OutcomeModel | None":
        """The kriging believer: as if runs at these settings had come out as predicted. None with no exact update."""
        if not self.posterior._offers(Conjugate):
            return None
        return replace(self, posterior=self.posterior.condition(features, self.posterior.predict(features).mean))

    def surrogate(self, space: Space, seed: int) -> "Surrogate":
        source = RescaledPosterior(self.posterior, space._cube, self.standard, LEAST_VARIANCE)
        return surrogate_of(source, _DRAWS, seed, _PENDING_LENGTHSCALE)


class OutcomeFitter:
    """Fits one outcome, whose rows only ever grow. `sign` is 1 to maximise it and -1 to minimise it.

    A fit starts from the fit to the rows up to the last checkpoint (8, 12, 18, ... rows), not from whichever came
    before. So it depends on the rows alone, and a campaign resumes exactly from its table.
    """

    def __init__(
        self,
        space: Space,
        model: Model,
        method: Method,
        sign: float,
        seed: int,
        *,
        warp: bool = False,
        inflate: bool = False,
    ) -> None:
        self._model, self._method, self._sign, self._seed = model, method, sign, seed
        # Built-in models fit the negated outcome when minimising, so that both directions give the same picks.
        # A user's code or a given mean speaks of the outcome as it is.
        own = sign < 0 and (model._has_own_program or model._holds_own_code() or uses_own_class([model, method]))
        self._orientation = 1.0 if own or getattr(model, "mean", None) is not None else sign
        # Two points with the mean and the spread of a uniform design fix the scaling, wherever the runs cluster.
        self._reference = space._cube.to_user(0.5 + torch.tensor([[-1.0], [1.0]], dtype=torch.float64) / math.sqrt(12))
        self._warp, self._hyperparameters = warp, len(space.factors) + 3 if inflate else 0
        self._checkpoint: tuple[int, OutcomeModel] | None = None

    def __call__(self, features: Tensor, values: Tensor) -> OutcomeModel | None:
        """None until two of the `values` `[N]` are not blank."""
        x, y = features[~values.isnan()], self._orientation * values[~values.isnan(), None]
        if len(y) < 2:
            return None
        rows = _FIRST_CHECKPOINT
        if len(y) < rows or self._model._has_own_program:  # a program's methods start afresh
            return self._fit(x, y, None)
        while rows + rows // 2 <= len(y):
            rows += rows // 2
        if self._checkpoint is None or self._checkpoint[0] != rows:
            self._checkpoint = rows, self._fit(x[:rows], y[:rows], None)
        return self._checkpoint[1] if rows == len(y) else self._fit(x, y, self._checkpoint[1].posterior)

    def _fit(self, x: Tensor, y: Tensor, start: Posterior | None) -> OutcomeModel:
        warp = YeoJohnsonWarp.of(y) if self._warp else None
        y = warp.to_model(y) if warp else y
        with threads_for(len(y)):
            posterior = refit(self._model, self._method, x, y, derive(self._seed, len(y)), start, self._reference)
        units = Units.of(y)
        # Hyperparameters that were tuned on a few runs overfit them. This is Akaike's (1970) final prediction error.
        inflation = min((len(y) + self._hyperparameters) / max(len(y) - self._hyperparameters, 1), _MOST_INFLATION)
        standard = Units(units.shift, units.scale * self._sign * self._orientation)
        return OutcomeModel(posterior, self._orientation, warp, standard, inflation)
