"""Predictives of counts and of heavy-tailed noise, around a latent function that is a mixture of Gaussians."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

from dubio.core.distributions.predictive import GaussianMixture, RegressionPredictive
from dubio.inference.likelihoods import integrals
from dubio.models.likelihoods import LIKELIHOODS, MAX_LOG_RATE

_BLOCK = 4096  # entries that are integrated at a time
_REACH = 8.0  # sds of the log rate, beyond which a Gaussian says nothing of the posterior
_MAX_STEPS = 200


class LatentPredictive(RegressionPredictive):
    """An equal mixture, whose component k says `f ~ N(means[k], latent[k])`, and has the likelihood's `values[k]`."""

    def __init__(self, means: Tensor, latent: Tensor, *values: Tensor) -> None:
        self._fields = torch.broadcast_tensors(means, latent, *values)
        self._means, self._latent, *self._values = self._fields

    def _flattened(self) -> Self:
        return type(self)(*(field[..., 0] for field in self._fields))

    def _integrated(self, integral: Callable[..., np.ndarray], y: Tensor, at: Any = ...) -> Tensor:
        """Each component's integral `[K, ...]`, for the entries `at`, to which `y` belongs."""
        fields = [field[:, at].detach() for field in self._fields]
        columns = [part.reshape(-1) for part in (y.detach().expand_as(fields[0]), *fields)]
        found = np.empty(len(columns[0]))
        for begin in range(0, len(found), _BLOCK):
            y_, mean, variance, *values = (column[begin : begin + _BLOCK].numpy() for column in columns)
            with np.errstate(over="ignore"):
                found[begin : begin + _BLOCK] = integral(y_, mean, np.sqrt(variance), *values)
        return torch.from_numpy(found).reshape(fields[0].shape)


class CountPredictive(LatentPredictive):
    """Poisson counts of mean `exp(f)`, or negative binomial ones if there is a dispersion."""

    _has_atoms = True

    @property
    def _discrete(self) -> bool:
        return True

    @cached_property
    def _rates(self) -> tuple[Tensor, Tensor]:
        """Each component's mean and variance of `exp(f)`.

        Where the log rate is very unsure, a log-normal's moments come from its remotest tail, which is left out.
        """
        sd = (self._latent + 1e-300).sqrt()
        once, twice = (log_ndtr(_REACH - power * sd) - log_ndtr(sd.new_tensor(_REACH)) for power in (1, 2))
        mean = (self._means + self._latent / 2 + once).clamp(-MAX_LOG_RATE, MAX_LOG_RATE).exp()
        return mean, mean**2 * (self._latent + twice - 2 * once).clamp_min(0).expm1()

    @property
    def mean(self) -> Tensor:
        return self._rates[0].mean(0)

    @property
    def epistemic_variance(self) -> Tensor:
        return ((self._rates[0] - self.mean).square() + self._rates[1]).mean(0)

    @property
    def aleatoric_variance(self) -> Tensor:
        mean, variance = self._rates
        return (mean + sum(self._values) * (mean**2 + variance)).mean(0)

    def _log_probs(self, y: Tensor) -> Tensor:
        possible = (y >= 0) & (y.frac() == 0)
        return self._integrated(integrals.count_log_prob, y.where(possible, 0.0)).where(possible, -math.inf)

    def _cdf(self, y: Tensor, at: Any = ...) -> Tensor:
        found, inside = (y >= 0).double(), (y >= 0) & (y < 1e100)
        entries = torch.zeros(self._means.shape[1:], dtype=torch.bool)
        entries[at] = inside
        found[inside] = self._integrated(integrals.count_cdf, y[inside].floor(), entries).mean(0).clamp(0, 1)
        return found

    def _below(self, y: Tensor) -> Tensor:
        return self._cdf(y.ceil() - 1)

    def _quantile(self, probability: Any) -> Tensor:
        """The least count that reaches it: steps that double away from a guess, and then bisection."""
        wanted = torch.as_tensor(probability, dtype=torch.float64).expand(self._means.shape[1:]).clamp_max(1 - 1e-12)
        centre = self._means.detach().mean(0)
        unsure = ((self._means - centre).square() + self._latent).mean(0).detach()
        spread = (unsure + (sum(self._values, (-centre).exp()[None]).mean(0)).log1p().clamp_max(1)).sqrt()
        guess = (centre + spread * ndtri(wanted)).clamp_max(MAX_LOG_RATE).exp().floor()
        step = (guess * spread.clamp_max(1) / 8).ceil().clamp_min(1)
        low, high = torch.full_like(guess, -1.0), torch.full_like(guess, math.inf)
        for _ in range(_MAX_STEPS):
            if not (at := (low < guess) & (guess < high)).any():
                break
            reached = self._cdf(guess[at], at) >= wanted[at]
            low[at], high[at] = low[at].where(reached, guess[at]), guess[at].where(reached, high[at])
            middle = ((low + high) / 2).floor()
            guess = torch.where(high.isinf(), low + step, torch.where(low < 0, middle.maximum(high - step), middle))
            step = 2 * step
        return high


class StudentPredictive(LatentPredictive):
    """`f` plus Student-t noise, whose values are its scale and its degrees of freedom less 2."""

    @cached_property
    def _matched(self) -> GaussianMixture:
        """The mixture with Gaussian noise of the same variance."""
        return GaussianMixture(
            self._means, self._latent, LIKELIHOODS["student_t"].moments(self._means, *self._values)[1]
        )

    @property
    def mean(self) -> Tensor:
        return self._matched.mean

    @property
    def epistemic_variance(self) -> Tensor:
        return self._matched.epistemic_variance

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._matched.aleatoric_variance

    def _log_probs(self, y: Tensor) -> Tensor:
        finite = y.isfinite()
        return self._integrated(integrals.student_log_prob, y.where(finite, 0.0)).where(finite, -math.inf)

    def _cdf(self, y: Tensor, at: Any = ...) -> Tensor:
        return self._integrated(integrals.student_cdf, y, at).mean(0).clamp(0, 1)

    def _quantile(self, probability: Any) -> Tensor:
        from scipy.optimize.elementwise import find_root

        centre = self.mean.detach()
        width = (self.epistemic_variance + self._values[0].square().mean(0)).sqrt().detach()
        wanted = torch.as_tensor(probability, dtype=torch.float64).expand_as(centre).clamp(1e-12, 1 - 1e-12)
        flat = type(self)(*(field.flatten(1) for field in self._fields))
        origin, unit, score = centre.flatten(), width.flatten(), ndtri(wanted).flatten()

        def gap(u: np.ndarray, entries: np.ndarray) -> np.ndarray:
            """On these scales the distribution function is nearly straight, so that few steps are needed."""
            at = torch.tensor(entries)
            below = flat._cdf(origin[at] + unit[at] * torch.tensor(u).sinh(), at)
            return (ndtri(below.clamp(1e-300, 1 - 1e-16)) - score[at]).numpy()

        # By Chebyshev's inequality, no quantile lies further out than this.
        reach = ((self.variance.detach() / wanted.minimum(1 - wanted)).sqrt() / width).asinh().flatten().numpy()
        root = find_root(gap, (-reach, reach), args=(np.arange(len(reach)),), tolerances={"xatol": 1e-12}).x
        return centre + width * torch.from_numpy(root).sinh().reshape(centre.shape)


def predictive_of(likelihood: str, means: Tensor, latent: Tensor, values: Tensor) -> LatentPredictive:
    """`means` and `latent` broadcast to `[K, N, 1]`, and `values` `[K, H]` are the likelihood's parameters."""
    family = CountPredictive if LIKELIHOODS[likelihood].counts else StudentPredictive
    return family(means, latent, *values.T[..., None, None])
