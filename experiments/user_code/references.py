"""Users' own code in configs, named as "module:function" or "module:Class". Reading such a config imports it."""

import hashlib
import importlib
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from functools import cached_property, partial, reduce
from pathlib import Path
from types import ModuleType, UnionType
from typing import Any, Union, get_args, get_origin

import gymnasium
import torch

from dubio.core.errors import InputError, nearest
from dubio.core.settings import Settings
from dubio.experiments.user_code.imports import IMPORTS
from dubio.experiments.user_code.sources import SourceFile, local_sources

BUILT_BY = "_dubio_built_by"  # on a torch module that a config's function made: that function's name
_MODULE_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")


@contextmanager
def user_errors(subject: str, *, keep_input_errors: bool = True) -> Iterator[None]:
    """What the user's code raises before any trial becomes an InputError, with the last line of theirs that ran."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) and keep_input_errors:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if IMPORTS.holds(frame.filename)), frames[-1])
        place = "" if frame.filename.startswith("<") else f" at {Path(frame.filename).name}, line {frame.lineno}"
        raise InputError(f"{subject} failed{place}: {type(error).__name__}: {error}") from error


@contextmanager
def located(place: str) -> Iterator[None]:
    """Puts `place` before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__


def _imported(module: str) -> ModuleType:
    with located(f"cannot import {module!r}"), user_errors("it", keep_input_errors=False), IMPORTS.importing():
        return importlib.import_module(module)


def _installed_digest(module: str) -> dict[str, str]:
    """Of a module that is not among the user's folders, only its own file is hashed."""
    file = getattr(sys.modules.get(module), "__file__", None)
    digest = hashlib.sha256(Path(file).read_bytes() if file else b"").hexdigest()
    return {} if module.startswith("dubio.") else {module: digest}


def attribute_of(module: Any, path: str) -> Any:
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module)


def already_imported(name: str) -> Any:
    """What "module:name" stands for in this process, or None."""
    module, _, path = name.partition(":")
    return attribute_of(sys.modules.get(module), path)


def _is_settings(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, Settings)


class LazyCallable:
    """Stands for the user's function or callable object, which each process imports when it first needs it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module, _, self.__name__ = name.partition(":")

    @cached_property
    def __wrapped__(self) -> Any:
        module = _imported(self.module)
        if callable(function := attribute_of(module, self.__name__)):
            return function
        if re.search("[-/]", self.__name__) or any(spec.name == self.__name__ for spec in gymnasium.registry.values()):
            return partial(gymnasium.make, self.name)  # Gymnasium's own way to name a module that registers an id
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module.__file__} has no function {self.__name__!r}; {nearest(self.__name__, public)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Such as a controller's `reset`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyCallable":
        """The copy of a stateful object shares no state with the one in the module."""
        (duplicate := copy(self)).__wrapped__ = deepcopy(self.__wrapped__, memo)
        return duplicate

    def name_with_digest(self) -> str:
        """How the oldest results hold it. An environment's id stands alone."""
        digests = _installed_digest(self.module) if hasattr(sys.modules[self.module], self.__name__) else {}
        return "@".join([self.name, *digests.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyCallable, (self.name,)

    def __repr__(self) -> str:
        return repr(self.name)


def _options(annotation: Any) -> list[Any]:
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return [get_origin(option) or option for option in options]


class UserCode:
    """Finds the code that one config names: beside it, then in the current folder, then among installed packages."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        IMPORTS.forget()
        self.token, self.folders = uuid.uuid4().hex, [*folders, Path.cwd()]
        self.sources: dict[str, dict[str, SourceFile]] = {}  # by the module that was named; empty for an installed one
        self.digests: dict[str, dict[str, str]] = {}  # likewise, and then by file
        self._class_names: dict[type, str] = {}  # as the config has them, which may be through another module

    def resolve(self, value: Any, annotation: Any) -> Any:
        """A setting's value, with the code in place of its name where the setting can hold code."""
        options, is_name = _options(annotation), isinstance(value, str) and ":" in value
        if isinstance(value, dict) and get_origin(annotation) is dict and Callable in _options(get_args(annotation)[1]):
            return {key: self._function(name) for key, name in value.items()}
        if is_name and type in options:
            return self._class(value)
        if is_name and any(map(_is_settings, options)):
            self.module(value.partition(":")[0])
            if _is_settings(already_imported(value)):  # or else it is a function, where the setting takes either
                return value  # the short form of { kind = "module:Class" }
        if options == [Callable] or (is_name and Callable in options):
            return self._function(value)
        if is_name and (annotation is Any or torch.nn.Module in options):
            return self._torch_module(value)
        return value

    def module(self, name: str) -> ModuleType:
        """The module, imported from the bytes that are hashed."""
        if not _MODULE_NAME.fullmatch(name):
            raise InputError(f"{name!r} should name a module, such as lab for lab.py")
        if name not in self.sources:
            self.sources[name] = local_sources(name, self.folders)
            IMPORTS.add(self.folders, self.sources[name])
            _imported(name)
            local = {file: source.digest for file, source in self.sources[name].items()}
            self.digests[name] = local or _installed_digest(name)
        return sys.modules.get(name) or _imported(name)

    def name_of(self, value: Any) -> str:
        """The "module:name" by which a config finds a class or a function again."""
        if isinstance(value, LazyCallable):
            return value.name
        if hasattr(value, BUILT_BY):
            return str(getattr(value, BUILT_BY))
        if not hasattr(value, "__qualname__"):
            raise InputError(f"a config cannot hold {value!r:.80}")
        return self._class_names.get(value) or f"{value.__module__}:{value.__qualname__}"

    def digests_of(self, value: Any) -> dict[str, str]:
        """A hash of each file that a class or a function depends on."""
        named = self.digests.get(self.name_of(value).partition(":")[0], {})
        if isinstance(value, type) and not IMPORTS.holds(getattr(sys.modules.get(value.__module__), "__file__", "")):
            return named | _installed_digest(value.__module__)
        return named  # which cover what the named module imports, and so the classes of its defaults

    def _function(self, name: Any) -> LazyCallable:
        function = LazyCallable(str(name))
        if not function.__name__ or not _MODULE_NAME.fullmatch(function.module):
            raise InputError(f'{name!r} should name a function as "module:function", such as "models:my_program"')
        self.module(function.module)
        if isinstance(function.__wrapped__, type):
            self._class_names.setdefault(function.__wrapped__, function.name)
        return function

    def _class(self, name: str) -> type:
        module_name, _, path = name.partition(":")
        if (found := attribute_of(module := self.module(module_name), path)) is None:
            classes = [key for key, value in vars(module).items() if isinstance(value, type) and key[0] != "_"]
            raise InputError(f"{getattr(module, '__file__', name)} has no class {path!r}; {nearest(path, classes)}")
        if not isinstance(found, type):
            raise InputError(f"a kind is a class, but {name!r} is a {type(found).__name__}")
        self._class_names.setdefault(found, name)
        return found

    def _torch_module(self, name: str) -> torch.nn.Module:
        function = self._function(name)
        if not isinstance(built := function.__wrapped__, torch.nn.Module):
            with user_errors(f"the function {function}"), IMPORTS.importing():
                built = function()
        if not isinstance(built, torch.nn.Module):
            raise InputError(f"{function} should give a torch module, but it gave {built!r:.80}")
        setattr(built, BUILT_BY, function.name)
        return built
