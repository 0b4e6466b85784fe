"""The Gaussian process as a GPyTorch module."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import pyro
import pyro.distributions as dist
import torch
from gpytorch.constraints import GreaterThan
from torch import Tensor

from dubio.models.gaussian_process import LEAST_NOISE, Hyperpriors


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


def _start_log_normal(owner: Any, name: str, centre: Tensor, sd: float) -> None:
    _log_normal(owner, name, centre, sd)
    _set_logarithm(name, owner, centre)


def _weak_priors(kernel: Any) -> None:
    """Without them, one row or constant targets would drive the signal variance, and so the intervals, to zero."""
    for part in list(kernel.modules()):
        for name, sd in (("outputscale", 2.0), ("lengthscale", 4.0)):
            raw = part._parameters.get(f"raw_{name}")
            if raw is not None and raw.requires_grad and not any(name in prior for prior in part._priors):
                _log_normal(part, name, getattr(part, name).detach(), sd)


class ExactModule(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Any, mean: Any, noise_variance: float | None) -> None:
        priors = Hyperpriors.for_data(x, y)
        floor = LEAST_NOISE * priors.signal_variance[0].exp() if noise_variance is None else 0.0
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=_above(floor)).double()
        super().__init__(x.clone(), y.clone(), likelihood)
        if noise_variance is None:
            _start_log_normal(likelihood.noise_covar, "noise", *priors.noise_variance)
        else:
            likelihood.noise = y.new_tensor(noise_variance)
            likelihood.requires_grad_(False)
        if kernel is None:
            matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[1], lengthscale_constraint=_above(0.0))
            self.covar_module = gpytorch.kernels.ScaleKernel(matern, outputscale_constraint=_above(0.0)).double()
            _start_log_normal(matern, "lengthscale", *priors.lengthscale)
            _start_log_normal(self.covar_module, "outputscale", *priors.signal_variance)
        else:
            self.covar_module = copy.deepcopy(kernel)
            _weak_priors(self.covar_module)
        if mean is None:
            centre, sd = priors.mean
            self.mean_module = gpytorch.means.ConstantMean(
                gpytorch.priors.NormalPrior(centre, centre * 0 + sd)
            ).double()
            self.mean_module.constant = centre
        else:
            self.mean_module = copy.deepcopy(mean)

    def forward(self, x: Tensor) -> Any:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def log_hyperprior(self) -> Tensor:
        terms = (prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in self.named_priors())
        return sum(terms, torch.zeros((), dtype=torch.float64))

    def program(self, y: Tensor | None) -> Tensor:
        """The module as a Pyro program: a site for each hyperparameter that has a prior, then "y"."""
        for name, owner, prior, value, setter in list(self.named_priors()):
            shape = value(owner).shape
            drawn = pyro.sample(name.removesuffix("_prior"), prior.expand(shape).to_event(len(shape)))
            _assign(owner, setter, drawn)
        x = self.train_inputs[0]
        covariance = self.covar_module(x).to_dense() + self.likelihood.noise * torch.eye(len(x), dtype=x.dtype)
        return pyro.sample("y", dist.MultivariateNormal(self.mean_module(x), covariance), obs=y)


def _assign(owner: Any, setter: Callable[[Any, Tensor], None], value: Tensor) -> None:
    """Set a hyperparameter so that gradients flow to `value`. GPyTorch's setters copy into `.data`, which cuts them."""

    def initialize(**raw: Tensor) -> None:
        for name, tensor in raw.items():
            shape = getattr(owner, name).shape
            owner._parameters.pop(name, None)
            setattr(owner, name, tensor.expand(shape))

    owner.initialize = initialize
    setter(owner, value)
