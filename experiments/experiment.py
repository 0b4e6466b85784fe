"""An experiment: its trials, what decides their results, and the config that gives it again."""

import hashlib
import json
import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from dubio.core.settings import to_table
from dubio.experiments.own_code import BUILT_BY, NamedFunction, OwnCode
from dubio.experiments.own_files import NamedFile
from dubio.experiments.tasks.base import Arm, Task


class Trial(NamedTuple):
    task: Task
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.task.name} / {self.arm.name} / seed {self.seed}"


def _written(value: Any, own: Callable[[Any], Any]) -> Any:
    """Tables of plain values, with `own(value)` for each of the user's functions and files."""
    if isinstance(value, NamedFunction | NamedFile):
        return own(value)
    if hasattr(value, BUILT_BY):
        return own(NamedFunction(getattr(value, BUILT_BY)))
    if isinstance(value, dict):
        return {key: _written(item, own) for key, item in value.items()}
    return [_written(item, own) for item in value] if isinstance(value, list | tuple) else value


def _files_in(table: Any) -> list[NamedFile]:
    found: list[Any] = []
    _written(table, found.append)
    return [value for value in found if isinstance(value, NamedFile)]


@dataclass(frozen=True, eq=False)
class Experiment:
    name: str
    folders: tuple[Path, ...]  # where the user's files and modules are looked for
    seeds: tuple[int, ...]
    threads: int
    tasks: tuple[tuple[Task, tuple[Arm, ...]], ...]
    code: OwnCode
    files: tuple[NamedFile, ...] = ()  # that the user's code reads
    recorded: tuple[dict[str, Any], ...] = ()  # the provenance of an earlier run of this config
    earlier_results: Path | None = None

    @cached_property
    def data_hashes(self) -> dict[str, str]:
        """For each task, a SHA-256 of its arrays and of any data that the config gives in place."""
        hashes = {}
        for task, _ in self.tasks:
            if isinstance(given := getattr(task, "arguments", None), dict):
                given = tomllib.loads(tomli_w.dumps(given))  # in the order that the resolved config will have
            digest = hashlib.sha256(json.dumps(given, default=str).encode())
            for array in task.arrays():
                digest.update(repr(tuple(array.shape)).encode() + array.numpy().tobytes())
            for file in _files_in(to_table(task)):
                digest.update(file.digest.encode())
            hashes[task.name] = digest.hexdigest()
        return hashes

    @cached_property
    def code_hashes(self) -> dict[str, str]:
        found = {file: digest for module in self.code.sources for file, digest in self.code.digests(module).items()}
        return found | {file.name: file.digest for file in self.files}

    def timed_arms(self) -> list[str]:
        """Those with a budget in seconds, whose results depend on the machine's speed."""

        def timed(table: Any) -> bool:
            return isinstance(table, dict) and ("seconds" in table or any(map(timed, table.values())))

        return [f"{task.name} / {arm.name}" for task, arms in self.tasks for arm in arms if timed(to_table(arm))]

    def resolved(self, place: Path | None = None, recorded: dict[str, Any] | None = None) -> str:
        """A config, to be kept in the folder `place`, that gives the same experiment even if defaults change."""
        top: dict[str, Any] = {"seeds": self.seeds, "threads": self.threads} | (
            {"files": self.files} if self.files else {}
        )
        tasks = [to_table(task) | {"arm": [to_table(arm) for arm in arms]} for task, arms in self.tasks]
        table = _written(top | {"task": tasks}, lambda own: own.name)
        sources = [source.path for found in self.code.sources.values() for source in found.values()]
        if place and (sources or _files_in([top, tasks])):
            used = [folder for folder in self.folders if folder.is_dir()]
            used += [Path.cwd()] * any(not any(map(path.is_relative_to, used)) for path in sources)
            # Relative, for when the whole project moves; then absolute, for when only this file does.
            names = [*(os.path.relpath(folder, place.resolve()) for folder in used), *map(str, used)]
            table = {"folders": list(dict.fromkeys(names))} | table
        return tomli_w.dumps(table | ({"recorded": recorded} if recorded else {}))

    def fingerprint(self, task: Task, arm: Arm, *, code_in_names: bool = False) -> dict[str, Any]:
        """Everything but the seed that decides a trial's result, as it reads back from JSON.

        Results that have no "code" key hold each module's hash in the function's name instead.
        """
        code = {file.name: file.digest for file in self.files}

        def mark(own: NamedFunction | NamedFile) -> str:
            if isinstance(own, NamedFile):
                return own.digest
            code.update(digests := self.code.digests(own.name))
            return f"{own.name}@{own.file_digest()}" if code_in_names and digests and own.is_function() else own.name

        tables = {"task": {k: v for k, v in to_table(task).items() if k != "seeds"}, "arm": to_table(arm)}
        settings = _written(tables, mark) | {"threads": self.threads, "data": self.data_hashes[task.name]}
        return dict(json.loads(json.dumps(settings | ({} if code_in_names else {"code": code}), default=str)))
