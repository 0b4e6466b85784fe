"""Settings and other Python objects as the plain values that a config holds."""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, fields
from datetime import date, time
from enum import Enum
from os import PathLike, fspath
from typing import Any

from dubio.core.errors import InputError
from dubio.core.records import KINDS
from dubio.core.settings import Settings, plain
from dubio.experiments.tasks.base import Arm
from dubio.experiments.user_code.files import TrackedFile
from dubio.experiments.user_code.references import already_imported, located

_SCALARS = (str, int, float, date, time)


def as_config(value: Any, name_of: Callable[[Any], Any], place: str) -> Any:
    """`name_of` gives what stands for each of the user's classes, functions, torch modules and files."""
    if isinstance(value, str) and value.startswith("__main__:") and (found := already_imported(value)):
        return name_of(found)  # no other process knows the script by that name
    if isinstance(value, _SCALARS):
        return plain(value)
    if isinstance(value, Settings):
        value = _keys_of(value)
    if isinstance(value, Mapping):
        cls = KINDS.get(kind) if isinstance(kind := value.get("kind"), str) else kind
        given = {str(key): item for key, item in value.items() if item is not None or getattr(cls, key, 0) is not None}
        if isinstance(kind, type) and ":" not in getattr(kind, "kind", ":"):
            given["kind"] = kind.kind  # type: ignore[attr-defined]
        return {key: as_config(item, name_of, f"{place}, {key}") for key, item in given.items()}
    if callable(value) or isinstance(value, TrackedFile):
        if isinstance(value, type) and issubclass(value, Settings) and not place.endswith("kind"):
            raise InputError(f"{place} is the class {value.__name__}; call it: {value.__name__}()")
        with located(place):
            return name_of(value)
    if isinstance(value := plain(value), list | tuple | range):
        return [as_config(item, name_of, place) for item in value]
    if isinstance(value, PathLike):
        return fspath(value)
    if value is not None and not isinstance(value, _SCALARS):
        raise InputError(f"{place}: a config cannot hold {value!r:.80}")
    if value is None and re.search(r"(\.|, )(options|arguments)(\.|, )", place):
        raise InputError(f"{place}: a config cannot pass None to your code; leave it out, and make it the default")
    return "none" if value is None else value


def _keys_of(settings: Settings) -> dict[str, Any]:
    """One level of the table that builds `settings` again, with defaults written out. A user's kind is its class."""
    kind = getattr(settings, "kind", None)
    keys: dict[str, Any] = {}
    if kind and not isinstance(settings, Arm):  # whose class is its task's choice
        keys["kind"] = type(settings) if ":" in kind else kind
    for field in fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, str) and ":" in value and "Callable" in str(field.type):
            value = already_imported(value) or value  # a setting that keeps only the name of its code
        if field.init and not _left_to_the_class(value, field):
            keys[field.name] = value.value if isinstance(value, Enum) else value
    return keys


def _left_to_the_class(value: Any, field: Field[Any]) -> bool:
    """A default that TOML cannot hold, such as None or a lambda, is in the class's own code."""
    if _is_writable(value):
        return False
    default = field.default if field.default_factory is MISSING else field.default_factory()
    return value is default or repr(plain(value)) == repr(plain(default))


def _is_writable(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_writable, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_SCALARS, Settings))
