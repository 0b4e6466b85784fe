"""The exact posterior of a Gaussian process at fixed hyperparameters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.errors import InputError, warn
from dubio.core.randomness import normal
from dubio.core.scaling import Scaling
from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.kernels.fourier import combine, prior_paths
from dubio.inference.gp.posteriors.latent import LatentGaussianBelief, Paths, Projection

MAX_ROWS = 15_000
_BYTES_PER_ENTRY = 32  # a covariance, its factor, its inverse and LAPACK's copy


def require_affordable(rows: int, device: torch.device = CPU) -> None:
    limit = MAX_ROWS if device == CPU else math.isqrt(torch.cuda.mem_get_info(device)[1] // (_BYTES_PER_ENTRY + 8))
    if rows > limit:
        raise InputError(
            f"an exact Gaussian process on {rows:,} rows needs about {_BYTES_PER_ENTRY * rows**2 / 2**30:,.0f} GiB; "
            f"the limit is {limit:,} rows. Use models.SparseGP, or keep only some rows with subset="
        )


@dataclass(frozen=True, eq=False)
class ExactBelief(LatentGaussianBelief, kind="gaussian_process_belief"):
    """Its factor is recomputed on loading, which keeps a saved file as small as the data."""

    x: Tensor
    y: Tensor  # [N]
    row_noise: Tensor | None = None
    region: Tensor | None = None  # where a prior, which has no rows, is expected to be used

    def _support_points(self) -> Tensor:
        return self.x if len(self.x) or self.region is None else self.region

    def _row_noise(self) -> Tensor:
        return torch.full_like(self.y, self.noise) if self.row_noise is None else self.row_noise

    @cached_property
    def _solved(self) -> tuple[Tensor, Tensor, float]:
        """On the device, the Cholesky factor and `K^-1 (y - mean)`; and the jitter that was added to the noise."""
        x = self.x.to(self.device)
        factor, jitter = jittered_cholesky(self.process.gram(x), self._row_noise().to(self.device))
        if jitter > 1e-9 * float(self.process.variance(x).mean()):
            warn(f"the covariance was singular, so {jitter:.1e} was added to the scaled noise variance")
        half = whitened(factor, (self.y.to(self.device) - self.process.mean(x))[:, None])
        return factor, whitened(factor, half, transposed=True)[:, 0], jitter

    def _noise(self) -> float:
        return super()._noise() + self._solved[2]

    def _project(self, x: Tensor) -> Projection:
        factor, solution, _ = self._solved
        cross = self.process.covariance(x, self.x.to(self.device))
        root = whitened(factor, cross.flatten(0, -2).T).T.reshape(cross.shape)
        return Projection(self.process.mean(x) + cross @ solution, root, root[..., :0])

    def _paths(self, count: int, generator: torch.Generator) -> Paths | None:
        """Matheron's rule (Wilson et al., 2020): a prior draw, corrected by regressing its error at the data."""
        (factor, solution, jitter), process = self._solved, self._on_cpu
        if (paths := prior_paths(process, self.x.shape[1], count, generator)) is None:
            return None
        simulated = paths(self.x[None]) + (self._row_noise() + jitter).sqrt() * normal(generator, count, len(self.x))
        weights = (solution - torch.cholesky_solve(simulated.T.to(self.device), factor).T).cpu()
        return lambda x: process.mean(x) + paths(x) + combine(process.covariance(x, self.x), weights)

    def condition(self, x: Tensor, y: Tensor, noise: Tensor | None = None) -> "ExactBelief":
        require_affordable(len(self.x) + len(x), self.device)
        return with_rows(self, x, y, noise)

    def log_evidence(self) -> tuple[float, int]:
        factor, solution, _ = self._solved
        fit = (self.y - self._on_cpu.mean(self.x)) @ solution.cpu() + len(self.y) * math.log(2 * math.pi)
        return float(-0.5 * fit) - float(factor.diagonal().log().sum()), len(self.y)

    def held_out(self, folds: list[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The mean `[N]` and variance `[N]`, noise included, of each target given the other rows or the other folds."""
        factor, solution, _ = self._solved
        inverse = torch.cholesky_inverse(factor)
        errors, variances = solution / inverse.diagonal(), 1 / inverse.diagonal()
        for fold in folds or ():
            covariance = torch.cholesky_inverse(jittered_cholesky(inverse[fold[:, None], fold], 0.0)[0])
            errors[fold], variances[fold] = covariance @ solution[fold], covariance.diagonal()
        return self.y - errors.cpu(), variances.cpu()

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        noise = (self.noise + self._solved[2]) * scaling.y.scale[0] ** 2
        return super().hyperparameters(scaling) | {"noise_variance": noise}


def with_rows(belief: Any, x: Tensor, y: Tensor, noise: Tensor | None) -> Any:
    """A belief that keeps its rows, with more of them. Those whose noise is not given have the common one."""
    row_noise = None
    if belief.row_noise is not None or noise is not None:
        parts = (belief.row_noise, belief.y), (noise, y[:, 0])
        row_noise = torch.cat([torch.full_like(rows, belief.noise) if own is None else own for own, rows in parts])
    return replace(belief, x=torch.cat([belief.x, x]), y=torch.cat([belief.y, y[:, 0]]), row_noise=row_noise)
