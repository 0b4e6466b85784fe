"""Compares point-based searches on a POMDP, by their bounds as work goes on."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd

from dubio.agents import point_based
from dubio.agents.pomdp.solver import SearchName, require_discounted
from dubio.core.settings import Count, NonNegative
from dubio.experiments.problems.pomdps import PomdpProblem
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Arm, Task, Trial


@dataclass(frozen=True, kw_only=True)
class PomdpArm(Arm):
    """A point-based solver.

    Args:
        search: How it chooses the beliefs to back up.
        tolerance: The gap between its bounds at which it stops. None is the solver's default.
    """

    search: SearchName = "mixed"
    tolerance: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class PomdpTask(Task, kind="pomdp"):
    """Follows the bounds of a point-based solver, and simulates its policy.

    Args:
        problem: The POMDP.
        backups: The most backups that a solver may do.
        episodes: How many episodes are simulated.
    """

    problem: PomdpProblem
    backups: Count = 10_000
    episodes: Count = 1000

    Arm = PomdpArm
    headings: ClassVar = {"lower": "lower bound", "upper": "upper bound", "gap": "gap", "return": "simulated return"}

    def check(self, arm: PomdpArm) -> None:
        require_discounted(self.problem.pomdp)

    def run(self, arm: PomdpArm, trial: Trial) -> None:
        plan = point_based(
            self.problem.pomdp, backups=self.backups, tolerance=arm.tolerance, search=arm.search, seed=trial.arm_seed
        )
        for backups, lower, upper in plan.history.tolist():
            for metric, value in (("lower", lower), ("upper", upper), ("gap", upper - lower)):
                trial.log(metric, value, backups)
        trial.log("return", plan.simulate(self.episodes, seed=trial.task_seed).mean(), plan.backups)
        trial.save(plan, "plan")

    def caption(self) -> str:
        pomdp = self.problem.pomdp
        return (
            f"{len(pomdp.states):,} states, {len(pomdp.actions)} actions and {len(pomdp.observations)} observations, "
            f"at a discount of {pomdp.discount}. The best mean discounted return from the start belief lies between "
            "the bounds, and the policy earns at least the lower one on average. The simulated return is the mean of "
            f"{self.episodes:,} episodes, so it has sampling error."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        worked = results[results.step > 0] if results.step.any() else results.assign(step=1)
        summaries.curves(left, worked[worked.metric == "upper"], legend=False)
        for line in left.lines:
            line.set_linestyle("--")
        summaries.curves(left, worked[worked.metric == "lower"], legend=False)
        summaries.curves(right, gaps := worked[worked.metric == "gap"])
        left.set(xlabel="backups", xscale="log", ylabel="value at the start", title="Lower and upper (dashed) bounds")
        right.set(xlabel="backups", xscale="log", ylabel="upper less lower", title="What remains unknown")
        right.set_yscale("log" if gaps.value.any() else "linear")
