"""Any of BoTorch's acquisition classes as an `Acquisition`, with its arguments filled in by their names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from inspect import Parameter, signature, unwrap
from typing import Any

import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import Acquisition, AcquisitionContext, ExpectedImprovement
from dubio.core.errors import InputError, nearest
from dubio.core.settings import not_one_of

_CANDIDATES, _OPTIMA = 512, 32
_FANTASY_CANDIDATES = 32  # at which the knowledge gradient looks for each fantasy's maximum


def _sampled_optima(context: Any) -> tuple[Tensor, Tensor]:
    """Where each of some function draws is highest among the candidates, `[S, D]`, and its value there, `[S, 1]`."""
    candidates = torch.cat([context.incumbents, context._candidates(_CANDIDATES)])
    values, positions = context.draw(_OPTIMA)(candidates).max(1)
    return candidates[positions], values[:, None]


_SUPPLIED: dict[str, Callable[[Any], Any]] = {
    "model": lambda context: context.model,
    "best_f": lambda context: context.best_predicted.maximum(context.best_observed),
    "X_baseline": lambda context: context.incumbents,
    "X_pending": lambda context: context.pending,
    "candidate_set": lambda context: context._candidates(_CANDIDATES),
    "mc_points": lambda context: context._candidates(_CANDIDATES // 8),
    "optimal_inputs": lambda context: _sampled_optima(context)[0],
    "optimal_outputs": lambda context: _sampled_optima(context)[1],
    "maximize": lambda context: True,
}


@dataclass(frozen=True)
class FromBoTorch(Acquisition, kind="botorch"):
    """A class of BoTorch's acquisitions, or your own subclass: `FromBoTorch(qUpperConfidenceBound, {"beta": 2.0})`.

    Its arguments `model`, `best_f`, `X_baseline`, `X_pending`, `sampler`, `candidate_set`, `mc_points`,
    `optimal_inputs` and `optimal_outputs` come from the `AcquisitionContext`, where the outcome is standardised and
    maximised. `qKnowledgeGradient` seeks each fantasy's maximum among a few candidates, and not by one-shot ascent.

    Args:
        function: The class, or for one of BoTorch's own its name, such as "botorch.acquisition:qSimpleRegret".
        options: Its other arguments.
    """

    function: Callable[..., Any] | str
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        from botorch import acquisition

        super().__post_init__()
        cls = _botorch_class(self.function) if isinstance(self.function, str) else unwrap(self.function)
        if not isinstance(cls, type) or not issubclass(cls, acquisition.AcquisitionFunction):
            raise InputError(
                f"{self.function!r} is neither an agents.Acquisition nor a class of BoTorch's acquisitions"
            )
        # The short name outlasts BoTorch's changes to its files.
        module = acquisition.__name__ if getattr(acquisition, cls.__name__, None) is cls else cls.__module__
        vars(self).update(_class=cls, function=f"{module}:{cls.__qualname__}", log_scale=getattr(cls, "_log", False))
        vars(self).update(uses_pending="X_pending" in self._parameters())
        if problem := self._problem():
            raise InputError(f"{cls.__name__} {problem}")

    def _parameters(self) -> dict[str, Parameter]:
        return dict(signature(self._class).parameters)  # type: ignore[attr-defined]

    def _problem(self) -> str | None:
        parameters = self._parameters()
        named = {name: p for name, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if named.keys() & {"ref_point", "hypercell_bounds", "pareto_sets"}:
            return "scores several outputs, but an Optimizer joins its objectives into one; use agents.to_botorch"
        if hasattr(self._class, "extract_candidates") and not self._is_knowledge_gradient():  # type: ignore[attr-defined]
            return "is optimised jointly with its fantasies, which an Optimizer cannot do; use agents.to_botorch"
        for name in self.options:
            if name in _SUPPLIED:
                return f"gets {name} from the Optimizer, so leave it out"
            if name not in named and len(named) == len(parameters):
                return f"has no option {name!r}; {nearest(name, named.keys() - _SUPPLIED.keys())}"
        known = {*_SUPPLIED, "sampler", *self.options}
        if missing := [name for name, p in named.items() if p.default is p.empty and name not in known]:
            return f"needs the option {missing[0]!r}, as in agents.FromBoTorch(its class, {{{missing[0]!r}: ...}})"
        return None

    def _is_knowledge_gradient(self) -> bool:
        return self.function == "botorch.acquisition:qKnowledgeGradient"

    _is_used_whole = True

    def _holds_own_code(self) -> bool:
        storable = bool | int | float | str | list | tuple | Tensor
        plain = all(isinstance(value, storable) for value in self.options.values())
        return not plain or not str(self.function).startswith("botorch.acquisition")

    def build(self, context: AcquisitionContext) -> Any:
        parameters = self._parameters()
        arguments = {name: supply(context) for name, supply in _SUPPLIED.items() if name in parameters}
        if "sampler" in parameters and not parameters.keys() & {"num_fantasies", "mc_points"}:  # those count fantasies
            arguments["sampler"] = context.sampler()
        for name, value in self.options.items():  # a config has lists where BoTorch takes tensors
            annotation = str(getattr(parameters.get(name), "annotation", ""))
            numbers = isinstance(value, list | tuple) and "Tensor" in annotation
            arguments[name] = torch.tensor(value, dtype=torch.float64) if numbers else value
        function = self._class(**arguments)  # type: ignore[attr-defined]
        return partial(_knowledge_gradient, function, context) if self._is_knowledge_gradient() else function


def _knowledge_gradient(function: Any, context: Any, points: Tensor) -> Tensor:
    """The expected best mean after a run, up to a constant, as Scott, Frazier and Powell (2011) discretise it.

    To their tried points, of which it keeps only the incumbents, it adds some that fill the space.
    """
    if context.pending is not None:
        points = torch.cat([points, context.pending.expand(len(points), -1, -1)], 1)
    others = torch.cat([context.incumbents, context._candidates(_FANTASY_CANDIDATES)]).expand(len(points), -1, -1)
    fantasies = context.model.fantasize(points, function.sampler)
    return fantasies.posterior(torch.cat([points, others], 1)).mean.amax(-2).mean(0)


def _botorch_class(name: str) -> Any:
    """Names come from saved files too, so nothing outside BoTorch's acquisitions is imported."""
    module, _, attribute = name.partition(":")
    if not f"{module}.".startswith("botorch.acquisition."):
        raise InputError(f"FromBoTorch: {name!r} is not in botorch.acquisition; pass the class itself")
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError):
        raise InputError(f"FromBoTorch: BoTorch has no {name!r}") from None


def as_acquisition(value: Any) -> Acquisition:
    """What was passed to an Optimizer: None, an acquisition, or a class of BoTorch's with or without `partial`."""
    if value is None or isinstance(value, Acquisition):
        return value or ExpectedImprovement()
    cls, options = (value.func, value.keywords) if isinstance(value, partial) and not value.args else (value, {})
    if isinstance(cls, type) and not issubclass(cls, Acquisition):
        return FromBoTorch(cls, options)
    if isinstance(value, torch.nn.Module):
        raise InputError(f"the acquisition is built anew for each choice, so pass its class: {type(value).__name__}")
    raise not_one_of(Acquisition, value, "the acquisition")
