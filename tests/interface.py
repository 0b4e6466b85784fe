"""The public interface, read from the code: every name, and the arguments of whatever can be called."""

import inspect
from importlib import import_module

PACKAGES = ["dubio", *(f"dubio.{name}" for name in ("models", "models.kernels", "inference", "agents", "experiments"))]
PACKAGES += ["dubio.estimators"]


def public_names():
    """Each name in a package's `__all__`, in full, with what it stands for."""
    modules = map(import_module, PACKAGES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def members(cls):
    """The attributes without an underscore that dubio gives a class or its instances, and `__call__`."""
    own = [parent for parent in reversed(cls.__mro__) if parent.__module__.startswith("dubio")]
    found = {name: None for parent in own for name in inspect.get_annotations(parent)}
    found |= {name: getattr(cls, name, None) for parent in own for name in vars(parent)}
    return {name: value for name, value in found.items() if name == "__call__" or not name.startswith("_")}


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception has none of its own
        return []
    return [parameter for parameter in found if parameter.name not in ("self", "cls") and parameter.name[0] != "_"]
