"""Compares models on held-out rows."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.core.randomness import torch_stream
from dubio.core.settings import Fraction
from dubio.experiments import summaries
from dubio.experiments.datasets import Dataset
from dubio.experiments.tasks.base import Arm, Finished, Streams, Task
from dubio.inference.fitting import fit, regression_method_for

_LEVELS = (10, 20, 30, 40, 50, 60, 70, 80, 90, 95)
_HEADINGS = {"log_likelihood": "log likelihood", "rmse": "RMSE", "coverage": "90% coverage", "width": "90% width"}


@dataclass(frozen=True, kw_only=True)
class RegressionArm(Arm):
    model: Model
    method: Method | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model, self.method))


@dataclass(frozen=True, kw_only=True)
class Regression(Task, kind="regression"):
    data: Dataset
    test_fraction: Fraction = 0.2

    arm_type = RegressionArm
    saved_as = "model"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._test_rows() < len(self.data.arrays[0]):
            raise InputError(f"a test_fraction of {self.test_fraction} leaves no rows to train on or to test on")

    def _test_rows(self) -> int:
        return round(self.test_fraction * len(self.data.arrays[0]))

    def arrays(self) -> tuple[Any, ...]:
        return self.data.arrays

    def run(self, arm: RegressionArm, streams: Streams) -> Finished:
        x, y = self.data.arrays
        order = torch.randperm(len(x), generator=torch_stream(streams.task, "split"))
        test, train = order.tensor_split([self._test_rows()])
        posterior = fit(arm.model, x[train], y[train], arm.method, streams.arm)
        predictive, truth = posterior.predict(x[test]), y[test]
        intervals = {level: predictive.interval(level / 100) for level in _LEVELS}
        covered = {
            level: ((low <= truth) & (truth <= high)).double().mean() for level, (low, high) in intervals.items()
        }
        scores = {
            "log_likelihood": predictive.log_prob(truth).mean(),
            "rmse": (predictive.mean - truth).square().mean().sqrt(),
            "coverage": covered[90],
            "width": (intervals[90][1] - intervals[90][0]).mean(),
        }
        rows = [(0, metric, float(value)) for metric, value in scores.items()]
        return Finished(rows + [(level, "calibration", float(share)) for level, share in covered.items()], posterior)

    def caption(self) -> str:
        return (
            f"Each seed holds out {self._test_rows()} of {len(self.data.arrays[0])} rows, the same ones for every arm. "
            "A higher log likelihood is better. Intervals that can be trusted follow the diagonal."
        )

    def table(self, results: pd.DataFrame) -> pd.DataFrame:
        return summaries.final_values(results, _HEADINGS)

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        left, right = figure.subplots(1, 2)
        left.plot([0, 100], [0, 100], color="0.6", linestyle="--", linewidth=1)
        calibration = results[results.metric == "calibration"]
        summaries.curves(left, calibration.assign(value=100 * calibration.value))
        left.set(xlabel="interval level (%)", ylabel="held-out targets inside (%)", title="Calibration")
        summaries.dots(right, results[results.metric == "log_likelihood"])
        right.set(ylabel="held-out log likelihood per row", title="Fit (lines join the same split)")
