"""Surrogates with a Gaussian posterior, which BoTorch can also condition on fantasies."""

from typing import Any

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Size, Tensor

from dubio.agents.optimization.surrogates.base import Surrogate
from dubio.agents.optimization.surrogates.posteriors import GaussianPosterior, MarginalsPosterior
from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.errors import InputError
from dubio.core.protocols import Functions
from dubio.core.randomness import derive

_SAMPLES = 128


class GaussianSurrogate(Surrogate, GPyTorchModel):
    """BoTorch caches Cholesky factors only for a `GPyTorchModel`."""

    gaussian = True

    def forward(self, X: Tensor) -> Any:
        return self.posterior(X).distribution

    def sampler(self) -> MCSampler:
        return SobolQMCNormalSampler(Size([_SAMPLES]), seed=derive(self.seed, "samples") % 2**31)

    def _noise(self, points: Tensor) -> Tensor:
        return self.source.noise(points.detach().flatten(0, -2)).unflatten(0, points.shape[:-1])

    def _posterior(self, points: Tensor, outputs: Any, noise: Tensor | None, transform: Any) -> Any:
        mean, covariance = self._joint(points)
        if outputs != slice(None):
            mean, covariance = mean[..., outputs, :], covariance[..., outputs, :, :]
        if noise is not None:
            covariance = covariance + noise.expand_as(mean.mT).mT.diag_embed()
        found = GaussianPosterior(mean, covariance)
        return found if transform is None else transform(posterior=found, X=points)

    def _joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The means `[..., M, q]` and the covariances `[..., M, q, q]`."""
        return self.source.joint(points)

    def marginals(self, points: Tensor) -> tuple[Tensor, ...]:
        """The mean and the epistemic variance `[N, M]` at `[N, D]`, without BoTorch's overhead."""
        return self.source.marginals(points)

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> "GaussianSurrogate":
        """The update on `Y` `[..., n, M]` at `X` `[..., n, D]`, with the hyperparameters held."""
        points = self._checked(X)
        if Y.shape[-2:] != (X.shape[-2], self.num_outputs):
            raise InputError(f"Y has shape {tuple(Y.shape)}, but should be [..., {X.shape[-2]}, {self.num_outputs}]")
        return ConditionedSurrogate(self, points, Y.to(points), self._noise(points) if noise is None else noise)

    def believing(self, points: Tensor) -> "GaussianSurrogate":
        return self.condition_on_observations(points, self.marginals(points)[0])


class ConditionedSurrogate(GaussianSurrogate):
    """Gaussian conditioning of the parent's joint distribution, for a whole batch of fantasies at once."""

    def __init__(self, parent: GaussianSurrogate, x: Tensor, y: Tensor, noise: Tensor) -> None:
        super().__init__(parent.source, parent.seed)
        self._parent, self._x, self._y = parent, x, y.mT
        self._known_noise = (noise.to(x) * x.new_ones(y.shape[-2:])).mT.diag_embed()
        self.batch_shape = torch.broadcast_shapes(parent.batch_shape, x.shape[:-2], y.shape[:-2])

    def _joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        n, batch = self._x.shape[-2], torch.broadcast_shapes(self._x.shape[:-2], points.shape[:-2])
        mean, covariance = self._parent._joint(torch.cat([x.expand(*batch, -1, -1) for x in (self._x, points)], -2))
        root = psd_safe_cholesky(covariance[..., :n, :n] + self._known_noise)
        cross = torch.linalg.solve_triangular(root, covariance[..., :n, n:], upper=False)
        innovation = torch.linalg.solve_triangular(root, (self._y - mean[..., :n])[..., None], upper=False)
        mean = mean[..., n:] + (cross * innovation).sum(-2)
        return mean, (covariance[..., n:, n:] - cross.mT @ cross).expand(*mean.shape, -1)

    def marginals(self, points: Tensor) -> tuple[Tensor, ...]:
        mean, covariance = self._joint(points[:, None])
        return mean[..., 0], covariance[..., 0, 0]

    def draw(self, count: int, seed: int) -> Functions:
        raise InputError("a model from condition_on_observations cannot draw functions; use posterior.condition")


class MarginalSurrogate(GaussianSurrogate):
    """For a belief that only predicts. With a `lengthscale`, points are taken to have an RBF correlation."""

    def __init__(self, source: RescaledPosterior, seed: int, lengthscale: float | None) -> None:
        super().__init__(source, seed)
        self._lengthscale, self._supports_cache_root = lengthscale, False

    def _joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if points.requires_grad and torch.is_grad_enabled():
            raise InputError("this model has no gradient in X; use optimize_acqf_discrete, or with_grad=False")
        mean, variance = (part.unflatten(0, points.shape[:-1]).mT for part in self.marginals(points.flatten(0, -2)))
        if self._lengthscale is None:
            return mean, variance.diag_embed()
        distances = (points[..., None, :, None, :] - points[..., None, None, :, :]).square().mean(-1)
        correlation = (-distances / self._lengthscale**2).exp()
        covariance = (variance[..., None] * variance[..., None, :]).sqrt() * correlation
        return mean, covariance + (1e-9 * variance).diag_embed()

    def _posterior(self, points: Tensor, outputs: Any, noise: Tensor | None, transform: Any) -> Any:
        found = super()._posterior(points, outputs, noise, transform)
        if self._lengthscale is not None or points.shape[-2] == 1:
            return found
        return MarginalsPosterior(found.mean.mT, found.variance.mT.diag_embed())

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> GaussianSurrogate:
        if self._lengthscale is None:
            raise InputError("this model has no covariance between points, so it cannot be conditioned on fantasies")
        return super().condition_on_observations(X, Y, noise)
