"""Users' own code in configs, named as "module:function". Reading such a config imports the module."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

import gymnasium
import torch

from dubio.core.errors import InputError, nearest
from dubio.core.isolation import isolated
from dubio.experiments.sources import Source, local_sources, module_of

IMPORTING = ContextVar("whether a user's module is being imported", default=False)
BUILT_BY = "_dubio_built_by"  # on a torch module that a config's function made: that function's name
_LOADED: dict[str, tuple[Path, str]] = {}


@contextmanager
def importing() -> Iterator[None]:
    """What a module computes as it loads is then the same in every process, and what it prints is not a result."""
    token = IMPORTING.set(True)
    try:
        with isolated(), redirect_stdout(sys.stderr):
            torch.set_default_dtype(torch.float32)
            yield
    finally:
        IMPORTING.reset(token)


def called(function: Callable[[], Any], role: str) -> Any:
    """The result of a user's function that is called as the config is read."""
    try:
        with isolated(), redirect_stdout(sys.stderr):
            return function()
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}, line {frame.lineno}"
        raise InputError(f"{role} {function!r} failed at {place}: {type(error).__name__}: {error}") from error


def use_sources(folders: Sequence[Path], sources: Mapping[str, Source]) -> None:
    """Make imports find these files, even if another config had other modules of the same names."""
    places = [str(folder) for folder in folders]
    sys.path[:] = [*places, *(place for place in sys.path if place not in places)]
    wanted = {module_of(name): (source.path, source.digest) for name, source in sources.items()}
    if any(_LOADED.get(module, now) != now for module, now in wanted.items()):
        tops = {module.partition(".")[0] for module in wanted if module in _LOADED}
        for module in [module for module in sys.modules if module.partition(".")[0] in tops]:
            del sys.modules[module]
    for module, (path, _) in wanted.items():
        if (
            module in sys.modules
            and Path(file := getattr(sys.modules[module], "__file__", "")).resolve() != path.resolve()
        ):
            raise InputError(f"{path} has the name of a module that is already loaded ({file}); rename it")
    _LOADED.update(wanted)
    importlib.invalidate_caches()


class NamedFunction:
    """Stands for the user's function, which each process imports when it first needs it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.module, _, self.__name__ = name.partition(":")

    @cached_property
    def __wrapped__(self) -> Any:
        try:
            with importing():
                module = importlib.import_module(self.module)
        except (Exception, SystemExit) as error:
            raise InputError(f"cannot import {self.module!r}: {type(error).__name__}: {error}") from error
        if callable(function := getattr(module, self.__name__, None)):
            return function
        if self.__name__ in gymnasium.registry or not self.__name__.isidentifier():
            return partial(gymnasium.make, self.name)  # Gymnasium's own way to name a module that registers an id
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module.__file__} has no function {self.__name__!r}; {nearest(self.__name__, public)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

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
        self.folders = [*folders, Path.cwd()]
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
        if not function.__name__ or not all(part.isidentifier() for part in function.module.split(".")):
            raise InputError(f'{name!r} should name a function as "module:function", such as "models:my_program"')
        if (module := function.module) not in self.sources:
            self.sources[module] = local_sources(module, self.folders)
            use_sources(self.folders, self.sources[module])
        _ = function.__wrapped__
        if module not in self._digests:
            local = {file: source.digest for file, source in self.sources[module].items()}
            self._digests[module] = local or ({} if module.startswith("dubio.") else {module: function.file_digest()})
        return function

    def _module(self, function: NamedFunction) -> torch.nn.Module:
        built = function.__wrapped__
        if not isinstance(built, torch.nn.Module):
            with importing():
                built = function()
        if not isinstance(built, torch.nn.Module):
            raise InputError(f"{function} should give a torch module, but it gave {built!r:.80}")
        setattr(built, BUILT_BY, function.name)
        return built
