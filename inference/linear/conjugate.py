"""Exact Bayesian linear regression (Bishop, 2006, chapter 3), by QR throughout, from the triangular factor of `[X y]`.

Variances maximise the evidence (MacKay, 1992), here under weak hyperpriors and by L-BFGS, not by fixed-point updates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pyro.distributions import InverseGamma
from torch import Tensor

from dubio.core.dispatch import fits
from dubio.core.errors import InputError, Unavailable, listing
from dubio.core.protocols import Belief, Data
from dubio.core.records import Record
from dubio.core.scaling import Scaling, Units
from dubio.inference.exact import Exact
from dubio.inference.lbfgs import minimise
from dubio.inference.linear.basis import expand_features, standardise
from dubio.inference.linear.belief import RegressionBelief, design
from dubio.inference.linear.refinement import refine
from dubio.inference.linear.triangular import TriangularWeights
from dubio.models.likelihoods import is_gaussian
from dubio.models.linear import LOG_NOISE_PRIOR, LinearRegression

_LOG_VARIANCE_RANGE = (-60.0, 20.0)


@dataclass(frozen=True, eq=False)
class ConjugateBelief(RegressionBelief, kind="exact_linear_belief"):
    misfit: float  # the least value of |y - X w|^2 / noise + sum(w^2 / prior_variances)
    rows: int
    prior_variances: Tensor  # [P]

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = self._design(x)
        root = self.law.whitened(features)
        return features @ self.law.mean[0], root @ root.mT

    def condition(self, x: Tensor, y: Tensor) -> "ConjugateBelief":
        weights, rise = self.law.updated(self._design(x) / self.noise.sqrt(), y[:, 0] / self.noise.sqrt())
        return replace(self, law=weights, misfit=self.misfit + rise, rows=self.rows + len(x))

    def log_evidence(self) -> tuple[float, int]:
        if self.prior_variances.isinf().any():
            raise Unavailable("a flat prior has no evidence, because it does not integrate to 1")
        log_determinant = 2 * self.law.root.diagonal().abs().log().sum() + self.prior_variances.log().sum()
        constant = self.rows * math.log(2 * math.pi * float(self.noise))
        return -0.5 * float(self.misfit + log_determinant + constant), self.rows

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        columns = scaling.x if self.basis is None else self.basis.units
        variances = self.prior_variances[int(self.intercept) :] * (scaling.y.scale / columns.scale) ** 2
        return super().hyperparameters(scaling) | ({} if variances.isinf().any() else {"prior_variance": variances})


class _SummarisedBelief(Record, kind="conjugate_linear_belief"):
    """Some saved files hold the data's triangular factor, not the posterior's."""

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> ConjugateBelief:
        noise = float(state["noise"])
        return solve_posterior(state["summary"], state["rows"], state["prior_variances"], noise, state["intercept"])


def _qr_factor(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix, mode="r").R.contiguous()


def _with_prior(summary: Tensor, prior_variances: Tensor, noise: float) -> Tensor:
    """The prior is one more row for each weight. The result's leading block is a root of the posterior precision."""
    prior = torch.diag(torch.cat([prior_variances.rsqrt(), summary.new_zeros(1)]))
    return _qr_factor(torch.cat([summary / math.sqrt(noise), prior]))


def solve_posterior(
    summary: Tensor, rows: int, prior_variances: Tensor, noise: float, intercept: bool, source: str = "x"
) -> ConjugateBelief:
    stacked = _with_prior(summary, prior_variances, noise)
    root = stacked[:-1, :-1]
    rounding = max(1e-13, rows * torch.finfo(root.dtype).eps)  # the factor's own error grows with the rows
    undetermined = prior_variances.isinf() & (root.diagonal().abs() <= rounding * root.norm(dim=0))
    if undetermined.any():
        columns = listing((undetermined.nonzero()[:, 0] - int(intercept)).tolist())
        raise InputError(
            f"under a flat prior the data do not determine the weight of column {columns} of {source}, which is "
            "constant or a combination of earlier columns; drop it, add rows, or give a finite prior_variance"
        )
    mean = torch.linalg.solve_triangular(root, stacked[:-1, -1:], upper=True)[:, 0]
    weights, misfit = TriangularWeights(mean[None].contiguous(), root.T.contiguous().T), float(stacked[-1, -1]) ** 2
    return ConjugateBelief(weights, intercept, summary.new_tensor([noise]), misfit, rows, prior_variances)


def data_factor(model: LinearRegression, data: Data) -> Tensor:
    return _qr_factor(torch.cat([design(data.x, model.intercept), data.y], 1))


def prior_variances(model: LinearRegression, data: Data, learned: float) -> Tensor:
    given = model._weight_variances(data.scaling)
    variances = torch.full_like(data.x[0], learned) if given is None else given
    intercept = [model._intercept_variance(data.scaling)] if model.intercept else []
    return torch.cat([variances.new_tensor(intercept), variances])


@fits(Exact, LinearRegression, when=is_gaussian)
def fit_linear(method: Exact, model: LinearRegression, data: Data, seed: int, start: Belief | None) -> ConjugateBelief:
    basis, data = expand_features(model, data)
    summary, variance, noise = data_factor(model, data), 1.0, data.scaling.target_variance(model.noise_variance)
    if model.prior_variance == math.inf:
        return replace(_least_squares(model, data, summary, noise), basis=basis)
    if model.prior_variance is None or noise is None:
        variance, noise = _empirical_bayes(model, data, summary, noise)
    belief = solve_posterior(summary, len(data.x), prior_variances(model, data, variance), noise, model.intercept)
    return replace(belief, basis=basis)


def _least_squares(model: LinearRegression, data: Data, summary: Tensor, noise: float | None) -> ConjugateBelief:
    """The flat prior's posterior. A learned noise variance is the unbiased estimate."""
    rows, source = len(data.x), "x" if model.features is None else "the features"
    belief = solve_posterior(summary, rows, prior_variances(model, data, 1.0), 1.0, model.intercept, source)
    mean, squares = refine(design(data.x, model.intercept), data.y[:, 0], belief.law.root, belief.law.mean[0])
    if noise is None:
        spare, total = rows - len(mean), float(Units.of(data.y, centre=model.intercept).scale) ** 2
        noise = squares / spare if spare > 0 else total * math.exp(LOG_NOISE_PRIOR[0])
        noise = max(noise, total * math.exp(_LOG_VARIANCE_RANGE[0]))
    weights = TriangularWeights(mean[None], belief.law.root / math.sqrt(noise))
    return replace(belief, law=weights, noise=mean.new_tensor([noise]), misfit=squares / noise)


def _empirical_bayes(model: LinearRegression, data: Data, summary: Tensor, noise: float | None) -> tuple[float, float]:
    """The prior variance and noise variance that maximise the evidence times their hyperpriors, on a log scale."""
    # The intercept is the factor's first direction, and its wide prior uses up that row.
    skip = int(model.intercept)
    block = summary[skip:, skip:].numpy()
    left, singular, _ = np.linalg.svd(block[:, :-1] * prior_variances(model, data, 1.0)[skip:].sqrt().numpy(), False)
    along = left.T @ block[:, -1]
    leftover = np.square(block[:, -1] - left @ along).sum()
    spare = len(data.x) - skip - len(singular)
    (shape, rate), (centre, sd) = model._variance_prior, LOG_NOISE_PRIOR

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        variance, noise = np.exp(logs)
        totals = variance * singular**2 + noise
        gradients = 0.5 * (1 - along**2 / totals) / totals
        value = 0.5 * (np.sum(np.log(totals) + along**2 / totals) + spare * logs[1] + leftover / noise)
        value += shape * logs[0] + rate / variance + 0.5 * ((logs[1] - centre) / sd) ** 2
        variance_gradient = variance * gradients @ singular**2 + shape - rate / variance
        noise_gradient = noise * gradients.sum() + 0.5 * (spare - leftover / noise) + (logs[1] - centre) / sd**2
        return value, np.array([variance_gradient, noise_gradient])

    bounds = [
        _LOG_VARIANCE_RANGE if model.prior_variance is None else (0.0, 0.0),
        _LOG_VARIANCE_RANGE if noise is None else (math.log(noise),) * 2,
    ]
    grid = [np.clip([v, n], *np.transpose(bounds)) for v in range(-6, 15, 4) for n in (0, -2, -5, -10, -20, -40)]
    best = minimise(loss, min(grid, key=lambda logs: loss(logs)[0]), bounds).point
    return math.exp(best[0]), noise or math.exp(best[1])


def linear_conditionals(model: LinearRegression, data: Data) -> dict[str, Callable[[dict[str, Tensor]], Any]]:
    """The conjugate full conditionals of the model's program. The noise has none, as its prior is log-normal."""
    data = standardise(model, expand_features(model, data)[1])[1]
    summary, skip = data_factor(model, data), int(model.intercept)
    given_noise, (shape, rate) = data.scaling.target_variance(model.noise_variance), model._variance_prior

    def noise(state: dict[str, Tensor]) -> float:
        return given_noise or float(state["noise_variance"])

    # The columns are not centred when an agent fixes their units beforehand.
    x_total, y_total = data.x.sum(0), data.y.sum()

    def intercept(state: dict[str, Tensor]) -> Tensor:
        precision = len(data.x) / noise(state) + 1 / model._intercept_variance(data.scaling)
        mean = (y_total - x_total @ state["weights"]) / noise(state) / precision
        return mean + torch.randn(()) / math.sqrt(precision)

    def weights(state: dict[str, Tensor]) -> Tensor:
        variances = prior_variances(model, data, float(state.get("prior_variance", 1.0)))[skip:]
        target = summary[:, -1:] - state.get("intercept", 0.0) * summary[:, :1]
        root = _with_prior(torch.cat([summary[:, skip:-1], target], 1), variances, noise(state))[:-1]
        return torch.linalg.solve_triangular(root[:, :-1], root[:, -1:] + torch.randn(len(root), 1), upper=True)[:, 0]

    def variance(state: dict[str, Tensor]) -> Any:
        return InverseGamma(shape + data.x.shape[1] / 2, rate + state["weights"].square().sum() / 2)

    present = {"weights": True, "intercept": model.intercept, "prior_variance": model.prior_variance is None}
    return {name: rule for name, rule in zip(present, (weights, intercept, variance), strict=True) if present[name]}
