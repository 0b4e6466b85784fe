"""The sparse evidence bound as a sum over rows, given a Gaussian law of the whitened inducing values.

At the best law it equals the collapsed bound, or FITC's or DTC's evidence, and has the same gradient. So one formula
serves the climb on all rows and the steps on minibatches.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.hyperparameters.evidence import Rows, add_gradient
from dubio.inference.gp.hyperparameters.parameters import Search
from dubio.inference.gp.posteriors.basis import LEAST, gram_of, inducing_factor
from dubio.models.gp.scalable import Approximation


class Natural(NamedTuple):
    """What the rows add to the precision `[C, M, M]`, and to precision times mean `[C, M]`, of C latent functions."""

    outer: Tensor
    inner: Tensor

    def blend(self, other: "Natural", share: float) -> "Natural":
        return Natural(self.outer.lerp(other.outer, share), self.inner.lerp(other.inner, share))

    def law(self) -> "Law":
        factor, _ = jittered_cholesky(self.outer.clone(), 1.0)
        covariance = torch.stack([torch.cholesky_inverse(own) for own in factor])
        mean = torch.cholesky_solve(self.inner[..., None], factor)[..., 0]
        traces = covariance.diagonal(dim1=1, dim2=2).sum() + mean.square().sum() - mean.numel()
        return Law(mean, covariance, float(traces / 2 + factor.diagonal(dim1=1, dim2=2).log().sum()))


class Law(NamedTuple):
    mean: Tensor
    covariance: Tensor
    divergence: float  # from the prior


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]


class Likelihood(ABC):
    """`mean` and `explained` are `[C, N]`: each latent function's mean, and its variance through the inducing values.
    `missed` `[N]` is the rest of its variance."""

    functions = 1

    @abstractmethod
    def expected(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> Tensor:
        """The expected log likelihood of the rows."""

    @abstractmethod
    def sites(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Its slope in the mean, and minus twice its slope in the explained variance, each `[C, N]`."""


class Regression(Likelihood):
    """The missed variance is noise to FITC and a penalty to the variational bound. DTC and SoR ignore it."""

    def __init__(self, approximation: Approximation) -> None:
        self._fitc, self._variational = approximation == "fitc", approximation == "variational"

    def expected(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> Tensor:
        noise, spread = noise + missed * self._fitc, explained + missed * self._variational
        return -0.5 * (((y - mean).square() + spread) / noise + (2 * math.pi * noise).log()).sum()

    def sites(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        precision = 1 / (noise + missed * self._fitc)
        return (y - mean) * precision, precision[None]


class Bound:
    """The bound under the search's present hyperparameters and these inducing `points`. Make one for each step."""

    def __init__(self, search: Search, points: Tensor, likelihood: Likelihood) -> None:
        self._search, self._points, self._likelihood = search, points, likelihood
        self._moments, self._noise = search.current()
        self._covariance = self._moments.covariance(points, points)
        self._factor = inducing_factor(self._covariance.detach())
        self._by_whitening = torch.zeros_like(self._factor)

    def over(self, rows: Rows, law: Law | None, weight: float = 1.0, gradient: bool = False) -> tuple[float, Natural]:
        """These rows' share of the bound and of the best law, times `weight`. With no `law`, it is a point at 0."""
        with torch.set_grad_enabled(gradient):
            cross = self._moments.covariance(self._points, rows.x)
            prior_mean, variance = self._moments.mean(rows.x), self._moments.variance(rows.x)
            noise = self._search.noise_of(rows, self._noise).clamp_min(LEAST * variance.detach())
        with torch.no_grad():
            basis = whitened(self._factor, cross)
            spread = (
                torch.stack([own @ basis for own in law.covariance])
                if law
                else basis.new_zeros(self._likelihood.functions, 1, 1)
            )
            shift = law.mean @ basis if law else basis.new_zeros(len(spread), len(rows.x))
            parts = [shift, (spread * basis).sum(1), basis.square().sum(0)]
        with torch.set_grad_enabled(gradient):
            shift, explained, captured = (part.requires_grad_(gradient) for part in parts)
            arguments = rows.y, prior_mean + shift, explained, (variance - captured).clamp_min(0), noise
            value = weight * self._likelihood.expected(*arguments)
        with torch.no_grad():
            slope, precision = (weight * part for part in self._likelihood.sites(*arguments))
            outer = torch.stack([gram_of(basis * own, basis) for own in precision])
            natural = Natural(outer, (slope + precision * shift) @ basis.T)
        if gradient and law:
            value.backward(retain_graph=True)
            by_shift, by_explained, by_captured = (cast(Tensor, part.grad) for part in parts)
            # Back through the solve and the factor by hand: autograd would repeat several of the products above.
            by_basis = (spread * (2 * by_explained)[:, None]).sum(0).addmm_(law.mean.T, by_shift)
            self._by_whitening += gram_of(by_basis.addcmul_(basis, 2 * by_captured), basis)
            if cross.requires_grad:
                cross.backward(whitened(self._factor, by_basis, transposed=True), retain_graph=True)
        return value.item(), natural

    def hold_function(self, law: Law, batch: Natural) -> None:
        """Make the gradient that along a path which keeps the mean function where the data have pinned it.

        With the whitened mean held instead, every change of the kernel moves the function, and a minibatch's noise
        along that move swamps the gradient. The two agree on average.
        """
        slope = batch.inner - _times(batch.outer, law.mean) - law.mean
        pinned, points = slope - _times(law.covariance, slope), self._points.detach()
        self._by_whitening += gram_of(pinned.T, law.mean.T)
        by_values = whitened(self._factor, pinned.T, transposed=True)
        add_gradient(-self._moments.mean(points) @ by_values.sum(1))
        if self._points.requires_grad:
            (self._departure(law, self._points) * by_values).sum().backward(inputs=[self._points], retain_graph=True)

    def _departure(self, law: Law, x: Tensor) -> Tensor:
        return self._moments.covariance(x, self._points.detach()) @ whitened(self._factor, law.mean.T, transposed=True)

    @torch.no_grad()
    def function(self, law: Law, x: Tensor) -> Tensor:
        """The posterior mean `[N, C]`."""
        return self._moments.mean(x)[:, None] + self._departure(law, x)

    @torch.no_grad()
    def carried(self, natural: Natural, law: Law, function: Tensor) -> Natural:
        """The same law after a step along that path. `function` is its earlier mean at the present points."""
        mean = whitened(self._factor, function - self._moments.mean(self._points)[:, None]).T
        return Natural(natural.outer, natural.inner + _times(natural.outer, mean - law.mean))

    def finish(self) -> float:
        """Complete the gradient with the part through the inducing covariance, and add the log hyperprior."""
        hyperprior = self._search.log_hyperprior()
        half = whitened(self._factor, self._by_whitening, transposed=True)
        add_gradient(hyperprior - (self._covariance * whitened(self._factor, half.T, transposed=True)).sum() / 2)
        return hyperprior.item()
