"""Experiments from Python."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
import torch

from dubio.core.errors import InputError, counted, warn
from dubio.core.records import KINDS
from dubio.core.settings import Count, Settings, checked, plain, to_table
from dubio.experiments.config import parse_config, read_config
from dubio.experiments.own_imports import IMPORTING, IMPORTS
from dubio.experiments.running import run_experiment


@dataclass(frozen=True, eq=False)
class Results:
    """`table` is results.csv as a DataFrame, and `failures` has the traceback of each trial that failed."""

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
    """What `dubio run` does. `config` is a file, a shipped config's name, or a dictionary of the same shape.

    In a dictionary, and in `overrides` (`{"task.NAME.arm.NAME.KEY": value}`), a model, method or agent may be the
    object itself, and a function may be itself if it is defined at the top of a module or of the script.
    `cluster` is a Dask scheduler's address, or a Dask cluster. A failed trial warns.
    """
    if IMPORTING.get():
        raise InputError('the script is imported to find its functions; put run() under `if __name__ == "__main__":`')
    if not isinstance(config, str | PathLike | Mapping):
        raise InputError(f"the config cannot be {config!r:.80}: it should be a path, a name or a dictionary")
    jobs, folders = checked(jobs, Count, "jobs"), list[str]()
    changed = _as_toml(dict(overrides or {}), folders, "overrides")
    listed = None if seeds is None else _as_toml(seeds, folders, "seeds")
    try:
        if isinstance(config, Mapping):
            if out is None:
                raise InputError("a config that is a dictionary needs out, the run's folder")
            text = tomli_w.dumps(_as_toml(config, folders, "the config"))
            experiment = parse_config(text, Path(out).name, Path.cwd(), changed, listed, folders)
        else:
            experiment = read_config(fspath(config), changed, listed, folders)
        for doubt in IMPORTS.unseen_changes():
            warn(doubt, UserWarning)
        folder = Path("runs") / experiment.name if out is None else Path(out)
        summary = run_experiment(experiment, folder, jobs, cluster)
    finally:
        IMPORTS.forget()
    for doubt in summary.warnings:
        warn(doubt, UserWarning)
    if summary.failures:
        warn(f"{counted(len(summary.failures), 'trial')} failed; see `failures` in the results", UserWarning)
    return Results(folder, summary.table, summary.failures)


def _as_toml(value: Any, folders: list[str], place: str) -> Any:
    """`value` as a config file would hold it. The folders of the functions in it are added to `folders`."""
    if isinstance(value, Settings):
        value = to_table(value)
    if isinstance(value, Mapping):
        cls = KINDS.get(kind) if isinstance(kind := value.get("kind"), str) else None
        given = {str(key): item for key, item in value.items() if item is not None or getattr(cls, key, 0) is not None}
        return {key: _as_toml(item, folders, f"{place}, {key}") for key, item in given.items()}
    if isinstance(value, torch.nn.Module):
        raise InputError(
            f"{place}: a config cannot hold a torch module; in a dictionary, give a function that makes it"
        )
    if callable(value):
        return _name_of(value, folders, place)
    if isinstance(value := plain(value), list | tuple | range):
        return [_as_toml(item, folders, place) for item in value]
    if isinstance(value, PathLike):
        return fspath(value)
    if value is not None and not isinstance(value, str | int | float):
        raise InputError(f"{place}: a config cannot hold {value!r:.80}")
    if value is None and re.search(r"(\.|, )(options|arguments)(\.|, )", place):
        raise InputError(f"{place}: a config cannot pass None to your code; leave it out, and make it the default")
    return "none" if value is None else value


def _name_of(function: Any, folders: list[str], place: str) -> str:
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__name__", "")
    if isinstance(function, type) and issubclass(function, Settings):
        raise InputError(f"{place} is the class {name}; call it: {name}()")
    if module is None or getattr(module, name, None) is not function or not getattr(module, "__file__", None):
        raise InputError(
            f"{place}: {function!r:.80} has no name by which a config can find it again; "
            "define it with def at the top of a module or of the script"
        )
    file = Path(str(module.__file__)).resolve()
    dotted = module.__spec__.name if module.__spec__ else file.stem  # a script has none
    installed = dotted.partition(".")[0] in ("dubio", *sys.stdlib_module_names)
    if not installed and not {"site-packages", "dist-packages"} & set(file.parts):
        folders.append(str(file.parents[dotted.count(".") + (file.stem == "__init__")]))
    return f"{dotted}:{name}"
