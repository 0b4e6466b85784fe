"""The sparse evidence bound as a sum over rows, given a Gaussian law of the whitened inducing values.

At the best law it equals the collapsed bound, or FITC's evidence, and has the same gradient. So one formula serves the
climb on all rows and the steps on minibatches.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from dubio.inference.gp.evidence import Rows, add_gradient
from dubio.inference.gp.moments import jittered_cholesky, whitened
from dubio.inference.gp.search import Search
from dubio.inference.gp.weighted import LEAST, gram_of, inducing_factor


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
    def __init__(self, fitc: bool) -> None:
        self._fitc = fitc

    def expected(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> Tensor:
        noise, spread = (noise + missed, explained) if self._fitc else (noise, explained + missed)
        return -0.5 * (((y - mean).square() + spread) / noise + (2 * math.pi * noise).log()).sum()

    def sites(self, y: Tensor, mean: Tensor, explained: Tensor, missed: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        precision = 1 / (noise + missed * self._fitc)
        return (y - mean) * precision, precision[None]


class Bound:
    """The bound under the search's present hyperparameters and these inducing `points`. Make one for each step."""

    def __init__(self, search: Search, points: Tensor, likelihood: Likelihood) -> None:
        self._search, self._points, self._likelihood = search, points, likelihood
        self._moments, self._noise = search.current()
        self._factor = inducing_factor(self._moments, points)
        self._by_factor = torch.zeros_like(self._factor)

    def over(self, rows: Rows, law: Law | None, weight: float = 1.0, gradient: bool = False) -> tuple[float, Natural]:
        """These rows' share of the bound and of the best law, times `weight`. With no `law`, it is a point at 0."""
        with torch.set_grad_enabled(gradient):
            cross = self._moments.covariance(self._points, rows.x)
            prior_mean, variance = self._moments.mean(rows.x), self._moments.variance(rows.x)
            noise = self._search.noise_of(rows, self._noise).clamp_min(LEAST * variance.detach())
        with torch.no_grad():
            factor, basis = self._factor.detach(), whitened(self._factor, cross)
            spread = law.covariance @ basis if law else basis.new_zeros(self._likelihood.functions, 1, 1)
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
            # Back through the triangular solve by hand: autograd would repeat two of the products above.
            by_basis = (spread * (2 * explained.grad)[:, None]).sum(0).addmm_(law.mean.T, shift.grad)
            by_cross = torch.linalg.solve_triangular(factor.T, by_basis.addcmul_(basis, 2 * captured.grad), upper=True)
            self._by_factor.addmm_(by_cross, basis.T, alpha=-1)
            if cross.requires_grad:
                cross.backward(by_cross, retain_graph=True)
        return value.item(), natural

    def finish(self) -> float:
        """Complete the gradient with the part through the inducing covariance, and add the log hyperprior."""
        hyperprior = self._search.log_hyperprior()
        add_gradient((self._factor * self._by_factor.tril()).sum() + hyperprior)
        return hyperprior.item()
