"""Pairs of method and model that have an algorithm of their own, such as a network fitted by SVI."""

from collections.abc import Callable
from typing import Any, TypeVar

from dubio.core.protocols import Belief, Data, Method, Model

Fitter = Callable[[Any, Any, Data, int, Belief | None], Belief]  # method, model, data, seed, start
F = TypeVar("F", bound=Fitter)

_FITTERS: dict[tuple[type, type], Fitter] = {}


def fits(method: type[Method], *models: type[Model]) -> Callable[[F], F]:
    """Register the decorated function as the way in which `method` fits each of `models`."""

    def register(fitter: F) -> F:
        _FITTERS.update({(method, model): fitter for model in models})
        return fitter

    return register


def fitter_for(method: Method, model: Model) -> Fitter | None:
    pairs = ((own, other) for own in type(method).__mro__ for other in type(model).__mro__)
    return next((_FITTERS[pair] for pair in pairs if pair in _FITTERS), None)
