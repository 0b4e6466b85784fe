"""Records: dataclasses that files and configs name by a stable `kind`, never by an import path."""

from dataclasses import fields
from typing import Any, ClassVar

KINDS: dict[str, type["Record"]] = {}


class Record:
    """Subclass with `kind="name"` to be storable. The kind and the field names are part of the file format."""

    kind: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__()
        if kind is not None:
            if KINDS.setdefault(kind, cls).__qualname__ != cls.__qualname__:
                raise TypeError(f"the kind {kind!r} is taken by {KINDS[kind].__qualname__}")
            cls.kind = kind

    def _state(self) -> dict[str, Any]:
        """What is stored: arrays, records and plain values."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        return cls(**state)
