"""Users' own code in configs, named as "module:function". Reading such a config imports the module."""

import hashlib
import importlib
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import gymnasium
import torch

from dubio.core.errors import InputError, nearest
from dubio.core.isolation import isolated
from dubio.experiments.own_imports import IMPORTS
from dubio.experiments.sources import Source, local_sources

BUILT_BY = "_dubio_built_by"  # on a torch module that a config's function made: that function's name


def called(function: Callable[[], Any], role: str, state: Callable[[], AbstractContextManager[Any]] = isolated) -> Any:
    """The result of a user's function that is called as the config is read."""
    try:
        with state():
            return function()
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise InputError(f"{role} {function!r} failed at {place}: {type(error).__name__}: {error}") from error


class NamedFunction:
    """Stands for the user's function, which each process imports when it first needs it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module, _, self.__name__ = name.partition(":")

    @cached_property
    def __wrapped__(self) -> Any:
        try:
            with IMPORTS.importing():
                module = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot import {self.module!r}: {type(error).__name__}: {error}") from error
        if callable(function := getattr(module, self.__name__, None)):
            return function
        if re.search("[-/]", self.__name__) or any(spec.name == self.__name__ for spec in gymnasium.registry.values()):
            return partial(gymnasium.make, self.name)  # Gymnasium's own way to name a module that registers an id
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module.__file__} has no function {self.__name__!r}; {nearest(self.__name__, public)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def is_function(self) -> bool:
        """Or else it is an environment's id."""
        return hasattr(sys.modules[self.module], self.__name__)

    def file_digest(self) -> str:
        file = sys.modules[self.module].__file__
        return hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFunction, (self.name,)

    def __repr__(self) -> str:
        return repr(self.name)


def _options(annotation: Any) -> list[Any]:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return [get_origin(option) or option for option in options]


class OwnCode:
    """Finds the code that one config names: beside it, then in the current folder, then among installed packages."""

    def __init__(self, folders: Sequence[Path]) -> None:
        IMPORTS.forget()
        self.token, self.folders = uuid.uuid4().hex, [*folders, Path.cwd()]
        self.sources: dict[str, dict[str, Source]] = {}  # by the module that was named; empty for an installed one
        self._digests: dict[str, dict[str, str]] = {}

    def resolve(self, value: Any, annotation: Any) -> Any:
        """A setting's value, with the code in place of its name where the setting can hold code."""
        options = _options(annotation)
        if isinstance(value, dict) and get_origin(annotation) is dict and Callable in _options(get_args(annotation)[1]):
            return {key: self._function(name) for key, name in value.items()}
        if options == [Callable] or (isinstance(value, str) and ":" in value and Callable in options):
            return self._function(value)
        if isinstance(value, str) and ":" in value and (annotation is Any or torch.nn.Module in options):
            return self._module(self._function(value))
        return value

    def digests(self, name: str) -> dict[str, str]:
        """A hash of each file that the named function depends on."""
        return self._digests[name.partition(":")[0]]

    def _function(self, name: Any) -> NamedFunction:
        function = NamedFunction(str(name))
        if not function.__name__ or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", function.module):
            raise InputError(f'{name!r} should name a function as "module:function", such as "models:my_program"')
        if (module := function.module) not in self.sources:
            self.sources[module] = local_sources(module, self.folders)
            IMPORTS.add(self.folders, self.sources[module])
        _ = function.__wrapped__
        if module not in self._digests:
            local = {file: source.digest for file, source in self.sources[module].items()}
            self._digests[module] = local or ({} if module.startswith("dubio.") else {module: function.file_digest()})
        return function

    def _module(self, function: NamedFunction) -> torch.nn.Module:
        built = function.__wrapped__
        if not isinstance(built, torch.nn.Module):
            built = called(function, "the function", IMPORTS.importing)
        if not isinstance(built, torch.nn.Module):
            raise InputError(f"{function} should give a torch module, but it gave {built!r:.80}")
        setattr(built, BUILT_BY, function.name)
        return built
