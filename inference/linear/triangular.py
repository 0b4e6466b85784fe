"""A Gaussian over weights held as a triangular root of its precision, which takes a new row in O(P^2)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.randomness import normal
from dubio.core.records import Record

_MAX_SHRINKAGE = 1e3  # of a variance, before a downdated covariance is computed afresh


@dataclass(frozen=True, eq=False)
class TriangularWeights(Record, kind="triangular_weights"):
    """`mean` is `[1, P]`, and the precision is `root.T @ root`, with `root` `[P, P]` upper triangular."""

    mean: Tensor
    root: Tensor

    def whitened(self, columns: Tensor) -> Tensor:
        """`[..., P]` to as many vectors, whose inner products are the covariances of `columns @ weights`."""
        rows = columns.reshape(-1, columns.shape[-1])
        return torch.linalg.solve_triangular(self.root, rows, upper=True, left=False).reshape(columns.shape)

    def sample(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        deviations = torch.linalg.solve_triangular(self.root, normal(generator, count, len(self.root)).T, upper=True)
        return self.mean + deviations.T[:, None].contiguous(), torch.zeros(count, dtype=torch.long)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Only this forms the covariance. It is then remembered, and kept up to date by `updated`."""
        if "_covariance_cache" not in vars(self):
            covariance = torch.cholesky_inverse(self.root, upper=True)
            self._cache_covariance(covariance, covariance.diagonal().clone())
        return self.mean, vars(self)["_covariance_cache"][0][None]

    def updated(self, columns: Tensor, y: Tensor) -> tuple["TriangularWeights", float]:
        """After `y = columns @ weights + N(0, I)`, of `[K]` rows; and the rise in the least sum of squares."""
        from scipy.linalg import lapack

        size = len(self.root)
        # Solving for the change in the mean, not for the mean, keeps the digits that it already has.
        triangle: Any = np.zeros((size + 1, size + 1), order="F")
        triangle[:size, :size] = self.root.numpy()
        rows = torch.cat([columns, y[:, None] - columns @ self.mean.T], 1).numpy()
        triangle = torch.from_numpy(lapack.dtpqrt(0, min(8, size + 1), triangle, rows, overwrite_a=True)[0])
        root = triangle.T[:size, :size].contiguous().T
        result = TriangularWeights(
            self.mean + torch.linalg.solve_triangular(root, triangle[:size, size:], upper=True).T, root
        )
        if "_covariance_cache" in vars(self) and 4 * len(y) <= size:
            (covariance, variances), whitened = vars(self)["_covariance_cache"], self.whitened(columns)
            spread = torch.linalg.qr(torch.cat([whitened.T, torch.eye(len(y), dtype=y.dtype)]), mode="r").R
            shared = torch.linalg.solve_triangular(self.root, whitened.T, upper=True)
            gain = torch.linalg.solve_triangular(spread, shared, upper=True, left=False)
            covariance = covariance.addmm(gain, gain.T, alpha=-1)
            if (covariance.diagonal() * _MAX_SHRINKAGE > variances).all():
                result._cache_covariance(covariance, variances)
        return result, float(triangle[size, size]) ** 2

    def _cache_covariance(self, covariance: Tensor, fresh_variances: Tensor) -> None:
        vars(self)["_covariance_cache"] = covariance, fresh_variances
