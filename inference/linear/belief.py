"""Posteriors over the weights of linear and logistic regression. Weights start with the intercept, if there is one."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive, GaussianMixture
from dubio.core.protocols import Belief, Functions
from dubio.core.randomness import balanced_choice, normal, thinned
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.inference.linear.basis import Basis, unscale_weights

_QUASI_DRAWS = 2048


@dataclass(frozen=True, eq=False)
class GaussianWeights(Record, kind="gaussian_weights"):
    """`mean + factor @ z` for standard normal `z`, with `mean` `[L, P]` and `factor` `[L, P, R]`."""

    mean: Tensor
    factor: Tensor

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.mean, self.factor @ self.factor.mT

    def whitened(self, columns: Tensor) -> Tensor:
        """`[..., P]` to vectors whose inner products are the covariances of the first output's predictor."""
        return columns @ self.factor[0]

    def transformed(self, matrix: Tensor) -> "GaussianWeights":
        return GaussianWeights(matrix @ self.mean, torch.einsum("ml,lpr->mpr", matrix, self.factor).contiguous())

    def unscaled(self, scaling: Scaling, intercept: bool) -> "GaussianWeights":
        factor = unscale_weights(self.factor.mT, scaling, intercept).mT.contiguous()
        return GaussianWeights(unscale_weights(self.mean, scaling, intercept, shifted=True), factor)

    def mixture(self) -> Tensor:
        """Quasi-random draws `[K, L, P]`, whose averages are far closer than those of random ones."""
        sequence = torch.quasirandom.SobolEngine(max(self.factor.shape[-1], 1), scramble=True, seed=0)
        noise = torch.special.ndtri(sequence.draw(_QUASI_DRAWS, dtype=torch.float64).clamp_min(1e-10))
        return self.mean + torch.einsum("lpr,sr->slp", self.factor, noise[:, : self.factor.shape[-1]])

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Draws `[S, L, P]`, and the component that each comes from."""
        noise = normal(generator, count, self.factor.shape[-1])
        return self.mean + torch.einsum("lpr,sr->slp", self.factor, noise), torch.zeros(count, dtype=torch.long)


@dataclass(frozen=True, eq=False)
class SampledWeights(Record, kind="sampled_weights"):
    """`draws` is `[K, L, P]`."""

    draws: Tensor

    def moments(self) -> tuple[Tensor, Tensor]:
        centred = (self.draws - self.draws.mean(0)).permute(1, 2, 0)
        return self.draws.mean(0), centred @ centred.mT / len(self.draws)

    def transformed(self, matrix: Tensor) -> "SampledWeights":
        return SampledWeights(matrix @ self.draws)

    def unscaled(self, scaling: Scaling, intercept: bool) -> "SampledWeights":
        return SampledWeights(unscale_weights(self.draws, scaling, intercept, shifted=True))

    def mixture(self) -> Tensor:
        return self.draws[thinned(len(self.draws))]

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        kept = thinned(len(self.draws))
        chosen = kept[balanced_choice(generator, len(kept), count)]
        return self.draws[chosen], chosen


def design(x: Tensor, intercept: bool) -> Tensor:
    return torch.cat([torch.ones_like(x[..., :1]), x], -1) if intercept else x


@dataclass(frozen=True, eq=False)
class _LinearBelief(Belief):
    """A belief about the weights on the scaled columns, or on the features of a `basis`."""

    law: Any  # the weights' posterior, under the name that files store: Gaussian, Sampled or TriangularWeights
    intercept: bool
    basis: Basis | None = field(default=None, kw_only=True)

    def _design(self, x: Tensor) -> Tensor:
        return design(x if self.basis is None else self.basis(x), self.intercept)

    def weights(self, scaling: Scaling) -> tuple[Tensor, Tensor]:
        units = scaling if self.basis is None else Scaling(self.basis.units, scaling.y)

        def converted(values: Tensor, *, shifted: bool = False) -> Tensor:
            values = unscale_weights(values, units, self.intercept, shifted=shifted)
            return values if self.basis is None else self.basis.to_raw(values)

        mean, covariance = self.law.moments()
        return converted(mean, shifted=True).squeeze(0), converted(converted(covariance).mT).squeeze(0)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        weights, components = self.law.sample(count, generator)
        return lambda x: self._inverse_link(self._design(x) @ weights.mT, components)

    @abstractmethod
    def _inverse_link(self, predictor: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        """Function values and noise variances from the linear predictor `[S, N, L]`."""


@dataclass(frozen=True, eq=False)
class RegressionBelief(_LinearBelief, kind="linear_belief"):
    noise: Tensor  # a variance for each component

    def predict(self, x: Tensor) -> GaussianMixture:
        features = self._design(x)
        if not isinstance(self.law, SampledWeights):
            latent = self.law.whitened(features).square().sum(-1)
            return GaussianMixture((features @ self.law.mean.T)[None], latent[:, None], self.noise)
        kept = thinned(len(self.noise))
        return GaussianMixture((self.law.mixture()[:, 0] @ features.T)[..., None], 0.0, self.noise[kept, None, None])

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return {"noise_variance": self.noise.mean() * scaling.y.scale[0] ** 2}

    def _inverse_link(self, predictor: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        return predictor, self.noise[components, None, None]


@dataclass(frozen=True, eq=False)
class LogisticBelief(_LinearBelief, kind="logistic_belief"):
    def predict(self, x: Tensor) -> ClassPredictive:
        if isinstance(self.law, GaussianWeights) and len(self.law.mean) == 1:
            features = self._design(x)
            return _logistic_normal(features @ self.law.mean[0], self.law.whitened(features).norm(dim=-1))
        weights, blocks = self.law.mixture().mT, self._design(x).split(1024)
        return ClassPredictive._joined(
            [ClassPredictive.from_members(_probabilities(rows @ weights)) for rows in blocks]
        )

    def _inverse_link(self, predictor: Tensor, components: Tensor) -> tuple[Tensor, Tensor]:
        probs = _probabilities(predictor)
        return probs, probs * (1 - probs)


def _probabilities(logits: Tensor) -> Tensor:
    return _two_classes(logits[..., 0]) if logits.shape[-1] == 1 else logits.softmax(-1)


def _two_classes(logit: Tensor) -> Tensor:
    return torch.stack([-logit, logit], -1).sigmoid()


def _logistic_normal(mean: Tensor, sd: Tensor) -> ClassPredictive:
    """Averages over `logit ~ N(mean, sd^2)` by the trapezoid rule, in whichever variable the integrand is smooth."""
    mean, sd, grid = mean[:, None], sd[:, None], torch.linspace(-1, 1, 129, dtype=torch.float64)
    z, weights = 9 * grid, (-0.5 * (9 * grid) ** 2).softmax(0)
    narrow = ClassPredictive.from_members(_two_classes(mean + sd * z).transpose(0, 1), weights)
    # For a wide Gaussian: sigmoid is the distribution function of a logistic variable t, so P = E[Phi((m - t) / sd)].
    t, spacing, wide_sd = 40 * grid, 80 / 128, sd.clamp_min(2.0)
    logistic = _two_classes(t).prod(-1)
    tails = 0.5 * torch.erfc(torch.stack([mean - t, t - mean], -1) / (wide_sd[..., None] * math.sqrt(2)))
    probs = torch.einsum("t,ntc->nc", logistic / logistic.sum(), tails)
    density = (-0.5 * ((t - mean) / wide_sd) ** 2).exp() / (wide_sd * math.sqrt(2 * math.pi))
    entropy = density @ torch.special.entr(_two_classes(t)).sum(-1) * spacing
    wide = sd > 2
    return ClassPredictive(probs.where(wide, narrow.probs), entropy.where(wide[:, 0], narrow._expected_entropy))
