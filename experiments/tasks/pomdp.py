"""Compares point-based searches on a POMDP, by their bounds as work goes on."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from dubio.agents import point_based
from dubio.agents.pomdp.solver import SearchName, require_discounted
from dubio.core.errors import InputError
from dubio.core.settings import Count, NonNegative
from dubio.experiments import summaries
from dubio.experiments.pomdp_problems import Problem
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task

_HEADINGS = {"lower": "lower bound", "upper": "upper bound", "gap": "gap", "return": "simulated return"}


@dataclass(frozen=True, kw_only=True)
class PomdpArm(Arm):
    search: SearchName = "mixed"
    tolerance: NonNegative | None = None


@dataclass(frozen=True, kw_only=True)
class PomdpTask(Task, kind="pomdp"):
    """At most `backups` of work on `problem`, and then `episodes` of the policy."""

    problem: Problem
    backups: Count = 10_000
    episodes: Count = 1000

    arm_type = PomdpArm
    saved_as = "plan"

    def check(self, arm: PomdpArm) -> None:
        try:
            require_discounted(self.problem.pomdp)
        except InputError as error:
            raise InputError(f"task {self.name!r}: {error}") from None

    def run(self, arm: PomdpArm, streams: Streams) -> Finished:
        plan = point_based(
            self.problem.pomdp, backups=self.backups, tolerance=arm.tolerance, search=arm.search, seed=streams.arm
        )
        rows = [
            (int(work), metric, value)
            for work, lower, upper in plan.history.tolist()
            for metric, value in (("lower", lower), ("upper", upper), ("gap", upper - lower))
        ]
        earned = float(plan.simulate(self.episodes, seed=streams.task).mean())
        return Finished([*rows, (plan.backups, "return", earned)], plan)

    def caption(self) -> str:
        pomdp = self.problem.pomdp
        return (
            f"{len(pomdp.states):,} states, {len(pomdp.actions)} actions and {len(pomdp.observations)} observations, "
            f"at a discount of {pomdp.discount}. The best mean discounted return from the start belief lies between "
            "the bounds, and the policy earns at least the lower one on average. The simulated return is the mean of "
            f"{self.episodes:,} episodes, so it has sampling error."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, _HEADINGS)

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
