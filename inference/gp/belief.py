"""The exact posterior of a Gaussian process at fixed hyperparameters."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import InputError, warn
from dubio.core.predictive import GaussianMixture
from dubio.core.protocols import Belief, Fingerprinted, Functions
from dubio.core.randomness import normal
from dubio.core.scaling import Scaling
from dubio.inference.gp.priors import MaternPrior, ModulePrior, combine

MAX_ROWS = 15_000
_BLOCK = 2**22  # kernel entries computed at a time
_BASIS_POINTS = 384


def require_affordable(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"an exact Gaussian process on {rows:,} rows needs about {24 * rows**2 / 2**30:.0f} GiB; the limit is "
            f"{MAX_ROWS:,} rows. Fit it to a subset, or use NeuralNetwork"
        )


def jittered_cholesky(covariance: Tensor, noise: Tensor | float) -> tuple[Tensor, float]:
    """The factor of `covariance + noise I`, and what more had to be added to the diagonal to get one."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype)
    size = float(covariance.detach().diagonal().mean())
    for jitter in (0.0, *(size * 10.0**power for power in range(-12, -3))):
        factor, failed = torch.linalg.cholesky_ex(covariance + (noise + jitter) * identity)
        # A pivot at the level of rounding succeeds by luck, and is no more use than a failure.
        if not failed and factor.diagonal().min() ** 2 > 1e-14 * size:
            return factor, jitter
    raise InputError("the kernel's covariance is not positive definite on these rows, even with jitter")


@dataclass(frozen=True, eq=False)
class ProcessBelief(Fingerprinted, Belief, kind="gaussian_process_belief"):
    """Its factor is recomputed on loading, which keeps a saved file as small as the data."""

    prior: MaternPrior | ModulePrior
    noise: float
    x: Tensor
    y: Tensor  # [N]

    @cached_property
    def _solved(self) -> tuple[Tensor, Tensor, float]:
        """The Cholesky factor, `K^-1 (y - mean)`, and the noise variance with any jitter."""
        factor, jitter = jittered_cholesky(self.prior.covariance(self.x, self.x), self.noise)
        if jitter > 1e-9 * float(self.prior.variance(self.x).mean()):
            warn(f"the covariance was singular, so {jitter:.1e} was added to the scaled noise variance")
        residual = self.y - self.prior.mean(self.x)
        return factor, torch.cholesky_solve(residual[:, None], factor)[:, 0], self.noise + jitter

    def _explained(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean `[..., N]`, and the root `[..., N, rows]` of the covariance that the data remove."""
        factor, solution, _ = self._solved
        flat = x.reshape(-1, x.shape[-1])
        cross = self.prior.covariance(flat, self.x)
        root = torch.linalg.solve_triangular(factor, cross.T, upper=False).T
        return (self.prior.mean(flat) + cross @ solution).reshape(x.shape[:-1]), root.reshape(
            *x.shape[:-1], len(self.x)
        )

    def predict(self, x: Tensor) -> GaussianMixture:
        means, variances = [x.new_zeros(0)], [x.new_zeros(0)]
        for rows in x.split(max(1, _BLOCK // len(self.x))) if len(x) else ():
            mean, root = self._explained(rows)
            means.append(mean)
            variances.append((self.prior.variance(rows) - root.square().sum(-1)).clamp_min(0))
        noise = max(self._solved[2], 1e-16)  # an interpolating process still needs a density
        return GaussianMixture(torch.cat(means)[None, :, None], torch.cat(variances)[:, None], noise)

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, root = self._explained(x)
        return mean, self.prior.covariance(x, x) - root @ root.mT

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        factor, solution, noise = self._solved
        variance = self.y.new_tensor(noise)
        if not isinstance(self.prior, MaternPrior):
            values = self._basis_draws(count, generator)
            return lambda x: (values(x)[..., None], variance)
        # Matheron's rule: a prior draw, corrected by the regression of its own error at the data.
        paths = self.prior.paths(count, generator)
        simulated = paths(self.x[None]) + math.sqrt(noise) * normal(generator, count, len(self.x))
        weights = solution - torch.cholesky_solve(simulated.T, factor).T

        def evaluate(x: Tensor) -> Tensor:
            cross = self.prior.covariance(x.flatten(0, 1), self.x).unflatten(0, x.shape[:2])
            return self.prior.mean(x) + paths(x) + combine(cross, weights)

        def in_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
            blocks = x.split(max(1, _BLOCK // (len(x) * (len(self.x) + 1024))), 1)
            return torch.cat([evaluate(block) for block in blocks], 1)[..., None], variance

        return in_blocks

    def _basis_draws(self, count: int, generator: torch.Generator) -> Any:
        """For a kernel with no known spectrum: exact joint draws on points in and around the data, interpolated.

        A smooth field of unit variance carries whatever those points do not explain, so every marginal is exact.
        """
        low, high = self.x.aminmax(dim=0)
        reach = torch.where(high > low, high - low, 1.0)
        offsets = torch.rand(_BASIS_POINTS, len(low), generator=generator, dtype=torch.float64)
        around = low + reach * torch.cat([offsets[::2], 3 * offsets[1::2] - 1])
        basis = torch.cat([self.x[torch.randperm(len(self.x), generator=generator)[:_BASIS_POINTS]], around])
        basis_root = self._explained(basis)[1]
        values, vectors = torch.linalg.eigh(self.prior.covariance(basis, basis) - basis_root @ basis_root.T)
        kept = values > 1e-10 * self.prior.variance(basis).max()
        projection = vectors[:, kept] / values[kept].sqrt()
        weights = normal(generator, count, projection.shape[1])
        field = MaternPrior(reach / 2, 1.0, 0.0).paths(count, generator)

        def evaluate(x: Tensor) -> Tensor:
            flat = x.flatten(0, 1)
            mean, root = self._explained(flat)
            features = (self.prior.covariance(flat, basis) - root @ basis_root.T) @ projection
            prior = self.prior.variance(flat)
            rest = (
                (prior - root.square().sum(-1) - features.square().sum(-1)).clamp_min(0) + 1e-12 * prior + 1e-300
            ).sqrt()
            mean, features, rest = (part.unflatten(0, x.shape[:2]) for part in (mean, features, rest))
            return mean + combine(features, weights) + rest * field(x)

        return evaluate

    def condition(self, x: Tensor, y: Tensor) -> "ProcessBelief":
        require_affordable(len(self.x) + len(x))
        return ProcessBelief(self.prior, self.noise, torch.cat([self.x, x]), torch.cat([self.y, y[:, 0]]))

    def log_evidence(self) -> tuple[float, int]:
        factor, solution, _ = self._solved
        fit = (self.y - self.prior.mean(self.x)) @ solution
        return float(-0.5 * (fit + len(self.y) * math.log(2 * math.pi)) - factor.diagonal().log().sum()), len(self.y)

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return self.prior.hyperparameters(scaling) | {"noise_variance": self._solved[2] * scaling.y.scale[0] ** 2}

    def _fingerprint(self) -> Tensor:
        rows = self.x[:8]
        return torch.cat([self.prior.covariance(rows, rows + 0.5).flatten(), self.prior.mean(rows)])
