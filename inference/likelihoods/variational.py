"""The Gaussian closest to a latent function's posterior, and the hyperparameters that maximise its ELBO.

That Gaussian is the prior times a Gaussian site for each row (Opper and Archambeau, 2009). A natural gradient step
sets the sites to derivatives of the expected log likelihood (Khan and Lin, 2017), so each step is a regression.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.protocols import Method
from dubio.inference.lbfgs import minimise
from dubio.models.likelihoods import Likelihood, rate

_NODES, _WEIGHTS = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(12))
_MAX_STEPS, _TRIAL_STEPS = 300, 40
_SETTLED = 1e-6  # nats gained by a step
_MIN_CURVATURE = 0.01  # of a Student-t row's weight


@dataclass(frozen=True, kw_only=True)
class Variational(Method, kind="variational"):
    """The closest Gaussian to the posterior under a Poisson, negative binomial or Student-t likelihood.

    It follows Opper and Archambeau (2009), with the natural gradient steps of Khan and Lin (2017), and takes no random
    draws. Variances, lengthscales and the likelihood's parameters maximise the ELBO times their priors. For Student-t
    noise the bound is that of Tipping and Lawrence (2005), whose covariance is then widened by the true curvature.
    """


class Sites(NamedTuple):
    """Each row as an observation `y` `[N]` of the latent function, with Gaussian noise of this `precision`."""

    y: Tensor
    precision: Tensor

    def blend(self, other: "Sites", fraction: float) -> "Sites":
        precision = (1 - fraction) * self.precision + fraction * other.precision
        return Sites(self.y.lerp(other.y, fraction * other.precision / precision), precision)


class Marginals(NamedTuple):
    """The latent function at the rows, given some sites."""

    mean: Tensor
    variance: Tensor
    penalty: float  # the divergence from the prior, less the log hyperprior
    gradient: Callable[[], np.ndarray]  # of the sites' evidence plus the log hyperprior


Regression = Callable[[Sites], Marginals]
Prior = Callable[[np.ndarray], Regression]  # from a point of its hyperparameters


class Start(NamedTuple):
    point: np.ndarray  # the prior's hyperparameters
    logs: np.ndarray  # of the likelihood's parameters
    sites: Sites


class Solution(NamedTuple):
    point: np.ndarray
    logs: np.ndarray
    sites: Sites
    marginals: Marginals
    elbo: float  # with the log hyperpriors
    settled: bool


def expected_log_likelihood(likelihood: Likelihood, y: Tensor, mean: Tensor, variance: Tensor, logs: Tensor) -> Tensor:
    """Over `f ~ N(mean, variance)` at each row, summed. For Student-t noise it is Jensen's lower bound."""
    if not likelihood.counts:
        freedom = 2 + logs[1].exp()
        constant = ((freedom + 1) / 2).lgamma() - (freedom / 2).lgamma() - (math.pi * freedom).log() / 2 - logs[0]
        misfit = ((y - mean).square() + variance) / (freedom * (2 * logs[0]).exp())
        return len(y) * constant - (freedom + 1) / 2 * misfit.log1p().sum()
    # The Poisson's closed form would let the Gaussian's remotest tail decide the fit, at a row that lies far out.
    rates, weights = rate(mean + (variance + 1e-14).sqrt() * _NODES[:, None]), _WEIGHTS / _WEIGHTS.sum()
    if not len(logs):
        return (y * mean - weights @ rates - (y + 1).lgamma()).sum()
    size = (-logs[0]).exp()
    constant = (y + size).lgamma() - size.lgamma() - (y + 1).lgamma()
    return (constant + y * (mean + logs[0]) - (y + size) * (weights @ (rates / size).log1p())).sum()


@torch.enable_grad()
def _step(likelihood: Likelihood, y: Tensor, at: Marginals, logs: np.ndarray) -> tuple[float, Sites, np.ndarray]:
    """The ELBO, the sites to which its natural gradient points, and its gradient in the likelihood's parameters."""
    inputs = [part.clone().requires_grad_() for part in (at.mean, at.variance, torch.from_numpy(logs))]
    value = expected_log_likelihood(likelihood, y, *inputs)
    for parameter, log in zip(likelihood.parameters, inputs[2], strict=True):
        value = value - 0.5 * ((log - parameter.centre) / parameter.sd) ** 2
    slope, by_variance, by_logs = torch.autograd.grad(value, inputs, materialize_grads=True)
    precision = (-2 * by_variance).clamp_min(1e-6 * slope.abs() * likelihood.counts + 1e-100)
    return value.item() - at.penalty, Sites(at.mean + slope / precision, precision), by_logs.numpy()


def fit_sites(likelihood: Likelihood, y: Tensor, prior: Prior, start: Start, steps: int = _MAX_STEPS) -> Solution:
    """Natural gradient steps at fixed hyperparameters. Their size halves whenever one lowers the ELBO."""
    (point, logs, sites), regression, fraction = start, prior(start.point), 1.0
    value, target, _ = _step(likelihood, y, marginals := regression(sites), logs)
    rounding = 1e-15 * float((y * y.log1p()).sum()) if likelihood.counts else 0.0
    for _ in range(steps):
        trial = sites.blend(target, fraction)
        found, further, _ = _step(likelihood, y, at := regression(trial), logs)
        if (gain := found - value) > 0:
            value, sites, marginals, target = found, trial, at, further
        if abs(gain) < _SETTLED * fraction + rounding or fraction < 1e-9:
            return Solution(point, logs, sites, marginals, value, math.isfinite(value))
        fraction = min(1.0, 1.5 * fraction) if gain > 0 else fraction / 2
    return Solution(point, logs, sites, marginals, value, False)


def maximise_elbo(
    likelihood: Likelihood,
    y: Tensor,
    prior: Prior,
    bounds: Sequence[tuple[float, float]],
    start: Start,
    tolerance: float,
) -> Solution:
    """L-BFGS on the hyperparameters. At the best sites, the ELBO's gradient is that with the sites held.

    `bounds` are those of the point and then of the logs. It stops when a step gains less than `tolerance` nats.
    """
    best, split = fit_sites(likelihood, y, prior, start), len(start.point)
    if not len(first := np.concatenate([start.point, start.logs])):
        return best

    def gradient(found: Solution) -> np.ndarray:
        return np.concatenate([found.marginals.gradient(), _step(likelihood, y, found.marginals, found.logs)[2]])

    # The first step is as long as the gradient, so that is scaled; and the tolerance counts from zero.
    unit, origin = max(1.0, float(np.linalg.norm(gradient(best)))), best.elbo

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        try:
            found = fit_sites(
                likelihood, y, prior, Start(both[:split].copy(), both[split:].copy(), best.sites), _TRIAL_STEPS
            )
        except InputError:  # a covariance that rounding has made indefinite
            return math.nan, both
        best = found if found.elbo >= best.elbo else best
        return (origin - found.elbo) / unit, -gradient(found) / unit

    finished = minimise(loss, first, bounds, tolerance=tolerance / unit, description="fitting the bound").finished
    if not best.settled:
        best = fit_sites(likelihood, y, prior, Start(best.point, best.logs, best.sites))
    return best._replace(settled=best.settled and finished)


def final_sites(likelihood: Likelihood, y: Tensor, solution: Solution) -> Sites:
    """The sites of the posterior that is reported.

    The Student-t bound holds each row's weight fixed, and so is too sure. Sites with its curvature in the mean keep
    that mean, and give the linear response covariance (Giordano et al., 2015), but that none may be negative.
    """
    if not solution.settled:
        warn(
            "do not trust this fit: its ELBO was still rising. The data may not bound it, as when a label has only "
            "counts of zero under a flat prior; or use NUTS"
        )
    if likelihood.counts:
        return solution.sites
    (mean, variance, *_), (scale, excess) = solution.marginals, np.exp(solution.logs)
    squares = (y - mean).square()
    share = (1 - 2 * squares / ((2 + excess) * scale**2 + variance + squares)).clamp_min(_MIN_CURVATURE)
    return Sites(mean + (solution.sites.y - mean) / share, solution.sites.precision * share)


def first_sites(likelihood: Likelihood, y: Tensor, logs: np.ndarray, guess: Tensor | float = 0.0) -> Sites:
    """For counts, their logarithms. For Student-t noise, the rows weighted by their distance from a `guess`."""
    if likelihood.counts:
        return Sites((y + 0.5).log(), 1 / (1 / (y + 0.5) + np.exp(logs).sum()))
    scale, excess = np.exp(logs)
    return Sites(y, (3 + excess) / ((2 + excess) * scale**2 + (y - guess).square()))
