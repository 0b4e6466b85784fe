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
from dubio.inference.gp.hyperparameters.evidence import add_gradient
from dubio.inference.gp.hyperparameters.parameters import (
    PERIOD_STEP,
    HyperparameterSearch,
    flattened,
    likely_lengths,
)
from dubio.inference.gp.hyperparameters.periods import strongest_periods
from dubio.inference.gp.hyperparameters.residuals import MissedSignal
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.inference.gp.kernels.priors import FittedPrior, ModulePrior, module_process
from dubio.inference.gp.observations import TrainingRows
from dubio.inference.gp.posteriors.latent import ProcessBelief
from dubio.inference.lbfgs import minimise
from dubio.models.gp.module import add_weak_priors
from dubio.models.gp.process import BaseGP
from dubio.models.gp.translation import translated

_SCALES = ("variance", "offset", "constant", "alpha", "period_length", "noise")
_RANDOM_STARTS, _PERIODIC_COLUMNS = 8, 4


def _use_logarithms(module: Any) -> set[int]:
    """Softplus makes a large scale move in steps of 1. Swap it for exp; return the changed parameters' ids."""
    changed = set()
    for owner in module.modules():
        for name, raw in owner.named_parameters(recurse=False):
            constraint: Any = getattr(owner, "_constraints", {}).get(f"{name}_constraint")
            uses_softplus = isinstance(constraint, GreaterThan) and type(constraint._transform) is torch.nn.Softplus
            if raw.requires_grad and uses_softplus:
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


def _transforms_of(name: str, constraint: Any) -> tuple[Any, Any] | None:
    """From a positive quantity's raw parameter to its value, and back."""
    if constraint is not None and constraint.enforced and (constraint.lower_bound >= 0).all():
        return constraint.transform, constraint.inverse_transform
    return (torch.exp, torch.log) if name.startswith("covar_module.log_") else None


def _start_inside_priors(module: Any) -> None:
    for _, owner, prior, read, write in module.named_priors():
        value = read(owner)
        if write and value.requires_grad and not prior.support.check(value.detach()).all():
            write(owner, prior.mean.to(value).expand_as(value))


class ModuleSearch(HyperparameterSearch):
    def __init__(
        self, model: BaseGP, scaling: Scaling, rows: TrainingRows, device: torch.device, seed: int = 0
    ) -> None:
        """`seed` is that of the global generators at this moment."""
        super().__init__(model, scaling, rows, device)
        self._module, self._sampling, self.seed = model._exact_module(scaling, rows.x, rows.y).train(), False, seed
        _start_inside_priors(self._module)
        self._prepare(rows)
        self._module.train_inputs = self._module.train_targets = None
        self._log_scaled = _use_logarithms(self._module)
        self._named = [entry for entry in self._module.named_parameters_and_constraints() if entry[1].requires_grad]
        self._named = list({id(entry[1]): entry for entry in self._named}.values())
        self.free = [raw for _, raw, _ in self._named]
        self._priors = self._priors_on_cpu()
        self._initial = flattened(self.free)
        self._periodic = any(map(_is_period, self.names()))
        self.step_scales = np.array([PERIOD_STEP if _is_period(name) else 1.0 for name in self.names()])
        self.multimodal = self._periodic or sum(name.endswith("lengthscale") for name, _, _ in self._named) > 1

    def _prepare(self, rows: TrainingRows) -> None:
        """Check that the module suits the rows, and move it to the device."""
        module, x = self._module, rows.x[:2]
        try:
            with exact_gpytorch():
                shapes = module.covar_module(x).to_dense().shape, module.mean_module(x).shape
        except (RuntimeError, IndexError) as error:
            hint = "; they see standardised columns unless standardize=False" * self.model.standardize
            problem = f"the kernel or the mean does not fit x, which has {self.inputs} columns: {error}{hint}"
            raise InputError(problem) from error
        if shapes != ((len(x), len(x)), (len(x),)):
            advice = "each target gets its own fit"
            raise InputError(f"the kernel and the mean must give one output, with no batch shape; {advice}")
        self._translation = translated(module.to(self.device).covar_module, self.inputs)

    def _priors_on_cpu(self) -> list[Any]:
        """Some of GPyTorch's priors keep tensors that do not follow them to another device."""
        priors = self._module.named_priors()
        return [(name, owner, prior.to("cpu"), read, write) for name, owner, prior, read, write in priors]

    def names(self) -> list[str]:
        return [name.replace("raw_", "") for name, raw, _ in self._named for _ in range(raw.numel())]

    def initial(self) -> np.ndarray:
        return self._initial

    def starts(self, rows: TrainingRows, rng: np.random.Generator) -> list[np.ndarray]:
        """The kernel as it was given; with shorter lengthscales and less noise; and at random around it."""
        self.set_point(self._with_fitted_mean(rows))
        columns = rows.x.T[: _PERIODIC_COLUMNS * self._periodic]
        periods = [peak.period for column in columns for peak in strongest_periods(column.numpy(), rows.y.numpy())]

        def varied(length: float, noise: float, spread: float, period: float | None = None) -> np.ndarray:
            raws = []
            for name, raw, constraint in self._named:
                transforms = _transforms_of(name, constraint)
                if transforms is not None:
                    shift = length * name.endswith("lengthscale") + noise * ("noise" in name)
                    factor = np.exp(rng.normal(shift, spread * (not _is_period(name)), tuple(raw.shape)))
                    value = transforms[0](raw.detach()) * raw.new_tensor(factor)
                    moved = transforms[1](0 * value + period if period and _is_period(name) else value)
                    raw = moved.where(moved.isfinite(), raw)
                raws.append(raw)
            return flattened(raws)

        starts = [self._initial] + [varied(length, noise, 0) for length in (1, -1, -2.5) for noise in (0, -3)]
        starts += [varied(0, noise, 0, period) for period in periods for noise in (0, -3)]
        count = max(_RANDOM_STARTS * self.multimodal, 2 * (self.model.restarts or 0))
        return starts + [varied(-0.5, -1, 1.5) for _ in range(count)]

    def restarts_for(self, point: np.ndarray, missed: MissedSignal) -> list[list[np.ndarray]]:
        """Each lengthscale in turn is shortened: in the columns concerned if it has one for each, and else in all."""
        self.set_point(point)

        def shortened(chosen: Tensor, rung: dict[int, float]) -> np.ndarray:
            raws = []
            for name, raw, constraint in self._named:
                if (transforms := _transforms_of(name, constraint)) and (raw is chosen or "noise" in name):
                    value = transforms[0](raw.detach()) / 4
                    if raw is chosen and raw.numel() == self.inputs:
                        value = 4 * value
                        value.view(-1)[list(rung)] = value.new_tensor(list(rung.values()))
                    elif raw is chosen:
                        value.fill_(min(rung.values()))
                    moved = transforms[1](value)
                    raw = moved.where(moved.isfinite(), raw)
                raws.append(raw)
            return flattened(raws)

        scales = [raw for name, raw, _ in self._named if name.endswith("lengthscale") and not self.has_network]
        return [[shortened(raw, rung) for rung in likely_lengths(missed, self.rows.x)] for raw in scales]

    def _with_fitted_mean(self, rows: TrainingRows) -> np.ndarray:
        """Least squares for the mean, or starts would be judged by how well their kernels make up for it."""
        learned = isinstance(getattr(self.model, "mean", None), torch.nn.Module)
        if not learned or not any(name.startswith("mean_module") for name in self.names()):
            return self._initial
        x, y, _ = rows.to(self.device)

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            self.set_point(point)
            add_gradient(error := (y - self._module.mean_module(x)).square().mean())
            return error.item(), self.gradient()

        return minimise(loss, self._initial, iterations=30, tolerance=1e-4).point

    def warm_start(self, earlier: ProcessBelief) -> np.ndarray | None:
        prior = earlier.prior
        if not isinstance(prior, ModulePrior) or prior.model is not self.model or prior.inputs != self.inputs:
            return None
        parts = prior.values.items()
        stored = {f"{part}.{name}".lstrip("."): value for part, values in parts for name, value in values.items()}
        noise = torch.tensor([max(earlier.noise - self.floor, self.min_noise)]).log()
        raws = [(stored.get(name, noise), id(raw) in self._log_scaled) for name, raw, _ in self._named]
        point = flattened([softplus(raw).log() if log_scaled else raw for raw, log_scaled in raws])
        return point if len(point) == len(self._initial) else None  # a module's size may depend on its rows

    def _process(self) -> PriorProcess:
        return module_process(self._module, self._translation, learning=True)

    def current(self) -> tuple[PriorProcess, Tensor]:
        return self._process(), self._module.likelihood.noise.mean()

    def for_sampling(self) -> None:
        """Make the density one of the raw parameters, and proper in every scale."""
        self.set_point(self._initial)
        add_weak_priors(self._module, dict.fromkeys(_SCALES, 2.0))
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
                gradients = torch.autograd.grad(value.sum(), self.free, create_graph=True, allow_unused=True)
                total = total + sum(derivative.abs().log().sum() for derivative in gradients if derivative is not None)
        return total

    def _prior(self) -> FittedPrior:
        return ModulePrior(self.model, self.inputs, self._stored("covar_module", "mean_module"))

    def _stored(self, *parts: str) -> dict[str, dict[str, Tensor]]:
        """The state of these submodules, under the constraints that they came with."""

        def stored(value: Tensor) -> Tensor:
            return (inv_softplus(value.exp()) if id(value) in self._log_scaled else value).detach().cpu().clone()

        states = {name: self._module.get_submodule(name).state_dict(keep_vars=True) for name in parts}
        return {name: {key: stored(value) for key, value in state.items()} for name, state in states.items()}
