"""What several commands do with their options: build the settings that they name, and write to their paths."""

import os
import tomllib
from pathlib import Path
from typing import Any

from dubio.core.errors import InputError
from dubio.core.files import write_whole
from dubio.core.settings import from_table
from dubio.experiments.user_code.references import UserCode, user_errors


def named_settings(text: str | None, family: Any, option: str, code: UserCode) -> Any:
    """The member of `family` that an option names, by a kind or by an inline table."""
    if text is None:
        return None
    try:
        table = tomllib.loads(f"value = {text}")["value"] if text.lstrip().startswith("{") else text
    except tomllib.TOMLDecodeError as error:
        raise InputError(f'{option} takes a kind, or a table like {{ kind = "...", key = 1 }}: {error}') from None
    with user_errors(option):
        return from_table(table, family, option, code.resolve)


def require_writable(option: str, path: Path | None, others: dict[str, Path | None]) -> None:
    """Fail before the work, not after it. `others` are the files that `path` must not overwrite, by their role."""
    if path is None:
        return
    for role, other in others.items():
        if other and (path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()):
            raise InputError(f"{option} {path} would overwrite {role}; choose another name")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{option} {path} must name a file in a folder that exists and can be written to")


def write_page(path: Path, page: str) -> None:
    try:
        write_whole(path, page.encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
