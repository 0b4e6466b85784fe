"""A run's folder. A trial is done exactly when its result.json exists, which is written last and whole."""

import hashlib
import json
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

import dubio
from dubio.core.errors import InputError, listing
from dubio.core.files import write_whole
from dubio.core.progress import note
from dubio.core.settings import differences, keys_at_default
from dubio.experiments.config import Experiment, Trial, data_hash
from dubio.experiments.trials import Outcome

FOLDER_FORMAT = 1
_LIBRARIES = "torch pyro-ppl gpytorch botorch gymnasium numba numpy scipy scikit-learn"


@cache
def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in _LIBRARIES.split()}
    return {"dubio": dubio.__version__, "python": platform.python_version(), **libraries}


def _folder_name(name: str) -> str:
    """The name itself if every file system keeps it apart from all others; otherwise a safe form with a hash."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower())
    return name if safe == name else f"{safe}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


class RunFolder:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path, self._experiment = path, experiment
        self._fingerprints = {
            (task.name, arm.name): experiment.fingerprint(task, arm) for task, arms in experiment.tasks for arm in arms
        }

    @contextmanager
    def locked(self) -> Iterator[None]:
        outputs = ("config.toml", "results.csv", "report.html")
        if not (self.path / "run.json").exists() and (own := [name for name in outputs if (self.path / name).exists()]):
            raise InputError(f"{self.path} is not a run's folder, and its {listing(own)} would be overwritten")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".lock", blocking=False):
                yield
        except filelock.Timeout:
            raise InputError(f"another run is using {self.path}; wait for it, or choose another --out") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error

    def finished(self, trial: Trial) -> Outcome | None:
        """The trial's stored outcome. One that was made with other settings, data or code is an error."""
        place = self._place(trial)
        if (stored := _read_json(place / "result.json")) is None or not (place / stored["fitted"]).exists():
            return None
        defaults = keys_at_default(trial.task, "task") | keys_at_default(trial.arm, "arm")
        if changed := differences(stored["settings"], self._fingerprints[trial.task.name, trial.arm.name], defaults):
            raise InputError(
                f"{self.path} holds {trial} from before a change to {listing(changed)}; choose another --out, "
                f"delete {place.parent} to run that arm again, or run {self.path / 'config.toml'} to keep its settings"
            )
        return Outcome([tuple(row) for row in stored["rows"]], stored["warnings"], stored["seconds"])

    def keep(self, trial: Trial, outcome: Outcome) -> None:
        place, fitted = self._place(trial), f"{trial.task.saved_as}.dubio"
        place.mkdir(parents=True, exist_ok=True)
        write_whole(place / fitted, outcome.fitted)
        record = {
            "settings": self._fingerprints[trial.task.name, trial.arm.name],
            "versions": versions(),
            "fitted": fitted,
            "seconds": outcome.seconds,
            "warnings": outcome.warnings,
            "rows": outcome.rows,
        }
        write_whole(place / "result.json", json.dumps(record).encode())

    def describe(self) -> dict[str, Any]:
        """Write the resolved config, the versions and the hashes of the data."""
        hashes = {task.name: data_hash(task) for task, _ in self._experiment.tasks}
        record = {"format": FOLDER_FORMAT, "versions": versions(), "data_sha256": hashes}
        before = _read_json(self.path / "run.json") or record
        if before.get("format") != FOLDER_FORMAT:
            raise InputError(f"{self.path} was not written by this version of dubio or an earlier one")
        if changed := differences(before["versions"], record["versions"]):
            note(f"the trials already in {self.path} ran under other versions of {listing(changed)}")
        self.write("run.json", json.dumps(record, indent=2) + "\n")
        self.write("config.toml", self._experiment.resolved())
        return record

    def write(self, name: str, text: str) -> None:
        write_whole(self.path / name, text.encode())

    def _place(self, trial: Trial) -> Path:
        return (
            self.path / "trials" / _folder_name(trial.task.name) / _folder_name(trial.arm.name) / f"seed-{trial.seed}"
        )
