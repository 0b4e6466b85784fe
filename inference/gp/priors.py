"""A Gaussian process's mean and kernel at fitted hyperparameters: the default in plain torch, any other in GPyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.randomness import normal
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.models.gaussian_process import GaussianProcess, matern

_FREQUENCIES = 512
_DRAWS_PER_BASIS = 64  # further draws get fresh frequencies, so that the error of one basis averages out


@dataclass(frozen=True, eq=False)
class MaternPrior(Record, kind="matern_prior"):
    lengthscale: Tensor  # [D]
    signal_variance: float
    constant: float

    def mean(self, x: Tensor) -> Tensor:
        return x.new_full(x.shape[:-1], self.constant)

    def variance(self, x: Tensor) -> Tensor:
        return x.new_full(x.shape[:-1], self.signal_variance)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return matern(a, b, self.lengthscale, self.signal_variance)

    def paths(self, count: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        """Zero-mean prior draws `[S or 1, N, D] -> [S, N]`, from random Fourier features."""
        bases = [
            self._basis(min(_DRAWS_PER_BASIS, count - start), generator) for start in range(0, count, _DRAWS_PER_BASIS)
        ]

        def evaluate(x: Tensor) -> Tensor:
            values = []
            blocks = x.split(_DRAWS_PER_BASIS) if len(x) > 1 else [x] * len(bases)
            for block, (frequencies, sines, cosines) in zip(blocks, bases, strict=True):
                phases = block @ frequencies
                values.append(combine(phases.sin(), sines) + combine(phases.cos(), cosines))
            return torch.cat(values)

        return evaluate

    def _basis(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The spectrum is Student's t with 5 degrees of freedom: a normal over the root of a chi-square.

        Near the data the posterior variance lies in its far tail, so the tail is oversampled and weighted down.
        """
        from scipy.special import gammaincinv

        strata = torch.arange(_FREQUENCIES) + torch.rand(_FREQUENCIES, generator=generator, dtype=torch.float64)
        power = 1 + 4 / math.sqrt(len(self.lengthscale))
        strata = strata / _FREQUENCIES
        chi_square = 2 * torch.from_numpy(gammaincinv(2.5, (strata**power).numpy()))
        frequencies = normal(generator, len(self.lengthscale), _FREQUENCIES) * (5 / chi_square).sqrt()
        weights = strata ** (power - 1)
        amplitudes = (self.signal_variance * weights / weights.sum()).sqrt()
        sines, cosines = normal(generator, 2, count, _FREQUENCIES) * amplitudes
        return frequencies / self.lengthscale[:, None], sines, cosines

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        shift, scale = scaling.y.shift[0], scaling.y.scale[0]
        return {
            "lengthscale": self.lengthscale * scaling.x.scale,
            "signal_variance": self.signal_variance * scale**2,
            "mean": shift + scale * self.constant,
        }


def combine(features: Tensor, weights: Tensor) -> Tensor:
    """`[S or 1, N, F]` with each draw's weights `[S, F]`, to `[S, N]`."""
    return weights @ features[0].T if len(features) == 1 else (features @ weights[..., None])[..., 0]


@dataclass(frozen=True, eq=False)
class ModulePrior(Record, kind="module_prior"):
    """The model's own kernel or mean, with the fitted `values` of their parameters."""

    model: GaussianProcess
    inputs: int
    values: dict[str, dict[str, Tensor]]

    @cached_property
    def _module(self) -> Any:
        with isolated():
            module = self.model._module(Scaling.identity(self.inputs), torch.zeros(1, self.inputs), torch.zeros(1))
        for name, values in self.values.items():
            module.get_submodule(name).load_state_dict(values)
        return module.requires_grad_(False).eval()

    def mean(self, x: Tensor) -> Tensor:
        return self._module.mean_module(x)

    def variance(self, x: Tensor) -> Tensor:
        with exact_gpytorch():
            return self._module.covar_module(x, diag=True)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        with exact_gpytorch():
            return self._module.covar_module(a, b.expand(*a.shape[:-2], -1, -1)).to_dense()

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """Under GPyTorch's names, and in the units that the kernel acts in."""
        return {
            name.replace("raw_", ""): (constraint.transform(raw) if constraint else raw).detach()
            for name, raw, constraint in self._module.named_parameters_and_constraints()
            if not name.startswith("likelihood")
        }
