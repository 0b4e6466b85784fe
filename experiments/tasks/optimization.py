"""Compares optimizers on a function."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch

from dubio.agents import ExpectedImprovement, Optimizer
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.core.protocols import Method, Model
from dubio.core.randomness import normal, torch_stream
from dubio.core.settings import Count, Positive
from dubio.experiments.problems.objectives import Objective
from dubio.experiments.tasks.base import Arm, Task, Trial
from dubio.inference.fitting import regression_method_for
from dubio.models import GaussianProcess


@dataclass(frozen=True, kw_only=True)
class OptimizationArm(Arm):
    """An optimizer.

    Args:
        model: The surrogate. None is the optimizer's own.
        method: How it is fitted. None is the model's default.
        acquisition: The acquisition function.
        random_every: Picks every Nth setting at random, so 1 is random search.
    """

    model: Model | None = None
    method: Method | None = None
    acquisition: Acquisition = field(default_factory=ExpectedImprovement)
    random_every: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model or GaussianProcess(), self.method))


@dataclass(frozen=True, kw_only=True)
class OptimizationTask(Task, kind="optimization"):
    """Bayesian optimisation of a function, from an initial design that all arms share.

    Args:
        objective: The function.
        budget: How many evaluations in all.
        batch: How many at a time.
        noise_sd: The standard deviation of Gaussian noise on what the optimizer is told. None is no noise.
    """

    objective: Objective
    budget: Count = 30
    batch: Count = 1
    noise_sd: Positive | None = None

    Arm = OptimizationArm
    headings: ClassVar = {"best": "best value", "regret": "regret", "cumulative_regret": "cumulative regret"}
    step_label = "evaluations"

    def __post_init__(self) -> None:
        super().__post_init__()
        best = "maximize" if self.objective.maximize else "minimize"
        object.__setattr__(self, "rank_by", {"regret": "minimize", "best": best})
        if (listed := self.objective.space()._listed) is not None and len(listed) < self.budget:
            raise InputError(f"the budget is {self.budget}, but there are only {len(listed)} settings to try")

    def run(self, arm: OptimizationArm, trial: Trial) -> None:
        choices = {name: getattr(arm, name) for name in ("model", "method", "acquisition", "random_every")}
        space, sign, found = self.objective.space(), -1 if self.objective.maximize else 1, []
        outcome = next(name for name in ("value", "objective_value") if name not in space.factors)
        choices["maximize" if sign < 0 else "minimize"] = outcome
        # Seeded by the task, so that all arms start from the same design and meet the same noise.
        optimizer = Optimizer(space, seed=trial.task_seed, **choices)
        noise = (self.noise_sd or 0) * normal(torch_stream(trial.task_seed, "noise"), self.budget)
        with progress("optimising", self.budget, "evaluation") as bar:
            for errors in noise.split(self.batch):
                settings = optimizer.ask(len(errors))
                found.append(as_tensor(self.objective.values(settings), "the objective's values"))
                if found[-1].shape != errors.shape:
                    raise InputError(
                        f"the objective gave the shape {tuple(found[-1].shape)}, not one value for each row"
                    )
                optimizer.tell(settings.assign(**{outcome: (found[-1] + errors).numpy()}))
                bar.update(len(settings))
        values, optimum = pd.Series(torch.cat(found).numpy()), self.objective.optimum()
        if values.isna().all():
            warn("every run of the objective failed: it gave None or NaN each time", UserWarning)
        trial.log("value", values)
        trial.log("best", best := sign * (sign * values).cummin().ffill())
        if not math.isnan(optimum):
            trial.log("regret", sign * (best - optimum) + 0.0)
            trial.log("cumulative_regret", (sign * (values - optimum)).cumsum().ffill())
        trial.save(optimizer, "optimizer")

    def caption(self) -> str:
        noise = f" The optimizer sees noise of sd {self.noise_sd:g}; these figures do not." if self.noise_sd else ""
        regret = (
            " Regret is the gap from the best value so far to the optimum; cumulative regret adds up each run's gap."
        )
        goal = "maximise" if self.objective.maximize else "minimise"
        known = not math.isnan(self.objective.optimum())
        return f"{self.budget} evaluations of a function to {goal}.{regret * known}{noise}"

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        table, tried = super().table(results), results[results.metric == "value"]
        if tried.value.isna().any():  # they add nothing to the cumulative regret, which flatters an arm that has many
            table["failed runs"] = tried.value.isna().groupby(tried.arm, observed=True).mean().map("{:.0%}".format)
        return table

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        regrets = results[results.metric.str.endswith("regret")]
        super().plot(results if regrets.empty else regrets, figure)
        if not regrets.empty and (regrets.value[regrets.metric == "regret"] > 0).all():
            figure.axes[0].set_yscale("log")
