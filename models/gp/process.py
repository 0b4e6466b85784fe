"""The Gaussian process models. GPyTorch is imported only for its own kernels and means, or for `module`."""

import copy
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, as_targets, require_paired
from dubio.core.errors import InputError, counted, listing
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Count, Finite, NonNegative, checked, not_one_of, plain
from dubio.models.gp.builder import Builder, Hyper
from dubio.models.gp.expression import Form
from dubio.models.kernels import Kernel, Matern, Prior

LEAST_NOISE = 1e-6  # of a learned noise variance, relative to the variance of the targets


def _variances(values: Any, name: str) -> Tensor:
    column = as_rows(values, name)
    if column.shape[1] != 1 or not len(column):
        raise InputError(f"{name} should be one value, or one for each row; all targets share it")
    if negative := (column < 0).nonzero()[:, 0].tolist():
        raise InputError(f"{name} is negative in row {listing(negative)}")
    return column[:, 0]


@dataclass(frozen=True, kw_only=True)
class Process(BuiltInModel):
    """What every Gaussian process model has."""

    kernel: Kernel | torch.nn.Module | None = None
    mean: Any = None
    noise_variance: NonNegative | tuple[NonNegative, ...] | None = None
    standardize: bool = True
    noise_prior: Prior = None
    hyperpriors: bool = True
    relative_priors: bool = False
    restarts: Count | None = None

    default_method = "exact"
    _runs_on_cuda = True
    _predicts_by_program = False

    def __post_init__(self) -> None:
        owner = type(self).__name__
        if not isinstance(self.kernel, Kernel | torch.nn.Module | None):
            raise InputError(
                f"{not_one_of(Kernel, self.kernel, f'{owner}: kernel')} from models.kernels, or a GPyTorch kernel"
            )
        if isinstance(noise := plain(self.noise_variance), list | tuple):
            noise = _variances(noise, f"{owner}: noise_variance").tolist()
        object.__setattr__(self, "noise_variance", noise)
        super().__post_init__()
        if not isinstance(self.mean, torch.nn.Module | None):
            object.__setattr__(self, "mean", checked(self.mean, Finite, f"{owner}: mean, unless a GPyTorch mean,"))
        for name, part in self._modules().items():
            import gpytorch

            if not isinstance(part, gpytorch.kernels.Kernel if name == "kernel" else gpytorch.means.Mean):
                raise InputError(f"{owner}: {name} cannot be {part!r}: it should be a GPyTorch {name}")
            object.__setattr__(self, name, copy.deepcopy(part).to("cpu", torch.float64))

    def module(self, x: Any, y: Any) -> Any:
        """An unfitted GPyTorch model on this data as it is, with the hyperpriors registered."""
        rows, targets = as_rows(x, "x"), as_targets(y)
        require_paired(rows, targets)
        if targets.numel() != len(rows):
            raise InputError(f"a GPyTorch module has one target, but y has shape {tuple(targets.shape)}")
        return self._public_module(rows, targets.reshape(-1))

    def _public_module(self, x: Tensor, y: Tensor) -> Any:
        from dubio.models.gp.module import ExactModule

        scaling = Scaling.identity(x.shape[1])
        return ExactModule(self, scaling, x, y, self._row_noise(scaling, len(x)))

    def _modules(self) -> dict[str, Any]:
        parts = {"kernel": self.kernel, "mean": self.mean}
        return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}

    def _own_kernel(self) -> Kernel:
        return self.kernel if isinstance(self.kernel, Kernel) else Matern()

    def _laid_out(self, scaling: Scaling, x: Tensor, y: Tensor) -> tuple[Builder, Hyper, Hyper]:
        """The kernel, the log noise variance and the constant mean, with priors centred on this data."""
        target, nothing = Units.of(y[:, None]), np.zeros(1)
        if isinstance(self.mean, float):
            level = (self.mean - scaling.y.shift) / scaling.y.scale
            target = Units(level, Units.of(y[:, None] - level, centre=False).scale)
        sd, offset = float(target.scale), 2 * scaling.y.scale[:1].log().numpy()
        builder = self._own_kernel()._laid_out(scaling, Units.of(x), 2 * math.log(sd), self.relative_priors)
        noise = Hyper("noise_variance", nothing + math.log(0.1 * sd**2), 3.0, 3.0, offset)
        if self.noise_variance is not None:
            noise = noise._replace(sd=0.0)
        elif self.noise_prior:
            centre = math.log(self.noise_prior[0]) + (nothing + 2 * math.log(sd) if self.relative_priors else -offset)
            noise = noise._replace(centre=centre, sd=self.noise_prior[1])
        mean = Hyper("mean", target.shift.numpy(), 0.0 if isinstance(self.mean, float) else sd, sd, None)
        return builder, noise, mean

    def _given_noise(self, scaling: Scaling) -> float | None:
        """The variance of a new observation's noise in the model's units, unless it is learned."""
        return None if self.noise_variance is None else scaling.target_variance(float(np.mean(self.noise_variance)))

    def _row_noise(self, scaling: Scaling, rows: int, kept: Tensor | None = None) -> Tensor | None:
        """Each row's known noise variance. `kept` says which of the user's rows have a target."""
        if not isinstance(self.noise_variance, tuple):
            return None
        if len(self.noise_variance) != (rows := rows if kept is None else len(kept)):
            have = counted(len(self.noise_variance), "value")
            raise InputError(f"noise_variance has {have}, but there are {rows} rows; give one, or one for each row")
        noise = torch.tensor(self.noise_variance, dtype=torch.float64) / scaling.y.scale[0] ** 2
        return noise if kept is None else noise[kept]

    def _noise_of_new_rows(self, variance: Any, rows: int) -> Tensor | None:
        if variance is None:
            if isinstance(self.noise_variance, tuple):
                raise InputError("each row of this model has its own noise; give the new rows' with noise_variance=")
            return None
        if len(noise := _variances(variance, "noise_variance")) not in (1, rows):
            raise InputError(f"noise_variance has {len(noise)} values, but there are {rows} new rows")
        return noise.expand(rows)

    def _prior_sites(self, scaling: Scaling, x: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Samples the hyperparameters, and returns the mean, the covariance and the noise variance at `x`."""
        # The hyperpriors must not depend on whether there are targets, so they assume standardised ones.
        blank, known = x.new_zeros(len(x)), self._row_noise(scaling, len(x))
        if self._modules():
            from dubio.models.gp.module import ExactModule

            return ExactModule(self, scaling, x, blank, known).sample_prior()
        builder, noise, mean = self._laid_out(scaling, x, blank)

        def logarithm(hyper: Hyper) -> Tensor:
            centre = torch.from_numpy(hyper.centre)
            if not hyper.sd:
                return centre
            centre = centre if hyper.name.endswith(("lengthscale", "period")) else centre[0]
            prior = dist.LogNormal(centre, hyper.sd if math.isfinite(hyper.sd) else hyper.usual_sd)
            prior = prior.to_event(centre.ndim)
            return pyro.sample(hyper.name, prior if math.isfinite(hyper.sd) else prior.mask(False)).log().reshape(-1)

        covariance = Form(tuple(builder.nodes)).covariance(torch.cat([*map(logarithm, builder.hypers)]), x, x)
        variance = logarithm(noise).exp() if noise.sd else self._given_noise(scaling) if known is None else known
        constant = x.new_tensor(mean.centre[0])
        return (
            blank + (pyro.sample("mean", dist.Normal(constant, mean.sd)) if mean.sd else constant),
            covariance,
            variance,
        )

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        mean, covariance, noise = self._prior_sites(scaling, x.double())
        likelihood = dist.MultivariateNormal(mean, covariance + noise * torch.eye(len(x), dtype=torch.float64))
        return pyro.sample("y", likelihood, obs=None if y is None else y.double().reshape(len(x)))

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling(Units.of(x), Units.of(y)) if self.standardize else Scaling.identity(x.shape[1])

    def _recipes(self) -> dict[str, Any]:
        if not self._modules():
            return {}
        from dubio.models.gp.recipes import recipe

        return {name: recipe(part) for name, part in self._modules().items()}

    def _holds_own_code(self) -> bool:
        return None in self._recipes().values()

    def _state(self) -> dict[str, Any]:
        return super()._state() | self._recipes()

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        for name in ("kernel", "mean"):
            if isinstance(state[name], dict):
                from dubio.models.gp.recipes import rebuilt

                state[name] = rebuilt(state[name])
        return cls(**state)


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(Process, kind="gaussian_process"):
    """An exact Gaussian process, whose hyperparameters maximise the marginal likelihood times their hyperpriors.

    `kernel` is one of `models.kernels`, in your units; by default a Matern 5/2 with a lengthscale for each column.
    `mean` is a number, or by default a learned constant. Both also take any GPyTorch kernel or mean, which acts on
    standardised inputs and targets, or on the raw ones with `standardize=False`; its parameters with
    `requires_grad=False` stay as they are. `noise_variance` is in your units: one value, one for each row, or None to
    learn it. `hyperpriors=False` maximises the marginal likelihood alone, and `relative_priors` reads the medians of
    priors as multiples of each column's sd and of the target's variance. The search climbs from `restarts` starts.
    With `subset`, only that many rows are kept: at random, or one from each cluster.
    """

    subset: Count | None = None
    placement: Literal["random", "clustered"] = "random"
