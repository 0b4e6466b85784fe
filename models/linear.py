"""Linear and logistic regression with Gaussian priors on the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Count, Positive, PositiveOrInfinite, not_one_of
from dubio.models.features import FeatureMap, evaluate
from dubio.models.likelihoods import LikelihoodName, likelihood_of, models_counts, refuse_noise_settings

# The mean and sd of the log noise variance of standardised targets. It decides only where the data cannot.
LOG_NOISE_PRIOR = (math.log(0.3), 4.0)


def contrasts(classes: int) -> Tensor:
    """Helmert contrasts: orthonormal columns `[C, C - 1]` that each sum to zero.

    Adding a constant to all logits changes nothing. Weights on these contrasts leave that direction out, and have the
    same distribution as independent weights for each class.
    """
    steps = torch.arange(1, classes, dtype=torch.float64)
    rows = torch.arange(classes)[:, None]
    return ((rows < steps).double() - (rows == steps) * steps) / (steps * (steps + 1)).sqrt()


@dataclass(frozen=True, kw_only=True)
class LinearModel(BuiltInModel):
    """A model whose predictor is `intercept + x @ weights`, with a Gaussian prior on the weights.

    Args:
        prior_variance: That of each raw column's weight, in your units. None means learned, and `math.inf` flat.
        intercept: Whether there is one. It has a wide prior of its own.
        standardize: Whether a learned prior variance is shared by the standardised columns, or else by the raw ones.
        features: Replaces the columns: a map such as `PolynomialFeatures(degree=3)`, or your own function from a tensor
            `[N, D]` in your units to `[N, P]`. The weights and `prior_variance` are then those of the raw features.
    """

    prior_variance: PositiveOrInfinite | None = None
    intercept: bool = True
    standardize: bool = True
    features: FeatureMap | Callable | None = None

    # The shape and rate of the inverse-gamma prior on a learned prior variance. Its rate keeps that away from zero.
    _variance_prior: ClassVar[tuple[float, float]]

    def __post_init__(self) -> None:
        if isinstance(self.features, type):
            raise not_one_of(FeatureMap, self.features, f"{type(self).__name__}: features")
        super().__post_init__()

    def program(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The model as a plain Pyro program, on the raw columns or features of `x`. It observes `y` at the site "y"."""
        if self.features is not None:
            given = torch.as_tensor(x)
            rows = given.reshape(len(given), -1).double()
            values = evaluate(self.features, rows, Units.identity(rows.shape[1]))
            x = values.to(given.dtype if given.is_floating_point() else torch.get_default_dtype())
        return super().program(x, y)

    @property
    def _is_least_squares(self) -> bool:
        return False

    def _holds_own_code(self) -> bool:
        return self.features is not None and not isinstance(self.features, FeatureMap)

    def _input_units(self, x: Tensor) -> Units:
        # A prior's scale comes from the bulk of the rows. Least squares has none, and is conditioned by them all.
        units = (Units.of if self._is_least_squares else Units.robust)(x, centre=self.intercept)
        if self.standardize:
            return units
        # One scale for all columns leaves the model as it is on the raw ones.
        return Units(units.shift, units.scale.square().mean().sqrt().expand_as(units.scale).clone())

    def _weight_variances(self, scaling: Scaling) -> Tensor | None:
        """The given prior variance of each column's weight, in the model's units."""
        return None if self.prior_variance is None else self.prior_variance * (scaling.x.scale / scaling.y.scale) ** 2

    def _intercept_variance(self, scaling: Scaling) -> float:
        return 100.0

    def _predictor(self, scaling: Scaling, x: Tensor, *classes: int) -> Tensor:
        """Samples the sites "prior_variance", "weights" and "intercept", and returns `intercept + x @ weights`."""

        def prior(variance: Tensor, *shape: int) -> dist.Distribution:
            gaussian = dist.Normal(x.new_zeros(shape), variance.nan_to_num(posinf=1.0).sqrt()).to_event(len(shape))
            return gaussian.mask(False) if self.prior_variance == math.inf else gaussian

        if (variances := self._weight_variances(scaling)) is None:
            variances = pyro.sample("prior_variance", dist.InverseGamma(*x.new_tensor(self._variance_prior)))
        weights = pyro.sample("weights", prior(variances.to(x.dtype), *classes, x.shape[1]))
        predictor = x @ (weights.mT if classes else weights)
        if self.intercept:
            return predictor + pyro.sample(
                "intercept", prior(x.new_tensor(self._intercept_variance(scaling)), *classes)
            )
        return predictor


@dataclass(frozen=True, kw_only=True)
class LinearRegression(LinearModel, kind="linear_regression"):
    """`y = intercept + x @ weights + noise`. Exact by default, with variances from the evidence (MacKay, 1992).

    Args:
        noise_variance: In your units. None means learned.
        likelihood: "gaussian"; "student_t", which outliers do not sway; or for counts "poisson" or "negative_binomial",
            where `intercept + x @ weights` is the logarithm of the mean. `Variational` is the default for those three.
    """

    noise_variance: Positive | None = None
    likelihood: LikelihoodName = "gaussian"

    _variance_prior = (0.5, 0.05)

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_noise_settings(self, "noise_variance")

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return "variational" if likelihood_of(self) else "exact"

    @property
    def _is_least_squares(self) -> bool:
        return self.prior_variance == math.inf and self.likelihood == "gaussian"

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        # Least squares is the same in any units, so it gets those that cost no digits. Features get the raw x.
        inputs = Units.exact(x, centre=self.intercept) if self._is_least_squares else self._input_units(x)
        if likelihood := likelihood_of(self):
            target = likelihood.units(y, centre=self.intercept)
        else:
            target = (Units.exact if self._is_least_squares else Units.of)(y, centre=self.intercept)
        return Scaling(inputs if self.features is None else Units.identity(x.shape[1]), target)

    def _intercept_variance(self, scaling: Scaling) -> float:
        wide = 100.0 if models_counts(self) else 1e6 * max(1.0, scaling.target_variance(self.noise_variance) or 0.0)
        return math.inf if self.prior_variance == math.inf else wide

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        mean = self._predictor(scaling, x)
        if likelihood := likelihood_of(self):
            return likelihood.observe(mean, y)
        if (given := scaling.target_variance(self.noise_variance)) is None:
            noise = pyro.sample("noise_variance", dist.LogNormal(*x.new_tensor(LOG_NOISE_PRIOR)))
        else:
            noise = x.new_tensor(given)
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", dist.Normal(mean, noise.sqrt()), obs=None if y is None else y.reshape(len(x)))


@dataclass(frozen=True, kw_only=True)
class LogisticRegression(LinearModel, kind="logistic_regression"):
    """Class probabilities from linear logits: one set of weights for two classes, one for each of more. NUTS fits it.

    With more than two classes the weights sum to zero over the classes, and the sites of `program` are their contrasts.

    Args:
        classes: How many there are. None counts the labels; without labels, `program` then takes two.
    """

    classes: Count | None = None

    classifies = True
    _variance_prior = (5.0, 6.0)  # separable classes leave its tail to decide, and a heavier one mixes poorly

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling(self._input_units(x) if self.features is None else Units.identity(x.shape[1]), Units.identity(1))

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        classes = self.classes or (2 if y is None else int(y.max()) + 1)
        if classes > 2:
            logits = self._predictor(scaling, x, classes - 1) @ contrasts(classes).T.to(x.dtype)
            likelihood = dist.Categorical(logits=logits)
        else:
            likelihood = dist.Bernoulli(logits=self._predictor(scaling, x))
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", likelihood, obs=None if y is None else y.reshape(len(x)))
