"""The Gaussian process as GPyTorch modules."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import pyro
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor

from dubio.core.errors import InputError
from dubio.models.gp.hyperpriors import Hyperpriors
from dubio.models.kernels.builder import ExpressionBuilder, Hyperparameter

# Without priors, one row or constant targets would drive the signal variance, and so the intervals, to zero.
WEAK_SDS = {"outputscale": 2.0, "lengthscale": 4.0}
_SCALED_PARTS = (gpytorch.kernels.Kernel, gpytorch.likelihoods.noise_models.HomoskedasticNoise)


def _above(bound: Tensor | float) -> GreaterThan:
    """A constraint whose raw parameter is a logarithm. The bound is set afterwards, or it would round to float32."""
    constraint = GreaterThan(0.0, transform=torch.exp, inv_transform=torch.log).double()
    constraint.lower_bound.fill_(bound)
    return constraint


def _logarithm(name: str, owner: Any) -> Tensor:
    return getattr(owner, name).log()


def _set_logarithm(name: str, owner: Any, value: Tensor) -> None:
    setattr(owner, name, value.exp())


def _log_normal(owner: Any, name: str, centre: Tensor, sd: float) -> None:
    """Put a normal prior on a parameter's logarithm."""
    prior = gpytorch.priors.NormalPrior(centre, torch.full_like(centre, sd))
    owner.register_prior(f"log_{name}_prior", prior, partial(_logarithm, name), partial(_set_logarithm, name))


def _start_log_normal(owner: Any, name: str, parameter: Hyperparameter) -> None:
    centre = torch.from_numpy(parameter.centre)
    centre = centre if name == "lengthscale" else centre[0]
    if math.isfinite(parameter.sd):
        _log_normal(owner, name, centre, parameter.sd)
    _set_logarithm(name, owner, centre)


def add_weak_priors(module: Any, sds: dict[str, float]) -> None:
    """A log-normal prior around its present value, for each named scale that is learned and has no prior."""
    for part in list(module.modules()):
        for name, sd in sds.items() if isinstance(part, _SCALED_PARTS) else ():
            raw = part._parameters.get(f"raw_{name}")
            if raw is not None and raw.requires_grad and not any(name in prior for prior in part._priors):
                _log_normal(part, name, _logarithm(name, part).detach(), sd)


def _parameter(name: str, owner: Any) -> Tensor:
    return getattr(owner, name)


def _set_parameter(name: str, owner: Any, value: Tensor) -> None:
    owner.initialize(**{name: value})


class ExpressionKernel(gpytorch.kernels.Kernel):
    """One of dubio's kernels. Its parameters are the logarithms of its hyperparameters."""

    def __init__(self, builder: ExpressionBuilder) -> None:
        super().__init__()
        self.expression = builder.expression()
        self.names = {own.name: "log_" + own.name.replace(".", "_") for own in builder.hyperparameters}
        for parameter, name in zip(builder.hyperparameters, self.names.values(), strict=True):
            centre = torch.tensor(parameter.centre)
            self.register_parameter(name, torch.nn.Parameter(centre.clone(), requires_grad=parameter.sd > 0))
            if 0 < parameter.sd < math.inf:
                prior = gpytorch.priors.NormalPrior(centre, torch.full_like(centre, parameter.sd))
                self.register_prior(f"{name}_prior", prior, partial(_parameter, name), partial(_set_parameter, name))

    def values(self) -> Tensor:
        return torch.cat([getattr(self, name) for name in self.names.values()])

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **_: Any) -> Tensor:
        if diag:
            return self.expression.covariance(self.values(), x1[..., None, :], x2[..., None, :])[..., 0, 0]
        return self.expression.covariance(self.values(), x1, x2)


def _kernel(given: Any, builder: ExpressionBuilder) -> Any:
    if given is None:
        lengthscale, variance = builder.hyperparameters
        columns = len(lengthscale.centre)
        matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=columns, lengthscale_constraint=_above(0.0))
        kernel = gpytorch.kernels.ScaleKernel(matern, outputscale_constraint=_above(0.0)).double()
        _start_log_normal(matern, "lengthscale", lengthscale)
        _start_log_normal(kernel, "outputscale", variance)
        return kernel
    if not isinstance(given, torch.nn.Module):
        return ExpressionKernel(builder)
    add_weak_priors(kernel := copy.deepcopy(given), WEAK_SDS)
    return kernel


def _constant_mean(parameter: Hyperparameter) -> Any:
    centre = torch.tensor(parameter.centre[0])
    prior = gpytorch.priors.NormalPrior(centre, centre * 0 + parameter.sd) if parameter.sd else None
    mean = gpytorch.means.ConstantMean(prior)
    mean.double().constant = centre
    return mean.requires_grad_(parameter.sd > 0)


class ExactModule(gpytorch.models.ExactGP):
    """A model's `kernel` and `mean`, which may be GPyTorch's or dubio's, as one module."""

    def __init__(self, kernel: Any, mean: Any, priors: Hyperpriors, x: Tensor, y: Tensor, row_noise: Any) -> None:
        given = priors.given_noise
        if row_noise is None:
            floor = priors.noise_floor if given is None else 0.0
            likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=_above(floor)).double()
        else:
            likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.ones_like(row_noise))
            likelihood.noise_covar.noise = row_noise  # its constructor would round small variances up
        super().__init__(x.clone(), y.clone(), likelihood)
        if given is None:
            _start_log_normal(likelihood.noise_covar, "noise", priors.noise)
        elif row_noise is None:
            likelihood.noise = y.new_tensor(given)
            likelihood.requires_grad_(False)
        self.covar_module = _kernel(kernel, priors.kernel)
        self.mean_module = copy.deepcopy(mean) if isinstance(mean, torch.nn.Module) else _constant_mean(priors.mean)

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def sample_prior(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A Pyro site for each hyperparameter that has a prior; then the mean, covariance and noise at the rows."""
    for name, owner, prior, value, setter in list(module.named_priors()):
        if setter is None:
            raise InputError(f"the program cannot sample {name}, which was registered without a setting closure")
        shape = value(owner).shape
        _assign(owner, setter, pyro.sample(name.removesuffix("_prior"), prior.expand(shape).to_event(len(shape))))
    normal = module.forward(module.train_inputs[0])
    return normal.mean, normal.covariance_matrix, module.likelihood.noise


class VariationalModule(gpytorch.models.ApproximateGP):
    """A classifier's logits: one latent function for two classes, and one for each of more."""

    def __init__(self, exact: ExactModule, points: Tensor, classes: int) -> None:
        variational, batch = gpytorch.variational, torch.Size([classes] if classes > 2 else [])
        distribution = variational.CholeskyVariationalDistribution(len(points), batch_shape=batch)
        strategy = variational.VariationalStrategy(self, points, distribution)
        super().__init__(variational.IndependentMultitaskVariationalStrategy(strategy, classes) if batch else strategy)
        self.mean_module, self.covar_module = exact.mean_module, exact.covar_module

    forward = ExactModule.forward


def sparse_module(exact: ExactModule, points: Tensor, classes: int) -> Any:
    if classes:
        return VariationalModule(exact, points, classes).double()
    exact.covar_module = gpytorch.kernels.InducingPointKernel(exact.covar_module, points, exact.likelihood)
    return exact


def _assign(owner: Any, setter: Callable[[Any, Tensor], None], value: Tensor) -> None:
    """Set a hyperparameter so that gradients flow to `value`. GPyTorch's setters copy into `.data`, which cuts them."""

    def initialize(**raw: Tensor) -> None:
        for name, tensor in raw.items():
            shape = getattr(owner, name).shape
            owner._parameters.pop(name, None)
            setattr(owner, name, tensor.expand(shape))

    owner.initialize = initialize
    setter(owner, value)
