"""Users' own files in configs. A relative path starts from the config's folder."""

import hashlib
import re
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from dubio.core.errors import InputError, nearest

_FOLDERS = ContextVar[Sequence[Path]]("where the config that is being read has its files", default=(Path(),))


class TrackedFile:
    """`name` is as the config has it, and `path` is absolute. A pickled one carries the file's contents."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self._stamp = self._stamp_now()

    @cached_property
    def digest(self) -> str:
        return self._digest_now()

    def require_unchanged(self) -> None:
        if (stamp := self._stamp_now()) != self._stamp and (stamp is None or self.digest != self._digest_now()):
            raise InputError(f"{self.path} changed during the run; finished trials are kept, so undo that to go on")
        self._stamp = stamp

    def contents(self) -> bytes:
        self.require_unchanged()
        return self.path.read_bytes()

    def _digest_now(self) -> str:
        with self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _stamp_now(self) -> tuple[int, int] | None:
        return ((status := self.path.stat()).st_mtime_ns, status.st_size) if self.path.is_file() else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_file, (self.name, self.contents())

    def __repr__(self) -> str:
        return repr(self.name)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="dubio-")


def unpacked(files: dict[str, bytes]) -> Path:
    """A folder that holds these files for as long as the process lives."""
    digests = sorted((name, hashlib.sha256(contents).hexdigest()) for name, contents in files.items())
    folder = Path(_scratch().name) / hashlib.sha256(repr(digests).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def _unpickled_file(name: str, contents: bytes) -> TrackedFile:
    return TrackedFile(name, unpacked({Path(name).name: contents}) / Path(name).name)


@contextmanager
def relative_to(folders: Sequence[Path]) -> Iterator[None]:
    token = _FOLDERS.set(folders)
    try:
        yield
    finally:
        _FOLDERS.reset(token)


def read_toml_text(path: Path, max_bytes: int, advice: str = "") -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"it is larger than the limit of {max_bytes // 2**20} MiB{advice}")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"it is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None


def parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        lines, number = text.split("\n"), re.search(r"at line (\d+)", str(error))
        # As a repr, the line shows what an editor hides, such as a no-break space.
        line = f", in {lines[int(number[1]) - 1]!r:.120}" if number else ""
        raise InputError(f"it is not valid TOML: {error}{line}") from None


def _located_file(value: Any) -> TrackedFile:
    if isinstance(value, TrackedFile):
        return value
    if not isinstance(value, str | PathLike):
        raise ValueError("it should be the path of a file")
    try:
        paths = [(folder / Path(value).expanduser()).resolve() for folder in _FOLDERS.get()]
    except RuntimeError as error:  # an unknown user's home, or a loop of links
        raise ValueError(str(error)) from None
    for path in paths:
        if path.is_file():
            return TrackedFile(str(value), path)
    beside = [file.name for file in paths[0].parent.glob("*") if file.suffix == paths[0].suffix][:1000]
    raise ValueError(f"there is no file {paths[0]}" + (f"; {nearest(paths[0].name, beside)}" if beside else ""))


UserFile = Annotated[TrackedFile, BeforeValidator(_located_file)]
