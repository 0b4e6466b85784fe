"""A posterior's beliefs behind one change of units, without the checks and the detaching that users get."""

from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import Functions
from dubio.core.scaling import Units


class RescaledPosterior:
    """`inputs` maps points to the posterior's inputs, and `outcome` maps values to its M targets.

    The outcome's scale may be negative. `jitter` is added to each variance, so that Cholesky factors exist.
    """

    def __init__(self, posterior: Posterior, inputs: Units, outcome: Units, jitter: Tensor | float) -> None:
        self.posterior, self._inputs, self._outcome, self._jitter = posterior, inputs, outcome, jitter
        # The two changes are composed, since a detour through the user's units would round values such as 1e9 + 0.001.
        self._parts = [
            (
                belief,
                Units(scaling.x.to_model(inputs.shift), inputs.scale / scaling.x.scale),
                Units(outcome.to_model(scaling.y.shift), scaling.y.scale / outcome.scale),
            )
            for belief, scaling in posterior._beliefs()
        ]
        self.outputs = sum(len(y.shift) for _, _, y in self._parts)

    def marginals(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the epistemic variance and the noise variance `[..., M]`, at `[..., D]`."""
        found = []
        for belief, x, y in self._parts:
            predictive, squared = belief.predict(x.to_user(points.flatten(0, -2))), y.scale**2
            if isinstance(predictive, ClassPredictive):
                raise InputError("this needs a regression posterior, but this one predicts classes")
            variances = squared * predictive.epistemic_variance, squared * predictive.aleatoric_variance
            found.append((y.to_user(predictive.mean), *variances))
        mean, epistemic, noise = (
            torch.cat(field, -1).unflatten(0, points.shape[:-1]) for field in zip(*found, strict=True)
        )
        return mean, epistemic + self._jitter, noise

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For Gaussian beliefs: the means `[..., M, q]` and covariances `[..., M, q, q]`, at `[..., q, D]`."""
        means, covariances = [], []
        for belief, x, y in self._parts:
            mean, covariance = belief.joint(x.to_user(points))
            means.append(y.to_user(mean))
            covariances.append(y.scale**2 * covariance)
        covariance = torch.stack(covariances, -3)
        jitter = self._jitter + 1e-11 * covariance.diagonal(dim1=-2, dim2=-1).mT
        return torch.stack(means, -2), covariance + jitter.mT.diag_embed()

    def draw(self, count: int, seed: int) -> Functions:
        return _RescaledDraws(self.posterior, self._inputs, self._outcome, count, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Beliefs and draws may hold closures, but a posterior can be pickled."""
        return type(self), (self.posterior, self._inputs, self._outcome, self._jitter)


class _RescaledDraws:
    def __init__(self, posterior: Posterior, inputs: Units, outcome: Units, count: int, seed: int) -> None:
        self._arguments = posterior, inputs, outcome, count, seed
        self._draws, self._inputs, self._outcome = posterior.draw(count, seed), inputs, outcome

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        values, noise = self._draws._evaluate(self._inputs.to_user(x))
        return self._outcome.to_model(values), noise / self._outcome.scale**2

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
