"""The user's guide, made ready to fit; and any guide once it is fitted."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDiscreteParallel, AutoGuide
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from dubio.core.isolation import in_float64, isolated
from dubio.inference.programs.guides.families import HIDDEN
from dubio.inference.programs.parameters import Parameters
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Message, Sites, find_sites


def prepared(guide: Any, model: Callable[..., Any], sites: Sites) -> Callable[..., Any]:
    """An autoguide builds its parameters at its first call, so one that has had none is copied."""
    if isinstance(guide.func if isinstance(guide, partial) else guide, type):
        discrete = [name for name, latent in sites.latent.items() if latent.discrete]
        return guide(poutine.block(model, hide=discrete) if discrete and guide is not AutoDiscreteParallel else model)
    return _copied(guide) if isinstance(guide, AutoGuide) and guide.prototype_trace is None else guide


def _copied(guide: Any) -> Any:
    """Pyro's `__getstate__` makes the original forget its model, and the copy never gets one."""
    parts = {name: part for name, part in guide.named_modules() if isinstance(part, AutoGuide)}
    links = {name: {"_model": part._model, "master": part.master} for name, part in parts.items()}
    try:
        twin = copy.deepcopy(guide)
    finally:
        for name, part in parts.items():
            vars(part).update(links[name])
    for name in parts:
        twin.get_submodule(name)._model = links[name]["_model"]
    return twin


class TrainedGuide:
    """A guide with its learned parameters. Call it with the program's arguments, old or new, for one draw.

    It returns what the guide returns, or else a dictionary of its sites. Like any Pyro guide it draws from torch's
    global generator, and handlers around it see its sites.
    """

    def __init__(self, function: Callable[..., Any], parameters: Parameters) -> None:
        self._function, self._parameters = function, parameters

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program = Program(self._function, args, kwargs, self._parameters)
        with in_float64():
            with isolated():
                find_sites(program)
            with _Collecting() as drawn, pyro.validation_enabled(False), torch.no_grad():
                returned = program()
        return drawn.values if returned is None else returned

    def __getattr__(self, name: str) -> "TrainedGuide":
        """An autoguide's `median` or `quantiles`, or a module's layer, with the same parameters."""
        if name.startswith("_") or not callable(part := getattr(self._function, name)):
            raise AttributeError(f"a trained guide passes on only methods and layers, and not {name!r}")
        return TrainedGuide(part, self._parameters)

    def __repr__(self) -> str:
        name = getattr(self._function, "family", None) or getattr(self._function, "__name__", None)
        return f"TrainedGuide({name or type(self._function).__name__})"


class _Collecting(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, message: Message) -> None:
        if not (site_is_subsample(message) or message["is_observed"] or message["name"].startswith(HIDDEN)):
            self.values[message["name"]] = message["value"]
