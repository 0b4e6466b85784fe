"""The state that a user's function can reach, so that a change in it can be seen."""

import gc
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_OBJECTS = 10**6
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic, range)
_HIDES_STATE = (Iterator, np.random.Generator, np.random.RandomState, torch.Generator)
_NATIVE_FUNCTIONS = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType, np.ufunc)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Snapshot:
    """What `roots` reach through containers, attributes, closures, and the globals and modules that their code names.

    Installed libraries are taken not to change. A snapshot that meets hidden state, as an iterator's is, equals none.
    """

    def __init__(self, *roots: Any) -> None:
        self._objects = list(roots)  # kept, so that no address is reused
        self._state: list[Any] | None = []
        numbers: dict[int, int] = {}
        for value in self._objects:
            if isinstance(value, _PLAIN):
                self._state.append((type(value), value))
            elif isinstance(value, _HIDES_STATE) or len(self._objects) > _MOST_OBJECTS:
                self._objects, self._state = [], None
                return
            elif id(value) in numbers:
                self._state.append(numbers[id(value)])
            else:
                numbers[id(value)] = len(numbers)
                own, parts = _taken_apart(value)
                self._state.append((own, len(parts)))
                self._objects += parts

    def equals(self, other: "Snapshot") -> bool:
        return self._state is not None and self._state == other._state

    def changed_tensors(self, other: "Snapshot") -> list[int] | None:
        """The positions of the real tensors whose values differ. None if anything else does."""
        if self._state is None or other._state is None or len(self._state) != len(other._state):
            return None
        changed = [at for at, (a, b) in enumerate(zip(self._state, other._state, strict=True)) if a != b]
        for at in changed:
            a, b = self._state[at], other._state[at]
            is_real = all(isinstance(each[at], Tensor) and each[at].is_floating_point() for each in (self, other))
            if not is_real or isinstance(a, int) or isinstance(b, int) or a[0][:2] != b[0][:2]:
                return None
        return changed

    def __getitem__(self, position: int) -> Any:
        return self._objects[position]


def _taken_apart(value: Any) -> tuple[Any, list[Any]]:
    """What the object itself holds, and the objects that it refers to."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        with torch._C._DisableTorchDispatch():
            if value.dtype in (torch.float64, torch.float32):
                return (value.dtype, value.shape, _digest(value.numpy(force=True).tobytes())), []
            flat = value.detach().cpu().resolve_conj().reshape(-1).contiguous()
            contents = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()  # one element may have any stride
        return (value.dtype, value.shape, _digest(contents)), []
    if isinstance(value, np.ndarray):
        held = list(value.flat) if value.dtype == object else []
        return (value.dtype, value.shape, _digest(value.tobytes())), held
    if isinstance(value, dict):
        return type(value), [*value.keys(), *value.values(), getattr(value, "__dict__", None)]
    if isinstance(value, FunctionType):
        cells = [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
        return value.__code__, cells + ([] if _is_library(value.__module__) else _named_by(value))
    if isinstance(value, type) and not _is_library(value.__module__):
        attributes = [item for name, item in vars(value).items() if not name.startswith("__") or callable(item)]
        return id(value), [*value.__bases__, *attributes]
    parts = [] if isinstance(value, type | ModuleType) else gc.get_referents(value)
    if parts and isinstance(value, _NATIVE_FUNCTIONS):  # which differ in nothing that they refer to
        return (type(value), value.__name__), parts
    return (type(value), parts) if parts or isinstance(value, list | tuple) else (id(value), [])


def _named_by(function: FunctionType) -> list[Any]:
    """The globals that it may read, with the attributes of the user's modules among them."""
    names, spaces, found = list(_names(function.__code__)), [function.__globals__], []
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            found.append(value)
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                spaces += [] if any(vars(value) is known for known in spaces) else [vars(value)]
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@cache
def _is_library(module: str | None) -> bool:
    package, file = (module or "").partition(".")[0], getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module != "__main__" and (package in {"dubio", *sys.stdlib_module_names} or file.startswith(_LIBRARIES))


def _digest(contents: Any) -> bytes:
    return hashlib.sha1(contents, usedforsecurity=False).digest()
