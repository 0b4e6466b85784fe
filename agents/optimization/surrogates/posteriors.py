"""What a surrogate's `posterior` returns to BoTorch, at points `[..., q, D]` and for M outputs."""

from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from botorch.sampling.get_sampler import GetSampler
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, DenseLinearOperator
from torch import Size, Tensor

from dubio.core.errors import InputError, Unavailable


class GaussianPosterior(GPyTorchPosterior):
    """Independent outputs, from their means `[..., M, q]` and covariances `[..., M, q, q]`."""

    def __init__(self, mean: Tensor, covariance: Tensor) -> None:
        if mean.shape[-2] == 1:
            super().__init__(MultivariateNormal(mean.squeeze(-2), DenseLinearOperator(covariance.squeeze(-3))))
        else:
            blocks = BlockDiagLinearOperator(DenseLinearOperator(covariance))
            super().__init__(MultitaskMultivariateNormal(mean.mT, blocks, interleaved=False))
        self._covariance = covariance

    @property
    def variance(self) -> Tensor:
        """GPyTorch's own is never below 1e-10, whatever the units."""
        return self._covariance.diagonal(dim1=-2, dim2=-1).mT.clamp_min(0)


class MarginalsPosterior(GaussianPosterior):
    """Several points whose covariance is not known."""

    def rsample(self, *_: Any, **__: Any) -> Tensor:
        raise InputError("this model has no covariance between points, so it cannot sample them jointly; keep to q=1")

    rsample_from_base_samples = rsample


class DrawsPosterior(Posterior):
    """Equally likely `values` `[S, ..., q, M]`.

    A sample is the draw that one standard normal base sample points to. So BoTorch's normal samplers work, and score
    every candidate with the same draws. Its own `EnsemblePosterior` picks others for each, which makes scores noisy.
    """

    def __init__(self, values: Tensor) -> None:
        self.values, self.batch_shape = values, values.shape[1:-2]

    batch_range = (0, -1)
    base_sample_shape = property(lambda self: Size([*self.batch_shape, 1]))
    device = property(lambda self: self.values.device)
    dtype = property(lambda self: self.values.dtype)
    mean = property(lambda self: self.values.mean(0))
    variance = property(lambda self: self.values.var(0, correction=0))

    @property
    def distribution(self) -> Any:
        raise Unavailable("this acquisition needs a Gaussian posterior, but this one is known only by its draws")

    mvn = distribution

    def _extended_shape(self, sample_shape: Size = Size()) -> Size:  # noqa: B008
        return sample_shape + self.values.shape[1:]

    def rsample_from_base_samples(self, sample_shape: Size, base_samples: Tensor) -> Tensor:
        chosen = (len(self.values) * torch.special.ndtr(base_samples)).long().clamp_max(len(self.values) - 1)
        samples = self.values.take_along_dim(chosen.reshape(-1, *self.batch_shape, 1, 1), 0)
        return samples.reshape(self._extended_shape(sample_shape))

    def rsample(self, sample_shape: Size | None = None) -> Tensor:
        return self.values[torch.randint(len(self.values), [1] if sample_shape is None else sample_shape)]


@GetSampler.register(DrawsPosterior)
def _default_sampler(posterior: DrawsPosterior, sample_shape: Size, *, seed: int | None = None) -> MCSampler:
    """Sobol points are stratified, so a power of two of them uses the draws evenly."""
    return SobolQMCNormalSampler(sample_shape, seed)


class AllDrawsSampler(MCSampler):
    """Each draw exactly once."""

    def forward(self, posterior: DrawsPosterior) -> Tensor:
        return posterior.values
