"""The distribution of a next state or of a reading, given one state, for any kind of noise."""

import math
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal

from dubio.core.errors import InputError
from dubio.inference.state_space.nonlinear.functions import StateFunction


@dataclass(frozen=True)
class Conditional:
    """`function` returns the distribution itself; or else a centre, to which `noise` or Gaussian noise is added."""

    function: StateFunction
    noise: Distribution | None

    def __post_init__(self) -> None:
        shape = () if self.noise is None else tuple(self.noise.batch_shape + self.noise.event_shape)
        if shape not in ((), (self.function.size,)) and not (
            shape == (1,) and self.noise and not self.noise.event_shape
        ):
            raise InputError(
                f"{self.function.name}_noise has shape {shape}, but it should be () or ({self.function.size},)"
            )

    def draw(self, x: Tensor, extra: Tensor, shock: Tensor) -> Tensor:
        """`shock` is a draw of the Gaussian noise, which is added if there is no other kind."""
        centre, size = self.function(x, extra), self.function.size
        if not isinstance(centre, Distribution) and self.noise is None:
            return centre + shock
        with self.function.as_user_code():
            if isinstance(centre, Distribution):
                return centre.sample().double().reshape(size)
            assert self.noise is not None
            copies = size // (self.noise.batch_shape + self.noise.event_shape).numel()
            return centre + self.noise.sample(torch.Size([copies])).reshape(size)

    def log_prob(self, y: Tensor, x: Tensor, extra: Tensor, whitening: Tensor) -> Tensor:
        """Of the entries of `y` that are not NaN. For Gaussian noise it lacks the normaliser.

        The matrix `whitening` turns that noise into standard normals, and has zeros for what is missing.
        """
        centre, is_read = self.function(x, extra), y == y
        y = y.where(is_read, 0.0)
        if isinstance(centre, Distribution):
            law, value = centre, y
        elif self.noise is not None:
            law, value = self.noise, self.function.wrapped(y - centre)
        else:
            return -(whitening @ self.function.wrapped(y - centre).where(is_read, 0.0)).square().sum() / 2
        with self.function.as_user_code():
            return _marginal_log_prob(law, value, is_read)


def _marginal_log_prob(law: Distribution, value: Tensor, is_read: Tensor) -> Tensor:
    """It is +inf where a reading is partly missing and the distribution has no known marginals."""
    while isinstance(law, Independent):
        law = law.base_dist
    if isinstance(law, MultivariateNormal):  # a missing reading becomes an independent 0 whose density is exactly 1
        covariance = (law.scale_tril @ law.scale_tril.T).where(is_read & is_read[:, None], (~is_read / math.tau).diag())
        root = torch.linalg.cholesky_ex(covariance).L
        return MultivariateNormal(law.loc.where(is_read, 0.0), scale_tril=root).log_prob(value.where(is_read, 0.0))
    log_prob = law.log_prob(value)
    with suppress(NotImplementedError):  # without checks, many distributions give a number outside their support
        if law.support is not None:
            log_prob = log_prob.where(law.support.check(value), -math.inf)
    if not law.event_shape:
        return log_prob.where(is_read, 0.0).sum()
    return log_prob.reshape(()).where(is_read.all(), math.inf).where(is_read.any(), 0.0)
