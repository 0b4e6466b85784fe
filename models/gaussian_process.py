"""The exact Gaussian process. GPyTorch is imported only when one is built from its parts."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, as_targets, require_paired
from dubio.core.errors import InputError
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import NonNegative

LEAST_NOISE = 1e-6  # of a learned noise variance, relative to the variance of the targets


def matern(a: Tensor, b: Tensor, lengthscale: Tensor, variance: Tensor | float) -> Tensor:
    """The default kernel, Matern 5/2, between `a` `[..., N, D]` and `b` `[..., M, D]`."""
    scale = math.sqrt(5) / lengthscale
    # Differences rather than products: those lose digits, and depend on what else is in the batch.
    z = torch.cdist(a * scale, b * scale, compute_mode="donot_use_mm_for_euclid_dist")
    return variance * (1 + z * (1 + z / 3)) * (-z).exp()


class Hyperpriors(NamedTuple):
    """The mean and sd of each normal hyperprior. All but the constant mean are on logarithms."""

    lengthscale: tuple[Tensor, float]
    signal_variance: tuple[Tensor, float]
    noise_variance: tuple[Tensor, float]
    mean: tuple[Tensor, float]

    @classmethod
    def for_data(cls, x: Tensor, y: Tensor) -> "Hyperpriors":
        """Centred on the spread of `x` `[N, D]` and `y` `[N]`. Distances grow as sqrt(D), so lengthscales do too."""
        inputs, target = Units.of(x), Units.of(y[:, None])
        log_variance = 2 * target.scale[0].log()
        return cls(
            (inputs.scale.log() + 0.5 * math.log(x.shape[1]), 1.5),
            (log_variance, 1.5),
            (log_variance + math.log(0.1), 3.0),
            (target.shift[0], float(target.scale)),
        )


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(BuiltInModel, kind="gaussian_process"):
    """A Gaussian process whose hyperparameters maximise the marginal likelihood times their hyperpriors.

    By default the kernel is a scaled Matern 5/2 with a lengthscale for each column, and the mean a learned constant.
    `kernel` and `mean` take any GPyTorch kernel and mean; parameters with `requires_grad=False` stay as they are,
    and scales without a prior get a weak one around their initial values. Kernels and means act on standardised
    inputs and targets, or on the raw ones with `standardize=False`. `noise_variance` is in your units; None means
    learned.
    """

    kernel: Any = None
    mean: Any = None
    noise_variance: NonNegative | None = None
    standardize: bool = True

    _default_method = "exact"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, part in self._parts().items():
            import gpytorch

            if not isinstance(part, gpytorch.kernels.Kernel if name == "kernel" else gpytorch.means.Mean):
                raise InputError(f"GaussianProcess: {name} cannot be {part!r}: it should be a GPyTorch {name}")
            object.__setattr__(self, name, copy.deepcopy(part).double())

    def module(self, x: Any, y: Any) -> Any:
        """An unfitted `gpytorch.models.ExactGP` on this data as it is, with the hyperpriors registered."""
        rows, targets = as_rows(x, "x"), as_targets(y)
        require_paired(rows, targets)
        if targets.numel() != len(rows):
            raise InputError(f"a GPyTorch module has one target, but y has shape {tuple(targets.shape)}")
        return self._module(Scaling.identity(rows.shape[1]), rows, targets.reshape(-1))

    def _module(self, scaling: Scaling, x: Tensor, y: Tensor) -> Any:
        from dubio.models.gp_module import ExactModule

        return ExactModule(x, y, self.kernel, self.mean, scaling.target_variance(self.noise_variance))

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        # The hyperpriors must not depend on whether there are targets, so they assume standardised ones.
        x, blank, y = x.double(), torch.zeros(len(x)).double(), None if y is None else y.double().reshape(len(x))
        if self._parts():
            return self._module(scaling, x, blank).program(y)
        priors = Hyperpriors.for_data(x, blank)

        def positive(name: str) -> Tensor:
            centre, sd = getattr(priors, name)
            return pyro.sample(name, dist.LogNormal(centre, sd).to_event(centre.ndim))

        covariance = matern(x, x, positive("lengthscale"), positive("signal_variance"))
        noise = scaling.target_variance(self.noise_variance)
        covariance = covariance + (positive("noise_variance") if noise is None else noise) * torch.eye(len(x))
        mean = blank + pyro.sample("mean", dist.Normal(*priors.mean))
        return pyro.sample("y", dist.MultivariateNormal(mean, covariance), obs=y)

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling(Units.of(x), Units.of(y)) if self.standardize else Scaling.identity(x.shape[1])

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in (("kernel", self.kernel), ("mean", self.mean)) if part is not None}

    def _holds_own_code(self) -> bool:
        from dubio.models.gp_recipes import recipe

        return any(recipe(part) is None for part in self._parts().values())

    def _state(self) -> dict[str, Any]:
        from dubio.models.gp_recipes import recipe

        return super()._state() | {name: recipe(part) for name, part in self._parts().items()}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "GaussianProcess":
        from dubio.models.gp_recipes import rebuilt

        return cls(**state | {name: rebuilt(state[name]) for name in ("kernel", "mean") if state[name] is not None})
