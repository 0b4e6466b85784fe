"""Experiments from Python."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
import torch

from dubio.core.errors import InputError, counted, warn
from dubio.core.settings import Count, checked
from dubio.experiments.config.parsing import parse_config, read_config
from dubio.experiments.config.serialization import as_config
from dubio.experiments.execution.runner import run_experiment
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.problems.objectives import Objective
from dubio.experiments.tasks.base import Arm, Task, Trial
from dubio.experiments.user_code.imports import IMPORTING, IMPORTS
from dubio.experiments.user_code.references import attribute_of

__all__ = ["Arm", "Dataset", "Objective", "Results", "Task", "Trial", "run"]


@dataclass(frozen=True, eq=False)
class Results:
    """What `run` returns.

    Args:
        folder: The run's folder.
        table: Its results.csv, with the columns task, arm, seed, step, metric and value.
        failures: The traceback of each trial that failed, by the trial's name.
    """

    folder: Path
    table: pd.DataFrame = field(repr=False)
    failures: dict[str, str] = field(repr=False)


def run(
    config: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    jobs: int = 1,
    cluster: Any = None,
) -> Results:
    """What `dubio run` does: runs the trials that `out` lacks, and writes results.csv and report.html.

    In a dictionary, and in `overrides`, a model, method or agent may be the object itself, and a `kind` may be a class.
    Your functions and classes must be defined at the top of a module or of the script. A failed trial warns.

    Args:
        config: A TOML file, a run's folder, a shipped config's name, or a dictionary of the same shape as a file.
        out: The run's folder. None is runs/NAME, for a config that has a name.
        overrides: Settings to change, such as `{"task.NAME.arm.NAME.KEY": value}`, where `*` stands for every name.
        seeds: Seeds for every task. None keeps the config's.
        jobs: How many trials run at once, in local processes.
        cluster: A Dask scheduler's address, or a Dask cluster, to run them on instead.
    """
    if IMPORTING.get():
        raise InputError(
            'the script is imported to find its functions and classes; put run() under `if __name__ == "__main__":`'
        )
    if not isinstance(config, str | PathLike | Mapping):
        raise InputError(f"the config cannot be {config!r:.80}: it should be a path, a name or a dictionary")
    jobs, folders = checked(jobs, Count, "jobs"), list[str]()
    name_of = partial(_name_of, folders=folders)
    changed = as_config(dict(overrides or {}), name_of, "overrides")
    listed = None if seeds is None else as_config(seeds, name_of, "seeds")
    try:
        if isinstance(config, Mapping):
            if out is None:
                raise InputError("a config that is a dictionary needs out, the run's folder")
            text = tomli_w.dumps(as_config(config, name_of, "the config"))
            experiment = parse_config(text, Path(out).name, Path.cwd(), changed, listed, folders)
        else:
            experiment = read_config(fspath(config), changed, listed, folders)
        for message in IMPORTS.unseen_changes():
            warn(message, UserWarning)
        folder = Path("runs") / experiment.name if out is None else Path(out)
        summary = run_experiment(experiment, folder, jobs, cluster)
    finally:
        IMPORTS.forget()
    for message in summary.warnings:
        warn(message, UserWarning)
    if summary.failures:
        warn(f"{counted(len(summary.failures), 'trial')} failed; see `failures` in the results", UserWarning)
    return Results(folder, summary.table, summary.failures)


def _name_of(value: Any, folders: list[str]) -> str:
    """The "module:name" of a function or a class. The folder in which that module is found is added to `folders`."""
    if isinstance(value, torch.nn.Module):
        raise InputError("a config cannot hold a torch module; in a dictionary, give a function that makes it")
    module, name = sys.modules.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
    if module is None or not name or attribute_of(module, name) is not value or not getattr(module, "__file__", None):
        how = "with class" if isinstance(value, type) else "with def" if name else 'and give it as "module:name",'
        raise InputError(
            f"{value!r:.80} has no name by which a config can find it again; "
            f"define it {how} at the top of a module or of the script"
        )
    file = Path(str(module.__file__)).resolve()
    dotted = module.__spec__.name if module.__spec__ else file.stem  # a script has none
    installed = dotted.partition(".")[0] in ("dubio", *sys.stdlib_module_names)
    if not installed and not {"site-packages", "dist-packages"} & set(file.parts):
        folders.append(str(file.parents[dotted.count(".") + (file.stem == "__init__")]))
    return f"{dotted}:{name}"
