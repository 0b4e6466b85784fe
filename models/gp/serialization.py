"""GPyTorch's stock kernels and means as plain data, so that a saved file can hold them without holding code."""

from typing import Any

import gpytorch
import torch

from dubio.core.isolation import isolated

ModuleSpec = dict[str, Any]

_SHAPING = ("ard_num_dims", "active_dims")
# The classes that a file may name, each with the attributes that its constructor takes back.
_STOCK: dict[type, tuple[str, ...]] = {
    gpytorch.kernels.RBFKernel: _SHAPING,
    gpytorch.kernels.MaternKernel: ("nu", *_SHAPING),
    gpytorch.kernels.PeriodicKernel: _SHAPING,
    gpytorch.kernels.RQKernel: _SHAPING,
    gpytorch.kernels.CosineKernel: _SHAPING,
    gpytorch.kernels.LinearKernel: _SHAPING,
    gpytorch.kernels.PolynomialKernel: ("power", "active_dims"),
    gpytorch.kernels.ConstantKernel: ("active_dims",),
    gpytorch.kernels.ScaleKernel: ("base_kernel",),
    gpytorch.kernels.AdditiveKernel: (),
    gpytorch.kernels.ProductKernel: (),
    gpytorch.means.ZeroMean: (),
    gpytorch.means.ConstantMean: (),
    gpytorch.means.LinearMean: (),
    gpytorch.constraints.Positive: (),
    gpytorch.constraints.GreaterThan: ("lower_bound",),
    gpytorch.constraints.LessThan: ("upper_bound",),
    gpytorch.constraints.Interval: ("lower_bound", "upper_bound"),
    gpytorch.priors.NormalPrior: ("loc", "scale"),
    gpytorch.priors.LogNormalPrior: ("loc", "scale"),
    gpytorch.priors.GammaPrior: ("concentration", "rate"),
}
_BY_NAME = {cls.__name__: cls for cls in _STOCK}


def to_spec(module: Any) -> ModuleSpec | None:
    """None if the module has any part that is not stock, or that rebuilding would not bring back."""
    try:
        frozen = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]
        found = {"structure": _structure(module), "values": dict(module.state_dict()), "frozen": frozen}
        copy = from_spec(found)
    except (KeyError, TypeError, RuntimeError):
        return None
    return found if _behaviour(copy) == _behaviour(module) else None


def from_spec(found: ModuleSpec) -> Any:
    with isolated():
        module = _built(found["structure"]).double()
    module.load_state_dict(found["values"])
    for name in found["frozen"]:
        module.get_parameter(name).requires_grad_(False)
    return module


def _structure(module: Any) -> ModuleSpec:
    keywords = {name: value for name in _STOCK[type(module)] if (value := getattr(module, name)) is not None}
    keywords |= {name: prior for name, (prior, _, _) in getattr(module, "_priors", {}).items()}
    keywords |= {name.removeprefix("raw_"): bound for name, bound in getattr(module, "_constraints", {}).items()}
    if isinstance(module, gpytorch.means.LinearMean):
        keywords = {"input_size": len(module.weights), "bias": module.bias is not None}
    if "mean_prior" in keywords:
        keywords["constant_prior"] = keywords.pop("mean_prior")
    if "active_dims" in keywords:
        keywords["active_dims"] = keywords["active_dims"].tolist()
    return {
        "class": type(module).__name__,
        "terms": [_structure(term) for term in getattr(module, "kernels", ())],
        "keywords": {k: _structure(v) if isinstance(v, torch.nn.Module) else v for k, v in keywords.items()},
    }


def _built(structure: ModuleSpec) -> Any:
    keywords = {k: _built(v) if isinstance(v, dict) else v for k, v in structure["keywords"].items()}
    return _BY_NAME[structure["class"]](*map(_built, structure["terms"]), **keywords)


def _behaviour(module: Any) -> list[Any]:
    """What a state dictionary does not record."""
    parts = module.named_modules()
    return [(name, type(part), _transform_name(part), list(getattr(part, "_priors", ()))) for name, part in parts]


def _transform_name(part: Any) -> str:
    transform = getattr(part, "_transform", None)
    return getattr(transform, "__name__", repr(transform))
