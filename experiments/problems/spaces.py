"""A search space as TOML. See docs/suggest.md."""

import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from dubio.agents import Category, LinearConstraint, Mixture, Real, Space
from dubio.agents.optimization.constraints import Constraint
from dubio.agents.optimization.factors import Factor
from dubio.core.errors import InputError, nearest
from dubio.core.settings import from_keys, from_table
from dubio.experiments.user_code.files import parse_toml, read_toml_text
from dubio.experiments.user_code.references import located

_MAX_BYTES = 2**20
_CONSTRAINTS: dict[str, type[Constraint]] = {"mixture": Mixture, "linear": LinearConstraint}
_EXAMPLE = 'such as temp = { low = 20, high = 100 } or solvent = ["water", "ethanol"]'


def read_space(path: Path) -> Space:
    with located(str(path)):
        return space_of(parse_toml(read_toml_text(path, _MAX_BYTES, "; give a table of candidates as --pool")))


def space_of(table: dict[str, Any]) -> Space:
    if not isinstance(table.get("factors"), dict) or not table["factors"]:
        raise InputError(f"it needs a line [factors], and below it one for each factor, {_EXAMPLE}")
    constraints = []
    for key, entries in table.items():
        if key in _CONSTRAINTS:
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                raise InputError(f"write each {key} constraint below a line [[{key}]], with double brackets")
            constraints += [from_keys(entry, _CONSTRAINTS[key], f"[[{key}]]") for entry in entries]
        elif key != "factors":
            raise InputError(f"unknown key {key!r}; {nearest(key, ['factors', *_CONSTRAINTS])}")
    return Space({name: _factor(name, entry) for name, entry in table["factors"].items()}, constraints=constraints)


def _factor(name: str, entry: Any) -> Factor:
    if isinstance(entry, list):
        if len(entry) == 2 and all(type(value) in (int, float) for value in entry):
            both = f"{{ low = {entry[0]}, high = {entry[1]} }} for a range, or {{ values = {entry} }} for just these"
            raise InputError(f"the factor {name!r} is ambiguous; write {both}")
        entry = {"values": entry}
    if not isinstance(entry, dict):
        raise InputError(f"the factor {name!r} needs a range or a list, {_EXAMPLE}")
    entry = {"kind": "category" if "values" in entry else "real"} | entry
    return from_table(entry, Factor, f"the factor {name!r}")  # type: ignore[type-abstract]


def as_toml(space: Space) -> str:
    """One line for each factor, which TOML libraries do not offer."""
    lines = ["[factors]"]
    for name, factor in space.factors.items():
        keys = {} if type(factor) in (Real, Category) else {"kind": factor.kind}
        lines.append(f"{_key(name)} = {_value(keys | _changed(factor))}")
    for constraint in space.constraints:
        lines += ["", f"[[{'mixture' if isinstance(constraint, Mixture) else 'linear'}]]"]
        lines += [f"{key} = {_value(value)}" for key, value in _changed(constraint).items()]
    return "\n".join(lines)


def _changed(settings: Any) -> dict[str, Any]:
    return {f.name: getattr(settings, f.name) for f in fields(settings) if getattr(settings, f.name) != f.default}


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_key(key)} = {_value(item)}' for key, item in value.items())} }}"
    return json.dumps(value, ensure_ascii=False)
