"""What the beliefs about a Gaussian process's function share: predictions in chunks, covariances and draws."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.progress import progress
from dubio.core.protocols import Belief, Fingerprinted, Functions
from dubio.core.randomness import normal
from dubio.core.scaling import Scaling
from dubio.inference.gp.kernels.fourier import Paths, combine, prior_paths
from dubio.inference.gp.kernels.prior_process import PriorProcess, block_rows
from dubio.inference.gp.kernels.priors import FittedPrior, KernelPrior
from dubio.models.kernels import Matern

_NYSTROM_POINTS = 384


@dataclass(frozen=True, eq=False)
class ProcessBelief(Fingerprinted, Belief):
    """`noise` is the variance of a new observation. Heavy work is done on `device`, which is not saved."""

    prior: FittedPrior
    noise: float
    device: torch.device = field(default=CPU, kw_only=True)

    @cached_property
    def process(self) -> PriorProcess:
        return self.prior.on(self.device)

    @cached_property
    def _on_cpu(self) -> PriorProcess:
        return self.process if self.device == CPU else self.prior.on(CPU)

    @abstractmethod
    def _support_points(self) -> Tensor:
        """Points `[M, D]` that show where the data are. Their number is roughly the cost of a prediction."""

    def _noise(self) -> float:
        return max(self.noise, 1e-16)  # an interpolating process still needs a density

    @abstractmethod
    def _marginals(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The function's mean and variance `[N]` at `x` `[N, D]`, on the device."""

    def _entries_per_row(self) -> int:
        return len(self._support_points())

    def predict(self, x: Tensor) -> GaussianMixture:
        size = block_rows(self._entries_per_row())
        if len(x) <= size:  # inner loops make many small calls, for which even a hidden bar is costly
            mean, variance = self._marginals(x.to(self.device))
        else:
            chunks = []
            with progress("predicting", len(x), "row") as bar:
                for rows in x.split(size):
                    chunks.append(torch.stack(self._marginals(rows.to(self.device))).cpu())
                    bar.update(len(rows))
            mean, variance = torch.cat(chunks, 1).unbind()
        return GaussianMixture(mean.cpu()[None, :, None], variance.clamp_min(0).cpu()[:, None], self._noise())

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return self.prior.hyperparameters(scaling) | {"noise_variance": self.noise * scaling.y.scale[0] ** 2}

    def _fingerprint(self) -> Tensor:
        rows = self._support_points()[:8]
        return torch.cat([self._on_cpu.covariance(rows, rows + 0.5).flatten(), self._on_cpu.mean(rows)])

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in super()._state().items() if name != "device"}


class Projection(NamedTuple):
    """The posterior mean `[..., N]`, and roots `[..., N, R]` of what is taken from the prior covariance and added."""

    mean: Tensor
    removed: Tensor
    added: Tensor


class LatentGaussianBelief(ProcessBelief):
    """A belief under which the function is itself a Gaussian process."""

    @abstractmethod
    def _project(self, x: Tensor) -> Projection:
        """At `x` `[..., N, D]`, on the device."""

    @abstractmethod
    def _paths(self, count: int, generator: torch.Generator) -> Paths | None:
        """None if the kernel has no known spectrum."""

    def _marginals(self, x: Tensor, at: Projection | None = None) -> tuple[Tensor, Tensor]:
        at = at or self._project(x)
        return at.mean, self.process.variance(x) - at.removed.square().sum(-1) + at.added.square().sum(-1)

    def _between(self, a: Tensor, b: Tensor, at_a: Projection, at_b: Projection) -> Tensor:
        return self.process.covariance(a, b) - at_a.removed @ at_b.removed.mT + at_a.added @ at_b.added.mT

    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        at = self._project(x := x.to(self.device))
        return at.mean.cpu(), self._between(x, x, at, at).cpu()

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """The posterior covariance `[A, B]` of the noise-free function. `a` is taken in chunks."""
        at_b = self._project(b := b.to(self.device))
        chunks = a.to(self.device).split(block_rows(len(self._support_points())))
        return torch.cat([self._between(rows, b, self._project(rows), at_b).cpu() for rows in chunks])

    def paths(self, count: int, generator: torch.Generator) -> Paths:
        paths = self._paths(count, generator) or self._nystrom_paths(count, generator)
        width = len(self._support_points()) + 2048
        return lambda x: torch.cat([paths(block) for block in x.split(block_rows(len(x) * width), 1)], 1)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        paths, noise = self.paths(count, generator), torch.tensor(self._noise(), dtype=torch.float64)
        return lambda x: (paths(x)[..., None], noise)

    def _nystrom_paths(self, count: int, generator: torch.Generator) -> Paths:
        """Exact joint draws on points in and around the data, interpolated (a Nystrom basis).

        A smooth field of unit variance carries whatever those points do not explain, so every marginal is exact.
        """
        support = self._support_points()
        low, high = support.aminmax(dim=0)
        reach = torch.where(high > low, high - low, 1.0)
        offsets = torch.rand(_NYSTROM_POINTS, len(low), generator=generator, dtype=torch.float64)
        around = low + reach * torch.cat([offsets[::2], 3 * offsets[1::2] - 1])
        basis = torch.cat([support[torch.randperm(len(support), generator=generator)[:_NYSTROM_POINTS]], around])
        # A kernel may have a domain, as Brownian motion's has, and some of these points may lie outside it.
        basis = basis.to(self.device)
        at_basis = self._project(basis := basis[self.process.variance(basis).nan_to_num(-1, -1) >= 0])
        # Relative to the prior's sd, so that a kernel which grows fast keeps its detail near the data.
        sds = self.process.variance(basis).sqrt().clamp_min(1e-150)[:, None]
        values, vectors = torch.linalg.eigh(self._between(basis, basis, at_basis, at_basis) / (sds * sds.T))
        projection = vectors[:, values > 1e-10] / values[values > 1e-10].sqrt() / sds
        # Weights by way of the points do not depend on the arbitrary signs of the eigenvectors.
        weights = normal(generator, count, len(basis)) @ vectors[:, values > 1e-10].cpu()
        smooth = {"lengthscale": (reach / 2).log(), "signal_variance": reach.new_zeros(1)}
        field = prior_paths(KernelPrior(Matern(), len(low), smooth, 0.0).on(CPU), len(low), count, generator)
        assert field is not None

        def evaluate(x: Tensor) -> Tensor:
            at = self._project(flat := x.flatten(0, 1).to(self.device))
            features = self._between(flat, basis, at, at_basis) @ projection
            rest = (self._marginals(flat, at)[1] - features.square().sum(-1)).clamp_min(0)
            rest = (rest + 1e-12 * self.process.variance(flat) + 1e-300).sqrt()
            mean, features, rest = (part.cpu().unflatten(0, x.shape[:2]) for part in (at.mean, features, rest))
            return mean + combine(features, weights) + rest * field(x)

        return evaluate
