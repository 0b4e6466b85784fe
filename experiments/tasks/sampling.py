"""Draws from the posterior of a Pyro program."""

import json
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import torch

from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.settings import checked, plain
from dubio.experiments import summaries
from dubio.experiments.own_code import called
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task
from dubio.inference import NUTS, sample
from dubio.inference.programs.method import ProgramMethod
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import survey

_HEADINGS = {
    "compiled": "compiled",
    "divergences": "divergences",
    "smallest_ess": "smallest bulk ESS",
    "largest_r_hat": "largest R-hat",
}
_MOST_PLOTTED = 24


def _described(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Plain values to hash. An object's repr would hold its address, and leave out most of its numbers."""
    if isinstance(value := value if isinstance(value, type) else plain(value), dict):
        return {str(key): _described(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item, within) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    if hasattr(value, "__qualname__") or id(value) in within:
        return getattr(value, "__qualname__", None)
    if hasattr(value, "__dict__"):
        return [type(value).__name__, _described(vars(value), (*within, id(value)))]
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


@dataclass(frozen=True, kw_only=True)
class SamplingArm(Arm):
    method: ProgramMethod = field(default_factory=NUTS)


@dataclass(frozen=True, kw_only=True)
class Sampling(Task, kind="sampling"):
    """`arguments` are passed to `program` by name. They may come from a function that returns them."""

    program: Callable[..., Any]
    arguments: dict[str, Any] | Callable[[], Any] = field(default_factory=dict)

    arm_type = SamplingArm
    saved_as = "trace"

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments = self._arguments
        try:
            with isolated():
                survey(Program(self.program, (), deepcopy(arguments)))
        except Exception as error:
            raise InputError(f"the program fails on its arguments: {type(error).__name__}: {error}") from error

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        if not callable(self.arguments):
            return self.arguments
        return checked(called(self.arguments, "the function"), dict[str, Any], f"what {self.arguments!r} returns")

    def arrays(self) -> tuple[Any, ...]:
        if not callable(self.arguments):
            return ()
        text = json.dumps(_described(self._arguments))
        return (torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8),)

    def run(self, arm: SamplingArm, streams: Streams) -> Finished:
        trace = sample(self.program, (), deepcopy(self._arguments), arm.method, streams.arm)
        summary = trace.summary().rename(columns={"5%": "lower", "95%": "upper"})
        overall = (trace.compiled, trace.divergences, summary.ess_bulk.min(), summary.r_hat.max())
        rows = [(0, metric, float(value)) for metric, value in zip(_HEADINGS, overall, strict=True)]
        for label, values in summary.iterrows():
            rows += [(0, f"{column}:{label}", float(values[column])) for column in ("mean", "sd", "lower", "upper")]
        return Finished(rows, trace)

    def caption(self) -> str:
        return "Posterior means and 90% intervals, averaged over the seeds. R-hat near 1 means that the chains agree."

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        table = summaries.final_values(results, _HEADINGS)
        compiled = results[results.metric == "compiled"].groupby("arm", observed=True).value.min()
        return table.assign(compiled=compiled.map({1.0: "yes", 0.0: "no"}))

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        means = results.metric[results.metric.str.startswith("mean:")].unique()
        labels = [metric.removeprefix("mean:") for metric in means[:_MOST_PLOTTED]]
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
