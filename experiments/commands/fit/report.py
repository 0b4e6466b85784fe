"""The page that `dubio fit --report` writes."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

import dubio
from dubio.core.columns.cells import kind_of
from dubio.core.columns.encoding import Column
from dubio.core.errors import listing
from dubio.core.posterior import Posterior
from dubio.core.progress import progress
from dubio.experiments.commands.fit.cross_validation import HeldOut
from dubio.experiments.reports.pages import picture, render
from dubio.experiments.reports.summaries import as_text

if TYPE_CHECKING:
    from dubio.experiments.commands.fit.fitting import FitRequest

_MOST_POINTS, _MOST_SHUFFLED, _MOST_BARS, _MOST_LABELLED = 400, 100, 15, 12
_MEANINGS = {
    "rmse": ("RMSE", "The typical error of the mean"),
    "baseline_rmse": ("RMSE of the mean alone", "The error without any inputs"),
    "coverage": ("90% coverage", "The share of targets inside their interval"),
    "width": ("90% width", "The mean length of those intervals"),
    "crps": ("CRPS", "The error of the whole distribution, in the target's units; lower is better"),
    "accuracy": ("Accuracy", "How often the likeliest class was right"),
    "baseline_accuracy": ("Accuracy of the commonest class", "The accuracy without any inputs"),
    "ece": ("ECE", "The mean gap between confidence and accuracy"),
    "brier": ("Brier score", "The squared error of the probabilities, from 0 to 2"),
    "log_likelihood": ("Log likelihood", "For each row; higher is better"),
}
_SHARES = ("coverage", "accuracy", "baseline_accuracy", "ece")


def render_fit_report(
    request: "FitRequest",
    posterior: Posterior,
    inputs: pd.DataFrame,
    held_out: HeldOut,
    metrics: dict[str, float],
    summary: str,
    doubts: Sequence[str],
    notes: Sequence[str],
) -> str:
    columns = posterior._layout.columns or [Column(name, "number") for name in inputs.columns]
    pictures = {}
    if held_out.folds:
        pictures["Predictions and reliability on held-out rows"] = picture(
            partial(_fit, held_out, request.target), (9, 4)
        )
        if len(columns) <= _MOST_SHUFFLED:
            height = 1.1 + 0.26 * min(len(columns), _MOST_BARS)
            pictures["Which inputs matter"] = picture(
                partial(_importance, held_out, columns, request.seed), (9, height)
            )
    scores = [
        (heading, format(metrics[name], ".1%" if name in _SHARES else ".4g"), meaning)
        for name, (heading, meaning) in _MEANINGS.items()
        if name in metrics
    ]
    return render(
        "fit.html.j2",
        request=request,
        posterior=posterior,
        rows=len(inputs),
        summary=summary[0].upper() + summary[1:],
        doubts=doubts,
        notes=notes,
        scores=scores,
        pictures=pictures,
        columns=[(column.name, column.holds, _values(column, inputs[column.name])) for column in columns],
        version=dubio.__version__,
    )


def _values(column: Column, values: pd.Series) -> str:
    if column.holds == "text":
        return listing([_short(label) for label in column.categories])
    if column.holds == "boolean":
        return f"true in {values.mean():.0%} of rows"
    spec = "%Y-%m-%d" if kind_of(values) == "date" else ".6g"
    return f"{values.min():{spec}} to {values.max():{spec}}"


def _short(name: Any) -> str:
    return str(name) if len(str(name)) <= 28 else f"{str(name)[:27]}…"


def _fit(held_out: HeldOut, target: str, figure: Any) -> None:
    left, right = figure.subplots(1, 2)
    if held_out.classifies:
        _confusion(held_out, left)
    else:
        _predicted_against_observed(held_out, as_text(_short(target)), left)
    held_out.diagram().plot(right)


def _predicted_against_observed(held_out: HeldOut, target: str, axes: Any) -> None:
    points = held_out.pooled(lambda f: torch.stack([f.y, f.predictive.mean, *f.predictive.interval(0.9)], 1))
    y, mean, low, high = points[:: len(points) // (_MOST_POINTS + 1) + 1].numpy().T
    inside = (low <= y) & (y <= high)
    axes.axline((mean[0], mean[0]), slope=1, color="0.6", linestyle="--", linewidth=1)
    axes.vlines(mean, low, high, color="C0", alpha=0.18, linewidth=1.2, label="90% interval")
    for rows, colour, label in ((inside, "C0", "inside it"), (~inside, "C1", "outside it")):
        axes.plot(mean[rows], y[rows], "o", color=colour, markersize=3, label=label)
    axes.set(xlabel=f"predicted {target}", ylabel=f"observed {target}", title="Held-out predictions")
    axes.legend(loc="upper left", fontsize="small")


def _confusion(held_out: HeldOut, axes: Any) -> None:
    (probs, truth), classes = held_out.labels(), held_out.folds[0].predictive.classes
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth.numpy(), probs.argmax(1).numpy()), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="predicted class", ylabel="true class", title="Held-out rows", xticks=[], yticks=[])
    if len(classes) <= _MOST_LABELLED:
        names = [as_text(_short(label)) for label in classes]
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 40 else {}
        axes.set_xticks(range(len(names)), names, **slanted)
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)


def _importance(held_out: HeldOut, columns: Sequence[Column], seed: int, figure: Any) -> None:
    found = {}
    with progress("shuffling inputs", len(columns), "column") as bar:
        for column, end in zip(columns, accumulate(len(column.features) for column in columns), strict=True):
            found[column.name] = held_out.importance(slice(end - len(column.features), end), seed)
            bar.update()
    largest, axes = pd.Series(found).nlargest(_MOST_BARS)[::-1], figure.subplots()
    axes.barh(range(len(largest)), largest, tick_label=[as_text(_short(name)) for name in largest.index])
    loss = "Brier score" if held_out.classifies else "RMSE"
    axes.set(xlabel=f"rise in held-out {loss} when the column is shuffled", title="Which inputs the model relies on")
