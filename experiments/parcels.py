"""A task on its way to another process. A cluster's scheduler imports this too, so it loads nothing heavy."""

import contextlib
import traceback
import uuid
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cloudpickle

import dubio
from dubio.experiments.outcomes import Outcome

if TYPE_CHECKING:
    from dubio.experiments.experiment import Experiment


class Ticket(NamedTuple):
    """A trial, by the positions of its task and arm."""

    task: int
    arm: int
    seed: int


class Parcel:
    """The task with the data that were hashed, its arms, and the user's code. A worker reads no config."""

    def __init__(self, experiment: "Experiment", task: int, *, shares_disk: bool) -> None:
        self.token, self.version, self.threads = uuid.uuid4().hex, dubio.__version__, experiment.threads
        found = {name: source for sources in experiment.code.sources.values() for name, source in sources.items()}
        self.sources = {name: (str(source.path), source.contents, source.digest) for name, source in found.items()}
        self.folders = [str(folder) for folder in experiment.code.folders] if shares_disk else None
        self.files = {} if shares_disk else {file.name: file.path.read_bytes() for file in experiment.files}
        self.contents = cloudpickle.dumps(experiment.tasks[task])

    def __sizeof__(self) -> int:
        return len(self.contents) + sum(map(len, self.files.values()))

    def __hash__(self) -> int:
        return hash(self.token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parcel) and other.token == self.token


@lru_cache(1)
def _opened(parcel: Parcel) -> tuple[Any, Path | None]:
    """The task and its arms, and the folder that stands for the user's if the disk is not shared."""
    from dubio.experiments.own_code import importing, use_sources
    from dubio.experiments.own_files import unpacked
    from dubio.experiments.sources import Source

    if parcel.version != dubio.__version__:
        raise dubio.InputError(f"the worker has dubio {dubio.__version__}, not {parcel.version}; install the same")
    home = None
    if parcel.folders is None:
        home = unpacked(parcel.files | {name: contents for name, (_, contents, _) in parcel.sources.items()})
    sources = {
        name: Source(home / name if home else Path(path), contents, digest)
        for name, (path, contents, digest) in parcel.sources.items()
    }
    use_sources([home] if home else [Path(folder) for folder in parcel.folders or ()], sources)
    with importing():
        return cloudpickle.loads(parcel.contents), home


def run_from(parcel: Parcel, ticket: Ticket) -> Outcome:
    from dubio.experiments.experiment import Trial
    from dubio.experiments.trials import run_trial

    try:
        (task, arms), home = _opened(parcel)
    except Exception:
        return Outcome.failed(traceback.format_exc())
    with contextlib.chdir(home) if home else contextlib.nullcontext():
        return run_trial(Trial(task, arms[ticket.arm], ticket.seed), parcel.threads)
