"""The command's arguments, checked before any work."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from dubio.agents.optimization.acquisitions import Acquisition
from dubio.agents.optimization.goals import Goals
from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.experiments.commands.arguments import named_settings, require_writable
from dubio.experiments.problems.spaces import SpaceFile, read_space_file
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.user_code.references import UserCode

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_LIMIT = re.compile(rf"\s*(?P<name>.*\S)\s*(?P<sign>[<>])=?\s*(?P<value>{_NUMBER})\s*")


@dataclass(frozen=True, kw_only=True)
class SuggestRequest:
    runs: Path
    space: Path | None
    pool: Path | None
    report: Path | None
    n: int
    replicates: int
    ignore: Sequence[str] | None
    status: str | None
    blank_outcome: str
    cross_validate: bool
    gain: dict[str, float]
    shared: Sequence[str]
    earlier: Sequence[Path]
    descriptors: dict[str, Path]
    cost: str | None  # a column of the pool
    space_file: SpaceFile | None
    out: Path | None
    goals: Goals
    reading: ReadOptions
    choices: dict[str, Any]  # for the Optimizer

    def __post_init__(self) -> None:
        if self.space and self.pool:
            raise InputError("give --space or --pool, not both")
        inputs = {"the runs": self.runs, "the space": self.space, "the pool": self.pool}
        inputs |= {f"the earlier campaign {path}": path for path in self.earlier}
        inputs |= {f"the descriptors of {name}": path for name, path in self.descriptors.items()}
        if self.cost and not self.pool:
            raise InputError("--cost names a column of the --pool; for a space, give [cost] in its file")
        require_writable("--report", self.report, inputs)
        require_writable("--out", self.out, inputs, table=True)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        path = None if arguments["pool"] else arguments["space"]
        file = read_space_file(path, arguments["reading"]) if path else None
        match = {n: _number(text, "--match") for n, text in _named(arguments["match"], "--match", "ph=7").items()}
        bounds = {n: _ends(text) for n, text in _named(arguments["bounds"], "--bounds", "yield=0:100").items()}
        if file:
            match, bounds = file.match | match, file.bounds | bounds
        if not (arguments["maximize"] or arguments["minimize"] or match):
            raise InputError("name the outcome with --maximize COLUMN, --minimize COLUMN or --match COLUMN=VALUE")
        goals = Goals.of(arguments["maximize"], arguments["minimize"], _limits(arguments["limit"] or ()), match, bounds)
        code, choices = UserCode(), {name: arguments[name] for name in ("seed", "repeats", "random_every")}
        for name, family in (("model", Model), ("method", Method), ("acquisition", Acquisition)):
            choices[name] = named_settings(arguments[name], family, f"--{name}", code)
        plain = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        tables = _named(arguments["descriptors"], "--descriptors", "ligand=ligands.csv", first=True)
        plain |= {
            "gain": _gain(arguments["gain"] or (), goals),
            "shared": arguments["shared"] or (file.shared if file else ()),
            "earlier": arguments["earlier"] or (),
            "descriptors": {name: Path(text) for name, text in tables.items()},
            "ignore": [*(arguments["ignore"] or ()), *filter(None, [arguments["cost"]])],
        }
        return cls(goals=goals, choices=choices, space_file=file, **plain)


def _named(given: Sequence[str] | None, option: str, example: str, *, first: bool = False) -> dict[str, str]:
    """Split at the last equals sign, or at the `first` where what follows may hold one."""
    rules = given or ()
    parts = [[part.strip() for part in (rule.partition if first else rule.rpartition)("=")] for rule in rules]
    for rule, (name, _, value) in zip(rules, parts, strict=True):
        if not name or not value:
            raise InputError(f"{option} cannot be {rule!r}; write it like {example!r}")
    if len(found := {name: value for name, _, value in parts}) < len(parts):
        raise InputError(f"{option} names a column twice")
    return found


def _number(text: str, option: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise InputError(f"{option}: {text!r} is not a number")
    return float(text)


def _ends(text: str) -> tuple[float | None, float | None]:
    if text.count(":") != 1:
        raise InputError(f"--bounds cannot be {text!r}; write them like 'yield=0:100', or 'mass=0:' for one")
    low, high = (_number(end.strip(), "--bounds") if end.strip() else None for end in text.split(":"))
    return low, high


def _gain(rules: Sequence[str], goals: Goals) -> dict[str, float]:
    named = [rule if "=" in rule or len(goals.signs) > 1 else f"{goals.outcomes[0]}={rule}" for rule in rules]
    return goals.amounts({name: _number(text, "--gain") for name, text in _named(named, "--gain", "yield=2").items()})


def _limits(rules: Sequence[str]) -> dict[str, tuple[float, float]]:
    limits: dict[str, tuple[float, float]] = {}
    for rule in rules:
        if not (match := _LIMIT.fullmatch(rule)) or re.search("[<>]=?$|^[-+.\\d]+\\s*[<>]", match["name"]):
            raise InputError(f"--limit cannot be {rule!r}; write each bound on its own, like 'impurity<=2' or 'ph>=6'")
        (low, high), value = limits.get(match["name"], (-math.inf, math.inf)), float(match["value"])
        limits[match["name"]] = (low, min(high, value)) if match["sign"] == "<" else (max(low, value), high)
    return limits
