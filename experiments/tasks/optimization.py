"""Compares optimizers on a function to minimise."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from dubio.agents import ExpectedImprovement, Optimizer
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.core.progress import progress
from dubio.core.protocols import Method, Model
from dubio.core.randomness import normal, torch_stream
from dubio.core.settings import Count, Positive
from dubio.experiments import summaries
from dubio.experiments.objectives import Objective
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task
from dubio.inference.fitting import regression_method_for
from dubio.models import GaussianProcess


@dataclass(frozen=True, kw_only=True)
class OptimizationArm(Arm):
    """With no `model` it is the optimizer's own. `random_every = 1` is random search."""

    model: Model | None = None
    method: Method | None = None
    acquisition: Acquisition = field(default_factory=ExpectedImprovement)
    random_every: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model or GaussianProcess(), self.method))


@dataclass(frozen=True, kw_only=True)
class Optimization(Task, kind="optimization"):
    """`budget` evaluations in all, `batch` at a time, each with Gaussian noise of `noise_sd`."""

    objective: Objective
    budget: Count = 30
    batch: Count = 1
    noise_sd: Positive | None = None

    arm_type = OptimizationArm
    saved_as = "optimizer"

    def run(self, arm: OptimizationArm, streams: Streams) -> Finished:
        choices = {name: getattr(arm, name) for name in ("model", "method", "acquisition", "random_every")}
        # Seeded by the task, so that all arms start from the same design and meet the same noise.
        optimizer = Optimizer(self.objective.space(), minimize="value", seed=streams.task, **choices)
        noise = (self.noise_sd or 0) * normal(torch_stream(streams.task, "noise"), self.budget)
        with progress("optimising", self.budget, "evaluation") as bar:
            for errors in noise.split(self.batch):
                settings = optimizer.ask(len(errors))
                optimizer.tell(settings.assign(value=(self.objective.values(settings) + errors).numpy()))
                bar.update(len(settings))
        values, minimum = self.objective.values(optimizer.results), self.objective.minimum()
        curves = {"value": values, "best": values.cummin(0).values}
        if not math.isnan(minimum):
            curves |= {"regret": curves["best"] - minimum, "cumulative_regret": (values - minimum).cumsum(0)}
        rows = [(step, metric, float(v)) for metric, curve in curves.items() for step, v in enumerate(curve, 1)]
        return Finished(rows, optimizer)

    def caption(self) -> str:
        noise = f" The optimizer sees noise of sd {self.noise_sd:g}; these figures do not." if self.noise_sd else ""
        return (
            f"{self.budget} evaluations of a function to minimise. Regret is the best value so far less the minimum, "
            f"and cumulative regret adds up every evaluation's.{noise}"
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        headings = {"best": "best value", "regret": "regret", "cumulative_regret": "cumulative regret"}
        return summaries.final_values(results, headings)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        metrics = [name for name in ("regret", "cumulative_regret") if (results.metric == name).any()] or ["best"]
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            summaries.curves(axes, results[results.metric == metric], legend=metric == metrics[-1])
            axes.set(xlabel="evaluations", ylabel=metric.replace("_", " "))
            axes.set(yscale="log" if metric == "regret" else "linear")
            axes.set_title("What it cost" if metric == "cumulative_regret" else "Progress")
