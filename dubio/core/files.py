"""Writing a file so that readers see the old contents or the new, never a part."""

import errno
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

PARTIAL = ".*.partial"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0) if sys.platform == "win32" else ()  # seconds


def has_contents(path: Path) -> bool:
    """Whether writing to `path` would replace anything."""
    return path.is_file() and path.stat().st_size > 0


def write_whole(path: Path, contents: bytes, *, through_link: bool = True) -> None:
    """Without `through_link` a link is replaced: where the user did not name the path, it may lead to any file."""
    if not through_link and path.is_symlink():
        path.unlink()
    with writing_whole(path) as file:
        file.write(contents)


@contextmanager
def writing_whole(path: Path) -> Iterator[IO[bytes]]:
    """A file whose contents reach `path` if the block ends well. A link, a pipe or a device stays what it is."""
    if path.exists() and not path.is_file():
        with path.open("wb") as stream, held_back(stream) as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(PARTIAL.replace("*", uuid.uuid4().hex))
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    try:
        # What replaces a private file is private from its first byte.
        with open(temporary, "xb", opener=partial(os.open, mode=0o666 if mode is None else 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            temporary.chmod(mode)
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(temporary: Path, path: Path) -> None:
    """Windows refuses while either file is open anywhere, as it is for a moment in a reader or a virus scanner."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(pause)
    temporary.replace(path)


@contextmanager
def held_back(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """A temporary file, which is copied to `stream` if the block ends well."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        shutil.copyfileobj(file, stream)
        stream.flush()
