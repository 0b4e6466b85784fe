"""Compares optimizers on a function."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch

from dubio.agents import ExpectedImprovement, Optimizer
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.core.errors import InputError, warn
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

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ranked_by", {"regret": -1, "best": 1 if self.objective.maximized() else -1})
        if (listed := self.objective.space()._listed) is not None and len(listed) < self.budget:
            raise InputError(f"the budget is {self.budget}, but there are only {len(listed)} settings to try")

    def run(self, arm: OptimizationArm, streams: Streams) -> Finished:
        choices = {name: getattr(arm, name) for name in ("model", "method", "acquisition", "random_every")}
        space, sign, found = self.objective.space(), -1 if self.objective.maximized() else 1, []
        outcome = next(name for name in ("value", "objective_value") if name not in space.factors)
        choices["maximize" if sign < 0 else "minimize"] = outcome
        # Seeded by the task, so that all arms start from the same design and meet the same noise.
        optimizer = Optimizer(space, seed=streams.task, **choices)
        noise = (self.noise_sd or 0) * normal(torch_stream(streams.task, "noise"), self.budget)
        with progress("optimising", self.budget, "evaluation") as bar:
            for errors in noise.split(self.batch):
                settings = optimizer.ask(len(errors))
                found.append(self.objective.values(settings))
                optimizer.tell(settings.assign(**{outcome: (found[-1] + errors).numpy()}))
                bar.update(len(settings))
        values, optimum = pd.Series(torch.cat(found).numpy()), self.objective.optimum()
        if values.isna().all():
            warn("every run of the objective failed: it gave None or NaN each time", UserWarning)
        curves = {"value": values, "best": sign * (sign * values).cummin().ffill()}
        if not math.isnan(optimum):
            curves["regret"] = sign * (curves["best"] - optimum) + 0.0
            curves["cumulative_regret"] = (sign * (values - optimum)).cumsum().ffill()
        rows = [(step, metric, float(v)) for metric, curve in curves.items() for step, v in enumerate(curve, 1)]
        return Finished(rows, optimizer)

    def caption(self) -> str:
        noise = f" The optimizer sees noise of sd {self.noise_sd:g}; these figures do not." if self.noise_sd else ""
        regret = (
            " Regret is the gap from the best value so far to the optimum; cumulative regret adds up each run's gap."
        )
        goal = "maximise" if self.objective.maximized() else "minimise"
        known = not math.isnan(self.objective.optimum())
        return f"{self.budget} evaluations of a function to {goal}.{regret * known}{noise}"

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        headings = {"best": "best value", "regret": "regret", "cumulative_regret": "cumulative regret"}
        table, tried = summaries.final_values(results, headings), results[results.metric == "value"]
        if tried.value.isna().any():  # they add nothing to the cumulative regret, which flatters an arm that has many
            table["failed runs"] = tried.value.isna().groupby(tried.arm, observed=True).mean().map("{:.0%}".format)
        return table

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        metrics = [name for name in ("regret", "cumulative_regret") if (results.metric == name).any()] or ["best"]
        for axes, metric in zip(figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True):
            summaries.curves(axes, results[results.metric == metric], legend=metric == metrics[-1])
            axes.set(xlabel="evaluations", ylabel=metric.replace("_", " "))
            axes.set(
                yscale="log" if metric == "regret" and (results.value[results.metric == metric] > 0).all() else "linear"
            )
            axes.set_title("What it cost" if metric == "cumulative_regret" else "Progress")
