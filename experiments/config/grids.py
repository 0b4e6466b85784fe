"""Grids and overrides: changes to a config's tables, made before anything is built from them."""

import copy
import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from dubio.core.errors import InputError, nearest
from dubio.experiments.tasks.base import MAX_NAME_LENGTH

Keys = tuple[str, ...]
_PART = r"""\s*(?:"([^"]*)"|'([^']*)'|([^."'=]+?))\s*"""
_FORM = "task.TASK.KEY=VALUE or task.TASK.arm.ARM.KEY=VALUE, where * stands for every name"


def _axes(grid: Any, place: str, within: Keys = ()) -> Iterator[tuple[Keys, list[Any]]]:
    if not isinstance(grid, dict):
        raise InputError(f"{place}: grid should be a table, such as grid = {{ method.members = [2, 5] }}")
    for key, values in grid.items():
        keys = (*within, *key.split("."))
        if isinstance(values, dict):
            yield from _axes(values, place, keys)
        elif not isinstance(values, list) or not values:
            raise InputError(f"{place}: the grid's {'.'.join(keys)} should be a list of one or more values")
        elif keys[0] in ("name", "arm", "grid"):
            raise InputError(f"{place}: a grid cannot vary {keys[0]}; each arm may have a grid of its own")
        else:
            yield keys, values


def grid_size(entry: dict[str, Any], place: str) -> int:
    return math.prod(len(values) for _, values in _axes(entry.get("grid", {}), place))


def _put(table: dict[str, Any], keys: Sequence[str], value: Any, place: str) -> None:
    for depth, key in enumerate(keys[:-1], 1):
        inner = table.setdefault(key, {})
        table[key] = inner = {"kind": inner} if isinstance(inner, str) else inner
        if not isinstance(inner, dict):
            raise InputError(f"{place}: cannot set {'.'.join(keys)}, because {'.'.join(keys[:depth])} is not a table")
        table = inner
    table[keys[-1]] = copy.deepcopy(value)


def _label(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(_label(item) if key == "kind" else f"{key}={_label(item)}" for key, item in value.items())
    if isinstance(value, list):
        return f"[{' '.join(map(_label, value))}]"
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else " ".join(str(value).split())


def expanded(entry: dict[str, Any], place: str) -> Iterator[dict[str, Any]]:
    """The task or arm at each point of its grid, named after that point, so that more points move no others."""
    axes = list(_axes(entry.get("grid", {}), place))
    rest = {key: value for key, value in entry.items() if key != "grid"}
    if not axes or not isinstance(rest.get("name"), str):
        yield rest
        return
    ends = [keys[-1] for keys, _ in axes]
    titles = [".".join(keys) if ends.count(keys[-1]) > 1 or keys[-1] == "kind" else keys[-1] for keys, _ in axes]
    for point in itertools.product(*(values for _, values in axes)):
        table = {key: value if key == "arm" else copy.deepcopy(value) for key, value in rest.items()}
        # A whole table is set before the keys inside it.
        for (keys, _), value in sorted(zip(axes, point, strict=True), key=lambda pair: len(pair[0][0])):
            _put(table, keys, value, place)
        name = f"{rest['name']} ({'; '.join(f'{t}={_label(value)}' for t, value in zip(titles, point, strict=True))})"
        if len(name) > MAX_NAME_LENGTH:
            name = f"{name[: MAX_NAME_LENGTH - 12]}...{hashlib.sha256(name.encode()).hexdigest()[:8]})"
        yield table | {"name": name}


def parse_override(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML, or else text."""
    if not (match := re.fullmatch(r"""((?:"[^"]*"|'[^']*'|[^="'])+)=(.*)""", text, re.DOTALL)):
        raise InputError(f"--set {text} should be KEY=VALUE, such as threads=2, or {_FORM}")
    try:
        return match[1], tomllib.loads(f"value = {match[2]}")["value"]
    except tomllib.TOMLDecodeError as error:
        if match[2].lstrip().startswith(("[", "{")):
            raise InputError(f"--set {text}: the value is not valid TOML: {error}") from None
        return match[1], match[2].strip()


def override(config: dict[str, Any], key: str, value: Any) -> None:
    """Set one dotted key, in which a task or an arm goes by its name. A grid no longer varies what is set."""
    place = f"the override {key}"
    if not re.fullmatch(rf"{_PART}(\.{_PART})*", key):
        raise InputError(f"{place} is not a dotted key; put a name with a dot in quotes")
    keys, tables = ["".join(match) for match in re.findall(rf"{_PART}(?:\.|$)", key)], [config]
    if len(keys) > 1 and keys[0] not in ("task", "seeds"):
        raise InputError(f"{place} should be {_FORM}")
    for level in ("task", "arm"):
        if keys[0] == level:
            if len(keys) < 3:
                raise InputError(f"{place} should be {_FORM}")
            entries = [e for t in tables if isinstance(t.get(level), list) for e in t[level] if isinstance(e, dict)]
            if not (tables := [entry for entry in entries if keys[1] in ("*", entry.get("name"))]):
                names = {str(entry.get("name")) for entry in entries}
                raise InputError(f"{place}: there is no {level} named {keys[1]!r}; {nearest(keys[1], names)}")
            keys = keys[2:]
    for table in tables:
        if "grid" in table:
            replaced = tuple(keys[1:] if keys[0] == "grid" else keys)
            axes = _axes(table["grid"], place)
            table["grid"] = {".".join(at): values for at, values in axes if at[: len(replaced)] != replaced}
            if keys[0] != "grid" and any(".".join(keys).startswith(f"{at}.") for at in table["grid"]):
                # The grid replaces the table that holds this key, so the key has to be set after it.
                table["grid"][".".join(keys)] = [value]
                continue
        _put(table, keys, value, place)
