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
from dubio.experiments import summaries
from dubio.experiments.datasets import Dataset
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task
from dubio.inference.calibration import reliability, score
from dubio.inference.calibration.diagrams import bin_of, inside
from dubio.inference.fitting import fit, method_for, regression_method_for

_LEVELS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95)


@dataclass(frozen=True, kw_only=True)
class RegressionArm(Arm):
    model: Model
    method: Method | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model, self.method))


@dataclass(frozen=True, kw_only=True)
class ClassificationArm(Arm):
    model: Model
    method: Method | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", method_for(self.model, self.method))
        if not self.model.classifies:
            raise InputError(f"this needs a classifier, but {self.model} is a regression model")


@dataclass(frozen=True, kw_only=True)
class SplitTask(Task, ABC):
    """A task whose arms all hold out the same random rows."""

    data: Dataset
    test_fraction: Fraction = 0.2

    saved_as = "model"

    def _test_rows(self) -> int:
        return round(self.test_fraction * len(self.data.arrays[0]))

    def _order(self, streams: Streams) -> Tensor:
        return torch.randperm(len(self.data.arrays[0]), generator=torch_stream(streams.task, "split"))

    def check(self, arm: Any) -> None:
        self.data.require_suits(arm.model)

    def arrays(self) -> tuple[Any, ...]:
        return self.data.arrays


@dataclass(frozen=True, kw_only=True)
class HeldOutTask(SplitTask, ABC):
    _headings: ClassVar[dict[str, str]]
    _diagram: ClassVar[tuple[str, str]]  # the labels of its axes
    ranked_by: ClassVar = {"log_likelihood": 1}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._test_rows() < len(self.data.arrays[0]):
            raise InputError(f"a test_fraction of {self.test_fraction} leaves no rows to train on or to test on")

    def caption(self) -> str:
        return (
            f"Each seed holds out {self._test_rows()} of {len(self.data.arrays[0])} rows, the same ones for every arm. "
            "A higher log likelihood is better. Predictions that can be trusted follow the diagonal."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, self._headings)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        left.plot([0, 100], [0, 100], color="0.6", linestyle="--", linewidth=1)
        calibration = results[results.metric == "calibration"]
        summaries.curves(left, calibration.assign(value=100 * calibration.value))
        left.set(xlabel=self._diagram[0], ylabel=self._diagram[1], title="Calibration")
        summaries.dots(right, results[results.metric == "log_likelihood"])
        right.set(ylabel="held-out log likelihood per row", title="Fit (lines join the same split)")


@dataclass(frozen=True, kw_only=True)
class Regression(HeldOutTask, kind="regression"):
    arm_type = RegressionArm
    _headings: ClassVar = {
        "log_likelihood": "log likelihood",
        "rmse": "RMSE",
        "crps": "CRPS",
        "coverage": "90% coverage",
        "width": "90% width",
    }
    _diagram = ("interval level (%)", "held-out targets inside (%)")

    def run(self, arm: RegressionArm, streams: Streams) -> Finished:
        x, y = self.data.arrays
        test, train = self._order(streams).tensor_split([self._test_rows()])
        posterior = fit(arm.model, x[train], y[train], arm.method, streams.arm)
        predictive, truth = posterior.predict(x[test]), y[test]
        scores = vars(score(predictive, truth))
        scores = scores | {"rmse": scores["rmse"].square().mean().sqrt()}  # over all targets
        rows = [(0, metric, float(scores[metric].mean())) for metric in self._headings]
        covered = {level: inside(truth, *predictive.interval(level / 100)).mean() for level in _LEVELS}
        rows += [(level, "calibration", float(share)) for level, share in covered.items()]
        return Finished(rows, self.data.named(posterior, x[train]))


@dataclass(frozen=True, kw_only=True)
class Classification(HeldOutTask, kind="classification"):
    arm_type = ClassificationArm
    _headings: ClassVar = {"log_likelihood": "log likelihood", "accuracy": "accuracy", "brier": "Brier", "ece": "ECE"}
    _diagram = ("confidence (%)", "held-out accuracy (%)")

    def run(self, arm: ClassificationArm, streams: Streams) -> Finished:
        (x, y), order = self.data.arrays, self._order(streams)
        # One row of each class goes last, so that no class is missing from the training rows.
        last = ~torch.tensor(pd.DataFrame(y[order].numpy()).duplicated(keep="last").to_numpy())
        test, train = torch.cat([order[~last], order[last]]).tensor_split([self._test_rows()])
        posterior = fit(arm.model, x[train], y[train], arm.method, streams.arm)
        predictive = posterior.predict(x[test])
        scores, diagram = vars(score(predictive, y[test])), reliability(predictive, y[test])
        rows = [(0, metric, float(scores[metric])) for metric in self._headings]
        middles = (10 * bin_of(diagram.claimed, 10) + 5).tolist()
        accuracies = zip(middles, diagram.observed.tolist(), strict=True)
        rows += [(middle, "calibration", share) for middle, share in accuracies]
        return Finished(rows, self.data.named(posterior, x[train]))
