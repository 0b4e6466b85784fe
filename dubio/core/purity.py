"""Tells whether calling a function changed anything that it can reach."""

import gc
import zlib
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_MOST_OBJECTS = 10**6


class Snapshot:
    """What `roots` reach through containers, attributes, closures and the globals that their code names."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._objects, self._state = _reached(roots)  # the objects are kept so that no address is reused

    def is_unchanged(self) -> bool:
        """False also where that cannot be seen."""
        return self._state is not None and _reached(self._roots)[1] == self._state


def _reached(roots: tuple[Any, ...]) -> tuple[list[Any], list[Any] | None]:
    found, seen, state = list(roots), set[int](), list[Any]()
    for value in found:
        state.append(id(value))
        if id(value) in seen or isinstance(value, type | ModuleType | CodeType):
            continue
        seen.add(id(value))
        if isinstance(value, Iterator | np.random.Generator | np.random.RandomState) or len(found) > _MOST_OBJECTS:
            return found, None
        if isinstance(value, Tensor):
            state.append(value.is_inference() or value._version)
        elif isinstance(value, np.ndarray):
            state.append(zlib.crc32(value.tobytes()))
        elif isinstance(value, FunctionType):
            named = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
            found += [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__, *named]
        elif isinstance(value, BuiltinFunctionType):
            found.append(value.__self__)
        else:
            found += gc.get_referents(value)
    return found, state


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
