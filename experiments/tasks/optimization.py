"""Compares optimizers on a function to minimise."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dubio.agents import ExpectedImprovement, Optimizer
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.core.progress import progress
from dubio.core.protocols import Model
from dubio.core.settings import Count
from dubio.experiments import summaries
from dubio.experiments.objectives import Objective
from dubio.experiments.tasks.base import Finished, Streams, Task
from dubio.experiments.tasks.regression import RegressionArm
from dubio.models import GaussianProcess


@dataclass(frozen=True, kw_only=True)
class OptimizationArm(RegressionArm):
    model: Model = field(default_factory=GaussianProcess)
    acquisition: Acquisition = field(default_factory=ExpectedImprovement)


@dataclass(frozen=True, kw_only=True)
class Optimization(Task, kind="optimization"):
    """`budget` evaluations in all, `batch` at a time."""

    objective: Objective
    budget: Count = 30
    batch: Count = 1

    arm_type = OptimizationArm
    saved_as = "optimizer"

    def run(self, arm: OptimizationArm, streams: Streams) -> Finished:
        choices = {"model": arm.model, "method": arm.method, "acquisition": arm.acquisition}
        # Seeded by the task, so that all arms start from the same design.
        optimizer = Optimizer(self.objective.space(), minimize="value", seed=streams.task, **choices)  # type: ignore[arg-type]
        with progress("optimising", self.budget, "evaluation") as bar:
            for done in range(0, self.budget, self.batch):
                settings = optimizer.ask(min(self.batch, self.budget - done))
                optimizer.tell(settings.assign(value=self.objective.values(settings).numpy()))
                bar.update(len(settings))
        values = optimizer.results["value"]
        curves = {"value": values, "best": values.cummin()}
        if not math.isnan(self.objective.minimum()):
            curves["regret"] = values.cummin() - self.objective.minimum()
        rows = [(step, metric, float(v)) for metric, curve in curves.items() for step, v in enumerate(curve, 1)]
        return Finished(rows, optimizer)

    def caption(self) -> str:
        return f"{self.budget} evaluations of a function to minimise. Regret is the best value so far less the minimum."

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, {"best": "best value", "regret": "regret"})

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        axes, metric = figure.subplots(), "regret" if (results.metric == "regret").any() else "best"
        summaries.curves(axes, results[results.metric == metric])
        axes.set(
            xlabel="evaluations", ylabel=metric, yscale="log" if metric == "regret" else "linear", title="Progress"
        )
