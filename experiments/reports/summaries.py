"""Tables and plots over seeds, from rows of results.csv whose `arm` column is categorical in the config's order."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

MAX_LABEL_LENGTH = 28  # that fits inside a plot
_MAX_POINTS = 500
_MAX_PANELS = 6
_MAX_SEEDS_JOINED = 30


def as_text(name: str) -> str:
    """A user's name as a label. Matplotlib would read what is between dollar signs as mathematics."""
    return name.replace("$", r"\$")


def shortened(name: Any) -> str:
    """Both ends of a long name, since names often share their start."""
    return text if len(text := str(name)) <= 24 else f"{text[:11]}…{text[-12:]}"


def short_label(name: Any) -> str:
    return as_text(shortened(name))


def name_ticks(axes: Any, labels: list[str], room: int = 36) -> None:
    """Labels at 0, 1, ... on the x axis, slanted if they take more than `room` characters side by side."""
    slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(labels)), labels, **(slant if len(labels) * max(map(len, labels)) > room else {}))


def by_arm(results: pd.DataFrame) -> Iterator[tuple[str, str, float, pd.DataFrame]]:
    """Each arm's label, colour, a small shift that keeps its marks apart from the others', and its rows."""
    arms = list(results.arm.cat.categories)
    for position, arm in enumerate(arms):
        if not (rows := results[results.arm == arm]).empty:
            yield as_text(arm), f"C{position}", 0.6 * ((position + 0.5) / len(arms) - 0.5), rows


def margin(error: pd.Series, seeds: pd.Series) -> pd.Series:
    """Half the width of the 95% interval of a mean with this standard error. NaN for one seed."""
    return error * stdtrit(seeds - 1, 0.975)


def with_margin(mean: float, margin: float) -> str:
    """Rounded to what the margin supports."""
    if not math.isfinite(mean):
        return "undefined"
    if not margin > 1e-12 * abs(mean):
        return f"{mean:.4g}"
    decimals = max(0, 1 - math.floor(math.log10(margin)))
    if decimals > 6 or abs(mean) >= 1e9:
        return f"{mean:.7g} ± {margin:.1g}"
    return f"{mean:.{decimals}f} ± {margin:.{decimals}f}"


def final_values(results: pd.DataFrame, headings: Mapping[str, str]) -> pd.DataFrame:
    """A row for each arm, and a column for each of these metrics at its last step."""
    last = results[results.metric.isin(headings)].groupby(["arm", "seed", "metric"], observed=True).tail(1)
    values = last.groupby(["arm", "metric"], observed=True).value
    means = values.mean().where(values.count() == values.size())
    cells = map(with_margin, means, margin(values.sem(), values.count()))
    table = pd.Series(cells, means.index, dtype=object).unstack(fill_value="")
    table = table[[metric for metric in headings if metric in table]].rename(columns=headings)
    return table.assign(seeds=last.groupby("arm", observed=True).seed.nunique())


def curves(axes: Any, results: pd.DataFrame, *, legend: bool = True) -> None:
    """For each arm, the mean over seeds at each step, in its 95% interval cut off at the worst and the best seed."""
    for arm, colour, _, rows in by_arm(results):
        seeds = rows.pivot_table("value", "step", "seed")
        # A value stands until the next one, but an empty bin of a calibration diagram has none.
        seeds = seeds if (rows.metric == "calibration").any() else seeds.ffill()
        # Episodes end at other steps for each seed, and a mean of only the first to end would mislead.
        seeds = seeds.loc[seeds.apply(pd.Series.first_valid_index).max() :] if len(seeds) > 12 else seeds
        seeds = seeds.iloc[np.unique(np.linspace(0, len(seeds) - 1, min(len(seeds), _MAX_POINTS)).astype(int))]
        mean, half = seeds.mean(axis=1), margin(seeds.sem(axis=1), seeds.count(axis=1)).fillna(0)
        low, high = np.maximum(mean - half, seeds.min(axis=1)), np.minimum(mean + half, seeds.max(axis=1))
        axes.plot(seeds.index, mean, "o-" if len(seeds) <= 12 else "-", color=colour, label=arm, ms=3)
        axes.fill_between(seeds.index, low, high, color=colour, alpha=0.13, linewidth=0)
    if legend and not results.empty:
        axes.legend()


def dots(axes: Any, results: pd.DataFrame) -> None:
    """A dot for each arm and seed, joined across the arms."""
    arms = list(results.arm.cat.categories)
    for _, rows in results.groupby("seed") if results.seed.nunique() <= _MAX_SEEDS_JOINED else ():
        axes.plot(rows.arm.cat.codes, rows.value, color="0.8", linewidth=1)
    for arm, colour, _, rows in by_arm(results):
        axes.plot(rows.arm.cat.codes, rows.value, "o", color=colour, label=arm)
    if max(map(len, arms)) > MAX_LABEL_LENGTH:
        axes.set_xticks([])
        axes.legend()
    else:
        name_ticks(axes, [*map(as_text, arms)])
    axes.set_xlim(-0.4, len(arms) - 0.6)


def panels(figure: Any, results: pd.DataFrame, headings: Mapping[str, str], step_label: str) -> None:
    """A plot for each of the first few metrics: curves where it has several steps, or else dots."""
    metrics = list(headings)[:_MAX_PANELS]
    columns = 2 if len(metrics) == 4 else min(len(metrics), 3)
    rows = math.ceil(len(metrics) / columns)
    figure.set_figheight(figure.get_figheight() * rows)
    for position, metric in enumerate(metrics, 1):
        axes, logged = figure.add_subplot(rows, columns, position), results[results.metric == metric]
        axes.set(ylabel=as_text(headings[metric]))
        if logged.duplicated(["arm", "seed"]).any():
            curves(axes, logged)
            axes.set(xlabel=as_text(step_label))
        else:
            dots(axes, logged)
