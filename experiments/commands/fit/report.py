"""The page that `dubio fit --report` writes."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

import dubio
from dubio.core.columns.cells import kind_of
from dubio.core.columns.encoding import Column
from dubio.core.errors import counted, listing
from dubio.core.explanations.effects import partial_dependence
from dubio.core.explanations.importance import permutation_importance
from dubio.core.posterior import Posterior
from dubio.experiments.commands.fit.cross_validation import CrossValidation
from dubio.experiments.reports.pages import render, svg_image
from dubio.experiments.reports.summaries import name_ticks, short_label, shortened

if TYPE_CHECKING:
    from dubio.experiments.commands.fit.fitting import FitRequest

_MAX_POINTS, _MAX_SHUFFLED, _MAX_BARS, _MAX_LABELLED = 400, 100, 15, 12
_MAX_EFFECTS, _MAX_CURVES = 9, 5
_PREDICTIONS = 2000  # for each column that is shuffled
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
    "latest_rmse": ("RMSE on the latest rows", "As predicted from the earlier ones"),
    "latest_coverage": ("90% coverage on the latest rows", "As predicted from the earlier ones"),
    "latest_accuracy": ("Accuracy on the latest rows", "As predicted from the earlier ones"),
}
_SHARES = ("coverage", "accuracy", "baseline_accuracy", "ece", "latest_coverage", "latest_accuracy")


def render_fit_report(
    request: "FitRequest",
    posterior: Posterior,
    inputs: pd.DataFrame,
    held_out: CrossValidation,
    metrics: dict[str, float],
    summary: str,
    caveats: Sequence[str],
    notes: Sequence[str],
) -> str:
    columns = posterior._layout.columns or [Column(name, "number") for name in inputs.columns]
    pictures, explanations, leading = {}, {}, list(inputs.columns)
    if held_out.folds:
        draw = partial(_predictions_and_reliability, held_out, request.target)
        pictures["Predictions and reliability on held-out rows"] = svg_image(draw, (9, 4))
        if held_out.classifies:
            pictures["Precision-recall and ROC curves"] = svg_image(partial(_curves, held_out), (9, 4))
        if len(columns) <= _MAX_SHUFFLED and (importance := _importance(held_out, inputs, request.seed)) is not None:
            leading, size = list(importance.index), (9, 0.9 + 0.26 * len(importance))
            explanations["importance"] = svg_image(partial(_bars, importance), size)
    if len(inputs) > 1:
        effects = partial_dependence(posterior, inputs, leading[:_MAX_EFFECTS], 0.9, request.seed, draws=100, rows=25)
        explanations["effects"] = svg_image(effects.plot)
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
        caveats=caveats,
        notes=notes,
        scores=scores,
        pictures=pictures,
        explanations=explanations,
        columns=[(column.name, column.holds, _values(column, inputs[column.name])) for column in columns],
        version=dubio.__version__,
    )


def _values(column: Column, values: pd.Series) -> str:
    blanks = f"blank in {counted(int(values.isna().sum()), 'row')}" * values.hasnans
    return "; ".join(filter(None, [values.count() and _range(column, values), blanks]))


def _range(column: Column, values: pd.Series) -> str:
    if column.holds == "text":
        return listing([shortened(label) for label in column.categories if label])
    if column.holds == "boolean":
        return f"true in {values.mean():.0%} of rows"
    spec = "%Y-%m-%d" if kind_of(values) == "date" else ".6g"
    return f"{values.min():{spec}} to {values.max():{spec}}"


def _predictions_and_reliability(held_out: CrossValidation, target: str, figure: Any) -> None:
    left, right = figure.subplots(1, 2)
    if held_out.classifies:
        _confusion(held_out, left)
    else:
        _predicted_against_observed(held_out, short_label(target), left)
    held_out.diagram().plot(right)


def _predicted_against_observed(held_out: CrossValidation, target: str, axes: Any) -> None:
    points = held_out.pooled(lambda f: torch.stack([f.y, f.predictive.mean, *f.predictive.interval(0.9)], 1))
    y, mean, low, high = points[:: len(points) // (_MAX_POINTS + 1) + 1].numpy().T
    inside = (low <= y) & (y <= high)
    axes.axline((mean[0], mean[0]), slope=1, color="0.6", linestyle="--", linewidth=1)
    axes.vlines(mean, low, high, color="C0", alpha=0.18, linewidth=1.2, label="90% interval")
    for rows, colour, label in ((inside, "C0", "inside it"), (~inside, "C1", "outside it")):
        axes.plot(mean[rows], y[rows], "o", color=colour, markersize=3, label=label)
    axes.set(xlabel=f"predicted {target}", ylabel=f"observed {target}", title="Held-out predictions")
    axes.legend(loc="upper left", fontsize="small")


def _confusion(held_out: CrossValidation, axes: Any) -> None:
    (probs, truth), classes = held_out.labels(), held_out.folds[0].predictive.classes
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (truth.numpy(), probs.argmax(1).numpy()), 1)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set(xlabel="predicted class", ylabel="true class", title="Held-out rows", xticks=[], yticks=[])
    if len(classes) <= _MAX_LABELLED:
        names = [short_label(label) for label in classes]
        name_ticks(axes, names)
        axes.set_yticks(range(len(names)), names)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)


def _curves(held_out: CrossValidation, figure: Any) -> None:
    """The rarer of two classes, or each of the commonest few against the rest."""
    (probs, truth), classes = held_out.labels(), held_out.folds[0].predictive.classes
    counts = pd.Series(truth.numpy()).value_counts()
    left, right = figure.subplots(1, 2)
    for at in counts.index[1:] if len(counts) <= 2 else sorted(counts.index[:_MAX_CURVES]):
        found, name = ((truth == at).numpy(), probs[:, at].numpy()), short_label(classes[at])
        precision, recall, _ = precision_recall_curve(*found)
        label = f" {name} ({average_precision_score(*found):.2f})"  # a legend skips what starts with an underscore
        (line,) = left.plot(recall, precision, drawstyle="steps-post", label=label)
        left.axhline(found[0].mean(), color=line.get_color(), linestyle=":", linewidth=1)
        right.plot(*roc_curve(*found)[:2], label=f" {name} ({roc_auc_score(*found):.2f})")
    right.plot([0, 1], [0, 1], color="0.6", linestyle=":", linewidth=1)
    left.set(xlabel="recall", ylabel="precision", title="Precision-recall (dotted: guessing)", ylim=(0, 1.02))
    right.set(xlabel="false positive rate", ylabel="true positive rate", title="ROC", ylim=(0, 1.02))
    if len(counts) > 1:
        left.legend(title="class (average precision)", fontsize="small", title_fontsize="small", loc="best")
        right.legend(title="class (area under the curve)", fontsize="small", title_fontsize="small", loc="lower right")


def _importance(held_out: CrossValidation, inputs: pd.DataFrame, seed: int) -> pd.DataFrame | None:
    """The largest first; or None if all held-out rows have the same target."""
    rows = pd.concat(
        pd.DataFrame({"fold": at, "row": fold.positions.numpy(), "y": np.asarray(fold.y)})
        for at, fold in enumerate(held_out.folds)
    ).drop_duplicates("row")  # rolling origins overlap, and a row that counted twice would narrow the interval
    if rows.y.nunique() < 2:
        return None
    folds = [(held_out.folds[at].posterior, inputs.iloc[own.row]) for at, own in rows.groupby("fold")]
    return permutation_importance(folds, rows.y, 0.9, seed, _PREDICTIONS).nlargest(_MAX_BARS, "importance")


def _bars(importance: pd.DataFrame, figure: Any) -> None:
    axes, places = figure.subplots(), -np.arange(len(importance))
    axes.barh(places, importance.importance, alpha=0.6, tick_label=[short_label(name) for name in importance.index])
    axes.hlines(places, importance.lower, importance.upper, color="0.15")
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.set(xlabel="importance, with its 90% interval")
