"""The ELBO of a sparse Gaussian process as a sum over rows (Hensman et al., 2013), with whitened inducing values.

At the optimal variational distribution q it equals the collapsed bound (Titsias, 2009), or FITC's or DTC's evidence,
and has the same gradient. So one formula serves L-BFGS on all rows and the steps on minibatches.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.hyperparameters.evidence import add_gradient
from dubio.inference.gp.hyperparameters.parameters import HyperparameterSearch
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.basis import MIN_RELATIVE_NOISE, inducing_factor, symmetric_product
from dubio.models.gp.scalable import Approximation


class NaturalParameters(NamedTuple):
    """What the rows add to the precision `[C, M, M]`, and to precision times mean `[C, M]`, of C latent functions."""

    outer: Tensor
    inner: Tensor

    def blend(self, other: "NaturalParameters", fraction: float) -> "NaturalParameters":
        return NaturalParameters(self.outer.lerp(other.outer, fraction), self.inner.lerp(other.inner, fraction))

    def gaussian(self) -> "VariationalGaussian":
        factor, _ = jittered_cholesky(self.outer.clone(), 1.0)
        covariance = torch.stack([torch.cholesky_inverse(own) for own in factor])
        mean = torch.cholesky_solve(self.inner[..., None], factor)[..., 0]
        traces = covariance.diagonal(dim1=1, dim2=2).sum() + mean.square().sum() - mean.numel()
        return VariationalGaussian(mean, covariance, float(traces / 2 + factor.diagonal(dim1=1, dim2=2).log().sum()))


class VariationalGaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor
    divergence: float  # from the prior


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


class Marginals(NamedTuple):
    """What q says of C latent functions at N rows, and those rows' noise variance."""

    mean: Tensor  # [C, N]
    explained: Tensor  # [C, N], the variance that comes through the inducing values
    unexplained: Tensor  # [N], the rest
    noise: Tensor


class SparseLikelihood(ABC):
    functions = 1

    @abstractmethod
    def expected(self, y: Tensor, at: Marginals) -> Tensor:
        """The expected log likelihood of the rows."""

    @abstractmethod
    def sites(self, y: Tensor, at: Marginals) -> tuple[Tensor, Tensor]:
        """Its derivative in the mean, and minus twice that in the explained variance, each `[C, N]`."""


class GaussianNoise(SparseLikelihood):
    """The unexplained variance is noise to FITC and a penalty to the variational bound. DTC and SoR ignore it."""

    def __init__(self, approximation: Approximation) -> None:
        self._fitc, self._variational = approximation == "fitc", approximation == "variational"

    def expected(self, y: Tensor, at: Marginals) -> Tensor:
        noise, spread = at.noise + at.unexplained * self._fitc, at.explained + at.unexplained * self._variational
        return -0.5 * (((y - at.mean).square() + spread) / noise + (2 * math.pi * noise).log()).sum()

    def sites(self, y: Tensor, at: Marginals) -> tuple[Tensor, Tensor]:
        precision = 1 / (at.noise + at.unexplained * self._fitc)
        return (y - at.mean) * precision, precision[None]


class SparseELBO:
    """The bound under the search's present hyperparameters and these inducing `points`. Make one for each step."""

    def __init__(self, search: HyperparameterSearch, points: Tensor, likelihood: SparseLikelihood) -> None:
        self._search, self._points, self._likelihood = search, points, likelihood
        self._process, self._noise = search.current()
        self._covariance = self._process.covariance(points, points)
        self._factor = inducing_factor(self._covariance.detach())
        self._by_whitening = torch.zeros_like(self._factor)

    def over(
        self, rows: TrainingRows, q: VariationalGaussian | None, weight: float = 1.0, gradient: bool = False
    ) -> tuple[float, NaturalParameters]:
        """These rows' terms of the ELBO and of the optimal q, times `weight`. A `q` of None is a point mass at 0."""
        with torch.set_grad_enabled(gradient):
            cross = self._process.covariance(self._points, rows.x)
            prior_mean, variance = self._process.mean(rows.x), self._process.variance(rows.x)
            noise = self._search.noise_of(rows, self._noise).clamp_min(MIN_RELATIVE_NOISE * variance.detach())
        with torch.no_grad():
            basis = whitened(self._factor, cross)
            zeros = basis.new_zeros(self._likelihood.functions, 1, 1)
            spread = torch.stack([own @ basis for own in q.covariance]) if q else zeros
            shift = q.mean @ basis if q else basis.new_zeros(len(spread), len(rows.x))
            parts = [shift, (spread * basis).sum(1), basis.square().sum(0)]
        with torch.set_grad_enabled(gradient):
            shift, explained, captured = (part.requires_grad_(gradient) for part in parts)
            arguments = rows.y, Marginals(prior_mean + shift, explained, (variance - captured).clamp_min(0), noise)
            value = weight * self._likelihood.expected(*arguments)
        with torch.no_grad():
            derivative, precision = (weight * part for part in self._likelihood.sites(*arguments))
            outer = torch.stack([symmetric_product(basis * own, basis) for own in precision])
            natural = NaturalParameters(outer, (derivative + precision * shift) @ basis.T)
        if gradient and q:
            value.backward(retain_graph=True)
            by_shift, by_explained, by_captured = (cast(Tensor, part.grad) for part in parts)
            # Back through the solve and the factor by hand: autograd would repeat several of the products above.
            by_basis = (spread * (2 * by_explained)[:, None]).sum(0).addmm_(q.mean.T, by_shift)
            self._by_whitening += symmetric_product(by_basis.addcmul_(basis, 2 * by_captured), basis)
            if cross.requires_grad:
                cross.backward(whitened(self._factor, by_basis, transposed=True), retain_graph=True)
        return value.item(), natural

    def hold_mean_function(self, q: VariationalGaussian, batch: NaturalParameters) -> None:
        """Make the gradient that along a path which keeps the mean function where the data have pinned it.

        With the whitened mean held instead, every change of the kernel moves the function, and a minibatch's noise
        along that move swamps the gradient. The two agree on average.
        """
        derivative = batch.inner - _times(batch.outer, q.mean) - q.mean
        pinned, points = derivative - _times(q.covariance, derivative), self._points.detach()
        self._by_whitening += symmetric_product(pinned.T, q.mean.T)
        by_values = whitened(self._factor, pinned.T, transposed=True)
        add_gradient(-self._process.mean(points) @ by_values.sum(1))
        if self._points.requires_grad:
            (self._mean_offset(q, self._points) * by_values).sum().backward(inputs=[self._points], retain_graph=True)

    def _mean_offset(self, q: VariationalGaussian, x: Tensor) -> Tensor:
        return self._process.covariance(x, self._points.detach()) @ whitened(self._factor, q.mean.T, transposed=True)

    @torch.no_grad()
    def function(self, q: VariationalGaussian, x: Tensor) -> Tensor:
        """The posterior mean `[N, C]`."""
        return self._process.mean(x)[:, None] + self._mean_offset(q, x)

    @torch.no_grad()
    def transported(self, natural: NaturalParameters, q: VariationalGaussian, function: Tensor) -> NaturalParameters:
        """The same q after a step along that path. `function` is its earlier mean at the present points."""
        mean = whitened(self._factor, function - self._process.mean(self._points)[:, None]).T
        return NaturalParameters(natural.outer, natural.inner + _times(natural.outer, mean - q.mean))

    def finish(self) -> float:
        """Complete the gradient with the part through the inducing covariance, and add the log hyperprior."""
        hyperprior = self._search.log_hyperprior()
        half = whitened(self._factor, self._by_whitening, transposed=True)
        add_gradient(hyperprior - (self._covariance * whitened(self._factor, half.T, transposed=True)).sum() / 2)
        return hyperprior.item()
