"""Fits the start of a series, and forecasts its end."""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.settings import Fraction
from dubio.experiments.problems.datasets import Dataset
from dubio.experiments.reports import summaries
from dubio.experiments.tasks.base import Task, Trial
from dubio.experiments.tasks.regression import ModelArm
from dubio.inference.fitting import fit, regression_method_for

_CURVES = ("mean", "lower", "upper")


@dataclass(frozen=True, kw_only=True)
class ForecastTask(Task, kind="forecast"):
    """Fits the start of a series, and scores the forecast of its end.

    Args:
        data: The series. Its first input is the time, and blank targets are gaps.
        test_fraction: The share of the rows, at the end, that is forecast.
    """

    data: Dataset
    test_fraction: Fraction = 0.2

    Arm = ModelArm
    headings: ClassVar = {
        "log_likelihood": "log likelihood",
        "rmse": "RMSE",
        "coverage": "90% coverage",
        "width": "90% width",
    }
    rank_by: ClassVar = {"log_likelihood": "maximize"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.data._require_time_first()
        y, past = self._series()[1:]
        if y[:past].isnan().all() or y[past:].isnan().all():
            raise InputError(f"a test_fraction of {self.test_fraction} leaves no values to train on or to test on")

    def _series(self) -> tuple[Tensor, Tensor, int]:
        """`x` and `y` in order of time, and how many rows are in the past."""
        x, y = self.data._with_blanks
        if y.numel() != len(y):
            raise InputError(f"a forecast has one target, but the data have {y.shape[1]}")
        order = x[:, 0].argsort(stable=True)
        return x[order], y.reshape(-1)[order], len(x) - round(self.test_fraction * len(x))

    def check(self, arm: ModelArm) -> None:
        regression_method_for(arm.model, arm.method)
        self.data._require_suits(arm.model)

    def run(self, arm: ModelArm, trial: Trial) -> None:
        x, y, past = self._series()
        posterior = fit(arm.model, x[:past], y[:past], arm.method, trial.arm_seed, missing="drop")
        predictive, future = posterior.predict(x), torch.arange(len(x)) >= past
        (low, high), tested = predictive.interval(0.9), future & ~y.isnan()
        trial.log("log_likelihood", predictive.log_prob(y.nan_to_num())[tested].mean())
        trial.log("rmse", (predictive.mean - y)[tested].square().mean().sqrt())
        trial.log("coverage", ((low <= y) & (y <= high))[tested].double().mean())
        trial.log("width", (high - low)[tested].mean())
        steps = (future | y.isnan()).nonzero()[:, 0]
        for metric, curve in zip(_CURVES, (predictive.mean, low, high), strict=True):
            trial.log(metric, curve[steps], steps)
        trial.save(self.data._with_column_names(posterior, x[:past]))

    def caption(self) -> str:
        _, y, past = self._series()
        return (
            f"Each arm sees the first {past:,} rows, of which {int(y[:past].isnan().sum())} are gaps, and forecasts "
            f"the other {len(y) - past:,}. Bands and bars are 90% intervals, averaged over the seeds."
        )

    def plot(self, results: pd.DataFrame, figure: Any) -> None:
        x, y, past = self._series()
        time, panels = x[:, 0].numpy(), figure.subplots(1, 2)
        for axes, begin in zip(panels, (0, max(0, past - (len(x) - past) // 4)), strict=True):
            axes.plot(time[begin:], y[begin:], ".", color="0.25", markersize=1.5, zorder=3)
            axes.axvline(time[past], color="0.6", linestyle="--", linewidth=1)
            for arm, colour, _, rows in summaries.by_arm(results[results.metric.isin(_CURVES)]):
                curves = rows.pivot_table("value", "step", "metric").loc[begin:]
                gaps, ahead = curves.loc[: past - 1], curves.loc[past:]
                axes.vlines(time[gaps.index], gaps["lower"], gaps["upper"], color=colour, linewidth=0.6)
                axes.plot(time[ahead.index], ahead["mean"], color=colour, linewidth=1, label=arm)
                axes.fill_between(
                    time[ahead.index], ahead["lower"], ahead["upper"], color=colour, alpha=0.2, linewidth=0
                )
        panels[0].set(xlabel="time", ylabel="target", title="The series, with its gaps filled")
        panels[1].set(xlabel="time", title="The forecast")
        panels[0].legend()
