"""An experiment: its trials, what decides their results, and the config that gives it again."""

import hashlib
import json
import os
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from dubio.experiments.config.serialization import as_config
from dubio.experiments.tasks.base import Arm, Task
from dubio.experiments.user_code.files import TrackedFile
from dubio.experiments.user_code.references import LazyCallable, UserCode


class TrialSpec(NamedTuple):
    task: Task
    arm: Arm
    seed: int

    def __str__(self) -> str:
        return f"{self.task.name} / {self.arm.name} / seed {self.seed}"


@dataclass(frozen=True, eq=False)
class Experiment:
    name: str
    folders: tuple[Path, ...]  # where the user's files and modules are looked for
    seeds: tuple[int, ...]
    threads: int
    tasks: tuple[tuple[Task, tuple[Arm, ...]], ...]
    code: UserCode
    files: tuple[TrackedFile, ...] = ()  # that the user's code reads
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
            for array in task._arrays():
                digest.update(repr(tuple(array.shape)).encode() + array.numpy().tobytes())
            for file in _files_in(task):
                digest.update(file.digest.encode())
            hashes[task.name] = digest.hexdigest()
        return hashes

    @cached_property
    def code_hashes(self) -> dict[str, str]:
        found = {file: digest for digests in self.code.digests.values() for file, digest in digests.items()}
        return found | {file.name: file.digest for file in self.files}

    def timed_arms(self) -> list[str]:
        """Those with a budget in seconds, whose results depend on the machine's speed."""

        def timed(table: Any) -> bool:
            return isinstance(table, dict) and ("seconds" in table or any(map(timed, table.values())))

        return [f"{task.name} / {arm.name}" for task, arms in self.tasks for arm in arms if timed(self._written(arm))]

    def resolved(self, place: Path | None = None, recorded: dict[str, Any] | None = None) -> str:
        """A config, to be kept in the folder `place`, that gives the same experiment even if defaults change."""
        tasks = [self._written(task) | {"arm": list(map(self._written, arms))} for task, arms in self.tasks]
        files = {"files": [file.name for file in self.files]} if self.files else {}
        table: dict[str, Any] = {"seeds": self.seeds, "threads": self.threads, **files, "task": tasks}
        sources = [source.path for found in self.code.sources.values() for source in found.values()]
        if place and (sources or self.files or _files_in(self.tasks)):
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

        def mark(named: Any) -> str:
            if isinstance(named, TrackedFile):
                return named.digest
            code.update(self.code.digests_of(named))
            if code_in_names and isinstance(named, LazyCallable):
                return named.name_with_digest()
            return self.code.name_of(named)

        settings = as_config({"task": task, "arm": arm}, mark, f"{task.name} / {arm.name}")
        settings["task"].pop("seeds", None)
        settings |= {"threads": self.threads, "data": self.data_hashes[task.name]}
        return dict(json.loads(json.dumps(settings | ({} if code_in_names else {"code": code}), default=str)))

    def _written(self, settings: Task | Arm) -> Any:
        def name_of(named: Any) -> str:
            return named.name if isinstance(named, TrackedFile) else self.code.name_of(named)

        return as_config(settings, name_of, repr(settings.name))


def _files_in(settings: Any) -> list[TrackedFile]:
    found: list[Any] = []
    as_config(settings, found.append, "the config")
    return [value for value in found if isinstance(value, TrackedFile)]
