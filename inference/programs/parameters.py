"""A program's `pyro.param`s and module weights, held apart from the user's modules and from Pyro's global store.

A plain parameter reaches the program through a store of its own. A module's tensor is swapped for its value in each
torch call, so the module is neither copied nor changed, wherever the program finds it.
"""

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from dubio.core.errors import InputError

_OWN_FLAGS = tuple(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_leaf", "_cdata"))


class Parameter(NamedTuple):
    value: Tensor  # unconstrained, in float64
    constraint: Any
    original: Tensor | None  # the module's tensor that it stands for
    is_learned: bool = True  # not a running statistic


class Parameters:
    """First runs add to `entries`. Each starts from its constrained value in `saved`, or else as it would in Pyro."""

    def __init__(self, saved: Mapping[str, Tensor] | None = None) -> None:
        self.entries: dict[str, Parameter] = {}
        self.last_used: dict[str, None] = {}  # the learned entries of the latest first run
        self.registered = False  # whether a program told Pyro of any, rather than merely being a module
        self.are_trained = False
        self.unregistered: dict[str, None] = {}  # the classes of modules that ran, and that nothing learns
        self._saved, self._moved = dict(saved or {}), dict[str, Tensor]()

    @property
    def weights(self) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.original is not None]

    @property
    def learned(self) -> dict[str, Tensor]:
        return {name: entry.value for name, entry in self.entries.items() if entry.is_learned}

    def constrained(self) -> dict[str, Tensor]:
        return {name: transform_to(entry.constraint)(entry.value).clone() for name, entry in self.entries.items()}

    def forget(self, names: Container[str]) -> None:
        self.entries = {name: entry for name, entry in self.entries.items() if name not in names}

    def update(self, values: Mapping[str, Tensor]) -> None:
        self.are_trained = True
        self.entries |= {name: self.entries[name]._replace(value=value.clone()) for name, value in values.items()}

    @contextmanager
    def at(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs meanwhile use these very tensors as unconstrained values, and may write to them."""
        self._moved = dict(values)
        try:
            yield
        finally:
            self._moved = {}

    @contextmanager
    def applied(self, function: Any, *, discovering: bool) -> Iterator[None]:
        """Around one run of `function`."""
        with ExitStack() as stack:
            if self.entries or discovering:
                stack.enter_context(pyro.settings.context(module_local_params=False))
                outer = pyro.get_param_store().get_state()
                stack.enter_context(pyro.get_param_store().scope(self._store(outer)))
                registrar = stack.enter_context(_Registrar(outer, self._saved))
            if discovering:
                stack.enter_context(self._discovering(function, registrar))
            if swaps := {id(self.entries[name].original): self._value(name) for name in self.weights}:
                stack.enter_context(_Swap(swaps))
            yield

    def _value(self, name: str) -> Tensor:
        if name in self._moved:
            return self._moved[name]
        value, is_learned = self.entries[name].value.clone(), self.entries[name].is_learned
        return value.requires_grad_() if is_learned and torch.is_grad_enabled() else value

    def _store(self, outer: Any) -> Any:
        """A `PyroModule` would adopt any tensor that it found there under one of its names, so those stay out."""
        plain = {name: entry for name, entry in self.entries.items() if entry.original is None}
        values = {name: value for name, value in outer["params"].items() if not isinstance(value, nn.Parameter)}
        values = {name: value for name, value in values.items() if name not in self.entries}
        values |= {name: self._value(name) for name in plain}
        rules = {name: plain[name].constraint if name in plain else outer["constraints"][name] for name in values}
        return {"params": values, "constraints": rules}

    @contextmanager
    def _discovering(self, function: Any, registrar: "_Registrar") -> Iterator[None]:
        modules: dict[nn.Module, dict[str, Tensor]] = {}  # those that ran, with their statistics from before that

        def watch(module: nn.Module, _: Any) -> None:
            tracks = getattr(module, "track_running_stats", False) and module not in modules
            with torch._C.DisableTorchFunction():
                found = {name: buffer.clone() for name, buffer in module.named_buffers()} if tracks else {}
            modules.setdefault(module, found)

        try:
            with register_module_forward_pre_hook(watch):
                yield
        finally:
            with torch._C.DisableTorchFunction():
                for module, statistics in modules.items():
                    for name, before in statistics.items():
                        module.get_buffer(name).copy_(before)
                self._record(function, registrar, modules)

    def _record(
        self, function: Any, registrar: "_Registrar", modules: Mapping[nn.Module, Mapping[str, Tensor]]
    ) -> None:
        state, self.last_used = pyro.get_param_store().get_state(), {}
        for name, weight in registrar.seen.values():
            if weight is None and name not in state["params"]:  # the run failed there
                continue
            leaf = state["params"][name] if weight is None else weight
            self._add(name, leaf, state["constraints"][name] if weight is None else constraints.real)
            self.registered = True
        for name, weight in function.named_parameters() if isinstance(function, nn.Module) else ():
            if weight.requires_grad:  # a program that is itself a module need not register its weights
                self._add(name, weight, constraints.real)
        names = {id(self.entries[name].original): name for name in self.weights}
        for module, statistics in modules.items():
            own = [weight for weight in module.parameters(recurse=False) if weight.requires_grad]
            if any(id(weight) not in names for weight in own):
                self.unregistered[type(module).__name__] = None
            prefix = names.get(id(own[0]), "").removesuffix("weight") if own else ""
            for name in statistics:
                self._add(prefix + name, module.get_buffer(name), constraints.real, is_learned=False)

    def _add(self, name: str, leaf: Tensor, constraint: Any, *, is_learned: bool = True) -> None:
        original = leaf if isinstance(leaf, nn.Parameter) or not is_learned else None
        if original is not None:
            while name in self.entries:  # as when a model and its guide are modules with attributes of one name
                name += "'"
            name = next((known for known, entry in self.entries.items() if entry.original is original), name)
        if name not in self.entries:
            value = leaf.detach().to("cpu", torch.float64 if leaf.is_floating_point() else leaf.dtype, copy=True)
            if name in self._saved:
                value = self._restored(name, value, constraint)
            self.entries[name] = Parameter(value, constraint, original, is_learned)
        if is_learned:
            self.last_used[name] = None

    def _restored(self, name: str, value: Tensor, constraint: Any) -> Tensor:
        saved, transform = self._saved[name], transform_to(constraint)
        if saved.shape != (shape := transform.forward_shape(value.shape)):
            raise InputError(
                f"the parameter {name!r} was fitted with shape {tuple(saved.shape)}, but now has shape {tuple(shape)}"
            )
        return transform.inv(saved) if value.is_floating_point() else saved


class _Registrar(Messenger):
    """Notes the parameters of a run. The store gets copies, since it marks for gradients what it is given."""

    def __init__(self, outer: Any, saved: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.seen: dict[Any, tuple[str, Tensor | None]] = {}
        self._outer, self._saved = outer, saved

    def _pyro_param(self, message: Any) -> None:
        name, *rest = message["args"]
        if rest and isinstance(rest[0], nn.Parameter) and message["kwargs"]["constraint"] is constraints.real:
            message["value"] = rest[0]
            if rest[0].requires_grad:
                self.seen[id(rest[0])] = name, rest[0]
            return
        self.seen[name] = name, None
        if rest:
            message["args"] = (
                name,
                lambda: torch.as_tensor(rest[0]() if callable(rest[0]) else rest[0]).double().clone(),
            )
        elif name not in pyro.get_param_store() and name in self._outer["params"]:
            leaf, constraint = self._outer["params"][name].detach(), self._outer["constraints"][name]
            pyro.get_param_store().setdefault(name, transform_to(constraint)(leaf), constraint)
        elif name in self._saved:
            pyro.get_param_store().setdefault(name, self._saved[name].clone())


class _Swap(TorchFunctionMode):
    def __init__(self, values: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._values = values

    def _swapped(self, value: Any) -> Any:
        return (
            type(value)(map(self._swapped, value))
            if type(value) in (list, tuple)
            else self._values.get(id(value), value)
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OWN_FLAGS:  # by which Pyro tells whether to register a weight
            with torch._C.DisableTorchFunction():
                return func(*args)
        return func(*self._swapped(args), **{key: self._swapped(value) for key, value in (kwargs or {}).items()})
