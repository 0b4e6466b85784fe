"""Exact Gaussian processes at several draws of their hyperparameters, all evaluated at once."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.fitting.hyperparameters import Hyperparameters, expression, matern
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.protocols import Belief, Functions
from dubio.core.randomness import balanced_choice
from dubio.inference.gp.kernels.native import evaluate_kernel
from dubio.inference.gp.kernels.prior_process import NO_POINTS, NO_VALUES
from dubio.inference.gp.posteriors.exact import ExactBelief

_BLOCK = 2**17  # kernel entries at a time, which stay in the cache


@dataclass(frozen=True, eq=False)
class ProcessMixture(Belief):
    """An equal mixture given `y` `[N]` at `x` `[N, D + J]`, whose last J columns are trends.

    `joint` is the Gaussian with its mean and covariance, so every acquisition that needs a Gaussian works.
    """

    draws: Hyperparameters
    x: np.ndarray
    y: np.ndarray

    @property
    def _inputs(self) -> int:
        return self.draws.kernel.shape[1] - 1

    @cached_property
    def _noises(self) -> Tensor:
        return torch.tensor(self.draws.noise)[:, None, None]

    def _prior_means(self, x: np.ndarray) -> np.ndarray:
        return self.draws.coefficients[:, :1] + self.draws.coefficients[:, 1:] @ x[:, self._inputs :].T

    def _covariances(self, x: np.ndarray) -> np.ndarray:
        """`[K, M, N]`, between `x` `[M, D + J]` and the rows."""
        a, b = (np.ascontiguousarray(points[:, : self._inputs]) for points in (x, self.x))
        found, instructions = np.empty((len(self.draws.noise), len(a), len(b))), expression(self._inputs).instructions
        for values, matrix in zip(np.ascontiguousarray(self.draws.kernel), found, strict=True):
            evaluate_kernel(instructions, values, a, b, matrix, False, NO_VALUES, NO_POINTS)
        return found

    @cached_property
    def _solved(self) -> tuple[np.ndarray, np.ndarray]:
        """The transposed inverse Cholesky factors `[K, N, N]`, and the residuals that they whiten, `[K, N, 1]`."""
        from scipy.linalg import lapack

        roots = self._covariances(self.x)
        for root, noise in zip(roots, self.draws.noise, strict=True):
            root.flat[:: len(root) + 1] += noise
            lapack.dtrtri(lapack.dpotrf(root.T, 1, 1, 1)[0], 1, 0, 1)  # in place, on the transpose that LAPACK sees
        return roots, roots.mT @ (self.y - self._prior_means(self.x))[..., None]

    def marginals(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each component's mean and variance `[K, M]` of the noise-free function."""
        (roots, residuals), means = self._solved, self._prior_means(x)
        variances, size = np.exp(self.draws.kernel[:, -1:]).repeat(len(x), 1), max(_BLOCK // residuals.size, 64)
        for rows in (slice(begin, begin + size) for begin in range(0, len(x), size)):
            whitened = self._covariances(x[rows]) @ roots
            means[:, rows] += (whitened @ residuals)[..., 0]
            variances[:, rows] -= np.einsum("kmn,kmn->km", whitened, whitened)
        return means, variances.clip(0)

    def predict(self, x: Tensor) -> GaussianMixture:
        if x.requires_grad and torch.is_grad_enabled():
            means, whitened = self._project(x)
            variances = (torch.from_numpy(self.draws.kernel[:, -1:]).exp() - whitened.square().sum(-1)).clamp_min(0)
        else:
            means, variances = map(torch.from_numpy, self.marginals(x.detach().numpy()))
        return GaussianMixture(means[..., None], variances[..., None], self._noises)

    def _matern(self, squares: Tensor) -> Tensor:
        """In torch, from squared differences `[..., D]` to covariances `[K, ...]`."""
        values = torch.from_numpy(self.draws.kernel)
        z = torch.tensordot(5 * (-2 * values[:, :-1]).exp(), squares, ([1], [-1])).clamp_min(1e-30).sqrt()
        return (1 + z * (1 + z / 3)) * (values[:, -1].reshape(-1, *[1] * (z.ndim - 1)) - z).exp()

    def _cross(self, x: Tensor) -> Tensor:
        """As `_covariances`, but differentiable if `x` asks for that."""
        if x.requires_grad and torch.is_grad_enabled():
            return self._matern((x[:, None, : self._inputs] - torch.from_numpy(self.x[:, : self._inputs])).square())
        return torch.from_numpy(self._covariances(x.detach().numpy()))

    @cached_property
    def _first(self) -> "ProcessMixture":
        return replace(self, draws=self.draws.at(slice(1)))

    @cached_property
    def _weights(self) -> Tensor:
        return torch.from_numpy(np.matmul(*self._solved))

    def first_mean(self, x: Tensor) -> Tensor:
        """The first component's mean `[M]`, without the cost of a variance. It is for a mixture that has no trends."""
        first, blocks = self._first, x.split(max(8 * _BLOCK // len(self.x), 1))
        own = torch.cat([(first._cross(block) @ first._weights)[0, :, 0] for block in blocks])
        return own + self.draws.coefficients[0, 0]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means `[K, M]` and the whitened covariances with the rows `[K, M, N]`, at `[M, D + J]`."""
        (roots, residuals), inputs = map(torch.from_numpy, self._solved), self._inputs
        whitened, coefficients = self._cross(x) @ roots, torch.from_numpy(self.draws.coefficients)
        return coefficients[:, :1] + coefficients[:, 1:] @ x[:, inputs:].T + (whitened @ residuals)[..., 0], whitened

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        batches = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
        rows, places = batches.flatten(0, 1), torch.arange(batches.shape[:2].numel()).view(batches.shape[:2])
        if len(batches) > 1 and not x.requires_grad:  # every candidate comes with the same pending runs
            kept, places = places.where((batches != batches[0]).any(2).any(0), places[0]).unique(return_inverse=True)
            rows = rows[kept]
        means, whitened = self._project(rows)
        mean, count = means.mean(0), len(means)
        # One product gives both the spread between the components and what the rows take from each.
        spread, removed = (means - mean).T[places], whitened.transpose(0, 1).flatten(1)[places]
        own = batches[..., : self._inputs]
        prior = self._matern((own[:, :, None] - own[:, None]).square()).mean(0)
        covariance = prior + (spread @ spread.mT - removed @ removed.mT) / count
        return mean[places].reshape(x.shape[:-1]), covariance.reshape(*x.shape[:-1], x.shape[-2])

    def condition(self, x: Tensor, y: Tensor) -> "ProcessMixture":
        """Each component's exact update. Their weights stay, as the Optimizer adds only results that it imagines."""
        return replace(self, x=np.concatenate([self.x, x.numpy()]), y=np.concatenate([self.y, y[:, 0].numpy()]))

    def log_evidence(self) -> tuple[float, int]:
        """The mean over the components."""
        roots, residuals = self._solved
        each = np.log(roots.diagonal(0, 1, 2)).sum(1) - 0.5 * np.square(residuals).sum((1, 2))
        return float(each.mean()) - 0.5 * len(self.y) * math.log(2 * math.pi), len(self.y)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        (kernels, noises, coefficients), inputs = self.draws, self._inputs
        chosen, rows = balanced_choice(generator, len(noises), count), torch.from_numpy(self.x[:, :inputs].copy())
        groups = {k: (chosen == k).nonzero()[:, 0] for k in chosen.unique().tolist()}
        residuals = torch.from_numpy(self.y - self._prior_means(self.x))
        paths = [
            ExactBelief(matern(kernels[k]), float(noises[k]), rows, residuals[k]).paths(len(group), generator)
            for k, group in groups.items()
        ]
        order, weights = torch.cat([*groups.values()]).argsort(), torch.from_numpy(coefficients)[chosen, :, None]

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            own = (x[group if len(x) > 1 else slice(None), :, :inputs] for group in groups.values())
            values = torch.cat([path(points) for path, points in zip(paths, own, strict=True)])[order, :, None]
            return values + weights[:, :1] + x[..., inputs:] @ weights[:, 1:], self._noises[chosen]

        return evaluate
