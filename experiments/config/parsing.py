"""Reads a config into the same objects that Python users build."""

import re
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

import dubio.experiments.tasks  # noqa: F401  (registers the kinds of task)
from dubio.core.errors import InputError, listing, nearest
from dubio.core.isolation import seeded
from dubio.core.settings import Count, checked, from_keys, from_table
from dubio.experiments.config.experiment import Experiment
from dubio.experiments.config.grids import expanded, grid_size, override
from dubio.experiments.config.provenance import read_json
from dubio.experiments.tasks.base import MAX_TRIALS, Arm, Seeds, Task
from dubio.experiments.user_code.files import UserFile, parse_toml, read_toml_text, relative_to
from dubio.experiments.user_code.references import UserCode, located, user_errors

MAX_CONFIG_BYTES = 64 * 2**20
MAX_ARMS = 20_000
_Threads = Annotated[Count, Field(le=1024)]
_SHIPPED = Path(__file__).parent / "shipped"
_TOP_KEYS = ("seeds", "threads", "task", "files", "folders", "recorded")


def shipped_configs() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def shipped_title(name: str) -> str:
    """The first sentence of the comment with which a shipped config begins."""
    lines = (_SHIPPED / f"{name}.toml").read_text(encoding="utf-8").splitlines()
    comment = " ".join(line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
    return comment.partition(". ")[0].rstrip(".")


def read_config(
    source: str, overrides: Mapping[str, Any] = {}, seeds: Any = None, also_in: Sequence[str] = ()
) -> Experiment:
    path = Path(source)
    if source in shipped_configs() and not path.is_file():
        path = _SHIPPED / f"{source}.toml"
    if "\n" in source:
        raise InputError("the config should be a file's path, not its text")
    if (path / "run.json").is_file():
        path = path / "config.toml"
    if not path.is_file():
        options = [*shipped_configs(), *(str(file) for file in path.parent.glob("*.toml"))]
        raise InputError(f"{source} is neither a file nor a shipped config; {nearest(source, options)}")
    try:
        experiment = parse_config(
            read_toml_text(path, MAX_CONFIG_BYTES), path.stem, path.parent, overrides, seeds, also_in
        )
    except (InputError, OSError) as error:
        raise InputError(f"{source}: {error}") from None
    if path.name == "config.toml" and (record := read_json(path.with_name("run.json"))):
        earlier = path.with_name("results.csv") if not overrides and seeds is None else None
        return replace(experiment, recorded=(*experiment.recorded, record), earlier_results=earlier)
    return experiment


def parse_config(
    text: str,
    name: str,
    folder: Path,
    overrides: Mapping[str, Any] = {},
    seeds: Any = None,
    also_in: Sequence[str] = (),
) -> Experiment:
    """Files and modules are looked for in the config's folders, which start from `folder`, and `also_in` these."""
    table = parse_toml(text)
    for key, value in overrides.items():
        override(table, key, value)
    if seeds is not None:
        override(table, "seeds", seeds)
        for _, entry in _named_tables(table, "task", "", "[[task]]"):
            entry.pop("seeds", None)
    for key in table:
        if key not in _TOP_KEYS:
            raise InputError(f"unknown key {key!r}; {nearest(key, _TOP_KEYS)}")
    places = checked(table.get("folders", ["."]), tuple[str, ...], "folders")
    folders = tuple(dict.fromkeys((folder / place).resolve() for place in (*(places or ["."]), *also_in)))
    with relative_to(folders), seeded(0), redirect_stdout(sys.stderr):
        return _build_experiment(table, name, folders)


def parse_seeds(text: str) -> list[int]:
    """Such as 0,1,5 or 0-9."""
    parts = [re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part) for part in text.split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) if part else range(0) for part in parts]
    if not all(ranges):
        raise InputError(f"--seeds {text} should list whole numbers or rising ranges, such as 0,1,5 or 0-9")
    if sum(map(len, ranges)) > MAX_TRIALS:
        raise InputError(f"--seeds {text} is more than the limit of {MAX_TRIALS:,} trials")
    return [seed for seeds in ranges for seed in seeds]


def _build_experiment(table: dict[str, Any], name: str, folders: tuple[Path, ...]) -> Experiment:
    seeds = checked(table.get("seeds", [0]), Seeds, "seeds")
    threads = checked(table.get("threads", 1), _Threads, "threads")
    files = checked(table.get("files", []), tuple[UserFile, ...], "files")
    if outside := [file.name for file in files if Path(file.name).is_absolute() or ".." in Path(file.name).parts]:
        raise InputError(f"files must be below the config's folder, but {listing(outside)} is not")
    recorded = (checked(table["recorded"], dict[str, Any], "recorded"),) if "recorded" in table else ()
    entries = _named_tables(table, "task", "", "[[task]]")
    _require_within_limits(entries, len(seeds))
    code, tasks = UserCode(folders), []
    for place, entry in _grid_points(entries, "task", ""):
        keys = {key: value for key, value in entry.items() if key != "arm"}
        with user_errors(place):
            task = from_table(keys, Task, place, code.resolve)  # type: ignore[type-abstract]
        with located(place):
            task._arrays()  # so that faulty data are found before any work, and workers are sent what was hashed
        arms = _grid_points(_named_tables(entry, "arm", f"{place}, ", "[[task.arm]]"), "arm", f"{place}, ")
        tasks.append((task, tuple(_arm(task, arm, at, code) for at, arm in arms)))
    return Experiment(name, folders, seeds, threads, tuple(tasks), code, files, recorded)


def _arm(task: Task, table: dict[str, Any], place: str, code: UserCode) -> Arm:
    with user_errors(place):
        arm = from_keys(table, task.Arm, place, code.resolve)
    with user_errors(f"{place}: the task's check"), located(place):
        task.check(arm)
    return arm


def _require_within_limits(tasks: list[tuple[str, dict[str, Any]]], seeds: int) -> None:
    """Counted before any grid is laid out."""
    arms = trials = 0
    for place, task in tasks:
        if misspelt := [key for key in task if key != "arm" and key.lower().rstrip("s") == "arm"]:
            raise InputError(f"{place}: unknown key {misspelt[0]!r}; did you mean 'arm'?")
        if isinstance(task.get("grid"), dict) and any(key.partition(".")[0] == "seeds" for key in task["grid"]):
            raise InputError(f"{place}: a grid cannot vary seeds; list them under seeds")
        own = sum(grid_size(arm, at) for at, arm in _named_tables(task, "arm", f"{place}, ", "[[task.arm]]"))
        arms += (count := own * grid_size(task, place))
        trials += count * (len(checked(task["seeds"], Seeds, f"{place}: seeds")) if "seeds" in task else seeds)
    for count, limit, noun in ((arms, MAX_ARMS, "arms"), (trials, MAX_TRIALS, "trials")):
        if count > limit:
            raise InputError(f"it has {count:,} {noun} with its grids, and the limit is {limit:,}; split it up")


def _named_tables(table: dict[str, Any], key: str, within: str, header: str) -> list[tuple[str, dict[str, Any]]]:
    """The tables of an array of named tables, each with a phrase that locates it."""
    entries = table.get(key)
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{within}there must be at least one {header} table, written with double brackets")
    names = [str(entry.get("name", number)) for number, entry in enumerate(entries, 1)]
    if repeated := sorted(repr(name) for name, count in Counter(names).items() if count > 1):
        raise InputError(f"{within}more than one {key} is named {listing(repeated)}")
    return [(f"{within}{key} {name!r}", entry) for name, entry in zip(names, entries, strict=True)]


def _grid_points(entries: list[tuple[str, dict[str, Any]]], key: str, within: str) -> list[tuple[str, dict[str, Any]]]:
    points = [point for place, entry in entries for point in expanded(entry, place)]
    return _named_tables({key: points}, key, within, key)
