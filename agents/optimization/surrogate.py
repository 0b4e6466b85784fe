"""Any posterior as a BoTorch model, on the unit cube and on an outcome that is standardised and maximised."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from botorch.posteriors.ensemble import EnsemblePosterior
from botorch.sampling import MCSampler, SobolQMCNormalSampler
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import JointlyGaussian
from dubio.core.randomness import derive, torch_stream
from dubio.core.scaling import Units

_DRAWS, _SAMPLES = 120, 128
_JITTER = 1e-9
_REACH = 0.2  # of the cube's diagonal: how far a pending run informs, for a model with no joint law to say so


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
        self._belief, scaling = posterior._beliefs()[0]
        self._scaled = Units(scaling.x.to_model(inputs.shift), inputs.scale / scaling.x.scale)
        self._ratio, self._offset = scaling.y.scale / outcome.scale, outcome.to_model(scaling.y.shift)
        self._joint, self._draws = isinstance(self._belief, JointlyGaussian), None
        if not self._joint:
            try:
                self._draws = self.functions(_DRAWS, derive(seed, "draws"))
            except InputError:  # it predicts, but has no functions to draw
                self._draws = None
        self.gaussian, self.differentiable = self._draws is None, self._joint or self._draws is not None

    def functions(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        """Fixed draws, `[..., q, D] -> [..., count, q, 1]`."""
        draws = self._source.draw(count, seed)

        def evaluate(points: Tensor) -> Tensor:
            rows, copies = points.reshape(-1, points.shape[-1]), None
            if points.shape[-2] > 1 and not points.requires_grad:  # every candidate comes with the same pending runs
                rows, copies = rows.unique(dim=0, return_inverse=True)
            values = self._outcome.to_model(draws._evaluate(self._inputs.to_user(rows[None]))[0])
            return (
                (values if copies is None else values[:, copies]).reshape(count, *points.shape[:-1], 1).movedim(0, -3)
            )

        return evaluate

    def moments(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance `[N]` of the noise-free outcome at `[N, D]`."""
        predictive = self._belief.predict(self._scaled.to_user(points))
        mean, variance = predictive.mean.reshape(-1), predictive.epistemic_variance.reshape(-1)
        return self._offset + self._ratio * mean, self._ratio**2 * variance + _JITTER

    def sampler(self) -> MCSampler:
        if self.gaussian:
            return SobolQMCNormalSampler(torch.Size([_SAMPLES]), seed=derive(self._seed, "samples") % 2**31)
        return _EveryDraw(torch.Size([_DRAWS]))

    def posterior(self, X: Tensor, *_: Any, **__: Any) -> Any:
        if self._draws is not None:
            return EnsemblePosterior(self._draws(X))
        if self._joint:
            mean, covariance = self._belief.joint(self._scaled.to_user(X))
            mean, covariance = self._offset + self._ratio * mean, covariance * self._ratio**2
        else:
            mean, variance = (part.reshape(X.shape[:-1]) for part in self.moments(X.reshape(-1, X.shape[-1])))
            distances = (X[..., None, :] - X[..., None, :, :]).square().mean(-1)
            covariance = variance[..., None].sqrt() * variance[..., None, :].sqrt() * (-distances / _REACH**2).exp()
        covariance = covariance + _JITTER * torch.eye(X.shape[-2], dtype=X.dtype)
        return GPyTorchPosterior(MultivariateNormal(mean, DenseLinearOperator(covariance)))


class Scalarised(Model):
    """Several objectives as one: `combine` takes their values `[..., M]` to `[...]`."""

    num_outputs = 1
    gaussian = False

    def __init__(self, parts: Sequence[Surrogate], combine: Callable[[Tensor], Tensor], seed: int) -> None:
        super().__init__()
        self._parts, self._combine, self._seed = list(parts), combine, seed
        self.differentiable = all(part.differentiable for part in parts)
        self._samplers = [part.sampler() for part in parts]

    @cached_property
    def _orders(self) -> list[Tensor]:
        """Two Sobol sequences move together, however they are scrambled, unless they are shuffled."""
        generator = torch_stream(self._seed, "orders")
        return [torch.randperm(sampler.sample_shape[0], generator=generator) for sampler in self._samplers]

    def functions(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        each = [part.functions(count, derive(seed, position)) for position, part in enumerate(self._parts)]
        return lambda points: self._combine(torch.cat([function(points) for function in each], -1))[..., None]

    def sampler(self) -> MCSampler:
        return _EveryDraw(self._samplers[0].sample_shape)

    def posterior(self, X: Tensor, *_: Any, **__: Any) -> Any:
        triples = zip(self._parts, self._samplers, self._orders, strict=True)
        samples = torch.cat([sampler(part.posterior(X))[order] for part, sampler, order in triples], -1)
        return EnsemblePosterior(self._combine(samples)[..., None].movedim(0, -3))
