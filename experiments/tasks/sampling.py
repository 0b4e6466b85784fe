"""Draws from the posterior of a Pyro program."""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
import torch

from dubio.core.isolation import isolated
from dubio.core.settings import checked, plain
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Arm, Task, Trial
from dubio.experiments.user_code.references import user_errors
from dubio.inference import NUTS, sample
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import find_sites

_MAX_PLOTTED = 24


def _hashable_form(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Plain values to hash. An object's repr would hold its address, and leave out most of its numbers."""
    if isinstance(value := value if isinstance(value, type) else plain(value), dict):
        return {str(key): _hashable_form(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hashable_form(item, within) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    if hasattr(value, "__qualname__") or id(value) in within:
        return getattr(value, "__qualname__", None)
    if hasattr(value, "__dict__"):
        return [type(value).__name__, _hashable_form(vars(value), (*within, id(value)))]
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


@dataclass(frozen=True, kw_only=True)
class SamplingArm(Arm):
    """A way to sample.

    Args:
        method: Any method for Pyro programs.
    """

    method: ProgramMethod = field(default_factory=NUTS)


@dataclass(frozen=True, kw_only=True)
class SamplingTask(Task, kind="sampling"):
    """Summarises the posterior of a Pyro program, with the diagnostics of its draws.

    Args:
        program: The program, as "module:function".
        arguments: What it is passed by name: a table, or a function that returns a dictionary.
    """

    program: Callable[..., Any]
    arguments: dict[str, Any] | Callable[[], Any] = field(default_factory=dict)

    Arm = SamplingArm
    headings: ClassVar = {
        "compiled": "compiled",
        "divergences": "divergences",
        "smallest_ess": "smallest bulk ESS",
        "largest_r_hat": "largest R-hat",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments = deepcopy(self._arguments)
        with user_errors("on its arguments, the program", keep_input_errors=False), isolated():
            find_sites(Program(self.program, (), arguments))

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        if not callable(self.arguments):
            return self.arguments
        with user_errors(f"the function {self.arguments!r}"), isolated():
            return checked(self.arguments(), dict[str, Any], f"what {self.arguments!r} returns")

    def _arrays(self) -> tuple[Any, ...]:
        if not callable(self.arguments):
            return ()
        text = json.dumps(_hashable_form(self._arguments))
        return (torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8),)

    def run(self, arm: SamplingArm, trial: Trial) -> None:
        trace = sample(self.program, (), deepcopy(self._arguments), arm.method, trial.arm_seed)
        summary = trace.summary().rename(columns={"5%": "lower", "95%": "upper"})
        overall = (trace.compiled, trace.divergences, summary.ess_bulk.min(), summary.r_hat.max())
        for metric, value in zip(self.headings, overall, strict=True):
            trial.log(metric, value)
        for label, values in summary.iterrows():
            for column in ("mean", "sd", "lower", "upper"):
                trial.log(f"{column}:{label}", values[column])
        trial.save(trace, "trace")

    def caption(self) -> str:
        return "Posterior means and 90% intervals, averaged over the seeds. R-hat near 1 means that the chains agree."

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        table = super().table(results)
        compiled = results[results.metric == "compiled"].groupby("arm", observed=True).value.min()
        return table.assign(compiled=compiled.map({1.0: "yes", 0.0: "no"}))

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        means = results.metric[results.metric.str.startswith("mean:")].unique()
        labels = [metric.removeprefix("mean:") for metric in means[:_MAX_PLOTTED]]
        figure.set_figheight(max(2.5, 1.2 + 0.2 * len(labels)))
        axes = figure.subplots()
        for arm, colour, shift, rows in summaries.by_arm(results):
            value = rows.groupby("metric").value.mean()
            mean, lower, upper = ([value[f"{part}:{label}"] for label in labels] for part in ("mean", "lower", "upper"))
            heights = [position + shift for position in range(len(labels))]
            axes.hlines(heights, lower, upper, color=colour)
            axes.plot(mean, heights, "o", color=colour, markersize=4, label=arm)
        axes.set_yticks(range(len(labels)), [*map(summaries.as_text, labels)])
        axes.invert_yaxis()
        axes.set(title="Posterior" if len(means) == len(labels) else f"The first {len(labels)} of {len(means)} values")
        axes.legend()
