"""All that Numba builds into a function's machine code, as plain values for the key of the cache.

Numba freezes global constants and copies callees, whichever file they come from. No path is part of the result.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numba.core import types


@cache
def source_hash(file: str) -> str:
    path = Path(file)
    return hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that it reads, in nested functions too."""
    return set(code.co_names).union(*(_names(nested) for nested in code.co_consts if inspect.iscode(nested)))


def fingerprint(function: Callable[..., Any], signature: Any) -> list[Any]:
    """The code of `function` and of all that it can call, and the value of every constant that those read."""
    packages, seen = {"dubio", function.__module__.partition(".")[0]}, set()

    def is_followed(module: str | None) -> bool:
        """Other libraries are known by their versions."""
        return (module or "").partition(".")[0] in packages

    def read_from(scope: dict[str, Any], names: set[str], parents: tuple[ModuleType, ...] = ()) -> list[Any]:
        found = []
        for name in sorted(names & scope.keys()):
            value = scope[name]
            if inspect.ismodule(value) and is_followed(value.__name__) and value not in parents:
                found.append((name, read_from(vars(value), names, (*parents, value))))
            else:
                found.append((name, described(value)))
        return found

    def definition(value: Any) -> Any:
        if inspect.isclass(value):
            members = {name: member for name, member in vars(value).items() if inspect.isfunction(member)}
            return described([members, getattr(value, "_fields", ()), dict(getattr(value, "__members__", {}))])
        code, scope = value.__code__, inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        read = read_from(value.__globals__ | dict(scope), _names(code) | scope.keys())
        # The file holds what no name leads to, such as decorators and overloaded operators.
        return source_hash(code.co_filename), described([code, value.__defaults__]), read

    def described(value: Any) -> Any:
        value = getattr(value, "py_func", None) or getattr(value, "_defn", None) or value  # compiled; an intrinsic
        if inspect.isfunction(value) or inspect.isclass(value):
            is_new = is_followed(value.__module__) and value not in seen
            seen.add(value)
            return value.__module__, value.__qualname__, definition(value) if is_new else None
        if inspect.iscode(value):
            return value.co_code, value.co_names, described(value.co_consts)
        if inspect.ismodule(value):
            return value.__name__
        if isinstance(value, types.BaseTuple):  # a named tuple's type does not print the order of its fields
            return described([getattr(value, "instance_class", None), *value.types])
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else value
            return getattr(value, "_fields", None), [described(item) for item in items]
        return repr(value)

    return [described(function), described(getattr(signature, "args", signature))]
