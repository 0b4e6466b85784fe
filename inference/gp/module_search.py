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
from dubio.inference.gp.evidence import Rows
from dubio.inference.gp.latent import ProcessBelief
from dubio.inference.gp.moments import Moments
from dubio.inference.gp.priors import ModulePrior, Prior, module_moments
from dubio.inference.gp.search import Search, strongest_periods
from dubio.models.gp.module import ExactModule, add_weak_priors
from dubio.models.gp.process import Process
from dubio.models.gp.translation import translated

_SCALES = ("variance", "offset", "constant", "alpha", "period_length")
_RANDOM_STARTS = 8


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
            raise InputError(
                f"the kernel or the mean does not fit x, which has {self.inputs} columns: {error}"
            ) from error
        if shapes != ((len(rows.x[:2]),) * 2, (len(rows.x[:2]),)):
            raise InputError(
                "the kernel and the mean must give one output, with no batch shape; each target gets its own fit"
            )
        self._module.train_inputs = self._module.train_targets = None
        self._translation = translated(self._module.to(device).covar_module, self.inputs)
        self._relogged = _use_logarithms(self._module)
        self._named = [entry for entry in self._module.named_parameters_and_constraints() if entry[1].requires_grad]
        self._named = list({id(entry[1]): entry for entry in self._named}.values())
        self.free = [raw for _, raw, _ in self._named]
        self._priors = list(self._module.named_priors())
        self._initial = self._point(self.free)
        self.has_many_modes = sum("lengthscale" in name for name, _, _ in self._named) > 1

    def _point(self, tensors: list[Tensor]) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(tensor.detach().cpu().reshape(-1).numpy() for tensor in tensors)])

    def names(self) -> list[str]:
        return [name.replace("raw_", "") for name, raw, _ in self._named for _ in range(raw.numel())]

    def described(self) -> np.ndarray:
        return self._initial

    def starts(self, rows: Rows, rng: np.random.Generator) -> list[np.ndarray]:
        """The kernel as it was given; with shorter lengthscales and less noise; and at random around it."""
        self.move(self._initial)
        periods = np.zeros(0)
        if self.inputs == 1 and any("period" in name for name in self.names()):
            periods = strongest_periods(rows.x[:, 0], rows.y)

        def varied(length: float, noise: float, spread: float, period: float | None = None) -> np.ndarray:
            raws = []
            for name, raw, constraint in self._named:
                if constraint is not None and constraint.enforced and (constraint.lower_bound >= 0).all():
                    shift = length * ("lengthscale" in name) + noise * ("noise" in name)
                    factor = np.exp(rng.normal(shift, spread * ("period" not in name), tuple(raw.shape)))
                    value = constraint.transform(raw.detach()) * raw.new_tensor(factor)
                    moved = constraint.inverse_transform(0 * value + period if period and "period" in name else value)
                    raw = moved.where(moved.isfinite(), raw)
                raws.append(raw)
            return self._point(raws)

        starts = [self._initial] + [varied(length, noise, 0) for length in (1, -1, -2.5) for noise in (0, -3)]
        starts += [varied(0, noise, 0, period) for period in periods for noise in (0, -3)]
        count = max(_RANDOM_STARTS * self.has_many_modes, 2 * (self.model.restarts or 0))
        return starts + [varied(-0.5, -1, 1.5) for _ in range(count)]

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
        self._priors, self._sampling = list(self._module.named_priors()), True

    def log_hyperprior(self) -> Tensor:
        total: Any = torch.zeros((), dtype=torch.float64, device=self.device)
        for _, owner, prior, read, _ in self._priors if self.model.hyperpriors else ():
            value = read(owner)
            try:
                total = total + prior.log_prob(value).sum()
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
