"""Records: dataclasses that files and configs name by a `kind`.

dubio's own kinds are stable words, so that its files can move. A user's class has the kind "module:Class".
"""

from dataclasses import fields, is_dataclass
from inspect import get_annotations, signature
from typing import Any, ClassVar, Self

from dubio.core.errors import MissingHook

KINDS: dict[str, type["Record"]] = {}


def is_users(cls: type) -> bool:
    """Whether the class was written outside dubio."""
    return not cls.__module__.startswith("dubio.")


class Record:
    """Subclass with `kind="name"` to be storable. The kind and the field names are part of the file format."""

    kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            if KINDS.get(kind, cls).__qualname__ != cls.__qualname__:
                raise TypeError(f"the kind {kind!r} is taken by {KINDS[kind].__qualname__}")
            KINDS[kind], cls.kind = cls, kind
        if is_users(cls) and (kind or not _is_preset(cls)):
            cls.kind = f"{cls.__module__}:{cls.__qualname__}"
            # A class that is defined again replaces the old one, but not the empty shell that cloudpickle makes of it.
            if cls.kind not in KINDS or _written(cls):
                KINDS[cls.kind] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if missing := cls._missing_hooks():
            raise MissingHook(f"{cls.__name__} cannot be built: it must define {' and '.join(missing)}")
        return super().__new__(cls)

    @classmethod
    def _missing_hooks(cls) -> list[str]:
        """What the author of a subclass has yet to write, each as a phrase."""
        hooks = sorted(getattr(cls, "__abstractmethods__", ()))
        calls = {name: getattr(cls, name) for name in hooks if callable(getattr(cls, name))}
        return [f"{name}({', '.join(signature(calls[name]).parameters)})" if name in calls else name for name in hooks]

    def _state(self) -> dict[str, Any]:
        """What is stored: arrays, records and plain values."""
        if _keeps_own_state(type(self)):
            return dict(self.__getstate__() or {})  # type: ignore[call-overload]
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        if not _keeps_own_state(cls):
            return cls(**state)
        record = cls.__new__(cls)
        getattr(record, "__setstate__", vars(record).update)(state)
        return record


def _keeps_own_state(cls: type) -> bool:
    """A user's belief or policy may be a plain class, or say what to store in the way that `pickle` asks."""
    return not is_dataclass(cls) or (is_users(cls) and hasattr(cls, "__setstate__"))


def _written(cls: type) -> set[str]:
    """The names that the body of a class defines."""
    return {name for name in vars(cls) if name == "__call__" or not name.startswith(("__", "_abc_"))} - {"kind"}


def _is_preset(cls: type) -> bool:
    """Whether a subclass only changes its parent's defaults. It is then stored as its parent, and opens anywhere."""
    parent, *mixins = cls.__bases__
    known = getattr(parent, "__dataclass_fields__", {}).keys()
    changes = get_annotations(cls).keys() - known or any(hasattr(parent, name) for name in _written(cls) - known)
    return ":" not in getattr(parent, "kind", ":") and not mixins and not changes
