"""The way from a posterior to the surrogate that suits it."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.errors import InputError, warn
from dubio.core.posterior import Posterior
from dubio.core.protocols import JointlyGaussian
from dubio.core.randomness import derive
from dubio.core.scaling import Units
from dubio.core.settings import Count, checked

if TYPE_CHECKING:
    from dubio.agents.optimization.surrogates.base import Surrogate

_SMALLEST_SPREAD, _LARGEST_OFFSET = 1e-3, 1e4  # the second is in units of the spread


def to_botorch(posterior: Posterior, *, draws: int = 512, seed: int = 0) -> "Surrogate":
    """A regression posterior as a BoTorch `Model` in your units, with an output for each target.

    It takes tensors `[..., q, D]`, whose columns are `posterior.columns` after a fit to a table, and gives float64.
    A Gaussian process or an exact linear fit is exact, and can `fantasize`. Any other posterior is a fixed set of
    function draws, which analytic acquisitions read by their mean and variance. BoTorch's floors and tolerances are
    absolute, so it warns of targets that are tiny, or far from zero for their spread.

    Args:
        posterior: What `dubio.fit` or `inference.calibrate` returned.
        draws: How many functions stand for a posterior that is not Gaussian.
        seed: Fixes those functions.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(f"to_botorch takes a posterior from dubio.fit, not a {type(posterior).__name__}")
    if posterior._layout.classes is not None:
        raise InputError("to_botorch needs a regression posterior, but this one predicts classes")
    scales = torch.cat([scaling.y.scale for _, scaling in posterior._beliefs()])
    source = RescaledPosterior(posterior, Units.identity(1), Units.identity(1), 1e-13 * scales**2)
    model = surrogate_of(source, checked(draws, Count, "draws"), derive(seed))
    model.on_first_use = partial(_warn_of_units, source, scales)
    return model


def surrogate_of(source: RescaledPosterior, draws: int, seed: int, lengthscale: float | None = None) -> "Surrogate":
    from dubio.agents.optimization.surrogates.gaussian import GaussianSurrogate, MarginalSurrogate
    from dubio.agents.optimization.surrogates.sampled import SampledSurrogate

    if source.posterior._offers(JointlyGaussian):
        return GaussianSurrogate(source, seed)
    try:
        return SampledSurrogate(source, seed, draws)
    except InputError:  # it predicts, but has no functions to draw
        return MarginalSurrogate(source, seed, lengthscale)


@torch.no_grad()
def _warn_of_units(source: RescaledPosterior, scales: Tensor, points: Tensor) -> None:
    """Where a model does not standardise its targets, only its predictions tell their spread."""
    (mean, epistemic), noise = source.marginals(points[:256]), source.noise(points[:256])
    spread = scales.where(scales != 1, (epistemic + noise + mean.var(0, correction=0)).amax(0).sqrt())
    for size, sd in zip(mean.abs().amin(0).tolist(), spread.tolist(), strict=True):
        if sd < _SMALLEST_SPREAD:
            cause = (
                f"varies by only about {sd:.2g}, but BoTorch's acquisitions have absolute floors, such as 1e-6 on sds"
            )
        elif size > _LARGEST_OFFSET * sd:
            cause = f"is near {size:.3g} and varies by about {sd:.2g}, but BoTorch rounds a float best_f to float32"
        else:
            continue
        warn(f"a target {cause}; standardise it before the fit, or use agents.Optimizer, which does", UserWarning)
