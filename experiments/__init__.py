"""Whole experiments from a config. Names load on first use, so that `dubio --help` does not wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubio.experiments.api import Results, run
    from dubio.experiments.problems.datasets import Dataset
    from dubio.experiments.problems.objectives import Objective
    from dubio.experiments.tasks.base import Arm, Task
    from dubio.experiments.tasks.trial import Trial

__all__ = ["Arm", "Dataset", "Objective", "Results", "Task", "Trial", "run"]

_HOMES = {
    "Arm": "tasks.base",
    "Dataset": "problems.datasets",
    "Objective": "problems.objectives",
    "Task": "tasks.base",
    "Trial": "tasks.trial",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)
