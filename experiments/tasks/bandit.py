"""Compares bandit policies on simulated arms."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from dubio.agents import Thompson, play
from dubio.agents.bandits.arms import Arms
from dubio.agents.optimization.acquisitions import BanditPolicy
from dubio.core.protocols import Method, Model
from dubio.core.settings import Count
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Arm, Task, Trial
from dubio.inference.fitting import regression_method_for

_RECORDED = 100  # steps of each curve, at most, on each of a linear and a logarithmic scale


@dataclass(frozen=True, kw_only=True)
class BanditArm(Arm):
    """A way to choose pulls.

    Args:
        policy: The rule.
        model: The model of the rewards. None is the one that suits the bandit.
        method: How it is fitted. None is the model's default.
    """

    policy: BanditPolicy = field(default_factory=Thompson)
    model: Model | None = None
    method: Method | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model is not None:
            object.__setattr__(self, "method", regression_method_for(self.model, self.method))


@dataclass(frozen=True, kw_only=True)
class BanditTask(Task, kind="bandit"):
    """Measures regret on a simulated bandit.

    Args:
        bandit: The simulated arms.
        steps: How many pulls.
    """

    bandit: Arms
    steps: Count = 1000

    Arm = BanditArm
    headings: ClassVar = {
        "cumulative_regret": "cumulative regret",
        "average_regret": "average regret",
        "simple_regret": "simple regret",
        "bound": "bound on cumulative regret",
    }
    rank_by: ClassVar = {"cumulative_regret": "minimize"}

    def run(self, arm: BanditArm, trial: Trial) -> None:
        run = play(self.bandit, self.steps, policy=arm.policy, model=arm.model, method=arm.method, seed=trial.task_seed)
        spaced = [space(1, self.steps, _RECORDED // 2) for space in (np.linspace, np.geomspace)]
        steps = np.unique(np.round(spaced).astype(int))
        for metric in self.headings:
            if (curve := getattr(run, metric)) is not None:
                trial.log(metric, curve[steps - 1], steps)
        trial.save(run.bandit, "bandit")

    def caption(self) -> str:
        return (
            f"{self.steps} pulls. A pull's regret is the best mean reward less that of the choice made; simple regret "
            "is the least so far. A policy that learns has an average regret that falls towards 0."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        summaries.curves(left, results[results.metric == "cumulative_regret"], legend=False)
        summaries.curves(right, results[results.metric == "average_regret"])
        left.set(xlabel="pulls", ylabel="cumulative regret", title="What learning cost")
        right.set(xlabel="pulls", ylabel="average regret", xscale="log", title="Regret for each pull so far")
        for label, colour, _, rows in summaries.by_arm(results[results.metric == "bound"]):
            left.plot(rows.groupby("step").value.mean(), "--", color=colour, label=f"information-gain bound, {label}")
            left.set(yscale="log", ylim=(0.02 * rows.value.min(), None))
            left.legend(handles=[line for line in left.lines if line.get_linestyle() == "--"], loc="lower right")
