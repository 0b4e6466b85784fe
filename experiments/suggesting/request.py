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
from dubio.experiments.tables import ReadOptions
from dubio.experiments.tables.fitting import named_settings

_LIMIT = re.compile(r"\s*(?P<name>.*\S)\s*(?P<sign>[<>])=?\s*(?P<value>[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)\s*")


@dataclass(frozen=True, kw_only=True)
class Request:
    runs: Path
    space: Path | None
    pool: Path | None
    report: Path | None
    n: int
    replicates: int
    ignore: Sequence[str] | None
    status: str | None
    blank_outcome: str
    goals: Goals
    reading: ReadOptions
    choices: dict[str, Any]  # for the Optimizer

    def __post_init__(self) -> None:
        if self.space and self.pool:
            raise InputError("give --space or --pool, not both")
        if self.report is None:
            return
        if self.report.exists() and any(
            p and p.exists() and self.report.samefile(p) for p in (self.runs, self.space, self.pool)
        ):
            raise InputError(f"--report would overwrite {self.report}, which is an input; choose another name")
        if self.report.is_dir() or not self.report.parent.is_dir():
            raise InputError(f"cannot write {self.report}: give a file name in a folder that exists")

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        if not arguments["maximize"] and not arguments["minimize"]:
            raise InputError("name the outcome with --maximize COLUMN or --minimize COLUMN")
        goals = Goals.of(arguments["maximize"], arguments["minimize"], _limits(arguments["limit"] or ()))
        choices = {name: arguments[name] for name in ("seed", "repeats", "random_every")}
        for name, family in (("model", Model), ("method", Method), ("acquisition", Acquisition)):
            choices[name] = named_settings(arguments[name], family, f"--{name}")
        plain = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        return cls(goals=goals, reading=ReadOptions.among(arguments), choices=choices, **plain)


def _limits(rules: Sequence[str]) -> dict[str, tuple[float, float]]:
    limits: dict[str, tuple[float, float]] = {}
    for rule in rules:
        if not (match := _LIMIT.fullmatch(rule)) or re.search("[<>]=?$|^[-+.\\d]+\\s*[<>]", match["name"]):
            raise InputError(f"--limit cannot be {rule!r}; write each bound on its own, like 'impurity<=2' or 'ph>=6'")
        (low, high), value = limits.get(match["name"], (-math.inf, math.inf)), float(match["value"])
        limits[match["name"]] = (low, min(high, value)) if match["sign"] == "<" else (max(low, value), high)
    return limits
