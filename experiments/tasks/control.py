"""Compares agents in a Gymnasium environment."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import pandas as pd
from gymnasium.vector import SyncVectorEnv
from matplotlib.ticker import EngFormatter
from pydantic import Field

from dubio.agents import evaluate, train
from dubio.core.errors import counted
from dubio.core.settings import Count
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Trial
from dubio.experiments.tasks.environments import AgentArm, EnvironmentTask


@dataclass(frozen=True, kw_only=True)
class ControlArm(AgentArm):
    """An agent to train.

    Args:
        steps: Replaces the task's, for agents that need very different amounts.
        log: Your function, as "module:name", that returns the table of earlier operation from which a model-based agent
            begins. `train` describes it.
    """

    steps: Count | None = None
    log: Callable[[], Any] | None = None


@dataclass(frozen=True, kw_only=True)
class ControlTask(EnvironmentTask, kind="control"):
    """Trains each agent, then evaluates its policy on fresh episodes.

    Args:
        steps: How many environment steps to train for.
        episodes: How many episodes an evaluation has.
        evaluate_every: Steps between evaluations on those same episodes. None evaluates only at the end.
        copies: How many copies of the environment are trained in at once.
    """

    steps: Count
    episodes: Count = 5
    evaluate_every: Count | None = None
    copies: Annotated[Count, Field(le=4096)] = 1

    Arm = ControlArm
    headings: ClassVar = {
        "training_return": "last training return",
        "evaluation_return": "evaluation return",
        "held_out_error": "held-out error",
    }
    rank_by: ClassVar = {"evaluation_return": "maximize"}

    def check(self, arm: ControlArm) -> None:
        arm.agent._spaces(*self._spaces)

    def run(self, arm: ControlArm, trial: Trial) -> None:
        steps = arm.steps or self.steps
        training_env = self._environment() if self.copies == 1 else SyncVectorEnv([self._environment] * self.copies)
        with closing(training_env), self._environment() as evaluation_env:
            run = train(
                arm.agent,
                training_env,
                steps,
                trial.arm_seed,
                evaluation_env=evaluation_env,
                evaluation_seed=trial.task_seed,
                evaluate_every=self.evaluate_every,
                evaluation_episodes=self.episodes,
                log=arm.log() if arm.log else None,
            )
            scores = dict(run.evaluations)
            if steps not in scores:
                scores[steps] = evaluate(run.policy, evaluation_env, self.episodes, trial.task_seed)
        trial.log("training_return", run.returns, run.steps)
        trial.log("evaluation_return", [returns.mean() for returns in scores.values()], list(scores))
        if not math.isnan(error := getattr(run.policy, "held_out_error", math.nan)):
            trial.log("held_out_error", error, steps)
        trial.save(run.policy, "policy")

    def caption(self) -> str:
        return (
            f"{self.steps:,} steps of {self._environment_name}, unless an arm has its own. Training returns include "
            f"exploration; evaluation returns are the mean of {counted(self.episodes, 'fresh episode')}, the same ones "
            "for every arm. Higher is better. A model's held-out error is of predictions up to 8 steps ahead, as a "
            'share of that of "nothing changes".'
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        steps = results.groupby("arm", observed=True).step.max().map("{:,}".format)
        return super().table(results).assign(steps=steps)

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
