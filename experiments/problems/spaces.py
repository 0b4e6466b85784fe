"""A search space as TOML. See docs/suggest.md."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dubio.agents import Cardinality, Category, Cost, LinearConstraint, Mixture, Real, Space
from dubio.agents.optimization.constraints import Constraint
from dubio.agents.optimization.factors import Factor
from dubio.core.columns.cells import as_label
from dubio.core.errors import InputError, listing, nearest
from dubio.core.settings import checked, from_keys, from_table
from dubio.experiments.tables.options import ReadOptions
from dubio.experiments.tables.reading import read_cells, typed_table
from dubio.experiments.user_code.files import parse_toml, read_toml_text
from dubio.experiments.user_code.references import located

_MAX_BYTES = 2**20
_CONSTRAINTS: dict[str, type[Constraint]] = {"mixture": Mixture, "linear": LinearConstraint, "cardinality": Cardinality}
_Reader = Callable[[str, Sequence[Any] | None], pd.DataFrame]
_TABLES = ("match", "bounds", "cost")
_EXAMPLE = 'such as temp = { low = 20, high = 100 } or solvent = ["water", "ethanol"]'


class SpaceFile(NamedTuple):
    """A space, and what its file says for an Optimizer and for its batches."""

    space: Space
    match: dict[str, float]
    bounds: dict[str, Any]
    cost: Cost | None
    shared: tuple[str, ...]


def read_space(path: Path) -> Space:
    return read_space_file(path).space


def read_space_file(path: Path, reading: ReadOptions | None = None) -> SpaceFile:
    with located(str(path)):
        table = parse_toml(read_toml_text(path, _MAX_BYTES, "; give a table of candidates as --pool"))
        match, bounds, prices = (checked(table.pop(key, {}), dict[str, Any], f"[{key}]") for key in _TABLES)
        shared = checked(table.pop("shared", []), tuple[str, ...], "shared")
        cost = from_keys(prices, Cost, "[cost]") if prices else None

        def read(name: str, values: Sequence[Any] | None) -> pd.DataFrame:
            return read_descriptors(path.parent / name, values, reading or ReadOptions())

        return SpaceFile(space_of(table, read), match, bounds, cost, shared)


def space_of(table: dict[str, Any], read: _Reader | None = None) -> Space:
    """`read` gives the descriptors in a named file, for some values."""
    if not isinstance(table.get("factors"), dict) or not table["factors"]:
        raise InputError(f"it needs a line [factors], and below it one for each factor, {_EXAMPLE}")
    constraints = []
    for key, entries in table.items():
        if key in _CONSTRAINTS:
            if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
                raise InputError(f"write each {key} constraint below a line [[{key}]], with double brackets")
            constraints += [from_keys(entry, _CONSTRAINTS[key], f"[[{key}]]") for entry in entries]
        elif key != "factors":
            raise InputError(f"unknown key {key!r}; {nearest(key, ['factors', 'shared', *_CONSTRAINTS, *_TABLES])}")
    factors = {name: _factor(name, entry, read) for name, entry in table["factors"].items()}
    return Space(factors, constraints=constraints)


def read_descriptors(path: Path, values: Sequence[Any] | None, reading: ReadOptions) -> pd.DataFrame:
    """Indexed by the column that has the most of `values`; or with none given, by the first."""
    reading = replace(reading, sheet=None, text=None)  # those two speak of the runs
    table = typed_table(read_cells(path, [], reading), path, [], reading)
    if table.empty:
        raise InputError(f"{path} has no descriptors")
    own = {as_label(value): value for value in values or ()}
    labels = {name: column.map(as_label) for name, column in table.items()}
    key = max(labels, key=lambda name: len(own.keys() & set(labels[name])))
    if absent := [label for label in own if label not in set(labels[key])]:
        where = "in any column" if len(absent) == len(own) else f"in the column {key!r}"
        raise InputError(f"{path} has no row for {listing(absent)} {where}")
    return table.drop(columns=key).set_axis([own.get(label, label) for label in labels[key]])


def _factor(name: str, entry: Any, read: _Reader | None) -> Factor:
    if isinstance(entry, list):
        if len(entry) == 2 and all(type(value) in (int, float) for value in entry):
            both = f"{{ low = {entry[0]}, high = {entry[1]} }} for a range, or {{ values = {entry} }} for just these"
            raise InputError(f"the factor {name!r} is ambiguous; write {both}")
        entry = {"values": entry}
    if not isinstance(entry, dict):
        raise InputError(f"the factor {name!r} needs a range or a list, {_EXAMPLE}")
    if isinstance(file := entry.get("descriptors"), str):
        if read is None:
            raise InputError(f"the factor {name!r} names a file of descriptors; here, give a list for each value")
        values = checked(entry.get("values"), tuple[Any, ...] | None, f"the values of {name!r}")
        table = read(file, values)
        entry = entry | {"values": list(values or table.index), "descriptors": table}
    entry = {"kind": "category" if "values" in entry else "real"} | entry
    return from_table(entry, Factor, f"the factor {name!r}")  # type: ignore[type-abstract]


def as_toml(space: Space) -> str:
    """One line for each factor, which TOML libraries do not offer."""
    lines = ["[factors]"]
    for name, factor in space.factors.items():
        keys = {} if type(factor) in (Real, Category) else {"kind": factor.kind}
        lines.append(f"{_key(name)} = {_value(keys | _changed(factor))}")
    for constraint in space.constraints:
        lines += ["", *(f"[[{key}]]" for key, family in _CONSTRAINTS.items() if isinstance(constraint, family))]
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
