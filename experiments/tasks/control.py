"""Compares agents in a Gymnasium environment."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from dubio.agents import evaluate, train
from dubio.agents.control.episodes import opened
from dubio.agents.control.protocols import Agent
from dubio.agents.control.spaces import Observations, actions_of
from dubio.core.settings import Count
from dubio.experiments import summaries
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task


@dataclass(frozen=True, kw_only=True)
class ControlArm(Arm):
    agent: Agent


@dataclass(frozen=True, kw_only=True)
class Control(Task, kind="control"):
    """Trains for `steps` steps, then evaluates the policy on `episodes` fresh episodes."""

    environment: str
    steps: Count
    episodes: Count = 5

    arm_type = ControlArm
    saved_as = "policy"

    def __post_init__(self) -> None:
        super().__post_init__()
        with opened(self.environment) as env:
            Observations.of(env.observation_space)
            actions_of(env.action_space)

    def run(self, arm: ControlArm, streams: Streams) -> Finished:
        run = train(arm.agent, self.environment, self.steps, streams.arm)
        returns = evaluate(run.policy, self.environment, self.episodes, streams.task)
        rows = [
            (int(step), "training_return", float(value)) for step, value in zip(run.steps, run.returns, strict=True)
        ]
        return Finished([*rows, (self.steps, "evaluation_return", float(returns.mean()))], run.policy)

    def caption(self) -> str:
        return (
            f"{self.steps} steps of {self.environment}. The line shows the episodes during training; the stars show "
            f"each seed's final policy, averaged over {self.episodes} fresh episodes. Higher is better."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        headings = {"training_return": "last training return", "evaluation_return": "evaluation return"}
        return summaries.final_values(results, headings)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        axes = figure.subplots()
        summaries.curves(axes, results[results.metric == "training_return"])
        for _, colour, _, rows in summaries.by_arm(results[results.metric == "evaluation_return"]):
            axes.plot(rows.step, rows.value, "*", color=colour, markersize=12, markeredgecolor="white")
        axes.set(xlabel="environment steps", ylabel="return", title="Learning", xlim=(0, 1.04 * self.steps))
