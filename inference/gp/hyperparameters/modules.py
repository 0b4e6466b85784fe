"""The search for a model with a kernel or a mean from GPyTorch. The point holds their raw parameters."""

import copy
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor
from torch.nn.functional import softplus

from dubio.core.errors import InputError
from dubio.core.isolation import exact_gpytorch
from dubio.core.scaling import Scaling
from dubio.inference.gp.hyperparameters.evidence import Rows, add_gradient
from dubio.inference.gp.hyperparameters.parameters import PERIOD_STEP, Search, strongest_periods
from dubio.inference.gp.kernels.moments import Moments
from dubio.inference.gp.kernels.priors import ModulePrior, Prior, module_moments
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.lbfgs import minimise
from dubio.models.gp.module import ExactModule, add_weak_priors
from dubio.models.gp.process import Process
from dubio.models.gp.translation import translated

_SCALES = ("variance", "offset", "constant", "alpha", "period_length")
_RANDOM_STARTS, _PERIODIC_COLUMNS = 8, 4


def _use_logarithms(module: Any) -> set[int]:
    """Softplus makes a large scale move in steps of 1. Swap it for exp; return the changed parameters' ids."""
    changed = set()
    for owner in module.modules():
        for name, raw in owner.named_parameters(recurse=False):
            constraint = getattr(owner, "_constraints", {}).get(f"{name}_constraint")
            if (
                raw.requires_grad
                and isinstance(constraint, GreaterThan)
                and type(constraint._transform) is torch.nn.Softplus
            ):
                if id(raw) not in changed:
                    raw.data = softplus(raw.data).log()
                changed.add(id(raw))
                constraint = copy.copy(constraint)
                vars(constraint).update(_transform=torch.exp, _inv_transform=torch.log, _initial_value=None)
                constraint._modules = {}
                owner.register_constraint(name, constraint)
    return changed


def _is_period(name: str) -> bool:
    return name.endswith(("period", "period_length"))


def _ways_of(name: str, constraint: Any) -> tuple[Any, Any] | None:
    """From a positive quantity's raw parameter to its value, and back."""
    if constraint is not None and constraint.enforced and (constraint.lower_bound >= 0).all():
        return constraint.transform, constraint.inverse_transform
    return (torch.exp, torch.log) if name.startswith("covar_module.log_") else None


def _start_inside_priors(module: Any) -> None:
    for _, owner, prior, read, write in module.named_priors():
        value = read(owner)
        if write and value.requires_grad and not prior.support.check(value.detach()).all():
            write(owner, prior.mean.to(value).expand_as(value))


class ModuleSearch(Search):
    def __init__(self, model: Process, scaling: Scaling, rows: Rows, device: torch.device) -> None:
        super().__init__(model, scaling, rows, device)
        self._module, self._sampling = ExactModule(model, scaling, rows.x, rows.y).train(), False
        try:
            with exact_gpytorch():
                shapes = (
                    self._module.covar_module(rows.x[:2]).to_dense().shape,
                    self._module.mean_module(rows.x[:2]).shape,
                )
        except (RuntimeError, IndexError) as error:
            hint = "; they see standardised columns unless standardize=False" * model.standardize
            problem = f"the kernel or the mean does not fit x, which has {self.inputs} columns: {error}{hint}"
            raise InputError(problem) from error
        if shapes != ((len(rows.x[:2]),) * 2, (len(rows.x[:2]),)):
            raise InputError(
                "the kernel and the mean must give one output, with no batch shape; each target gets its own fit"
            )
        self._module.train_inputs = self._module.train_targets = None
        _start_inside_priors(self._module)
        self._translation = translated(self._module.to(device).covar_module, self.inputs)
        self._relogged = _use_logarithms(self._module)
        self._named = [entry for entry in self._module.named_parameters_and_constraints() if entry[1].requires_grad]
        self._named = list({id(entry[1]): entry for entry in self._named}.values())
        self.free = [raw for _, raw, _ in self._named]
        self._priors = self._priors_on_cpu()
        self._initial = self._point(self.free)
        self._periodic = any(map(_is_period, self.names()))
        self.strides = np.array([PERIOD_STEP if _is_period(name) else 1.0 for name in self.names()])
        self.has_many_modes = self._periodic or sum(name.endswith("lengthscale") for name, _, _ in self._named) > 1

    def _priors_on_cpu(self) -> list[Any]:
        """Some of GPyTorch's priors keep tensors that do not follow them to another device."""
        priors = self._module.named_priors()
        return [(name, owner, prior.to("cpu"), read, write) for name, owner, prior, read, write in priors]

    def _point(self, tensors: list[Tensor]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(tensor.detach().cpu().reshape(-1).numpy() for tensor in tensors)])

    def names(self) -> list[str]:
        return [name.replace("raw_", "") for name, raw, _ in self._named for _ in range(raw.numel())]

    def described(self) -> np.ndarray:
        return self._initial

    def starts(self, rows: Rows, rng: np.random.Generator) -> list[np.ndarray]:
        """The kernel as it was given; with shorter lengthscales and less noise; and at random around it."""
        self.move(self._with_fitted_mean(rows))
        columns = rows.x.T[: _PERIODIC_COLUMNS * self._periodic]
        periods = [period for column in columns for period in strongest_periods(column, rows.y)]

        def varied(length: float, noise: float, spread: float, period: float | None = None) -> np.ndarray:
            raws = []
            for name, raw, constraint in self._named:
                ways = _ways_of(name, constraint)
                if ways is not None:
                    shift = length * name.endswith("lengthscale") + noise * ("noise" in name)
                    factor = np.exp(rng.normal(shift, spread * (not _is_period(name)), tuple(raw.shape)))
                    value = ways[0](raw.detach()) * raw.new_tensor(factor)
                    moved = ways[1](0 * value + period if period and _is_period(name) else value)
                    raw = moved.where(moved.isfinite(), raw)
                raws.append(raw)
            return self._point(raws)

        starts = [self._initial] + [varied(length, noise, 0) for length in (1, -1, -2.5) for noise in (0, -3)]
        starts += [varied(0, noise, 0, period) for period in periods for noise in (0, -3)]
        count = max(_RANDOM_STARTS * self.has_many_modes, 2 * (self.model.restarts or 0))
        return starts + [varied(-0.5, -1, 1.5) for _ in range(count)]

    def _with_fitted_mean(self, rows: Rows) -> np.ndarray:
        """Least squares for the mean, or starts would be judged by how well their kernels make up for it."""
        if "mean" not in self.model._modules() or not any(name.startswith("mean_module") for name in self.names()):
            return self._initial
        x, y, _ = rows.to(self.device)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            self.move(point)
            add_gradient(error := (y - self._module.mean_module(x)).square().mean())
            return error.item(), self.gradient()

        return minimise(loss, self._initial, iterations=30, tolerance=1e-4).point

    def resumed(self, earlier: ProcessBelief) -> np.ndarray | None:
        if (
            not isinstance(prior := earlier.prior, ModulePrior)
            or prior.model is not self.model
            or prior.inputs != self.inputs
        ):
            return None
        stored = {f"{part}.{name}": value for part, values in prior.values.items() for name, value in values.items()}
        noise = torch.tensor([max(earlier.noise - self.floor, self.least)]).log()
        raws = [(stored.get(name, noise), id(raw) in self._relogged) for name, raw, _ in self._named]
        return self._point([softplus(raw).log() if relogged else raw for raw, relogged in raws])

    def current(self) -> tuple[Moments, Tensor]:
        return module_moments(self._module, self._translation, learning=True), self._module.likelihood.noise[0]

    def for_sampling(self) -> None:
        """Make the density one of the raw parameters, and proper in every scale."""
        self.move(self._initial)
        add_weak_priors(self._module.covar_module, dict.fromkeys(_SCALES, 2.0))
        self._priors, self._sampling = self._priors_on_cpu(), True

    def log_hyperprior(self) -> Tensor:
        total: Any = torch.zeros((), dtype=torch.float64, device=self.device)
        for _, owner, prior, read, _ in self._priors if self.model.hyperpriors else ():
            value = read(owner)
            try:
                total = total + prior.log_prob(value.cpu()).sum().to(self.device)
            except ValueError:
                return total - torch.inf
            if self._sampling and value.requires_grad:
                slopes = torch.autograd.grad(value.sum(), self.free, create_graph=True, allow_unused=True)
                total = total + sum(slope.abs().log().sum() for slope in slopes if slope is not None)
        return total

    def _prior(self) -> Prior:
        def stored(value: Tensor) -> Tensor:
            return (inv_softplus(value.exp()) if id(value) in self._relogged else value).detach().cpu().clone()

        states = {
            name: self._module.get_submodule(name).state_dict(keep_vars=True)
            for name in ("covar_module", "mean_module")
        }
        values = {name: {key: stored(value) for key, value in state.items()} for name, state in states.items()}
        return ModulePrior(self.model, self.inputs, values)
