"""Compares rules for choosing which rows to label."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from dubio.agents import learn_actively
from dubio.agents.active.selection import Rule, rule_for
from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.core.settings import Count, Fraction
from dubio.experiments import summaries
from dubio.experiments.tasks.base import Arm, Finished, Streams
from dubio.experiments.tasks.regression import SplitTask
from dubio.inference.fitting import method_for

_HEADINGS = {"accuracy": "accuracy", "rmse": "RMSE", "log_likelihood": "log likelihood"}


@dataclass(frozen=True, kw_only=True)
class ActiveArm(Arm):
    model: Model
    method: Method | None = None
    rule: Rule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", method_for(self.model, self.method))
        object.__setattr__(self, "rule", rule_for(self.model, self.rule))


@dataclass(frozen=True, kw_only=True)
class ActiveLearning(SplitTask, kind="active_learning"):
    """`budget` labels in all: `initial` at random, and then `batch` at a time."""

    budget: Count = 50
    initial: Count = 10
    batch: Count = 5
    test_fraction: Fraction = 0.3

    arm_type = ActiveArm
    ranked_by: ClassVar = {"accuracy": 1, "rmse": -1}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._test_rows() <= len(self.data.arrays[0]) - self.budget:
            raise InputError(f"{len(self.data.arrays[0])} rows are too few for this budget and test_fraction")

    def run(self, arm: ActiveArm, streams: Streams) -> Finished:
        x, y = self.data.arrays
        test, pool = self._order(streams).tensor_split([self._test_rows()])
        options: dict[str, Any] = {"batch": self.batch, "initial": self.initial, "rule": arm.rule, "method": arm.method}
        # Seeded by the task, so that all arms start from the same labels.
        run = learn_actively(
            arm.model, x[pool], y[pool], self.budget, test=(x[test], y[test]), seed=streams.task, **options
        )
        curves = run.curve.set_index("labels")
        return Finished(
            [(step, m, float(v)) for m in curves for step, v in curves[m].items()],
            self.data.named(run.posterior, x[pool]),
        )

    def caption(self) -> str:
        return (
            f"Each seed holds out {self._test_rows()} rows. Every arm starts from the same {self.initial} random "
            f"labels, and buys {self.batch} at a time up to {self.budget}. A rule is of use if it beats random picks."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, _HEADINGS)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        metrics = [metric for metric in _HEADINGS if (results.metric == metric).any()]
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            summaries.curves(axes, results[results.metric == metric])
            axes.set(xlabel="labels", ylabel=f"held-out {_HEADINGS[metric]}", title="Learning curve")
