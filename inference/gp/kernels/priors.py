"""Fitted hyperparameters as they are stored: for dubio's kernels, and for models with a part from GPyTorch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubio.core.isolation import isolated
from dubio.core.records import Record
from dubio.core.scaling import Scaling, Units
from dubio.inference.gp.kernels.moments import Moments
from dubio.models.gp.builder import Builder
from dubio.models.gp.expression import Form
from dubio.models.gp.process import Process
from dubio.models.kernels import Kernel, Matern


class Prior(Record, ABC):
    @abstractmethod
    def on(self, device: torch.device) -> Moments: ...

    @abstractmethod
    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]: ...


def _layout(kernel: Kernel, scaling: Scaling) -> Builder:
    """The expression and the names do not depend on the data."""
    return kernel._laid_out(scaling, Units.identity(len(scaling.x.scale)), 0.0)


def _in_user_units(kernel: Kernel, scaling: Scaling, values: dict[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    for hyper in _layout(kernel, scaling).hypers:
        if hyper.offset is not None:
            by_column = hyper.name.endswith(("lengthscale", "period"))
            found[hyper.name] = (
                (values[hyper.name] + torch.from_numpy(hyper.offset)).exp().squeeze(() if by_column else 0)
            )
    return found


@dataclass(frozen=True, eq=False)
class KernelPrior(Prior, kind="kernel_prior"):
    """One of dubio's kernels with its `values` by name, most of them logarithms; and a constant mean."""

    kernel: Kernel
    inputs: int
    values: dict[str, Tensor]
    constant: float

    def on(self, device: torch.device) -> Moments:
        builder = _layout(self.kernel, Scaling.identity(self.inputs))
        values = torch.cat([self.values[hyper.name] for hyper in builder.hypers]).to(device)
        return Moments(lambda x: x.new_full(x.shape[:-1], self.constant), Form(tuple(builder.nodes)), values)

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _in_user_units(self.kernel, scaling, self.values) | {"mean": scaling.y.to_user(self.constant)[0]}  # type: ignore[arg-type]


class _StoredMatern(Record, kind="matern_prior"):
    """Files hold the default kernel in this form too."""

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> KernelPrior:
        lengthscale = state["lengthscale"]
        variance = lengthscale.new_tensor([state["signal_variance"]])
        values = {"lengthscale": lengthscale.log(), "signal_variance": variance.log()}
        return KernelPrior(Matern(), len(lengthscale), values, state["constant"])


def module_moments(module: Any, translation: Any, learning: bool = False) -> Moments:
    def mean(x: Tensor) -> Tensor:
        """Users' means are often written for one matrix of rows, and would index a batch wrongly."""
        return module.mean_module(x.flatten(0, -2)).reshape(x.shape[:-1])

    if translation is None:
        return Moments(mean, None, torch.zeros(0), module.covar_module)
    return Moments(mean, translation.form, translation.values(), learning=learning)


@dataclass(frozen=True, eq=False)
class ModulePrior(Prior, kind="module_prior"):
    """The model's own kernel or mean, with the fitted `values` of their parameters."""

    model: Process
    inputs: int
    values: dict[str, dict[str, Tensor]]

    def _module(self) -> Any:
        from dubio.models.gp.module import ExactModule

        with isolated():
            module = ExactModule(self.model, Scaling.identity(self.inputs), torch.zeros(1, self.inputs), torch.zeros(1))
        for name, values in self.values.items():
            part = module.get_submodule(name)
            owners, known = dict(part.named_modules()), part.state_dict()
            for key in values.keys() - known.keys():
                # A buffer made on first use, such as random frequencies; or else a prior that was added for sampling.
                if (path := key.rpartition("."))[0] in owners:
                    owners[path[0]].register_buffer(path[2], known.setdefault(key, values[key]).clone())
            part.load_state_dict({key: value for key, value in values.items() if key in known})
        return module.requires_grad_(False).eval()

    def on(self, device: torch.device) -> Moments:
        from dubio.models.gp.translation import translated

        module = self._module().to(device)
        return module_moments(module, translated(module.covar_module, self.inputs))

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """GPyTorch's parts report under its names, and in the units that they act in."""
        module, own = self._module(), "kernel" not in self.model._modules() and self.model.kernel is not None
        found = {
            name.replace("raw_", ""): (constraint.transform(raw) if constraint else raw).detach()
            for name, raw, constraint in module.named_parameters_and_constraints()
            if not name.startswith(("likelihood", "covar_module") if own else "likelihood")
        }
        if own:
            values = {
                name: getattr(module.covar_module, key).detach() for name, key in module.covar_module.names.items()
            }
            return _in_user_units(self.model._own_kernel(), scaling, values) | found
        if self.model.kernel is None:
            lengthscale, variance = found["covar_module.base_kernel.lengthscale"], found["covar_module.outputscale"]
            values = {"lengthscale": lengthscale[0].log(), "signal_variance": variance.log()[None]}
            return _in_user_units(Matern(), scaling, values) | found
        return found
