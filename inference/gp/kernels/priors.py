"""Fitted hyperparameters as they are stored: for dubio's kernels, and for models with a part from GPyTorch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.records import Record
from dubio.core.scaling import Scaling, Units
from dubio.inference.gp.kernels.prior_process import PriorProcess
from dubio.models.kernels import Kernel, Matern
from dubio.models.kernels.builder import ExpressionBuilder

_FORWARD_ROWS = 1024  # in one call, since a user's forward may fill in the covariance of all that it is given


class FittedPrior(Record, ABC):
    @abstractmethod
    def on(self, device: torch.device) -> PriorProcess: ...

    @abstractmethod
    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]: ...


def _layout(kernel: Kernel, scaling: Scaling) -> ExpressionBuilder:
    """The expression and the names do not depend on the data."""
    return kernel._built(scaling, Units.identity(len(scaling.x.scale)))


def _in_user_units(kernel: Kernel, scaling: Scaling, values: dict[str, Tensor]) -> dict[str, Tensor]:
    found = {}
    for parameter in _layout(kernel, scaling).hyperparameters:
        if parameter.offset is not None:
            value = (values[parameter.name] + torch.from_numpy(parameter.offset)).exp()
            found[parameter.name] = value if parameter.is_vector else value[0]
    return found


@dataclass(frozen=True, eq=False)
class KernelPrior(FittedPrior, kind="kernel_prior"):
    """One of dubio's kernels with its `values` by name, most of them logarithms; and a constant mean."""

    kernel: Kernel
    inputs: int
    values: dict[str, Tensor]
    constant: float

    def on(self, device: torch.device) -> PriorProcess:
        builder = _layout(self.kernel, Scaling.identity(self.inputs))
        values = torch.cat([self.values[parameter.name] for parameter in builder.hyperparameters]).to(device)
        return PriorProcess(lambda x: x.new_full(x.shape[:-1], self.constant), builder.expression(), values)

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


def module_process(module: Any, translation: Any, learning: bool = False) -> PriorProcess:
    def mean(x: Tensor) -> Tensor:
        """Users' means are often written for one matrix of rows, and would index a batch wrongly."""
        return module.mean_module(x.flatten(0, -2)).reshape(x.shape[:-1])

    def kernel(a: Tensor, b: Tensor | None = None) -> Tensor:
        return module.covar_module(a, diag=True) if b is None else module.covar_module(a, b).to_dense()

    return _process(mean, kernel, translation, learning)


def forward_translation(module: Any, x: Tensor) -> Any:
    """The expression of the kernel to which `forward` passes `x` untouched, if it does and there is one."""
    from dubio.models.gp.translation import translated

    lazy = module.forward(x).lazy_covariance_matrix
    untouched = getattr(lazy, "x1", None) is x and lazy.x2 is x and not lazy.params
    return translated(lazy.kernel, x.shape[1]) if untouched else None


def forward_process(module: Any, translation: Any, learning: bool = False) -> PriorProcess:
    """The prior of a module of which only `forward` is known. In training it must see all the rows in each call."""

    def mean(x: Tensor) -> Tensor:
        if not x.numel():
            return x.new_zeros(x.shape[:-1])
        blocks = x.flatten(0, -2).split(x.numel() if learning else _FORWARD_ROWS)
        with exact_gpytorch():
            return torch.cat([module.forward(block).mean for block in blocks]).reshape(x.shape[:-1])

    def between(a: Tensor, b: Tensor | None) -> Tensor:
        if b is None:
            return module.forward(a).lazy_covariance_matrix.diagonal()
        return module.forward(torch.cat([a, b])).lazy_covariance_matrix[: len(a), len(a) :].to_dense()

    def kernel(a: Tensor, b: Tensor | None = None) -> Tensor:
        return torch.cat([between(block, b) for block in a.split(_FORWARD_ROWS)])

    return _process(mean, kernel, translation, learning)


def _process(mean: Any, kernel: Any, translation: Any, learning: bool) -> PriorProcess:
    if translation is None:
        return PriorProcess(mean, None, torch.zeros(0), kernel)
    return PriorProcess(mean, translation.expression, translation.values(), learning=learning)


def _constrained_values(module: Any) -> dict[str, Tensor]:
    """Under GPyTorch's names, and in the units that the module works in."""
    return {
        name.replace("raw_", ""): (constraint.transform(raw) if constraint else raw).detach()
        for name, raw, constraint in module.named_parameters_and_constraints()
    }


@dataclass(frozen=True, eq=False)
class ModulePrior(FittedPrior, kind="module_prior"):
    """The model's own kernel or mean, with the fitted `values` of their parameters."""

    model: Any
    inputs: int
    values: dict[str, dict[str, Tensor]]

    def _unfitted(self) -> Any:
        with isolated():
            return self.model._exact_module(Scaling.identity(self.inputs), torch.zeros(1, self.inputs), torch.zeros(1))

    def _module(self) -> Any:
        module = self._unfitted()
        for name, values in self.values.items():
            part = module.get_submodule(name)
            owners, known = dict(part.named_modules()), part.state_dict()
            for key in values.keys() - known.keys():
                # A buffer made on first use, such as random frequencies; or else a prior that was added for sampling.
                if (path := key.rpartition("."))[0] in owners:
                    owners[path[0]].register_buffer(path[2], known.setdefault(key, values[key]).clone())
            part.load_state_dict({key: value for key, value in values.items() if key in known})
        return module.requires_grad_(False).eval()

    def on(self, device: torch.device) -> PriorProcess:
        from dubio.models.gp.translation import translated

        module = self._module().to(device)
        return module_process(module, translated(module.covar_module, self.inputs))

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """GPyTorch's parts report under its names, and in the units that they act in."""
        module, own = self._module(), "kernel" not in self.model._modules() and self.model.kernel is not None
        hidden = ("likelihood", "covar_module") if own else "likelihood"
        found = {name: value for name, value in _constrained_values(module).items() if not name.startswith(hidden)}
        if own:
            kernel = module.covar_module
            values = {name: getattr(kernel, key).detach() for name, key in kernel.names.items()}
            return _in_user_units(self.model._dubio_kernel(), scaling, values) | found
        if self.model.kernel is None:
            lengthscale, variance = found["covar_module.base_kernel.lengthscale"], found["covar_module.outputscale"]
            values = {"lengthscale": lengthscale[0].log(), "signal_variance": variance.log()[None]}
            return _in_user_units(Matern(), scaling, values) | found
        return found


@dataclass(frozen=True, eq=False)
class CustomModulePrior(ModulePrior, kind="custom_module_prior"):
    """A user's whole module. It may keep anything of its rows or of chance, so it is rebuilt from the same of both."""

    x: Tensor
    y: Tensor
    seed: int

    def _unfitted(self) -> Any:
        with isolated(self.seed):
            return self.model._exact_module(Scaling.identity(self.inputs), self.x, self.y)

    def on(self, device: torch.device) -> PriorProcess:
        module = self._module().to(device)
        return forward_process(module, forward_translation(module, self.x[:2].to(device)))

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return _constrained_values(self._module())
