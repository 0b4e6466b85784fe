"""Compares solvers on the MDP of an environment's table."""

from abc import ABC
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from torch import Tensor

from dubio import agents
from dubio.agents.control.episodes import episode_seed
from dubio.core.settings import Count, Discount, Positive
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Arm, Trial
from dubio.experiments.tasks.environments import EnvironmentTask
from dubio.models import MDP

_RESETS = 1000


@dataclass(frozen=True, kw_only=True)
class TabularTask(EnvironmentTask, ABC):
    """A task in an environment that has a toy-text table of transitions.

    Args:
        discount: The discount at which values are computed.
    """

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

    def _start_value(self, values: Tensor) -> float:
        return float(values.numpy() @ self._mdp._start)


@dataclass(frozen=True, kw_only=True)
class MdpArm(Arm):
    """A solver.

    Args:
        solver: solve, value_iteration or policy_iteration.
        tolerance: The error in the values at which it stops. None is the solver's default.
    """

    solver: Literal["solve", "value_iteration", "policy_iteration"] = "solve"
    tolerance: Positive | None = None


@dataclass(frozen=True, kw_only=True)
class MdpTask(TabularTask, kind="mdp"):
    """Solves the environment's table, and simulates the policy.

    Args:
        episodes: How many episodes are simulated.
    """

    episodes: Count = 1000

    Arm = MdpArm
    headings: ClassVar = {
        "start_value": "start value",
        "error_bound": "error bound",
        "iterations": "iterations",
        "return": "simulated return",
    }

    def check(self, arm: MdpArm) -> None:
        _ = self._mdp

    def run(self, arm: MdpArm, trial: Trial) -> None:
        solution = getattr(agents, arm.solver)(self._mdp, arm.tolerance)
        trial.log("start_value", self._start_value(solution.values))
        trial.log("error_bound", solution.error_bound)
        trial.log("iterations", solution.iterations)
        trial.log("return", self._mdp.simulate(solution, self.episodes, trial.task_seed).mean())
        trial.save(solution, "solution")

    def caption(self) -> str:
        return (
            f"{self._environment_name} has {self._mdp.states:,} states and {self._mdp.actions} actions, at discount "
            f"{self.discount}. No value is further from the optimum than the error bound. The simulated return is the "
            f"mean of {self.episodes:,} episodes with no time limit, so it has sampling error."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        values = self._optimal.values
        if self._mdp._shape:
            self._mdp.plot(self._optimal, axes=left).set(title="Optimal values and policy")
        else:
            left.hist(values, 40)
            left.set(xlabel="optimal value", ylabel="states", title="Optimal values")
        summaries.dots(right, results[results.metric == "return"])
        right.axhline(self._start_value(values), color="0.3", linestyle="--")
        right.set(ylabel="simulated return", title="Beside the optimum (dashed)")
