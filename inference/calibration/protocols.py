"""A recalibration is settings; on held-out rows it gives a correction, which is saved with the posterior."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from dubio.core.distributions.predictive import RegressionPredictive
from dubio.core.errors import Unavailable
from dubio.core.posterior import KEEP_GRADIENTS
from dubio.core.records import Record
from dubio.core.settings import Settings


class ClassCorrection(Record, ABC):
    def hyperparameters(self) -> dict[str, Tensor]:
        return {}

    @abstractmethod
    def __call__(self, probs: Tensor) -> Tensor:
        """Corrected probabilities `[N, C]`."""


class RegressionCorrection(Record, ABC):
    """It gives the standardised residual `(y - mean) / sd` of each output a new distribution."""

    @abstractmethod
    def __call__(self, predictive: RegressionPredictive) -> RegressionPredictive: ...

    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of that distribution, `[L]`."""


class Recalibration(Settings):
    """A way to correct predictions on held-out rows."""


class ForClasses(Recalibration, ABC):
    @abstractmethod
    def _for_classes(self, probs: Tensor, labels: Tensor) -> ClassCorrection:
        """`labels` `[N]` are columns of `probs` `[N, C]`."""


class ForRegression(Recalibration, ABC):
    @abstractmethod
    def _for_regression(self, predictive: RegressionPredictive, y: Tensor) -> RegressionCorrection:
        """`y` is `[N, L]`, in the predictive's units."""


def at_points(read: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`read`, which takes rows, at the points `[S or 1, N, D]` of function draws."""
    token = KEEP_GRADIENTS.set(True)
    try:
        values = read(x.flatten(0, 1))
    finally:
        KEEP_GRADIENTS.reset(token)
    if x.requires_grad and torch.is_grad_enabled() and not values.requires_grad:
        raise Unavailable("this model's predictions have no gradient, so neither have its calibrated draws")
    return values.unflatten(0, x.shape[:2])


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The piecewise linear function through two or more points, with its end pieces continued, and its slope."""
    piece = torch.bucketize(x.detach().contiguous(), knots[1:-1].contiguous())
    slope = (values.diff() / knots.diff())[piece]
    return values[piece] + slope * (x - knots[piece]), slope


def best_factor(loss: Callable[[float], float], around: float = 1.0) -> float:
    """The factor that minimises `loss`, from a hundredth to a hundred times `around`."""
    from scipy.optimize import minimize_scalar

    # The grid comes first because the loss may be flat or infinite far from its minimum.
    best = min((step / 2 for step in range(-3, 4)), key=lambda power: loss(around * 10**power))
    found = minimize_scalar(
        lambda power: min(loss(around * 10**power), 1e100), bounds=(best - 0.5, best + 0.5), options={"xatol": 1e-8}
    )
    return around * 10 ** min(float(found.x), best, key=lambda power: loss(around * 10**power))
