"""Exact Bayesian linear regression, by QR throughout. The data enter only as the triangular factor of `[X y]`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.distributions import InverseGamma
from torch import Tensor

from dubio.core.errors import InputError, Unavailable, listing
from dubio.core.protocols import Data
from dubio.inference.beliefs.linear import GaussianWeights, RegressionBelief, design
from dubio.inference.minimising import minimise
from dubio.models.linear import LOG_NOISE_PRIOR, LinearRegression

_LOG_VARIANCE_RANGE = (-60.0, 20.0)


@dataclass(frozen=True, eq=False)
class ConjugateBelief(RegressionBelief, kind="conjugate_linear_belief"):
    summary: Tensor  # [at most P + 1, P + 1]
    rows: int
    prior_variances: Tensor  # [P]

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        assert isinstance(self.law, GaussianWeights)
        features = design(x, self.intercept)
        root = features @ self.law.factor[0]
        return features @ self.law.mean[0], root @ root.mT

    def condition(self, x: Tensor, y: Tensor) -> "ConjugateBelief":
        summary = _triangle(torch.cat([self.summary, torch.cat([design(x, self.intercept), y], 1)]))
        return solved(summary, self.rows + len(x), self.prior_variances, float(self.noise), self.intercept)

    def log_evidence(self) -> tuple[float, int]:
        if self.prior_variances.isinf().any():
            raise Unavailable("a flat prior has no evidence, because it does not integrate to 1")
        diagonal = _with_prior(self.summary, self.prior_variances, float(self.noise)).diagonal()
        log_determinant = 2 * diagonal[:-1].abs().log().sum() + self.prior_variances.log().sum()
        constant = self.rows * math.log(2 * math.pi * float(self.noise))
        return -0.5 * float(diagonal[-1] ** 2 + log_determinant + constant), self.rows


def _triangle(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix, mode="r").R.contiguous()


def _with_prior(summary: Tensor, prior_variances: Tensor, noise: float) -> Tensor:
    """The prior is one more row for each weight. The result's leading block is a root of the posterior precision."""
    prior = torch.diag(torch.cat([prior_variances.rsqrt(), summary.new_zeros(1)]))
    return _triangle(torch.cat([summary / math.sqrt(noise), prior]))


def solved(summary: Tensor, rows: int, prior_variances: Tensor, noise: float, intercept: bool) -> ConjugateBelief:
    stacked = _with_prior(summary, prior_variances, noise)
    root = stacked[:-1, :-1]
    undetermined = prior_variances.isinf() & (root.diagonal().abs() <= 1e-13 * root.norm(dim=0))
    if undetermined.any():
        columns = listing((undetermined.nonzero()[:, 0] - int(intercept)).tolist())
        raise InputError(
            f"under a flat prior the data do not determine the weight of column {columns} of x, which is constant "
            "or a combination of earlier columns; drop it, add rows, or give a finite prior_variance"
        )
    right = torch.cat([stacked[:-1, -1:], torch.eye(len(root), dtype=root.dtype)], 1)
    solution = torch.linalg.solve_triangular(root, right, upper=True)
    law = GaussianWeights(solution[None, :, 0].contiguous(), solution[None, :, 1:].contiguous())
    return ConjugateBelief(law, intercept, summary.new_tensor([noise]), summary, rows, prior_variances)


def summarise(model: LinearRegression, data: Data) -> Tensor:
    return _triangle(torch.cat([design(data.x, model.intercept), data.y], 1))


def prior_variances(model: LinearRegression, data: Data, learned: float) -> Tensor:
    given = model._weight_variances(data.scaling)
    variances = torch.full_like(data.x[0], learned) if given is None else given
    intercept = [model._intercept_variance(data.scaling)] if model.intercept else []
    return torch.cat([variances.new_tensor(intercept), variances])


def fit_linear(model: LinearRegression, data: Data) -> ConjugateBelief:
    summary, rows = summarise(model, data), len(data.x)
    variance, noise = 1.0, data.scaling.target_variance(model.noise_variance)
    if model.prior_variance == math.inf:
        spare = rows - (summary.shape[1] - 1)
        if noise is None:
            residual = float(summary[-1, -1]) ** 2 / spare if spare > 0 else math.exp(LOG_NOISE_PRIOR[0])
            noise = max(residual, math.exp(_LOG_VARIANCE_RANGE[0]))
    elif model.prior_variance is None or noise is None:
        variance, noise = _by_evidence(model, data, summary, noise)
    return solved(summary, rows, prior_variances(model, data, variance), noise, model.intercept)


def _by_evidence(model: LinearRegression, data: Data, summary: Tensor, noise: float | None) -> tuple[float, float]:
    """The prior variance and noise variance that maximise the evidence times their hyperpriors, on a log scale."""
    # The columns are centred, so the intercept is a direction of its own. Its wide prior uses up one row.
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
        slopes = 0.5 * (1 - along**2 / totals) / totals
        value = 0.5 * (np.sum(np.log(totals) + along**2 / totals) + spare * logs[1] + leftover / noise)
        value += shape * logs[0] + rate / variance + 0.5 * ((logs[1] - centre) / sd) ** 2
        by_variance = variance * slopes @ singular**2 + shape - rate / variance
        by_noise = noise * slopes.sum() + 0.5 * (spare - leftover / noise) + (logs[1] - centre) / sd**2
        return value, np.array([by_variance, by_noise])

    bounds = [
        _LOG_VARIANCE_RANGE if model.prior_variance is None else (0.0, 0.0),
        _LOG_VARIANCE_RANGE if noise is None else (math.log(noise),) * 2,
    ]
    grid = [np.clip([v, n], *np.transpose(bounds)) for v in range(-6, 15, 4) for n in (0, -2, -5, -10, -20, -40)]
    best = minimise(loss, min(grid, key=lambda logs: loss(logs)[0]), bounds).point
    return math.exp(best[0]), noise or math.exp(best[1])


def linear_conditionals(model: LinearRegression, data: Data) -> dict[str, Callable[[dict[str, Tensor]], Any]]:
    """The conjugate full conditionals of the model's program. The noise has none, as its prior is log-normal."""
    summary, skip = summarise(model, data), int(model.intercept)
    given_noise, (shape, rate) = data.scaling.target_variance(model.noise_variance), model._variance_prior

    def noise(state: dict[str, Tensor]) -> float:
        return given_noise or float(state["noise_variance"])

    # The columns and the target are centred, so the intercept has mean zero and is independent of the weights.
    def intercept(state: dict[str, Tensor]) -> Tensor:
        return torch.randn(()) / math.sqrt(len(data.x) / noise(state) + 1 / model._intercept_variance(data.scaling))

    def weights(state: dict[str, Tensor]) -> Tensor:
        variances = prior_variances(model, data, float(state.get("prior_variance", 1.0)))[skip:]
        root = _with_prior(summary[skip:, skip:], variances, noise(state))[:-1]
        return torch.linalg.solve_triangular(root[:, :-1], root[:, -1:] + torch.randn(len(root), 1), upper=True)[:, 0]

    def variance(state: dict[str, Tensor]) -> Any:
        return InverseGamma(shape + data.x.shape[1] / 2, rate + state["weights"].square().sum() / 2)

    present = {"weights": True, "intercept": model.intercept, "prior_variance": model.prior_variance is None}
    return {name: rule for name, rule in zip(present, (weights, intercept, variance), strict=True) if present[name]}
