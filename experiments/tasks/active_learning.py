"""Compares rules for choosing which rows to label."""

from dataclasses import dataclass
from typing import Any, ClassVar

from dubio.agents import learn_actively
from dubio.agents.active.selection import Rule, rule_for
from dubio.core.errors import InputError
from dubio.core.settings import Count, Fraction
from dubio.experiments.tasks.base import Trial
from dubio.experiments.tasks.regression import ModelArm, SplitTask


@dataclass(frozen=True, kw_only=True)
class ActiveArm(ModelArm):
    """A model, and a way to choose its rows.

    Args:
        rule: Which rows to label next. None is the default for the model.
    """

    rule: Rule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rule", rule_for(self.model, self.rule))


@dataclass(frozen=True, kw_only=True)
class ActiveLearningTask(SplitTask, kind="active_learning"):
    """Pool-based active learning, scored on held-out rows.

    Args:
        budget: How many labels are bought in all.
        initial: How many of those are chosen at random first.
        batch: How many are then chosen at a time.
    """

    budget: Count = 50
    initial: Count = 10
    batch: Count = 5
    test_fraction: Fraction = 0.3

    Arm = ActiveArm
    headings: ClassVar = {"accuracy": "accuracy", "rmse": "RMSE", "log_likelihood": "log likelihood"}
    step_label = "labels"
    rank_by: ClassVar = {"accuracy": "maximize", "rmse": "minimize"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._test_rows() <= len(self.data.arrays[0]) - self.budget:
            raise InputError(f"{len(self.data.arrays[0])} rows are too few for this budget and test_fraction")

    def run(self, arm: ActiveArm, trial: Trial) -> None:
        x, y = self.data.arrays
        test, pool = self._order(trial).tensor_split([self._test_rows()])
        options: dict[str, Any] = {"batch": self.batch, "initial": self.initial, "rule": arm.rule, "method": arm.method}
        # Seeded by the task, so that all arms start from the same labels.
        run = learn_actively(
            arm.model, x[pool], y[pool], self.budget, test=(x[test], y[test]), seed=trial.task_seed, **options
        )
        for metric, curve in run.curve.set_index("labels").items():
            trial.log(metric, curve, curve.index)
        trial.save(self.data._with_column_names(run.posterior, x[pool]))

    def caption(self) -> str:
        return (
            f"Each seed holds out {self._test_rows()} rows. Every arm starts from the same {self.initial} random "
            f"labels, and buys {self.batch} at a time up to {self.budget}. A rule is of use if it beats random picks."
        )
