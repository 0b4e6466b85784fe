"""Acquisitions under a Gaussian posterior without BoTorch's overhead, from points `[N, D]` to values `[N]`."""

import math
from collections.abc import Callable

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from dubio.agents.optimization.acquisitions import LEAST_VARIANCE, AcquisitionContext, _log_improvement
from dubio.agents.optimization.surrogates.base import Surrogate

_SAMPLES, _BLOCK = 64, 1024

Limit = tuple[Surrogate, float | None, float | None]


def log_chance_within(limit: Limit, points: Tensor) -> Tensor:
    model, low, high = limit
    mean, variance = (part[:, 0] for part in model.marginals(points))
    ends = -math.inf if low is None else low, math.inf if high is None else high
    below, above = ((end - mean) / variance.sqrt() for end in ends)
    # The interval is mirrored into the lower tail, where the logarithm keeps its digits.
    near, far = torch.special.log_ndtr(above.minimum(-below)), torch.special.log_ndtr(below.minimum(-above))
    return near + (-(far - near).expm1()).log()


def log_noisy_improvement(context: AcquisitionContext, samples: int = _SAMPLES) -> Callable[[Tensor], Tensor]:
    """The expected gain over the best of the incumbents and the pending runs (Letham et al. 2019).

    Only those are sampled. Given them a candidate is Gaussian, so its improvement has a closed form.
    """
    assert context.pending is not None
    rivals = torch.cat([context.incumbents[:3], context.pending])
    mean, covariance = (part.detach()[0] for part in context.model._joint(rivals))
    root, sobol = psd_safe_cholesky(covariance), torch.quasirandom.SobolEngine(len(rivals), True, context.seed)
    shocks = torch.special.ndtri(sobol.draw(samples, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)).T
    best = (mean[:, None] + root @ shocks).amax(0)

    def values(points: Tensor) -> Tensor:
        means, covariances = context.model._joint(torch.cat([points[:, None], rivals.expand(len(points), -1, -1)], 1))
        slopes = torch.linalg.solve_triangular(root, covariances[:, 0, 0, 1:].T, upper=False).T
        sd = (covariances[:, 0, 0, :1] - slopes.square().sum(1, keepdim=True)).clamp_min(LEAST_VARIANCE).sqrt()
        z = (means[:, 0, :1] + slopes @ shocks - best) / sd
        return (sd.log() + torch.from_numpy(_log_improvement(z.numpy()))).logsumexp(1) - math.log(samples)

    return lambda points: torch.cat([values(block) for block in points.split(_BLOCK)])
