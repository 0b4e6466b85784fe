"""Whole experiments from a config. Names load on first use, so that `dubio --help` does not wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubio.experiments.api import Arm, Dataset, Objective, Results, Task, Trial, run

__all__ = ["Arm", "Dataset", "Objective", "Results", "Task", "Trial", "run"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.api"), name)
