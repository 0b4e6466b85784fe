"""The one table that says how each method fits each model. It holds classes, and instantiates nothing."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

Fitter = Callable[[Any, Any, Any, int, Any], Any]  # method, model, data, seed and start, to a belief
Condition = Callable[[Any, Any], bool]  # of the method's class and the model
F = TypeVar("F", bound=Fitter)


class _Entry(NamedTuple):
    fitter: Fitter
    when: Condition | None


_TABLE: dict[tuple[type, type], _Entry] = {}


def fits(method: type, *models: type, when: Condition | None = None) -> Callable[[F], F]:
    """Register the decorated function as the way in which a method fits some models, and their subclasses.

    The function takes `(method, model, data, seed, start)` and returns a `Belief`. `data` is a `Data`. `start` is an
    earlier belief about similar data, from which a search may begin, or None.

    Args:
        method: A subclass of `Method`: your own, or a built-in one that you teach a new model.
        *models: Subclasses of `Model`. `Model` itself stands for all of them.
        when: `when(method_class, model)` says whether this entry applies, if not always.
    """
    if not models or not all(isinstance(cls, type) for cls in (method, *models)):
        raise TypeError("fits takes a method's class and one or more classes of model, such as fits(Exact, MyModel)")

    def register(fitter: F) -> F:
        _TABLE.update({(method, model): _Entry(fitter, when) for model in models})
        return fitter

    return register


def fitter_for(method: type, model: Any) -> Fitter | None:
    """The entry for the nearest ancestor of the method, and among those for the nearest ancestor of the model."""
    entries = (_TABLE.get((own, other)) for own in method.__mro__ for other in model._lineage())
    return next((entry.fitter for entry in entries if entry and (not entry.when or entry.when(method, model))), None)


def has_entry(classes: Iterable[type]) -> bool:
    """Whether any of these methods or models is in the table."""
    return not set(classes).isdisjoint(cls for pair in _TABLE for cls in pair)
