"""The priors of a Gaussian process's hyperparameters, in the model's units."""

import math
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.models.kernels.builder import ExpressionBuilder, Hyperparameter

_NOISE_FLOOR = 1e-6  # of a learned noise variance, relative to the variance of the bulk of the targets


class Hyperpriors(NamedTuple):
    """For the kernel, the log noise variance and the constant mean, each centred on the data."""

    kernel: ExpressionBuilder
    noise: Hyperparameter
    mean: Hyperparameter
    given_noise: float | None  # the variance of a new observation's noise, unless it is learned
    bulk_share: float = 1.0  # the variance of the targets without the far ones, over that of all

    @property
    def noise_floor(self) -> float:
        return _NOISE_FLOOR * max(self.bulk_share, _NOISE_FLOOR) * math.exp(self.kernel.log_variance)

    def sample(self, x: Tensor, row_noise: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        """A Pyro site for each learned hyperparameter; then the mean, the covariance and the noise variance at `x`."""
        values = torch.cat([_sample_logarithm(parameter) for parameter in self.kernel.hyperparameters])
        noise: Any = self.given_noise if row_noise is None else row_noise
        if self.noise.sd:
            noise = _sample_logarithm(self.noise).exp()
        mean = x.new_tensor(self.mean.centre[0])
        if self.mean.sd:
            mean = pyro.sample("mean", dist.Normal(mean, self.mean.sd))
        return x.new_zeros(len(x)) + mean, self.kernel.expression().covariance(values, x, x), noise


def _sample_logarithm(parameter: Hyperparameter) -> Tensor:
    centre, proper = torch.from_numpy(parameter.centre), math.isfinite(parameter.sd)
    if not parameter.sd:
        return centre
    centre = centre if parameter.is_vector else centre[0]
    prior = dist.LogNormal(centre, parameter.sd if proper else parameter.default_sd).to_event(centre.ndim)
    return pyro.sample(parameter.name, prior if proper else prior.mask(False)).log().reshape(-1)
