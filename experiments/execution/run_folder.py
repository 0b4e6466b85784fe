"""A run's folder. A trial is done exactly when its result.json exists, which is written last and whole."""

import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from dubio.core.errors import InputError, listing
from dubio.core.files import PARTIAL, write_whole
from dubio.core.settings import differences, keys_at_default
from dubio.experiments.config.experiment import Experiment, TrialSpec
from dubio.experiments.config.provenance import read_json, versions
from dubio.experiments.execution.jobs import TrialResult

FOLDER_FORMAT = 1
_RESULT_KEYS = {"settings", "versions", "fitted", "seconds", "warnings", "rows"}


def _folder_name(name: str) -> str:
    """The name itself if every file system keeps it apart from all others; otherwise a safe form with a hash."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower())
    if sys.platform == "win32" and re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", safe):  # devices, with any suffix
        safe += "-"
    return name if safe == name else f"{safe}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class RunFolder:
    def __init__(self, path: Path, experiment: Experiment) -> None:
        self.path, self._experiment = path, experiment
        self._fingerprints: dict[tuple[str, str], dict[str, Any]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        outputs = ("config.toml", "results.csv", "report.html", "run.json")
        try:
            record = read_json(self.path / "run.json") or {}
            ours = "format" in record or all((self.path / name).exists() for name in ("run.json", ".lock"))
            if not ours and (own := [name for name in outputs if (self.path / name).exists()]):
                raise InputError(f"{self.path} is not a run's folder, and its {listing(own)} would be overwritten")
            self.path.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path / ".lock", blocking=False):
                if record.get("format", FOLDER_FORMAT) != FOLDER_FORMAT:
                    raise InputError(f"{self.path} was written by a newer dubio; upgrade to go on with it")
                for left in [*self.path.glob(PARTIAL), *self.path.glob(f"trials/*/*/*/{PARTIAL}")]:
                    left.unlink()  # by a run that was killed while it wrote
                yield
        except filelock.Timeout:
            raise InputError(f"another run is using {self.path}; wait for it, or choose another --out") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; finished trials are kept") from error

    def finished(self, trial: TrialSpec) -> TrialResult | None:
        """The trial's stored result. One that was made with other settings, data or code is an error."""
        place = self._place(trial)
        stored = read_json(place / "result.json") or {}
        if not stored.keys() >= _RESULT_KEYS or not (fitted := place / stored["fitted"]).exists():
            return None
        self._require_same(trial, stored["settings"])
        if stored["fitted"] and fitted.stat().st_size != stored.get("fitted_bytes", fitted.stat().st_size):
            return None
        return TrialResult(
            [tuple(row) for row in stored["rows"]], stored["warnings"], stored["seconds"], stored["versions"]
        )

    def others(self, trials: Iterable[TrialSpec]) -> int:
        """How many trials it holds besides these. Other seeds of their arms must have had the same settings."""
        places = {self._place(trial): trial for trial in trials}
        arms = {place.parent: trial for place, trial in places.items()}
        others = sorted({file.parent for file in self.path.glob("trials/*/*/seed-*/result.json")} - places.keys())
        for place in others:
            if (seed := place.name.removeprefix("seed-")).isdecimal() and (trial := arms.pop(place.parent, None)):
                self.finished(trial._replace(seed=int(seed)))
        return len(others)

    def _require_same(self, trial: TrialSpec, before: dict[str, Any]) -> None:
        now = self._fingerprint(trial)
        if "code" not in before:
            now = self._experiment.fingerprint(trial.task, trial.arm, code_in_names=True)
        if before == now:
            return
        changed = differences(before, now, keys_at_default(trial.task, "task") | keys_at_default(trial.arm, "arm"))
        # Data that stand in the config are compared as settings, whatever the order of their keys.
        if changed := [key for key in changed if key != "data" or trial.task._arrays()]:
            settings = not any(key.partition(".")[0] in ("code", "data") for key in changed)
            kept = f"run {self.path / 'config.toml'} with --out {self.path} to keep its settings"
            back = kept if settings else "undo the change"
            raise InputError(
                f"{self.path} holds {trial} from before a change to {listing(changed)}; choose another --out, "
                f"delete {self._place(trial).parent} to run that arm again, or {back}"
            )

    def keep(self, trial: TrialSpec, result: TrialResult) -> None:
        place = self._place(trial)
        for file in self._experiment.files:
            file.require_unchanged()
        place.mkdir(parents=True, exist_ok=True)
        if result.saved_name:
            write_whole(place / result.saved_name, result.saved, through_link=False)
        record = {
            "settings": self._fingerprint(trial),
            "versions": result.versions,
            "fitted": result.saved_name,
            "fitted_bytes": len(result.saved),
            "seconds": result.seconds,
            "warnings": result.warnings,
            "rows": result.rows,
        }
        write_whole(place / "result.json", json.dumps(record).encode(), through_link=False)

    def describe(self) -> dict[str, Any]:
        """Write the resolved config, the versions and the hashes of the data and of the user's code."""
        experiment = self._experiment
        record = {"versions": versions(), "data_sha256": experiment.data_hashes, "code_sha256": experiment.code_hashes}
        self.write("run.json", json.dumps({"format": FOLDER_FORMAT} | record, indent=2) + "\n")
        self.write("config.toml", experiment.resolved(self.path, record))
        return record

    def write(self, name: str, text: str) -> None:
        write_whole(self.path / name, text.encode(), through_link=False)

    def _fingerprint(self, trial: TrialSpec) -> dict[str, Any]:
        if (key := (trial.task.name, trial.arm.name)) not in self._fingerprints:
            self._fingerprints[key] = self._experiment.fingerprint(trial.task, trial.arm)
        return self._fingerprints[key]

    def _place(self, trial: TrialSpec) -> Path:
        names = map(_folder_name, (trial.task.name, trial.arm.name))
        return self.path.joinpath("trials", *names, f"seed-{trial.seed}")
