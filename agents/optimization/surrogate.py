"""Any posterior as a BoTorch model, on the unit cube and on an outcome that is standardised and maximised."""

from collections.abc import Callable
from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from dubio.core.posterior import Posterior
from dubio.core.protocols import JointlyGaussian
from dubio.core.randomness import derive
from dubio.core.scaling import Units

_DRAWS = 120
_JITTER = 1e-10


class _EveryDraw(MCSampler):
    """BoTorch's own sampler for ensembles picks other members for each candidate, so that their scores are noisy."""

    def forward(self, posterior: Any) -> Tensor:
        return posterior.values.movedim(-3, 0)


class Surrogate(Model):
    """`inputs` maps the unit cube to the posterior's inputs. `outcome` maps to its target; its scale may be negative.

    BoTorch's floors on variances are absolute, so it must never see the user's units.
    """

    num_outputs = 1

    def __init__(self, posterior: Posterior, inputs: Units, outcome: Units, seed: int) -> None:
        super().__init__()
        self._source, self._inputs, self._outcome, self._seed = posterior, inputs, outcome, seed
        self._part = posterior._parts[0]
        self.gaussian = isinstance(self._part.belief, JointlyGaussian)
        self._draws = None if self.gaussian else self.functions(_DRAWS, derive(seed, "draws"))

    def functions(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        """Fixed draws, `[..., q, D] -> [..., count, q, 1]`."""
        draws = self._source.draw(count, seed)

        def evaluate(points: Tensor) -> Tensor:
            values = draws._evaluate(self._inputs.to_user(points.reshape(1, -1, points.shape[-1])))[0]
            return self._outcome.to_model(values).reshape(count, *points.shape[:-1], 1).movedim(0, -3)

        return evaluate

    def sampler(self) -> MCSampler:
        if self.gaussian:
            return SobolQMCNormalSampler(torch.Size([128]), seed=derive(self._seed, "samples") % 2**31)
        return _EveryDraw(torch.Size([_DRAWS]))

    def posterior(self, X: Tensor, *_: Any, **__: Any) -> Any:
        if self._draws is not None:
            return EnsemblePosterior(self._draws(X))
        belief: Any = self._part.belief
        scaling = self._part.scaling
        mean, covariance = belief.joint(scaling.x.to_model(self._inputs.to_user(X)))
        ratio, offset = scaling.y.scale / self._outcome.scale, self._outcome.to_model(scaling.y.shift)
        covariance = covariance * ratio**2 + _JITTER * torch.eye(X.shape[-2], dtype=X.dtype)
        return GPyTorchPosterior(MultivariateNormal(offset + ratio * mean, DenseLinearOperator(covariance)))
