"""Compares models on held-out rows."""

from abc import ABC
from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.core.randomness import torch_stream
from dubio.core.settings import Fraction
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Arm, Task, Trial
from dubio.inference.calibration import reliability, score
from dubio.inference.calibration.diagrams import bin_of, inside
from dubio.inference.fitting import fit, method_for, regression_method_for

_LEVELS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95)


@dataclass(frozen=True, kw_only=True)
class ModelArm(Arm):
    """An arm that fits a model.

    Args:
        model: The model.
        method: How it is fitted. None is the model's default.
    """

    model: Model
    method: Method | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", method_for(self.model, self.method))


@dataclass(frozen=True, kw_only=True)
class SplitTask(Task, ABC):
    """A task whose arms all hold out the same random rows.

    Args:
        data: The rows.
        test_fraction: The share of them that is held out.
    """

    data: Dataset
    test_fraction: Fraction = 0.2

    def _test_rows(self) -> int:
        return round(self.test_fraction * len(self.data.arrays[0]))

    def _order(self, trial: Trial) -> Tensor:
        return torch.randperm(len(self.data.arrays[0]), generator=torch_stream(trial.task_seed, "split"))

    def check(self, arm: Any) -> None:
        self.data._require_suits(arm.model)


@dataclass(frozen=True, kw_only=True)
class HeldOutTask(SplitTask, ABC):
    _diagram: ClassVar[tuple[str, str]]  # the labels of its axes
    Arm = ModelArm
    rank_by: ClassVar = {"log_likelihood": "maximize"}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._test_rows() < len(self.data.arrays[0]):
            raise InputError(f"a test_fraction of {self.test_fraction} leaves no rows to train on or to test on")

    def caption(self) -> str:
        return (
            f"Each seed holds out {self._test_rows()} of {len(self.data.arrays[0])} rows, the same ones for every arm. "
            "A higher log likelihood is better. Predictions that can be trusted follow the diagonal."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        left.plot([0, 100], [0, 100], color="0.6", linestyle="--", linewidth=1)
        calibration = results[results.metric == "calibration"]
        summaries.curves(left, calibration.assign(value=100 * calibration.value))
        left.set(xlabel=self._diagram[0], ylabel=self._diagram[1], title="Calibration")
        summaries.dots(right, results[results.metric == "log_likelihood"])
        right.set(ylabel="held-out log likelihood per row", title="Fit (lines join the same split)")


@dataclass(frozen=True, kw_only=True)
class RegressionTask(HeldOutTask, kind="regression"):
    """Scores regression models, and their intervals, on held-out rows."""

    headings: ClassVar = {
        "log_likelihood": "log likelihood",
        "rmse": "RMSE",
        "crps": "CRPS",
        "coverage": "90% coverage",
        "width": "90% width",
    }
    _diagram = ("interval level (%)", "held-out targets inside (%)")

    def check(self, arm: ModelArm) -> None:
        regression_method_for(arm.model, arm.method)
        super().check(arm)

    def run(self, arm: ModelArm, trial: Trial) -> None:
        x, y = self.data.arrays
        test, train = self._order(trial).tensor_split([self._test_rows()])
        posterior = fit(arm.model, x[train], y[train], arm.method, trial.arm_seed)
        predictive, truth = posterior.predict(x[test]), y[test]
        scores = vars(score(predictive, truth))
        scores = scores | {"rmse": scores["rmse"].square().mean().sqrt()}  # over all targets
        for metric in self.headings:
            trial.log(metric, scores[metric].mean())
        covered = [inside(truth, *predictive.interval(level / 100)).mean() for level in _LEVELS]
        trial.log("calibration", covered, _LEVELS)
        trial.save(self.data._with_column_names(posterior, x[train]))


@dataclass(frozen=True, kw_only=True)
class ClassificationTask(HeldOutTask, kind="classification"):
    """Scores classifiers, and their probabilities, on held-out rows."""

    headings: ClassVar = {"log_likelihood": "log likelihood", "accuracy": "accuracy", "brier": "Brier", "ece": "ECE"}
    _diagram = ("confidence (%)", "held-out accuracy (%)")

    def check(self, arm: ModelArm) -> None:
        if not arm.model.classifies:
            raise InputError(f"this needs a classifier, but {arm.model} is a regression model")

    def run(self, arm: ModelArm, trial: Trial) -> None:
        (x, y), order = self.data.arrays, self._order(trial)
        # One row of each class goes last, so that no class is missing from the training rows.
        last = ~torch.tensor(pd.DataFrame(y[order].numpy()).duplicated(keep="last").to_numpy())
        test, train = torch.cat([order[~last], order[last]]).tensor_split([self._test_rows()])
        posterior = fit(arm.model, x[train], y[train], arm.method, trial.arm_seed)
        predictive = posterior.predict(x[test])
        scores, diagram = vars(score(predictive, y[test])), reliability(predictive, y[test])
        for metric in self.headings:
            trial.log(metric, scores[metric])
        trial.log("calibration", diagram.observed, 10 * bin_of(diagram.claimed, 10) + 5)  # at each bin's middle
        trial.save(self.data._with_column_names(posterior, x[train]))
