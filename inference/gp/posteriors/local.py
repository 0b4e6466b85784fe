"""An exact Gaussian process on each query's own neighbours."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.core.errors import Unavailable
from dubio.core.protocols import Functions
from dubio.inference.gp.cholesky import jittered_cholesky, whitened
from dubio.inference.gp.kernels.prior_process import block_rows
from dubio.inference.gp.posteriors.exact import with_rows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.models.kernels.expression import embedded


@dataclass(frozen=True, eq=False)
class LocalBelief(ProcessBelief, kind="local_process_belief"):
    x: Tensor
    y: Tensor
    row_noise: Tensor | None
    neighbours: int | None
    threshold: float

    def _support_points(self) -> Tensor:
        return self.x

    @cached_property
    def _tree(self) -> Any:
        """Where the kernel only falls with one distance, a tree finds the neighbours without visiting every row."""
        from scipy.spatial import KDTree

        process = self._on_cpu
        if not (leaf := process.expression and process.expression.distance_leaf):
            return None
        return leaf, KDTree(embedded(leaf, process.values, self.x).numpy())

    def _nearest(self, x: Tensor, count: int) -> Tensor:
        if self._tree is None:
            blocks, rows = x.split(block_rows(len(self.x))), self.x.to(self.device)
            return torch.cat([self.process.covariance(block, rows).abs().topk(count).indices.cpu() for block in blocks])
        points = embedded(self._tree[0], self._on_cpu.values, x.cpu())
        return torch.from_numpy(self._tree[1].query(points.numpy(), count)[1]).reshape(len(x), count)

    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        index, process = self._nearest(x, self._count()), self.process
        near, targets = self.x[index].to(self.device), self.y[index].to(self.device)
        noise = self.noise if self.row_noise is None else self.row_noise[index].to(self.device)
        cross = process.covariance(x[:, None], near)[:, 0]
        # A row that is left out keeps its place, as one that is related to nothing.
        used = cross.abs() >= self.threshold
        related = (used[:, :, None] & used[:, None]) | torch.eye(index.shape[1], dtype=torch.bool, device=self.device)
        factor, _ = jittered_cholesky(process.covariance(near, near) * related, noise)
        roots = whitened(factor, torch.stack([cross * used, targets - process.mean(near)], -1))
        return process.mean(x) + roots.prod(-1).sum(-1), process.variance(x) - roots[..., 0].square().sum(-1)

    def _count(self) -> int:
        return min(self.neighbours or len(self.x), len(self.x))

    def _entries_per_row(self) -> int:
        return 4 * self._count() ** 2

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        raise Unavailable(
            "LocalGP picks other neighbours for each point, so it has no joint distribution and cannot draw functions; "
            "use SparseGP or RandomFeatureGP"
        )

    def condition(self, x: Tensor, y: Tensor, noise: Tensor | None = None) -> "LocalBelief":
        return with_rows(self, x, y, noise)

    def log_evidence(self) -> tuple[float, int]:
        raise Unavailable("LocalGP has no joint density of its rows, and so no evidence; compare it on held-out rows")
