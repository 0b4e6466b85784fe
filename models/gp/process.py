"""The Gaussian process models. GPyTorch is imported only for its own kernels and means, or for `module`."""

import copy
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, as_targets, index_of, require_paired, warn_if_shuffled
from dubio.core.errors import InputError, counted, listing
from dubio.core.isolation import isolated
from dubio.core.protocols import BuiltInModel
from dubio.core.scaling import Scaling, Units, far_values
from dubio.core.settings import Count, Finite, NonNegative, checked, not_one_of, plain
from dubio.models.gp.hyperpriors import Hyperpriors
from dubio.models.kernels import Kernel, Matern
from dubio.models.kernels.builder import Hyperparameter, Hyperprior
from dubio.models.likelihoods import LikelihoodName, likelihood_of, refuse_noise_settings

LATENT_JITTER = 1e-6  # of the variance at each row, where a program samples the function


def _variances(values: Any, name: str) -> Tensor:
    column = as_rows(values, name)
    if column.shape[1] != 1 or not len(column):
        raise InputError(f"{name} should be one value, or one for each row; all targets share it")
    if negative := (column < 0).nonzero()[:, 0].tolist():
        raise InputError(f"{name} is negative in row {listing(negative)}")
    return column[:, 0]


class BaseGP(BuiltInModel):
    """What the inference for Gaussian processes asks of a model.

    Args:
        standardize: Whether the fit works on standardised inputs and targets. GPyTorch's modules see those.
        hyperpriors: Whether the hyperparameters' priors count. False maximises the marginal likelihood alone.
        restarts: From how many of the best starts the search is run. None chooses by the kernel and the number of rows.
    """

    standardize: bool
    hyperpriors: bool
    restarts: int | None

    default_method = "exact"
    _runs_on_cuda = True
    _predicts_by_program = False

    @property
    def _uses_gpytorch(self) -> bool:
        return True

    @abstractmethod
    def _exact_module(self, scaling: Scaling, x: Tensor, y: Tensor, row_noise: Tensor | None = None) -> Any:
        """A new GPyTorch `ExactGP` on scaled data. It may draw from the global generators."""

    def _hyperpriors(self, scaling: Scaling, x: Tensor, y: Tensor) -> Hyperpriors:
        return GaussianProcess()._hyperpriors(scaling, x, y)

    def _row_noise(self, scaling: Scaling, rows: int, kept: Tensor | None = None) -> Tensor | None:
        """Each row's known noise variance. `kept` says which of the user's rows have a target."""
        return None

    def _noise_of_new_rows(self, variance: Any, rows: int) -> Tensor | None:
        if variance is None:
            return None
        if len(noise := _variances(variance, "noise_variance")) not in (1, rows):
            raise InputError(f"noise_variance has {len(noise)} values, but there are {rows} new rows")
        return noise.expand(rows)

    def _prior_sites(self, scaling: Scaling, x: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Samples the hyperparameters, and returns the mean, the covariance and the noise variance at `x`."""
        from dubio.models.gp.module import sample_prior

        # The hyperpriors must not depend on whether there are targets, so they assume standardised ones.
        with isolated():
            module = self._exact_module(scaling, x, x.new_zeros(len(x)), self._row_noise(scaling, len(x)))
        return sample_prior(module)

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        mean, covariance, noise = self._prior_sites(scaling, x.double())
        likelihood = dist.MultivariateNormal(mean, covariance + noise * torch.eye(len(x), dtype=torch.float64))
        return pyro.sample("y", likelihood, obs=None if y is None else y.double().reshape(len(x)))

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling(Units.robust(x), Units.of(y)) if self.standardize else Scaling.identity(x.shape[1])


@dataclass(frozen=True, kw_only=True)
class KernelGP(BaseGP):
    """A Gaussian process that is given by its kernel, mean and noise.

    Args:
        kernel: One of `models.kernels` or your own `Kernel`, in your units; or any GPyTorch kernel, whose parameters
            with `requires_grad=False` stay as they are. None is a Matern 5/2 with a lengthscale for each column.
        mean: A number in your units, or any GPyTorch mean. None learns a constant.
        noise_variance: In your units: one value, or one for each row. None learns it.
        noise_prior: A log-normal prior for it: the median in your units, and the sd of the logarithm.
        relative_priors: Read the medians of priors as multiples of each column's sd and of the target's variance.
    """

    kernel: Kernel | torch.nn.Module | None = None
    mean: Any = None
    noise_variance: NonNegative | tuple[NonNegative, ...] | None = None
    standardize: bool = True
    noise_prior: Hyperprior = None
    hyperpriors: bool = True
    relative_priors: bool = False
    restarts: Count | None = None

    def __post_init__(self) -> None:
        owner = type(self).__name__
        if not isinstance(self.kernel, Kernel | torch.nn.Module | None):
            problem = not_one_of(Kernel, self.kernel, f"{owner}: kernel")
            raise InputError(f"{problem} from models.kernels, or a GPyTorch kernel")
        object.__setattr__(self, "_noise_index", index_of(self.noise_variance))  # to be compared with the rows' index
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
        """An unfitted GPyTorch model on `x` and `y` as they are, with the hyperpriors registered."""
        rows, targets = as_rows(x, "x"), as_targets(y)
        require_paired(rows, targets)
        warn_if_shuffled(x, y)
        if targets.numel() != len(rows):
            raise InputError(f"a GPyTorch module has one target, but y has shape {tuple(targets.shape)}")
        return self._public_module(rows, targets.reshape(-1))

    def _public_module(self, x: Tensor, y: Tensor) -> Any:
        scaling = Scaling.identity(x.shape[1])
        return self._exact_module(scaling, x, y, self._row_noise(scaling, len(x)))

    def _exact_module(self, scaling: Scaling, x: Tensor, y: Tensor, row_noise: Tensor | None = None) -> Any:
        from dubio.models.gp.module import ExactModule

        return ExactModule(self.kernel, self.mean, self._hyperpriors(scaling, x, y), x, y, row_noise)

    @property
    def _uses_gpytorch(self) -> bool:
        return bool(self._modules())

    def _modules(self) -> dict[str, Any]:
        parts = {"kernel": self.kernel, "mean": self.mean}
        return {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}

    def _dubio_kernel(self) -> Kernel:
        return self.kernel if isinstance(self.kernel, Kernel) else Matern()

    def _hyperpriors(self, scaling: Scaling, x: Tensor, y: Tensor) -> Hyperpriors:
        target, nothing = Units.of(y[:, None]), np.zeros(1)
        spread = target.scale
        if isinstance(self.mean, float):
            level = (self.mean - scaling.y.shift) / scaling.y.scale
            target = Units(level, Units.of(y[:, None] - level, centre=False).scale)
        sd, offset = float(target.scale), 2 * scaling.y.scale[:1].log().numpy()
        inputs = Units.of(x) if self.relative_priors else Units.robust(x)
        builder = self._dubio_kernel()._built(scaling, inputs, 2 * math.log(sd), self.relative_priors)
        noise = Hyperparameter("noise_variance", nothing + math.log(0.1 * sd**2), 3.0, 3.0, offset)
        if self.noise_variance is not None:
            noise = noise._replace(sd=0.0)
        elif self.noise_prior:
            centre = math.log(self.noise_prior[0]) + (nothing + 2 * math.log(sd) if self.relative_priors else -offset)
            noise = noise._replace(centre=centre, sd=self.noise_prior[1])
        mean = Hyperparameter("mean", target.shift.numpy(), 0.0 if isinstance(self.mean, float) else sd, sd, None)
        if len(x) > 1:  # a saved module is rebuilt on one row of zeros, where a kernel need not be defined
            builder.check(builder.centres(), x)
        bulk = float(Units.robust(y[:, None]).scale / spread) if far_values(y[:, None]).any() else 1.0
        return Hyperpriors(builder, noise, mean, self._given_noise(scaling), bulk**2)

    def _given_noise(self, scaling: Scaling) -> float | None:
        """The variance of a new observation's noise in the model's units, unless it is learned."""
        return None if self.noise_variance is None else scaling.target_variance(float(np.mean(self.noise_variance)))

    def _row_noise(self, scaling: Scaling, rows: int, kept: Tensor | None = None) -> Tensor | None:
        if not isinstance(self.noise_variance, tuple):
            return None
        if len(self.noise_variance) != (rows := rows if kept is None else len(kept)):
            have = counted(len(self.noise_variance), "value")
            raise InputError(f"noise_variance has {have}, but there are {rows} rows; give one, or one for each row")
        noise = torch.tensor(self.noise_variance, dtype=torch.float64) / scaling.y.scale[0] ** 2
        return noise if kept is None else noise[kept]

    def _noise_of_new_rows(self, variance: Any, rows: int) -> Tensor | None:
        if variance is None and isinstance(self.noise_variance, tuple):
            raise InputError("each row of this model has its own noise; give the new rows' with noise_variance=")
        return super()._noise_of_new_rows(variance, rows)

    def _prior_sites(self, scaling: Scaling, x: Tensor) -> tuple[Tensor, Tensor, Any]:
        if self._uses_gpytorch:
            return super()._prior_sites(scaling, x)
        return self._hyperpriors(scaling, x, x.new_zeros(len(x))).sample(x, self._row_noise(scaling, len(x)))

    def _specs(self) -> dict[str, Any]:
        if not self._modules():
            return {}
        from dubio.models.gp.serialization import to_spec

        return {name: to_spec(part) for name, part in self._modules().items()}

    def _holds_own_code(self) -> bool:
        return None in self._specs().values()

    def _state(self) -> dict[str, Any]:
        return super()._state() | self._specs()

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        for name in ("kernel", "mean"):
            if isinstance(state[name], dict):
                from dubio.models.gp.serialization import from_spec

                state[name] = from_spec(state[name])
        return cls(**state)


@dataclass(frozen=True, kw_only=True)
class LikelihoodGP(KernelGP):
    """A Gaussian process whose targets need not be Gaussian around it.

    Args:
        likelihood: "gaussian"; "student_t", which outliers do not sway; or for counts "poisson" or "negative_binomial",
            where the process is the logarithm of the mean. `Variational` is the default for those three.
    """

    likelihood: LikelihoodName = "gaussian"

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_noise_settings(self, "noise_variance", "noise_prior")

    @property
    def default_method(self) -> str:  # type: ignore[override]
        return "variational" if likelihood_of(self) else "exact"

    @property
    def _runs_on_cuda(self) -> bool:  # type: ignore[override]
        return not likelihood_of(self)

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        scaling, likelihood = super()._scaling(x, y), likelihood_of(self)
        return Scaling(scaling.x, likelihood.units(y)) if likelihood and self.standardize else scaling

    def _given_noise(self, scaling: Scaling) -> float | None:
        return 1.0 if likelihood_of(self) else super()._given_noise(scaling)

    def _hyperpriors(self, scaling: Scaling, x: Tensor, y: Tensor) -> Hyperpriors:
        if not (likelihood := likelihood_of(self)):
            return super()._hyperpriors(scaling, x, y)
        spread = likelihood.units(y[:, None]).to_user(x.new_tensor([-1.0, 1.0]))
        level = self.mean if likelihood.counts and isinstance(self.mean, float) else 0.0
        priors = super()._hyperpriors(scaling, x, level + spread)
        if likelihood.counts and priors.mean.sd:  # counts are not scaled, and may be of any size
            priors = priors._replace(mean=priors.mean._replace(sd=10.0, default_sd=4.0))
        return priors._replace(noise=priors.noise._replace(sd=0.0))

    def module(self, x: Any, y: Any) -> Any:
        """An unfitted GPyTorch model on `x` and `y` as they are, with the hyperpriors registered."""
        if likelihood_of(self):
            raise InputError(f"there is no GPyTorch module for likelihood={self.likelihood!r}; use program")
        return super().module(x, y)

    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Tensor:
        if not (likelihood := likelihood_of(self)):
            return super()._program(scaling, x, y)
        mean, covariance, _ = self._prior_sites(scaling, x.double())
        root = torch.linalg.cholesky(covariance + LATENT_JITTER * covariance.diagonal().diag())
        white = pyro.sample("whitened", dist.Normal(mean.new_zeros(len(x)), 1.0).to_event(1))
        return likelihood.observe(mean + root @ white, y)


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(LikelihoodGP, kind="gaussian_process"):
    """Exact Gaussian process regression (Rasmussen and Williams, 2006, algorithm 2.1).

    Unlike there, the hyperparameters maximise the marginal likelihood times their hyperpriors.

    Args:
        subset: Keep only this many rows. None keeps all.
        placement: How those are chosen: at random, or one from each k-means cluster.
    """

    subset: Count | None = None
    placement: Literal["random", "clustered"] = "random"
