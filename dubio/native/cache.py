"""The disk cache for compiled code. An entry is written whole and carries a checksum; a bad one counts as absent."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from dubio.core.files import write_whole


def folder() -> Path:
    return Path(os.environ.get("DUBIO_CACHE") or platformdirs.user_cache_dir("dubio"))


def _path(key: str) -> Path:
    return folder() / hashlib.sha256(key.encode()).hexdigest()


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def fetch(key: str) -> bytes | None:
    path = _path(key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    return entry[32:] if entry[:32] == _checksum(path, entry[32:]) else None


def keep(key: str, contents: bytes) -> None:
    path = _path(key)
    # A read-only or full disk costs only the time to compile again.
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, _checksum(path, contents) + contents)
