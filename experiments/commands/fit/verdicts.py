"""What `dubio fit` says of its held-out scores."""

from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from dubio.core.errors import counted

MIN_ROWS_TO_VALIDATE = 10


def summary_and_caveats(
    metrics: dict[str, float], rows: int, recalibrated: bool, how: str, atoms: bool
) -> tuple[str, list[str]]:
    """One sentence on the held-out scores, and what they give reason to doubt."""
    if not metrics:
        return f"not checked on held-out rows, which takes {MIN_ROWS_TO_VALIDATE} rows and at least one fold", []
    caveats, start = [], f"on {counted(rows, 'held-out row')}{how}"
    if "accuracy" in metrics:
        if metrics["log_likelihood"] <= 0.99 * metrics["baseline_log_likelihood"]:
            caveats.append("the model is no better than the shares of the classes; the inputs may not tell them apart")
        return (
            f"{start} the accuracy is {metrics['accuracy']:.1%} ({metrics['baseline_accuracy']:.1%} for the commonest "
            f"class), and confidence is off by {100 * metrics['ece']:.1f} points on average (ECE)"
        ), caveats
    if metrics["rmse"] >= 0.99 * metrics["baseline_rmse"]:
        caveats.append("the model is no better than the mean of the target; the inputs may say nothing about it")
    fewest, most = binom.interval(0.99, rows, 0.9)
    # Rows of one group or period err together, and counts cannot have intervals of just 90%.
    slack = 0.05 * rows if how else 0
    if (
        not fewest - slack <= round(metrics["coverage"] * rows) <= (rows if atoms else most + slack)
        and not recalibrated
    ):
        fault = "narrow" if metrics["coverage"] < 0.9 else "wide"
        caveats.append(f"the intervals are too {fault}, by more than chance explains; try --calibrate conformal")
    return (
        f"{start} the RMSE is {metrics['rmse']:.4g} ({metrics['baseline_rmse']:.4g} for the mean alone), "
        f"and the 90% intervals cover {metrics['coverage']:.1%}"
    ), caveats


def forecast_check(
    metrics: dict[str, float], later: dict[str, float], rows: int, columns: Any
) -> tuple[str, list[str]]:
    """A sentence on the latest rows, as predicted from the earlier ones, and what they give reason to doubt."""
    name, start = next(column.name for column in columns if column.holds == "date"), f"on the latest {rows} rows"
    if "accuracy" in later:
        worse = later["log_likelihood"] < min(1.3 * metrics["log_likelihood"], metrics["log_likelihood"] - 0.05)
        sentence = f"{start}, from the earlier ones, the accuracy is {later['accuracy']:.1%}"
    else:
        worse = later["rmse"] > 1.5 * metrics["rmse"] or later["coverage"] < 0.7
        sentence = (
            f"{start}, from the earlier ones, the RMSE is {later['rmse']:.4g} and they cover {later['coverage']:.1%}"
        )
    doubt = f"later dates are predicted much worse than rows in between; --time {name!r} scores forecasts alone"
    return sentence, [doubt] * worse


def forecasting_advice(times: Tensor, y: Tensor, target: str) -> str:
    """Where to turn if the target's mean at one time foretells that at the next, as a trend or a season makes it."""
    known = times.isfinite()
    _, places, counts = times[known].unique(return_inverse=True, return_counts=True)
    means = y.new_zeros(len(counts)).index_add(0, places, y[known].reshape(-1)) / counts
    if len(means) < MIN_ROWS_TO_VALIDATE:
        return ""
    memory = torch.corrcoef(torch.stack([means[1:], means[:-1]]))[0, 1]
    if not memory > max(0.3, 2 / len(means) ** 0.5):
        return ""
    return (
        f"{target!r} is a time series; to forecast it from its own trend and seasons, use models.Structural: "
        "inference.maximum_likelihood(models.Structural(seasons=[...]), series).forecast(steps), in docs/forecasting.md"
    )
