"""Users' own files in configs. A relative path starts from the config's folder."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from dubio.core.errors import nearest

_FOLDER = ContextVar("the folder of the config that is being read", default=Path())


class NamedFile:
    """`path` is absolute. A run tells files apart by `digest`, and sends them to a cluster's workers."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def digest(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def __repr__(self) -> str:
        return repr(str(self.path))


@contextmanager
def relative_to(folder: Path) -> Iterator[None]:
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def _found(value: Any) -> NamedFile:
    if isinstance(value, NamedFile):
        return value
    if not isinstance(value, str | PathLike):
        raise ValueError("it should be the path of a file")
    path = (_FOLDER.get() / Path(value).expanduser()).resolve()
    if not path.is_file():
        beside = [file.name for file in path.parent.glob(f"*{path.suffix}")][:1000]
        raise ValueError(f"there is no file {path}; {nearest(path.name, beside)}")
    return NamedFile(path)


OwnFile = Annotated[NamedFile, BeforeValidator(_found)]
