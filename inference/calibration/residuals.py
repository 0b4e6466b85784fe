"""Recalibrated regression: a new distribution for the standardised residual `(y - mean) / sd`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.distributions.derived import joined, rescaled
from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive
from dubio.core.errors import InputError, warn
from dubio.core.protocols import Belief, Functions
from dubio.core.scaling import Scaling
from dubio.inference.calibration.protocols import ForRegression, RegressionCorrection, at_points, best_factor
from dubio.inference.calibration.residual_distribution import ResidualDistribution, ResidualPredictive


def residuals(predictive: RegressionPredictive, y: Tensor) -> Tensor:
    found = (y - predictive.mean) / predictive.variance.sqrt()
    if (found == 0).all(0).any():
        raise InputError("the held-out targets equal their predictions exactly, so they show no spread to match")
    return found


@dataclass(frozen=True, kw_only=True)
class VarianceScaling(ForRegression, kind="variance_scaling"):
    """Stretches each prediction about its mean, by the one factor of highest held-out likelihood (Levi et al. 2022)."""

    def _for_regression(self, predictive: RegressionPredictive, y: Tensor) -> RegressionCorrection:
        factors = residuals(predictive, y).square().mean(0).sqrt()
        if type(predictive) is GaussianMixture and len(predictive._means) == 1:
            return ScaledResiduals(factors)
        for output, start in enumerate(factors.tolist()):

            def loss(factor: float, output: int = output) -> float:
                stretched = ScaledResiduals(torch.full_like(factors, factor))(predictive)
                return -float(stretched.log_prob(y)[:, output].mean())

            factors[output] = best_factor(loss, start)
        return ScaledResiduals(factors)


@dataclass(frozen=True, eq=False)
class ScaledResiduals(RegressionCorrection, kind="stretched"):
    factors: Tensor  # [L], on the standard deviation

    def __call__(self, predictive: RegressionPredictive) -> RegressionPredictive:
        return rescaled(predictive, (1 - self.factors) * predictive.mean, self.factors)

    def moments(self) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(self.factors), self.factors


@dataclass(frozen=True, kw_only=True)
class Conformal(ForRegression, kind="conformal"):
    """Split-conformal intervals (Lei et al. 2018), `mean ± q sd`: q is a rank among the held-out `|y - mean| / sd`.

    If new rows are exchangeable with n such rows, an interval covers with a probability that is between `level` and
    `level + 1 / (n + 1)`, however wrong the model is. The density and quantiles follow the same residuals, smoothed.
    """

    def _for_regression(self, predictive: RegressionPredictive, y: Tensor) -> RegressionCorrection:
        if len(y) < 9:
            warn(f"{len(y)} held-out rows cannot vouch for a 90% interval; that takes 9", UserWarning)
        return EmpiricalResiduals(tuple(map(ResidualDistribution.conformal, residuals(predictive, y).T)))


@dataclass(frozen=True, eq=False)
class EmpiricalResiduals(RegressionCorrection, kind="reshaped"):
    laws: Sequence[ResidualDistribution]  # one for each output

    def __call__(self, predictive: RegressionPredictive) -> RegressionPredictive:
        fields = (predictive.mean, predictive.epistemic_variance, predictive.aleatoric_variance)
        outputs = zip(self.laws, *(field.split(1, -1) for field in fields), strict=True)
        return joined([ResidualPredictive(*output) for output in outputs])

    def moments(self) -> tuple[Tensor, Tensor]:
        means, sds = torch.tensor([distribution.moments for distribution in self.laws], dtype=torch.float64).T
        return means, sds


@dataclass(frozen=True, eq=False)
class CalibratedRegressor(Belief, kind="regression_calibrated"):
    """Held-out rows cannot tell the epistemic variance from the aleatoric, so both are scaled alike."""

    base: Belief
    correction: RegressionCorrection

    def _uncalibrated(self, x: Tensor) -> RegressionPredictive:
        predictive = self.base.predict(x)
        assert isinstance(predictive, RegressionPredictive)
        return predictive

    def predict(self, x: Tensor) -> RegressionPredictive:
        return self.correction(self._uncalibrated(x))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        functions, (shift, stretch) = self.base.draw(count, generator), self.correction.moments()

        def mean_and_sd(rows: Tensor) -> Tensor:
            before = self._uncalibrated(rows)
            return torch.stack([before.mean, before.variance.sqrt()], -1)

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            (mean, sd), (values, noise) = at_points(mean_and_sd, x).unbind(-1), functions(x)
            return mean + shift * sd + stretch * (values - mean), noise * stretch**2

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        earlier = self.base.hyperparameters(scaling)
        return earlier | {"sd_factor": earlier.get("sd_factor", 1) * self.correction.moments()[1].squeeze()}
