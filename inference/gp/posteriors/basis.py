"""Posteriors that are linear regressions on M basis functions: those of inducing points, or random features.

The weights have a standard normal prior. The rows enter only through sums, so memory does not grow with them.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.randomness import normal
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.kernels.fourier import FourierFeatures, combine, prior_paths
from dubio.inference.gp.kernels.prior_process import block_rows
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import LatentGaussianBelief, Paths, Projection
from dubio.models.gp.scalable import Approximation

_JITTERS = (1e-10, 1e-8, 1e-6)  # of the prior variance at each inducing point
_CANDIDATES = 2048  # new rows that may become inducing points
MIN_RELATIVE_NOISE = 1e-10  # of the prior variance: sums weighted by the inverse of less would have no digits left


@dataclass(frozen=True, eq=False)
class SufficientStatistics(Record, kind="weighted_sums"):
    """For a basis A `[M, N]`, residuals r and noise D: `A D^-1 A^T`, `A D^-1 r`, and the evidence's other terms."""

    outer: Tensor
    inner: Tensor
    misfit: float  # r^T D^-1 r, and for the variational bound the variance that the basis misses, over D
    log_noise: float
    rows: int

    @classmethod
    def empty(cls, size: int) -> "SufficientStatistics":
        return cls(torch.zeros(size, size, dtype=torch.float64), torch.zeros(size, dtype=torch.float64), 0.0, 0.0, 0)

    def plus(self, basis: Tensor, residual: Tensor, noise: Tensor, trace: Tensor | float) -> "SufficientStatistics":
        weighted, noise = basis / noise, noise.expand(len(residual))
        return SufficientStatistics(
            self.outer + symmetric_product(weighted, basis).cpu(),
            self.inner + (weighted @ residual).cpu(),
            self.misfit + float(((residual.square() + trace) / noise).sum()),
            self.log_noise + float(noise.log().sum()),
            self.rows + len(residual),
        )

    def solved(self) -> tuple[Tensor, Tensor, float]:
        """The factor of the weights' precision, their mean, and the evidence or its bound."""
        factor, _ = jittered_cholesky(self.outer.clone(), 1.0)
        mean = torch.cholesky_solve(self.inner[:, None], factor)[:, 0]
        rest = self.misfit - float(self.inner @ mean) + self.log_noise + self.rows * math.log(2 * math.pi)
        return factor, mean, -0.5 * rest - float(factor.diagonal().log().sum())

    def rescaled(self, noise: float) -> "SufficientStatistics":
        """The same rows with their noise variances multiplied by `noise`."""
        log_noise = self.log_noise + self.rows * math.log(noise)
        return SufficientStatistics(self.outer / noise, self.inner / noise, self.misfit / noise, log_noise, self.rows)


def symmetric_product(weighted: Tensor, basis: Tensor) -> Tensor:
    """`weighted @ basis.T` with its lower triangle mirrored, so that a quarter of it need not be computed."""
    half = len(basis) // 2
    lower, corner = weighted[half:] @ basis.T, weighted[:half] @ basis[:half].T
    below = torch.cat([torch.nn.functional.pad(corner, (0, len(basis) - half)), lower]).tril_()
    return below + below.tril(-1).T


def inducing_factor(covariance: Tensor) -> Tensor:
    for jitter in _JITTERS:
        factor, failed = torch.linalg.cholesky_ex(covariance + (jitter * covariance.diagonal() + 1e-300).diag())
        if not failed:
            return factor
    raise InputError("the kernel's covariance is not positive definite on the inducing points, even with jitter")


@dataclass(frozen=True, eq=False)
class BasisBelief(LatentGaussianBelief):
    sums: SufficientStatistics

    @abstractmethod
    def _basis(self, x: Tensor) -> Tensor:
        """`[M, N]` at `x` `[N, D]`, on the device."""

    @property
    def _degenerate(self) -> bool:
        """Whether the function is the weighted basis alone, with none of the prior variance that this misses."""
        return True

    def _noise_and_trace(self, x: Tensor, basis: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | float]:
        return noise, 0.0

    def _marginals(self, x: Tensor, at: Projection | None = None) -> tuple[Tensor, Tensor]:
        at = at or self._project(x)
        return (at.mean, at.added.square().sum(-1)) if self._degenerate else super()._marginals(x, at)

    def _between(self, a: Tensor, b: Tensor, at_a: Projection, at_b: Projection) -> Tensor:
        return at_a.added @ at_b.added.mT if self._degenerate else super()._between(a, b, at_a, at_b)

    @cached_property
    def _solved(self) -> tuple[Tensor, Tensor, float]:
        factor, mean, evidence = self.sums.solved()
        return factor.to(self.device), mean.to(self.device), evidence

    def _project(self, x: Tensor) -> Projection:
        (factor, weights, _), basis = self._solved, self._basis(x.flatten(0, -2))
        removed, added = (part.T.unflatten(0, x.shape[:-1]) for part in (basis, whitened(factor, basis)))
        return Projection(self.process.mean(x) + removed @ weights, removed, added)

    def _weights(self, count: int, generator: torch.Generator) -> Tensor:
        factor, mean, _ = self._solved
        noise = normal(generator, len(mean), count).to(self.device)
        return (mean + whitened(factor, noise, transposed=True).T).cpu()

    def updated(self, rows: TrainingRows) -> Self:
        sums, size = self.sums, block_rows(2 * len(self.sums.inner))
        with torch.no_grad(), progress("summing over the rows", len(rows.x), "row") as bar:
            for begin in range(0, len(rows.x), size):
                x, y, known = rows.at(slice(begin, begin + size)).to(self.device)
                basis, noise = self._basis(x), (x.new_tensor(self.noise) if known is None else known)
                noise = noise.clamp_min(MIN_RELATIVE_NOISE * self.process.variance(x))
                sums = sums.plus(basis, y - self.process.mean(x), *self._noise_and_trace(x, basis, noise))
                bar.update(len(x))
        return replace(self, sums=sums)

    def condition(self, x: Tensor, y: Tensor, noise: Tensor | None = None) -> Self:
        return self.updated(TrainingRows(x, y[:, 0], noise))

    def log_evidence(self) -> tuple[float, int]:
        return self._solved[2], self.sums.rows


@dataclass(frozen=True, eq=False)
class SparseBelief(BasisBelief, kind="sparse_process_belief"):
    """The weights are the whitened values at `points`. There is `room` for that many more, if rows need them."""

    points: Tensor
    approximation: Approximation = "variational"
    room: int = 0

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        if state.pop("fitc", False):  # files may hold this flag in place of the approximation
            state["approximation"] = "fitc"
        return super()._restore(state)

    @property
    def _degenerate(self) -> bool:
        return self.approximation == "sor"

    def condition(self, x: Tensor, y: Tensor, noise: Tensor | None = None) -> Self:
        step = 1 + len(x) // _CANDIDATES
        their_noise = self.noise if noise is None else noise[::step].to(self.device)
        added, uncovered = self._pivoted_points(x[::step].to(self.device), their_noise)
        if self.approximation != "fitc" and uncovered > 2 and len(x) * uncovered > 0.1 * self.sums.rows:
            warn("do not trust this SparseGP: the new rows lie beyond its inducing points; fit again on all rows")
        # Earlier rows are known only through the earlier points, so they say nothing of the added weights.
        pad, more = torch.nn.functional.pad, len(added)
        sums = replace(self.sums, outer=pad(self.sums.outer, (0, more, 0, more)), inner=pad(self.sums.inner, (0, more)))
        grown = replace(self, sums=sums, points=torch.cat([self.points, added]), room=self.room - more)
        return grown.updated(TrainingRows(x, y[:, 0], noise))

    @torch.no_grad()
    def _pivoted_points(self, x: Tensor, noise: Tensor | float) -> tuple[Tensor, float]:
        """The rows to add as points, by pivoted Cholesky; and the mean ratio of unexplained variance to noise left."""
        variance, size, chosen = self.process.variance(x), len(self.points), []
        basis = torch.cat([self._basis(x), x.new_zeros(min(self.room, len(x)), len(x))])
        unexplained, scale = variance - basis.square().sum(0), noise + 1e-6 * variance
        for row in range(size, len(basis)):
            if not unexplained[worst := int((unexplained / scale).argmax())] > 0.01 * scale[worst]:
                break
            left = self.process.covariance(x[worst, None], x)[0] - basis[:row, worst] @ basis[:row]
            basis[row] = left / unexplained[worst].sqrt()
            unexplained = unexplained - basis[row].square()
            chosen.append(worst)
        return x[chosen].cpu(), float((unexplained / scale).mean())

    def _support_points(self) -> Tensor:
        return self.points

    @cached_property
    def _factor(self) -> Tensor:
        return inducing_factor(self.process.gram(self.points.to(self.device)))

    def _basis(self, x: Tensor) -> Tensor:
        return whitened(self._factor, self.process.covariance(self.points.to(self.device), x))

    def _noise_and_trace(self, x: Tensor, basis: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | float]:
        unexplained = (self.process.variance(x) - basis.square().sum(0)).clamp_min(0)
        return noise + unexplained * (self.approximation == "fitc"), unexplained * (self.approximation == "variational")

    def _paths(self, count: int, generator: torch.Generator) -> Paths | None:
        """Decoupled sampling (Wilson et al., 2020): a prior draw, corrected to pass through drawn inducing values."""
        process, factor = self._on_cpu, self._factor.cpu()
        if self._degenerate:
            own = whitened(factor, self._weights(count, generator).T, transposed=True).T
            return lambda x: process.mean(x) + combine(process.covariance(x, self.points), own)
        if (paths := prior_paths(process, self.points.shape[1], count, generator)) is None:
            return None
        added = (factor.square().sum(1) - process.variance(self.points)).clamp_min(0)
        jitter = added.sqrt() * normal(generator, count, len(self.points))
        gap = self._weights(count, generator).T - whitened(factor, (paths(self.points[None]) + jitter).T)
        weights = whitened(factor, gap, transposed=True).T
        return lambda x: process.mean(x) + paths(x) + combine(process.covariance(x, self.points), weights)

    def hyperparameters(self, scaling: Scaling) -> dict[str, Any]:
        return super().hyperparameters(scaling) | {"inducing": scaling.x.to_user(self.points)}


@dataclass(frozen=True, eq=False)
class FeatureBelief(BasisBelief, kind="random_feature_belief"):
    features: FourierFeatures
    example: Tensor  # a few rows of x

    def _support_points(self) -> Tensor:
        return self.example[torch.arange(len(self.sums.inner)) % len(self.example)]

    @cached_property
    def _features(self) -> FourierFeatures:
        return self.features.to(self.device)

    def _basis(self, x: Tensor) -> Tensor:
        return self._features(x).T

    def _paths(self, count: int, generator: torch.Generator) -> Paths:
        weights = self._weights(count, generator)
        return lambda x: self._on_cpu.mean(x) + combine(self.features(x), weights)
