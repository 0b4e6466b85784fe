"""Users' own functions in configs, named as "module:function". Reading such a config imports the module."""

import hashlib
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dubio.core.errors import InputError, nearest

CODE_KEYS = ("program", "function")


@dataclass(frozen=True)
class NamedFunction:
    """Calls the function, and remembers its name and a hash of its file."""

    name: str
    digest: str
    function: Callable[..., Any] = field(repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def find_function(name: Any, folder: Path) -> NamedFunction:
    """Looks for the module beside the config, then in the current folder, then among installed packages."""
    module_name, _, attribute = str(name).partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f'{name!r} should name a function as "module:function", such as "models:my_program"')
    for place in (Path.cwd(), folder.resolve()):
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(f"cannot import {module_name!r}: {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{module.__file__} has no function {attribute!r}; {nearest(attribute, public)}")
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    return NamedFunction(name, hashlib.sha256(source).hexdigest(), function)
