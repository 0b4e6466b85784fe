"""Compares agents in a Gymnasium environment."""

from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import pandas as pd
from gymnasium.vector import SyncVectorEnv
from matplotlib.ticker import EngFormatter
from pydantic import Field

from dubio.agents import evaluate, train
from dubio.agents.control.protocols import Agent
from dubio.core.errors import counted
from dubio.core.settings import Count
from dubio.experiments import summaries
from dubio.experiments.tasks.base import Arm, Finished, Streams
from dubio.experiments.tasks.environments import EnvironmentTask


@dataclass(frozen=True, kw_only=True)
class ControlArm(Arm):
    """`steps` replaces the task's, for agents that need very different amounts."""

    agent: Agent
    steps: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Control(EnvironmentTask, kind="control"):
    """Trains for `steps` steps in `copies` of the environment, then evaluates the policy on `episodes` fresh episodes.

    With `evaluate_every`, the policy is evaluated on the same episodes along the way.
    """

    steps: Count
    episodes: Count = 5
    evaluate_every: Count | None = None
    copies: Annotated[Count, Field(le=4096)] = 1

    arm_type = ControlArm
    saved_as = "policy"
    ranked_by: ClassVar = {"evaluation_return": 1}

    def check(self, arm: ControlArm) -> None:
        arm.agent._spaces(*self._spaces)

    def run(self, arm: ControlArm, streams: Streams) -> Finished:
        steps = arm.steps or self.steps
        world = self._environment() if self.copies == 1 else SyncVectorEnv([self._environment] * self.copies)
        with closing(world), self._environment() as judge:
            during: dict[str, Any] = {"evaluate_every": self.evaluate_every, "evaluation_episodes": self.episodes}
            run = train(
                arm.agent, world, steps, streams.arm, evaluation_env=judge, evaluation_seed=streams.task, **during
            )
            scores = dict(run.evaluations)
            if steps not in scores:
                scores[steps] = evaluate(run.policy, judge, self.episodes, streams.task)
        rows = [
            (step, "training_return", value)
            for step, value in zip(run.steps.tolist(), run.returns.tolist(), strict=True)
        ]
        rows += [(step, "evaluation_return", float(returns.mean())) for step, returns in scores.items()]
        return Finished(rows, run.policy)

    def caption(self) -> str:
        return (
            f"{self.steps:,} steps of {self._environment_name}, unless an arm has its own. Training returns include "
            f"exploration; evaluation returns are the mean of {counted(self.episodes, 'fresh episode')}, the same ones "
            "for every arm. Higher is better."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        headings = {"training_return": "last training return", "evaluation_return": "evaluation return"}
        steps = results.groupby("arm", observed=True).step.max().map("{:,}".format)
        return summaries.final_values(results, headings).assign(steps=steps)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        training, evaluation = (results[results.metric == f"{name}_return"] for name in ("training", "evaluation"))
        ends = evaluation.groupby("arm", observed=True).step.max()
        scale = "log" if ends.max() > 10 * ends.min() else "linear"
        left, right = figure.subplots(1, 2, sharey=True)
        summaries.curves(left, _smoothed(training))
        left.set(xlabel="environment steps", ylabel="return", title="Training", xscale=scale)
        if self.evaluate_every:
            summaries.curves(right, evaluation, legend=training.empty)
            right.set(xlabel="environment steps", title="Evaluation", xscale=scale)
        else:
            summaries.dots(right, evaluation)
            right.set(title="Evaluation of each seed's final policy")
        for axes in (left, right) if self.evaluate_every else (left,):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _smoothed(rows: pd.DataFrame) -> pd.DataFrame:
    """The mean of each run's recent episodes, where it has so many that single ones would hide the trend."""

    def recent(returns: pd.Series) -> pd.Series:
        return returns.rolling(max(1, len(returns) // 25), min_periods=1).mean()

    return rows.assign(value=rows.groupby(["arm", "seed"], observed=True).value.transform(recent))
