"""The text of `dubio list`, generated from the code."""

from dataclasses import MISSING, Field, fields
from typing import Any

from dubio.agents.bandits.arms import Arms
from dubio.agents.control.protocols import Agent
from dubio.agents.model_based.planners import Planner
from dubio.agents.optimization.acquisitions import Acquisition, BanditPolicy
from dubio.core.protocols import Method, Model
from dubio.core.settings import Settings, kinds_of
from dubio.experiments.config import shipped_configs
from dubio.experiments.datasets import Dataset
from dubio.experiments.objectives import Objective
from dubio.experiments.tasks.base import Task
from dubio.inference.calibration.protocols import Recalibration
from dubio.inference.fitting import methods_for
from dubio.models import PyroProgram
from dubio.models.features import FeatureMap
from dubio.models.kernels import Kernel

_FAMILIES: dict[str, Any] = {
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
}


def _setting(field: Field[Any]) -> str:
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if default is MISSING:
        return f"{field.name} (required)"
    return f"{field.name}={default.kind if isinstance(default, Settings) else default!r}"


def catalogue() -> str:
    lines = ["Shipped configs", *(f"  {name}" for name in shipped_configs())]
    for title, family in _FAMILIES.items():
        lines += ["", title]
        for kind, cls in kinds_of(family).items():
            lines.append(f"  {kind}: {', '.join(map(_setting, fields(cls))) or 'no settings'}")
            if family is Task:
                lines.append(f"      arms: {', '.join(map(_setting, fields(cls.arm_type)))}")
            if family is Model:
                model = cls(print) if cls is PyroProgram else cls()
                kinds = [
                    method.kind + " (default)" * (method.kind == model._default_method) for method in methods_for(model)
                ]
                lines.append(f"      methods: {', '.join(kinds)}")
    return "\n".join(lines)
