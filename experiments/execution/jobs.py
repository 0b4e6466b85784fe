"""What goes to another process, and what comes back. Dask's scheduler imports this too, so it loads nothing heavy."""

import uuid
from pickle import PicklingError
from typing import TYPE_CHECKING, NamedTuple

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
