"""Writing a file so that readers see the old contents or the new, never a part."""

import os
import uuid
from pathlib import Path

PARTIAL = ".*.partial"


def write_whole(path: Path, contents: bytes) -> None:
    temporary = path.with_name(PARTIAL.replace("*", uuid.uuid4().hex))
    try:
        with temporary.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
