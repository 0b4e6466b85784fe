"""Reads a TOML config into the same objects that Python users build, and writes it back with every default."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

import dubio.experiments.tasks  # noqa: F401  (registers the kinds of task)
from dubio.core.errors import InputError, listing, nearest
from dubio.core.settings import Count, checked, from_keys, from_table, to_table
from dubio.experiments.own_code import CODE_KEYS, NamedFunction, find_function
from dubio.experiments.own_files import NamedFile, relative_to
from dubio.experiments.tasks.base import Arm, Seeds, Task

MAX_CONFIG_BYTES = 16 * 2**20
_SHIPPED = Path(__file__).parent / "configs"
_TOP_KEYS = ("seeds", "threads", "task")


class Trial(NamedTuple):
    task: Task
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.task.name} / {self.arm.name} / seed {self.seed}"


@dataclass(frozen=True, eq=False)
class Experiment:
    name: str
    folder: Path  # where the user's own modules are looked for
    seeds: tuple[int, ...]
    threads: int
    tasks: tuple[tuple[Task, tuple[Arm, ...]], ...]

    def trials(self) -> list[Trial]:
        return [
            Trial(task, arm, seed) for task, arms in self.tasks for arm in arms for seed in task.seeds or self.seeds
        ]

    def resolved(self) -> str:
        """A config that gives the same experiment even if defaults change."""
        tasks = [to_table(task) | {"arm": [to_table(arm) for arm in arms]} for task, arms in self.tasks]
        return tomli_w.dumps(_written({"seeds": self.seeds, "threads": self.threads, "task": tasks}))

    def fingerprint(self, task: Task, arm: Arm) -> dict[str, Any]:
        """Everything but the seed that decides a trial's result, as it reads back from JSON."""
        tables = {"task": {k: v for k, v in to_table(task).items() if k != "seeds"}, "arm": to_table(arm)}
        settings = _written(tables, with_digests=True) | {"threads": self.threads, "data": data_hash(task)}
        return dict(json.loads(json.dumps(settings, default=str)))


def data_hash(task: Task) -> str:
    """A SHA-256 of the task's arrays and of any data that the config gives in place."""
    digest = hashlib.sha256(json.dumps(getattr(task, "arguments", None), default=str).encode())
    for array in task.arrays():
        digest.update(repr(tuple(array.shape)).encode() + array.numpy().tobytes())
    return digest.hexdigest()


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def read_config(source: str) -> Experiment:
    path = Path(source)
    if source in shipped_configs() and not path.is_file():
        path = _SHIPPED / f"{source}.toml"
    if not path.is_file():
        options = [*shipped_configs(), *(str(file) for file in path.parent.glob("*.toml"))]
        raise InputError(f"{source} is neither a file nor a shipped config; {nearest(source, options)}")
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise InputError(f"it is larger than the limit of {MAX_CONFIG_BYTES // 2**20} MiB")
        return parse_config(path.read_text(encoding="utf-8-sig"), path.stem, path.parent)
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None
    except (InputError, OSError) as error:
        raise InputError(f"{source}: {error}") from None


def parse_config(text: str, name: str, folder: Path) -> Experiment:
    with relative_to(folder):
        return _parsed(text, name, folder)


def _parsed(text: str, name: str, folder: Path) -> Experiment:
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}") from None
    for key in table:
        if key not in _TOP_KEYS:
            raise InputError(f"unknown key {key!r}; {nearest(key, _TOP_KEYS)}")
    seeds, threads = (
        checked(table.get("seeds", [0]), Seeds, "seeds"),
        checked(table.get("threads", 1), Count, "threads"),
    )
    tasks = []
    for place, entry in _entries(table, "task", "", "[[task]]"):
        if misspelt := [key for key in entry if key != "arm" and key.lower().rstrip("s") == "arm"]:
            raise InputError(f"{place}: unknown key {misspelt[0]!r}; did you mean 'arm'?")
        keys = _with_code({key: value for key, value in entry.items() if key != "arm"}, folder, place)
        task = from_table(keys, Task, place)  # type: ignore[type-abstract]
        arms = _entries(entry, "arm", f"{place}, ", "[[task.arm]]")
        tasks.append((task, tuple(from_keys(_with_code(arm, folder, at), task.arm_type, at) for at, arm in arms)))
    for task, built in tasks:
        for arm in built:
            task.check(arm)
    return Experiment(name, folder, seeds, threads, tuple(tasks))


def _entries(table: dict[str, Any], key: str, within: str, header: str) -> list[tuple[str, dict[str, Any]]]:
    """The tables of an array of named tables, each with a phrase that locates it."""
    entries = table.get(key)
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{within}there must be at least one {header} table, written with double brackets")
    names = [str(entry.get("name", number)) for number, entry in enumerate(entries, 1)]
    if repeated := sorted({repr(name) for name in names if names.count(name) > 1}):
        raise InputError(f"{within}more than one {key} is named {listing(repeated)}")
    return [(f"{within}{key} {name!r}", entry) for name, entry in zip(names, entries, strict=True)]


def _with_code(table: dict[str, Any], folder: Path, place: str) -> dict[str, Any]:
    result = dict(table)
    for key, value in table.items():
        if key in CODE_KEYS:
            try:
                result[key] = find_function(value, folder)
            except InputError as error:
                raise InputError(f"{place}, {key}: {error}") from None
        elif isinstance(value, dict) and "kind" in value:
            result[key] = _with_code(value, folder, f"{place}, {key}")
    return result


def _written(value: Any, with_digests: bool = False) -> Any:
    if isinstance(value, NamedFunction):
        return f"{value.name}@{value.digest}" if with_digests and not value.name.startswith("dubio.") else value.name
    if isinstance(value, NamedFile):
        return value.digest if with_digests else str(value.path)
    if isinstance(value, dict):
        return {key: _written(item, with_digests) for key, item in value.items()}
    return [_written(item, with_digests) for item in value] if isinstance(value, list | tuple) else value
