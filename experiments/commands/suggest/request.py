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
    goals: Goals
    reading: ReadOptions
    choices: dict[str, Any]  # for the Optimizer

    def __post_init__(self) -> None:
        if self.space and self.pool:
            raise InputError("give --space or --pool, not both")
        inputs = {"the runs": self.runs, "the space": self.space, "the pool": self.pool}
        require_writable("--report", self.report, inputs)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        if not arguments["maximize"] and not arguments["minimize"]:
            raise InputError("name the outcome with --maximize COLUMN or --minimize COLUMN")
        goals = Goals.of(arguments["maximize"], arguments["minimize"], _limits(arguments["limit"] or ()))
        code, choices = UserCode(), {name: arguments[name] for name in ("seed", "repeats", "random_every")}
        for name, family in (("model", Model), ("method", Method), ("acquisition", Acquisition)):
            choices[name] = named_settings(arguments[name], family, f"--{name}", code)
        plain = {field.name: arguments[field.name] for field in fields(cls) if field.name in arguments}
        return cls(goals=goals, choices=choices, **plain | {"gain": _gain(arguments["gain"] or (), goals)})


def _named(rules: Sequence[str], option: str, example: str) -> dict[str, str]:
    parts = [[part.strip() for part in rule.rpartition("=")] for rule in rules]
    for rule, (name, _, value) in zip(rules, parts, strict=True):
        if not name or not value:
            raise InputError(f"{option} cannot be {rule!r}; write it like {example!r}")
    if len(found := {name: value for name, _, value in parts}) < len(parts):
        raise InputError(f"{option} names an outcome twice")
    return found


def _number(text: str, option: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise InputError(f"{option}: {text!r} is not a number")
    return float(text)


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
