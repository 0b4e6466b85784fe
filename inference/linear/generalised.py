"""Linear models of counts, and with Student-t noise (McCullagh and Nelder, 1989; Lange, Little and Taylor, 1989)."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.protocols import Belief, Data
from dubio.core.randomness import thinned
from dubio.core.scaling import Scaling, far_values
from dubio.inference.likelihoods.checks import require_support, warn_if_overdispersed
from dubio.inference.likelihoods.predictive import LatentPredictive, predictive_of
from dubio.inference.likelihoods.variational import (
    Marginals,
    Regression,
    Sites,
    Start,
    Variational,
    final_sites,
    first_sites,
    maximise_elbo,
)
from dubio.inference.linear.basis import expand_features
from dubio.inference.linear.belief import SampledWeights, _LinearBelief, design
from dubio.inference.linear.conjugate import prior_variances, solve_posterior
from dubio.inference.linear.triangular import TriangularWeights
from dubio.models.likelihoods import LIKELIHOODS, is_not_gaussian
from dubio.models.linear import LinearRegression

_LOG_VARIANCE_RANGE = (-20.0, 30.0)
_WIDE = 14.0  # a log variance
_TOLERANCE = 1e-6  # nats


@dataclass(frozen=True, eq=False)
class GeneralisedBelief(_LinearBelief, kind="generalised_linear_belief"):
    likelihood: str
    values: Tensor  # the likelihood's parameters [K, H], for each component
    prior_variances: Tensor | None = None  # of the columns' weights, where those are point estimates

    def predict(self, x: Tensor) -> LatentPredictive:
        features = self._design(x)
        if isinstance(self.law, SampledWeights):
            means = (self.law.mixture()[:, 0] @ features.T)[..., None]
            return predictive_of(self.likelihood, means, x.new_zeros(()), self.values[thinned(len(self.values))])
        latent = self.law.whitened(features).square().sum(-1, keepdim=True)
        return predictive_of(self.likelihood, (features @ self.law.mean.T)[None], latent, self.values)

    def _inverse_link(self, predictor: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        return LIKELIHOODS[self.likelihood].moments(predictor, *self.values[components].T[..., None, None])

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        found = LIKELIHOODS[self.likelihood].hyperparameters(scaling.y.scale[0], *self.values.median(0).values)
        if self.prior_variances is None or self.prior_variances.isinf().any():
            return found
        columns = scaling.x if self.basis is None else self.basis.units
        return found | {"prior_variance": self.prior_variances * (scaling.y.scale / columns.scale) ** 2}


class _WeightedRegression:
    """The weights given sites. The point is the logarithm of their prior variance, or empty if that was given."""

    def __init__(self, model: LinearRegression, data: Data) -> None:
        self._model, self._data, self._columns = model, data, design(data.x, model.intercept)

    def variances(self, point: np.ndarray) -> Tensor:
        return prior_variances(self._model, self._data, math.exp(point.sum()))

    def weights(self, point: np.ndarray, sites: Sites) -> TriangularWeights:
        rows = torch.cat([self._columns, sites.y[:, None]], 1) * sites.precision.sqrt()[:, None]
        source = "x" if self._model.features is None else "the features"
        return solve_posterior(rows, len(rows), self.variances(point), 1.0, self._model.intercept, source).law

    def start(self, sites: Sites) -> np.ndarray:
        """The size of the weights under a wide prior. From too narrow a one, a steep line would pass for outliers."""
        if self._model.prior_variance is not None:
            return np.zeros(0)
        weights = self.weights(np.array([_WIDE]), sites).mean[0, int(self._model.intercept) :]
        return np.log1p([float(weights.square().mean())]).clip(*_LOG_VARIANCE_RANGE)

    def at(self, point: np.ndarray) -> Regression:
        return partial(self._marginals, point)

    def _marginals(self, point: np.ndarray, sites: Sites) -> Marginals:
        weights, variances = self.weights(point, sites), self.variances(point)
        squares = (weights.mean[0] ** 2 + weights.moments()[1][0].diagonal()) / variances
        normalisers = variances[variances.isfinite()].log().sum() - len(variances)
        divergence = float((squares.sum() + normalisers) / 2 + weights.root.diagonal().abs().log().sum())
        shape, rate = self._model._variance_prior
        slope = float((squares[int(self._model.intercept) :] - 1).sum()) / 2 - shape + rate * np.exp(-point)
        return Marginals(
            self._columns @ weights.mean[0],
            weights.whitened(self._columns).square().sum(1),
            divergence + (shape * point + rate * np.exp(-point)).sum(),
            lambda: slope,
        )


@fits(Variational, LinearRegression, when=is_not_gaussian)
def fit_generalised(
    method: Variational, model: LinearRegression, data: Data, seed: int, start: Belief | None
) -> Belief:
    require_support(model, data)
    likelihood, x, y = LIKELIHOODS[model.likelihood], data.x, data.y[:, 0]
    basis, data = expand_features(model, data)
    regression, learned = _WeightedRegression(model, data), model.prior_variance is None
    logs = np.array([parameter.centre for parameter in likelihood.parameters])
    bounds = [_LOG_VARIANCE_RANGE] * learned + [parameter.bounds for parameter in likelihood.parameters]
    starts = [first := first_sites(likelihood, y, logs)]
    if not likelihood.counts and (far := far_values(data.x, centre=model.intercept).any(1)).any():
        # A far row that draws the line to itself never looks like an outlier, so one start all but leaves it out.
        starts.append(Sites(y, first.precision / (1 + far * data.x.square().sum(1)) ** 2))
    found = (
        maximise_elbo(likelihood, y, regression.at, bounds, Start(regression.start(sites), logs, sites), _TOLERANCE)
        for sites in starts
    )
    solution = max(found, key=lambda own: own.elbo)
    belief = GeneralisedBelief(
        regression.weights(solution.point, final_sites(likelihood, y, solution)),
        model.intercept,
        model.likelihood,
        torch.from_numpy(solution.logs).exp()[None],
        regression.variances(solution.point)[int(model.intercept) :],
        basis=basis,
    )
    warn_if_overdispersed(model, belief, x, y)
    return belief
