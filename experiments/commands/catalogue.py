"""The text of `dubio list`, and the manual's table of supported pairs, generated from the code."""

import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from dubio.agents.bandits.arms import Arms
from dubio.agents.control.protocols import Agent
from dubio.agents.model_based.planners import Planner
from dubio.agents.optimization.acquisitions import Acquisition, BanditPolicy
from dubio.core.errors import InputError, nearest
from dubio.core.protocols import Method, Model
from dubio.core.settings import Settings, kinds_of
from dubio.experiments.config.parsing import shipped_configs, shipped_title
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.problems.objectives import Objective
from dubio.experiments.problems.pomdps import PomdpProblem
from dubio.experiments.tasks.base import Task
from dubio.inference.calibration.protocols import Recalibration
from dubio.inference.fitting import methods_for
from dubio.models import PyroProgram
from dubio.models.features import FeatureMap
from dubio.models.kernels import Kernel

FAMILIES: dict[str, Any] = {
    "Tasks": Task,
    "Data": Dataset,
    "Objectives": Objective,
    "Models": Model,
    "Kernels": Kernel,
    "Features": FeatureMap,
    "Methods": Method,
    "Recalibrations": Recalibration,
    "Acquisitions": Acquisition,
    "Bandits": Arms,
    "Bandit policies": BanditPolicy,
    "Agents": Agent,
    "Planners": Planner,
    "POMDPs": PomdpProblem,
    "Others": Settings,
}


def _as_toml(value: Any) -> str:
    if isinstance(value, Settings):
        return f'"{value.kind}"'
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_as_toml, value))}]"
    if value is None or isinstance(value, str):
        return f'"{value or "none"}"'
    return str(value).lower()


def _settings(cls: Any) -> str:
    def shown(field: Field[Any]) -> str:
        default = field.default if field.default_factory is MISSING else field.default_factory()
        return f"{field.name}=(required)" if default is MISSING else f"{field.name}={_as_toml(default)}"

    return ", ".join(map(shown, fields(cls))) or "no settings"


def _variants(cls: Any) -> Iterator[tuple[str, Model]]:
    """The model, and its classifier or other likelihoods if other methods fit those."""
    yield "", (model := cls(print) if cls is PyroProgram else cls())
    if hasattr(model, "task") and methods_for(classifier := cls(task="classification")) != methods_for(model):
        yield "classification", classifier
    if hasattr(model, "likelihood"):
        yield "counts or Student-t noise", cls(likelihood="poisson")


def _entry(kind: str, cls: Any, described: bool) -> Iterator[str]:
    lines = [f"{kind}: {_settings(cls)}"]
    if issubclass(cls, Task):
        lines.append(f"  arms: {_settings(cls.Arm)}")
    for task, model in _variants(cls) if issubclass(cls, Model) else ():
        first, *others = (method.kind for method in methods_for(model))
        lines.append(f"  methods{f' for {task}' * bool(task)}: {', '.join([f'{first} (default)', *others])}")
    for line in lines:
        yield textwrap.fill(line, 120, initial_indent="  ", subsequent_indent=" " * 8, break_on_hyphens=False)
    for documented in ([cls, cls.Arm] if issubclass(cls, Task) else [cls]) if described else ():
        if not (text := inspect.cleandoc(documented.__doc__ or "")).startswith(f"{documented.__name__}("):
            yield textwrap.indent(f"\n{text}\n", " " * 4)


def _kinds(family: Any) -> dict[str, Any]:
    """Under `Settings`, the base of them all, only those that have no section of their own."""
    named = tuple(other for other in FAMILIES.values() if other is not Settings) if family is Settings else ()
    return {kind: cls for kind, cls in kinds_of(family).items() if not issubclass(cls, named)}


def catalogue(word: str | None = None) -> str:
    """Everything; or the section that is called `word`; or the kinds that contain it, with their descriptions."""
    wanted = (word or "").lower()
    titles = [title for title in ("Configs", *FAMILIES) if wanted in ("", title.lower())]
    sections = []
    if "Configs" in titles:
        sections.append(["Shipped configs", *(f"  {name}: {shipped_title(name)}" for name in shipped_configs())])
    for title, family in FAMILIES.items():
        kinds = _kinds(family)
        chosen = [
            kind
            for kind in kinds
            if (title in titles if titles else wanted in f"{kind} {kinds[kind].__name__.lower()}")
        ]
        if chosen:
            sections.append([title, *(line for kind in chosen for line in _entry(kind, kinds[kind], not titles))])
    if not sections:
        names = [*map(str.lower, FAMILIES), *(kind for family in FAMILIES.values() for kind in kinds_of(family))]
        raise InputError(f"nothing is called {word!r}; {nearest(wanted, names)}")
    return "\n\n".join("\n".join(lines) for lines in sections)


def pairs_table() -> str:
    """Which methods fit each model, in Markdown."""
    lines = ["| Model | Default | Also |", "| --- | --- | --- |"]
    for cls in sorted(kinds_of(Model).values(), key=lambda cls: cls.__name__):
        for task, model in _variants(cls):
            first, *others = (f"`{method.__name__}`" for method in methods_for(model))
            lines.append(f"| `{cls.__name__}`{f' for {task}' * bool(task)} | {first} | {', '.join(others)} |")
    return "\n".join(lines)
