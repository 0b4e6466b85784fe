"""Compares solvers on the MDP of an environment's table."""

from abc import ABC
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from dubio import agents
from dubio.agents.control.episodes import episode_seed
from dubio.core.settings import Count, Discount, Positive
from dubio.experiments import summaries
from dubio.experiments.tasks.base import Arm, Finished, Streams
from dubio.experiments.tasks.environments import EnvironmentTask
from dubio.models import MDP

_RESETS = 1000
_HEADINGS = {
    "start_value": "start value",
    "error_bound": "error bound",
    "iterations": "iterations",
    "return": "simulated return",
}


@dataclass(frozen=True, kw_only=True)
class TableTask(EnvironmentTask, ABC):
    """A task in an environment that has a toy-text table."""

    discount: Discount = 0.99

    @cached_property
    def _mdp(self) -> MDP:
        with self._environment() as env:
            mdp = MDP.from_env(env, self.discount)
            if mdp.start is None:  # the environment does not say where it starts, so that is estimated
                firsts = [env.unwrapped.reset(seed=episode_seed(0, "starts", count))[0] for count in range(_RESETS)]
                mdp._start = np.bincount(np.subtract(firsts, mdp._numbering.state), minlength=mdp.states) / _RESETS
        return mdp

    @cached_property
    def _optimal(self) -> Any:
        return agents.solve(self._mdp)

    def _at_start(self, values: Tensor) -> float:
        return float(values.numpy() @ self._mdp._start)


@dataclass(frozen=True, kw_only=True)
class MdpArm(Arm):
    solver: Literal["solve", "value_iteration", "policy_iteration"] = "solve"
    tolerance: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class MdpTask(TableTask, kind="mdp"):
    """Solves the environment's table, and simulates the policy for `episodes` episodes."""

    episodes: Count = 1000

    arm_type = MdpArm
    saved_as = "solution"

    def check(self, arm: MdpArm) -> None:
        _ = self._mdp

    def run(self, arm: MdpArm, streams: Streams) -> Finished:
        solution = getattr(agents, arm.solver)(self._mdp, arm.tolerance)
        returns = self._mdp.simulate(solution, self.episodes, streams.task)
        found: tuple[float, ...] = (
            self._at_start(solution.values),
            solution.error_bound,
            solution.iterations,
            float(returns.mean()),
        )
        return Finished([(0, metric, float(value)) for metric, value in zip(_HEADINGS, found, strict=True)], solution)

    def caption(self) -> str:
        return (
            f"{self._environment_name} has {self._mdp.states:,} states and {self._mdp.actions} actions, at discount "
            f"{self.discount}. No value is further from the optimum than the error bound. The simulated return is the "
            f"mean of {self.episodes:,} episodes with no time limit, so it has sampling error."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, _HEADINGS)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        values = self._optimal.values
        if self._mdp._shape:
            self._mdp.plot(self._optimal, axes=left).set(title="Optimal values and policy")
        else:
            left.hist(values, 40)
            left.set(xlabel="optimal value", ylabel="states", title="Optimal values")
        summaries.dots(right, results[results.metric == "return"])
        right.axhline(self._at_start(values), color="0.3", linestyle="--")
        right.set(ylabel="simulated return", title="Beside the optimum (dashed)")
