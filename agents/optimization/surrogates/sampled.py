"""Surrogates that are known by their draws."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import torch
from botorch.sampling import MCSampler
from torch import Size, Tensor

from dubio.agents.optimization.surrogates.base import Surrogate
from dubio.agents.optimization.surrogates.posteriors import AllDrawsSampler, DrawsPosterior
from dubio.agents.optimization.surrogates.rescaling import RescaledPosterior
from dubio.core.errors import InputError
from dubio.core.protocols import Functions
from dubio.core.randomness import derive, normal, torch_stream


class SampledSurrogate(Surrogate):
    """For a belief that is known by its draws. The same `count` functions answer every call."""

    def __init__(self, source: RescaledPosterior, seed: int, count: int) -> None:
        super().__init__(source, seed)
        self._count, self._functions = count, source.draw(count, derive(seed, "draws"))

    def sampler(self) -> MCSampler:
        return AllDrawsSampler(Size([self._count]))

    def _values(self, points: Tensor) -> Tensor:
        """`[S, ..., q, M]`"""
        rows, copies = points.flatten(0, -2), slice(None)
        if points.shape[-2] > 1 and not points.requires_grad:  # every candidate comes with the same pending runs
            rows, copies = rows.unique(dim=0, return_inverse=True)
        return self._functions(rows[None])[0][:, copies].unflatten(1, points.shape[:-1])

    def _noise(self, points: Tensor) -> Tensor:
        values, noise = self._functions(points.flatten(0, -2)[None])
        return noise.expand_as(values).mean(0).unflatten(0, points.shape[:-1])

    def _posterior(self, points: Tensor, outputs: Any, noise: Tensor | None, transform: Any) -> DrawsPosterior:
        values = self._values(points)[..., outputs]
        if noise is not None:
            # Antithetic pairs with a mean square of 1 leave the mean as it is, and add exactly the noise's variance.
            shocks = normal(torch_stream(self.seed, "noise"), len(values), *[1] * (points.ndim - 2), *values.shape[-2:])
            errors = (noise / shocks.square().mean(0)).sqrt() * shocks
            values = torch.stack([values + errors, values - errors], 1).flatten(0, 1)
        if transform is not None:
            values = transform.evaluate(Y=values, X=points)
        return DrawsPosterior(values if values.ndim > points.ndim else values[..., None])

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Self:
        raise InputError(
            "this acquisition looks ahead, which takes the exact update of one Gaussian posterior, but this one is "
            "known only by its draws; use a Gaussian process or an exact linear fit, or another acquisition"
        )

    def fantasize(self, X: Tensor, *_: Any, **__: Any) -> Self:
        return self.condition_on_observations(X, X)

    def believing(self, points: Tensor) -> Self:
        """The ensemble transform Kalman filter (Bishop, Etherton and Majumdar 2001), with no innovation.

        The mean stays, and the draws' deviations from it are mixed so that they have the conditional covariance.
        """
        functions, values = self._functions, self._values(points)[..., 0]
        scaled = (values - values.mean(0)) / (self._count * self._noise(points)[:, 0] + 1e-9).sqrt()
        directions, sizes, _ = torch.linalg.svd(scaled, full_matrices=False)
        shrinkage = (directions * (1 - (1 + sizes**2).rsqrt())) @ directions.T

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            values, noise = functions(x)
            return values - torch.tensordot(shrinkage, values - values.mean(0), 1), noise

        believer = copy(self)
        believer._functions = evaluate
        return believer


class ScalarisedSurrogate(SampledSurrogate):
    """Objectives as one noise-free outcome: `combine` takes their values `[..., M]` to `[...]`."""

    def __init__(self, parts: Sequence[Surrogate], combine: Callable[[Tensor], Tensor], seed: int) -> None:
        Surrogate.__init__(self, parts[0].source, seed)
        self._parts, self._combine, self._samplers = list(parts), combine, [part.sampler() for part in parts]
        self._count = self._samplers[0].sample_shape[0]

    @cached_property
    def _orders(self) -> list[Tensor]:
        """Two Sobol sequences move together, however they are scrambled, unless they are shuffled."""
        generator = torch_stream(self.seed, "orders")
        return [torch.randperm(self._count, generator=generator) for _ in self._parts]

    def _values(self, points: Tensor) -> Tensor:
        triples = zip(self._parts, self._samplers, self._orders, strict=True)
        samples = torch.cat([sampler(part.posterior(points))[order] for part, sampler, order in triples], -1)
        return self._combine(samples)[..., None]

    def _noise(self, points: Tensor) -> Tensor:
        return torch.zeros_like(points[..., :1])

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> Self:
        raise InputError(
            "this acquisition looks ahead, which takes the exact update of one Gaussian posterior, but several "
            "objectives or a value to match do not make one; use another acquisition"
        )

    def draw(self, count: int, seed: int) -> Functions:
        each = [part.draw(count, derive(seed, position)) for position, part in enumerate(self._parts)]
        return lambda x: (
            self._combine(torch.cat([function(x)[0] for function in each], -1))[..., None],
            x.new_zeros(1),
        )
