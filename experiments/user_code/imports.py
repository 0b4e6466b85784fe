"""Importing a user's modules so that every process, and every run in one process, sees the same code and state.

They come from the bytes that were hashed: never from an earlier import, a compiled copy, or a file edited since.
"""

import importlib
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pyro
import torch

from dubio.core.errors import InputError
from dubio.core.isolation import isolated, seeded
from dubio.core.randomness import derive
from dubio.core.records import KINDS
from dubio.experiments.user_code.sources import SourceFile, module_of

IMPORTING = ContextVar("whether a user's module is being imported", default=False)


class _SnapshotLoader(SourceFileLoader):
    def __init__(self, module: str, source: SourceFile) -> None:
        super().__init__(module, str(source.path))
        self._contents = source.contents

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._contents, self.path, "exec", dont_inherit=True)


class _SnapshotImporter:
    """The modules of the one experiment that this process is reading or running."""

    def __init__(self) -> None:
        self.owner: str | None = None
        self.default_type = torch.float32  # as those modules left it
        self._sources: dict[str, SourceFile] = {}
        self._search_path: list[str] = []
        self._set_aside: dict[str, ModuleType] = {}
        self._callers_kinds: dict[str, Any] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        source = self._sources.get(name)
        return source and spec_from_file_location(name, source.path, loader=_SnapshotLoader(name, source))

    def holds(self, file: str | None) -> bool:
        return any(file == str(source.path) for source in self._sources.values())

    def add(self, folders: Sequence[Path], sources: Mapping[str, SourceFile]) -> None:
        places = [place for place in dict.fromkeys(map(str, folders)) if place not in self._search_path]
        self._search_path += places
        sys.path[:0] = places
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        wanted = {module_of(name): source for name, source in sources.items()}
        for module, source in wanted.items():
            file = getattr(sys.modules.get(module), "__file__", None) or "built in"
            if module in sys.modules and Path(file).resolve() != source.path.resolve():
                raise InputError(f"{source.path} has the name of a module that is already loaded ({file}); rename it")
        self._callers_kinds = self._callers_kinds or dict(KINDS)
        self._set_aside |= _unloaded(_packages(wanted) - _packages(self._sources))
        self._sources = wanted | self._sources
        importlib.invalidate_caches()

    def forget(self) -> None:
        """Put the caller's own modules, classes and path back."""
        _unloaded(_packages(self._sources))
        sys.modules.update(self._set_aside)
        KINDS.update(self._callers_kinds)
        for place in self._search_path:
            if place in sys.path:
                sys.path.remove(place)
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        vars(self).update(vars(_SnapshotImporter()))

    @contextmanager
    def importing(self) -> Iterator[None]:
        """What a module computes as it loads is then the same in every process, and what it prints is not a result."""
        token = IMPORTING.set(True)
        try:
            with isolated(), redirect_stdout(sys.stderr), warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Overriding environment")
                torch.set_default_dtype(self.default_type)
                yield
                self.default_type = torch.get_default_dtype()
        finally:
            IMPORTING.reset(token)

    @contextmanager
    def in_trial(self, seed: int) -> Iterator[None]:
        """Generators, Pyro's parameters and torch's default type that owe nothing to earlier trials or the caller."""
        for module in self._loaded().values():
            for name, value in list(vars(module).items()):
                _seed(value, seed, name)
        before = torch.get_default_dtype()
        try:
            torch.set_default_dtype(self.default_type)
            with seeded(seed), pyro.get_param_store().scope():
                yield
        finally:
            torch.set_default_dtype(before)

    def unseen_changes(self) -> Iterator[str]:
        """A sentence for each plain value that the caller has changed in its own copy of a module."""
        script = getattr(main := sys.modules.get("__main__"), "__file__", None)
        for name, module in self._loaded().items():
            is_script = script and Path(script).resolve() == self._sources[name].path.resolve()
            held = getattr(main if is_script else self._set_aside.get(name), "__dict__", {})
            for key, value in vars(module).items():
                plain = type(value) in (bool, int, float, str) and not key.startswith("__")
                if plain and repr(held.get(key, value)) != repr(value):
                    yield f"{name}.{key} is {held[key]!r:.80} here, but trials import the file, which has {value!r:.80}"

    def _loaded(self) -> dict[str, ModuleType]:
        return {name: sys.modules[name] for name in sorted(self._sources) if name in sys.modules}


def _packages(modules: Mapping[str, Any]) -> set[str]:
    return {module.partition(".")[0] for module in modules}


def _unloaded(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in packages] if packages else []
    return {name: sys.modules.pop(name) for name in names}


def _seed(value: Any, seed: int, name: str) -> None:
    if isinstance(value, np.random.Generator):
        value.bit_generator.state = type(value.bit_generator)(derive(seed, name)).state
    elif isinstance(value, np.random.RandomState | random.Random):
        value.seed(derive(seed, name) % 2**32)
    elif isinstance(value, torch.Generator):
        value.manual_seed(derive(seed, name))


IMPORTS = _SnapshotImporter()
