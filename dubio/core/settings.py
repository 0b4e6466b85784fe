"""Settings: frozen dataclasses that check their own fields, whether built in Python or from a config table."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import MISSING, dataclass, fields
from functools import cache, partial
from inspect import get_annotations
from types import NoneType
from typing import Annotated, Any, ClassVar, TypeVar, get_args, get_origin, get_type_hints

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from dubio.core.docstrings import with_inherited_arguments
from dubio.core.errors import InputError, nearest
from dubio.core.records import KINDS, Record, is_users

_NONE = "none"  # TOML has no such value


def _number(value: Any) -> Any:
    if isinstance(value, bool | str):
        raise ValueError("it should be a number")
    return value


def plain(value: Any) -> Any:
    """An array, tensor or table as lists of Python numbers, and anything else as it is."""
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value


Whole = Annotated[int, BeforeValidator(_number)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Finite = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
PositiveOrInfinite = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Fraction = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_number)]
_SEVERAL = Annotated[tuple[Any, ...], Field(min_length=1)]
Discount = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def checked(value: Any, annotation: Any, name: str) -> Any:
    """`value` as the annotated type, or an error that names it."""
    try:
        return _adapter(annotation).validate_python(value)
    except ValidationError as error:
        first, *others = error.errors()
        if first["type"] == "literal_error":  # where a word or a number may stand, a number is told of its bounds
            first = next((other for other in others if other["type"].startswith(("greater", "less"))), first)
        reason = first["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        raise InputError(f"{name} cannot be {_short(value)}: {reason}") from None


def _short(value: Any) -> str:
    return text if len(text := repr(value)) <= 200 else f"{text[:200]}..."


_annotations: Callable[[Any], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def _family(annotation: Any) -> type["Settings"] | None:
    """The base class of the settings that a field holds, if it holds any."""
    options = (annotation, *get_args(annotation))
    return next((option for option in options if isinstance(option, type) and issubclass(option, Settings)), None)


@dataclass(frozen=True, eq=False, repr=False)
class Settings(Record):
    """The base of every model, method, agent and task."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        cls.__doc__ = with_inherited_arguments(cls)

    @classmethod
    def _missing_hooks(cls) -> list[str]:
        """Settings that are not fields would be missing from configs and saved files, without a word."""
        undeclared = ":" in getattr(cls, "kind", "") and any(
            "__init__" in vars(own) or any("ClassVar" not in str(hint) for hint in get_annotations(own).values())
            for own in cls.__mro__
            if is_users(own) and issubclass(own, Settings) and "__dataclass_fields__" not in vars(own)
        )
        return super()._missing_hooks() + ["its settings as fields, under @dataclass(frozen=True)"] * undeclared

    @classmethod
    def _adopt(cls, foreign: type, options: dict[str, Any]) -> Any:
        """The member of this family that stands for another library's class, which a config names with `options`."""
        raise InputError(f"{foreign.__name__} is not a subclass of dubio's {cls.__name__}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def __post_init__(self) -> None:
        for field in fields(self):
            value, annotation = getattr(self, field.name), _annotations(type(self))[field.name]
            name = f"{type(self).__name__}: {field.name}"
            if (family := _family(annotation)) is None:
                object.__setattr__(self, field.name, checked(value, annotation, name))
            elif get_origin(annotation) is tuple:
                object.__setattr__(self, field.name, members := checked(value, _SEVERAL, name))
                if strangers := [member for member in members if not isinstance(member, family)]:
                    raise not_one_of(family, strangers[0], name)
            elif not isinstance(value, annotation):
                raise not_one_of(family, value, name)

    _is_used_whole: ClassVar[bool] = False  # whether an instance passed back in at loading supplies its settings too

    def _holds_own_code(self) -> bool:
        """Such settings are not stored in a file: the user passes them back in at load."""
        return False


S = TypeVar("S", bound=Settings)


def kinds_of(family: type[S]) -> dict[str, type[S]]:
    """The built-in members of a family."""
    return {kind: cls for kind, cls in KINDS.items() if issubclass(cls, family) and not is_users(cls)}


def not_one_of(family: type[Settings], value: Any, name: str) -> InputError:
    if isinstance(value, type) and issubclass(value, family):
        return InputError(f"{name} is the class {value.__name__}; call it: {value.__name__}()")
    choices = ", ".join(f"{cls.__name__}()" for cls in kinds_of(family).values())
    return InputError(f"{name} cannot be {value!r}: it should be one of {choices}")


Resolver = Callable[[Any, Any], Any]  # a config's value and its field's annotation, to the value that it stands for


def from_table(table: Any, family: type[S], place: str, resolve: Resolver | None = None) -> S:
    """The member of `family` that a config table names by its `kind`. `place` locates the table in messages."""
    kinds = kinds_of(family)
    table = {"kind": table} if isinstance(table, str) else table
    if not isinstance(table, dict) or "kind" not in table:
        raise InputError(f"{place} needs a table with a key 'kind', one of {', '.join(sorted(kinds))}")
    kind, keys = str(table["kind"]), {key: value for key, value in table.items() if key != "kind"}
    try:
        cls = resolve(kind, type) if resolve and ":" in kind else KINDS.get(kind)
        if ":" in kind and isinstance(cls, type) and not issubclass(cls, family):
            return family._adopt(cls, keys)
        if not isinstance(cls, type) or not issubclass(cls, family):
            raise InputError(f"unknown kind {kind!r}; {nearest(kind, kinds)}")
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    return from_keys(keys, cls, place, resolve)


def from_keys(table: dict[str, Any], cls: type[S], place: str, resolve: Resolver | None = None) -> S:
    """An instance of `cls` from a config table of its fields."""
    known = {field.name: field for field in fields(cls)}
    values = {}
    for key, value in table.items():
        if key not in known:
            raise InputError(f"{place}: unknown key {key!r}; {nearest(key, known)}")
        values[key] = _from_value(value, _annotations(cls)[key], _default(known[key]), f"{place}, {key}", resolve)
    for key, field in known.items():
        if key not in values and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{place}: the key {key!r} is missing")
    try:
        return cls(**values)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _from_value(value: Any, annotation: Any, default: Any, place: str, resolve: Resolver | None) -> Any:
    options = get_args(annotation)
    takes_the_word = str in options or any(_NONE in get_args(option) for option in options)
    if isinstance(value, str) and value == _NONE and (NoneType in options or default is None) and not takes_the_word:
        return None
    try:
        value = resolve(value, annotation) if resolve else value
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    if (family := _family(annotation)) is None or callable(value):
        return value
    if isinstance(value, list | tuple) and get_origin(annotation) is tuple:
        return [from_table(item, family, f"{place} {n}", resolve) for n, item in enumerate(value, 1)]
    if isinstance(value, dict) and "kind" not in value and isinstance(default, Settings):
        value = to_table(default) | value
    return from_table(value, family, place, resolve)


def _default(field: Any) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def to_table(settings: Settings) -> dict[str, Any]:
    """The config table that rebuilds `settings`, with defaults written out."""
    table: dict[str, Any] = {"kind": settings.kind} if hasattr(settings, "kind") else {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value is not None:
            table[field.name] = _as_table(value)
        elif field.default is not None:
            table[field.name] = _NONE
    return table


def keys_at_default(settings: Settings, prefix: str) -> set[str]:
    """The dotted keys of `to_table(settings)` that hold their default."""
    found = set()
    for field in fields(settings):
        value, key = getattr(settings, field.name), f"{prefix}.{field.name}"
        if isinstance(value, Settings):
            found |= keys_at_default(value, key)
        for number, member in _numbered(value if isinstance(value, tuple) else ()).items():
            found |= keys_at_default(member, f"{key}.{number}") if isinstance(member, Settings) else set()
        if _as_table(value) == _as_table(_default(field)):
            found.add(key)
    return found


def differences(old: Any, new: Any, defaults: Collection[str] = (), key: str = "") -> list[str]:
    """The keys at which two nests of tables differ. One that `old` lacks does not count if it is in `defaults`."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(old.get(name), new.get(name), f"{key}.{name}".lstrip(".")) for name in old | new]
        return [found for before, now, inner in pairs for found in differences(before, now, defaults, inner)]
    if _holds_tables(old) and _holds_tables(new) and len(old) == len(new):
        return differences(_numbered(old), _numbered(new), defaults, key)
    return [] if json.dumps(old) == json.dumps(new) or (old is None and key in defaults) else [key]


def _holds_tables(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value)


def _numbered(items: Iterable[Any]) -> dict[str, Any]:
    return {str(number): item for number, item in enumerate(items, 1)}


def _as_table(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_table, value))
    return to_table(value) if isinstance(value, Settings) else plain(value)
