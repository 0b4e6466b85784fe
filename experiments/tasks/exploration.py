"""Compares how agents explore an environment whose table is known to the task but not to them."""

from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium
import numpy as np
import pandas as pd

from dubio import agents
from dubio.agents.tabular.tables import DiscountBelowOne
from dubio.core.errors import InputError
from dubio.core.settings import Count
from dubio.experiments.tasks.base import Trial
from dubio.experiments.tasks.environments import AgentArm
from dubio.experiments.tasks.mdp import TabularTask

_RECORDED = 100  # steps of each curve, at most


class _RegretRecorder(gymnasium.Wrapper):
    """Keeps each step's reward, and how much less its action was worth than the best."""

    def __init__(self, env: gymnasium.Env, gaps: np.ndarray, first: tuple[int, int]) -> None:
        super().__init__(env)
        self._gaps, self._first, self._observation = gaps, first, 0
        self.regrets: list[float] = []
        self.rewards: list[Any] = []

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._observation, info = self.env.reset(**options)
        return self._observation, info

    def step(self, action: Any) -> Any:
        self.regrets.append(self._gaps.item(self._observation - self._first[0], action - self._first[1]))
        self._observation, reward, *_ = outcome = self.env.step(action)
        self.rewards.append(reward)
        return outcome


@dataclass(frozen=True, kw_only=True)
class ExplorationTask(TabularTask, kind="exploration"):
    """Trains each agent, and measures its regret exactly from the environment's table.

    Each agent must have the task's `discount`.

    Args:
        steps: How many environment steps to train for.
    """

    steps: Count
    discount: DiscountBelowOne = 0.99

    Arm = AgentArm
    headings: ClassVar = {
        "cumulative_regret": "cumulative regret",
        "total_reward": "total reward",
        "start_value": "start value of the final policy",
    }
    step_label = "steps"
    rank_by: ClassVar = {"cumulative_regret": "minimize"}

    def check(self, arm: AgentArm) -> None:
        arm.agent._spaces(*self._spaces)
        if (discount := getattr(arm.agent, "discount", self.discount)) != self._mdp.discount:
            raise InputError(
                f"the agent's discount is {discount}, but it would be judged at the task's, {self.discount}; "
                "give both the same"
            )

    def run(self, arm: AgentArm, trial: Trial) -> None:
        q_values = self._mdp.action_values(self._optimal.values).numpy()
        env = _RegretRecorder(self._environment(), q_values.max(1, keepdims=True) - q_values, self._mdp._numbering)
        with env:
            policy = agents.train(arm.agent, env, self.steps, trial.arm_seed).policy
        steps = np.unique(np.linspace(1, self.steps, _RECORDED).round().astype(int))
        trial.log("cumulative_regret", np.cumsum(env.regrets)[steps - 1], steps)
        trial.log("total_reward", np.cumsum(env.rewards, dtype=float)[steps - 1], steps)
        trial.log("start_value", self._start_value(agents.policy_evaluation(self._mdp, policy)), self.steps)
        trial.save(policy, "policy")

    def caption(self) -> str:
        return (
            f"{self.steps:,} steps of {self._environment_name}, at a discount of {self.discount}. A step's regret is "
            "the optimal value of its state less that of the action taken, so an agent that has learned has a flat "
            f"curve. Final policies are judged exactly; the optimum is {self._start_value(self._optimal.values):.4g}."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        super().plot(results[results.metric != "total_reward"], figure)
        figure.axes[1].axhline(self._start_value(self._optimal.values), color="0.3", linestyle="--")
        figure.axes[1].set(ylabel="start value", title="Final policies; the optimum is dashed")
