"""What several commands do with their options: build the settings that they name, and write to their paths."""

import os
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from dubio.core.errors import InputError
from dubio.core.files import has_contents, write_whole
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


def require_writable(option: str, path: Path | None, others: dict[str, Path | None], *, table: bool = False) -> None:
    """Fail before the work, not after it. `others` are the files that `path` must not overwrite, by their role.

    `--report` replaces only a page of dubio's, and `--out` only a model. A `table` is checked when it is known.
    """
    if path is None:
        return
    real = Path(os.path.realpath(path))
    for role, other in others.items():
        if other and (path.samefile(other) if path.exists() and other.exists() else real == other.resolve()):
            raise InputError(f"{option} {path} would overwrite {role}; choose another name")
    is_stream = path.exists() and not path.is_file()
    if path.is_dir() or not (is_stream or (real.parent.is_dir() and os.access(real.parent, os.W_OK))):
        raise InputError(f"{option} {path} must name a file in a folder that exists and can be written to")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{option} {path} is read-only; choose another name")
    what, is_one = ("report", _is_page) if option == "--report" else ("model", _is_model)
    if not table and has_contents(path) and not is_one(path):
        raise InputError(f"{option} {path} exists, and is not a {what} from dubio; delete it or choose another name")


def _is_page(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return " · dubio</title>".encode() in file.read(10_000)
    return False


def _is_model(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        # The kind comes early in a manifest that may be large.
        return b'"kind": "posterior"' in archive.open("manifest.json").read(200)
    return False


def write_page(path: Path, page: str) -> None:
    try:
        write_whole(path, page.encode())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
