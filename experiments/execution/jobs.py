"""What goes to another process, and what comes back. Dask's scheduler imports this too, so it loads nothing heavy."""

import traceback
import uuid
from contextlib import chdir, suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from pickle import PicklingError
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

import dubio

if TYPE_CHECKING:
    from dubio.experiments.config.experiment import Experiment


class TrialIndex(NamedTuple):
    """A trial, by the positions of its task and arm."""

    task: int
    arm: int
    seed: int


class TrialResult(NamedTuple):
    rows: list[tuple[int, str, float]]  # step, metric, value
    warnings: list[str]
    seconds: float
    versions: dict[str, str]  # of the process that ran it
    saved_name: str = ""  # empty if the task saved nothing
    saved: bytes = b""
    failure: str = ""  # a traceback

    @classmethod
    def failed(cls, failure: str, seconds: float = 0.0) -> "TrialResult":
        return cls([], [], seconds, {}, failure=failure)


class Job:
    """The task with the data that were hashed, its arms, and the user's code. A worker reads no config."""

    def __init__(self, experiment: "Experiment", task: int, *, shares_disk: bool) -> None:
        from dubio.experiments.user_code.imports import IMPORTS

        self.token, self.version, self.threads = uuid.uuid4().hex, dubio.__version__, experiment.threads
        found = {name: source for sources in experiment.code.sources.values() for name, source in sources.items()}
        self.sources = {name: (str(source.path), source.contents, source.digest) for name, source in found.items()}
        self.folders = [str(folder) for folder in experiment.code.folders] if shares_disk else None
        self.files = {} if shares_disk else {file.name: file.contents() for file in experiment.files}
        self.code, self.modules = experiment.code.token, list(experiment.code.sources)
        try:
            self.contents = cloudpickle.dumps((experiment.tasks[task], IMPORTS.default_type))
        except (TypeError, RuntimeError, PicklingError) as error:
            name = experiment.tasks[task][0].name
            raise dubio.InputError(f"the task {name!r} cannot be sent to another process: {error}") from error

    def __sizeof__(self) -> int:
        return len(self.contents) + sum(map(len, self.files.values()))

    def __hash__(self) -> int:
        return hash(self.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.token == self.token


@lru_cache(1)
def _unpacked_job(job: Job) -> tuple[Any, Path]:
    """The task and its arms, and the folder to work in, which stands for the user's if the disk is not shared."""
    from dubio.experiments.user_code.files import unpacked
    from dubio.experiments.user_code.imports import IMPORTS
    from dubio.experiments.user_code.sources import SourceFile

    if job.version != dubio.__version__:
        raise dubio.InputError(f"the worker has dubio {dubio.__version__}, not {job.version}; install the same")
    home = None
    if job.folders is None:
        home = unpacked(job.files | {name: contents for name, (_, contents, _) in job.sources.items()})
    sources = {
        name: SourceFile(home / name if home else Path(path), contents, digest)
        for name, (path, contents, digest) in job.sources.items()
    }
    if IMPORTS.owner != job.code:
        IMPORTS.forget()
        IMPORTS.add([home] if home else [Path(folder) for folder in job.folders or ()], sources)
        IMPORTS.owner = job.code
    with chdir(home or Path.cwd()):
        for module in job.modules:
            # One that only loads data may not import here. If a trial needs it, that trial will say what is wrong.
            with suppress(Exception, SystemExit), IMPORTS.importing():
                import_module(module)
        with IMPORTS.importing():
            contents, default_type = cloudpickle.loads(job.contents)
    IMPORTS.default_type = default_type
    return contents, home or Path.cwd()


def run_job(job: Job, index: TrialIndex) -> TrialResult:
    from dubio.experiments.config.experiment import TrialSpec
    from dubio.experiments.execution.trials import run_trial

    try:
        (task, arms), home = _unpacked_job(job)
    except Exception:
        return TrialResult.failed(traceback.format_exc())
    with chdir(home):
        return run_trial(TrialSpec(task, arms[index.arm], index.seed), job.threads)
