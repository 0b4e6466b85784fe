"""What a run was made with, and how that differs from an earlier one."""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import dubio
from dubio.core.errors import listing

_LIBRARIES = "torch pyro-ppl gpytorch botorch gymnasium numba numpy scipy scikit-learn"
_SUBJECTS = {"versions": "versions", "data_sha256": "data, in", "code_sha256": "code, in"}


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES.split()}
    return {"dubio": dubio.__version__, "python": platform.python_version(), **libraries}


def read_json(path: Path) -> dict[str, Any] | None:
    """None for a file that is missing or was cut short."""
    try:
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def changes(before: dict[str, Any], now: dict[str, Any], subject: str) -> list[str]:
    """A sentence for each way in which `subject`, made with `before`, may not match what is made now."""
    sentences = []
    for key, noun in _SUBJECTS.items():
        old, new = before[key] if isinstance(before.get(key), dict) else {}, now.get(key, {})
        if names := [name for name in new if old.get(name, new[name]) != new[name]]:
            shown = [f"{name} {old[name]}, not {new[name]}" if key == "versions" else name for name in names]
            what = f"({'; '.join(shown)})" if key == "versions" else listing(shown)
            sentences.append(f"{subject} had other {noun} {what}, so results may differ")
    return sentences
