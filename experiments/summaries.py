"""Tables and plots over seeds, from rows of results.csv whose `arm` column is categorical in the config's order."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd


def as_text(name: str) -> str:
    """A user's name as a label. Matplotlib would read what is between dollar signs as mathematics."""
    return name.replace("$", r"\$")


def by_arm(results: pd.DataFrame) -> Iterator[tuple[str, str, float, pd.DataFrame]]:
    """Each arm's label, colour, a small shift that keeps its marks apart from the others', and its rows."""
    arms = list(results.arm.cat.categories)
    for position, arm in enumerate(arms):
        if not (rows := results[results.arm == arm]).empty:
            yield as_text(arm), f"C{position}", 0.6 * ((position + 0.5) / len(arms) - 0.5), rows


def _with_error(values: pd.Series) -> str:
    """The mean and its standard error, rounded to what the error supports."""
    mean, error = values.mean(skipna=False), values.sem()
    if not math.isfinite(mean):
        return "undefined"
    if not error > 0:
        return f"{mean:.4g}"
    decimals = max(0, 1 - math.floor(math.log10(error)))
    return f"{mean:.{decimals}f} ± {error:.{decimals}f}" if decimals <= 6 else f"{mean:.4g} ± {error:.1g}"


def final_values(results: pd.DataFrame, headings: dict[str, str]) -> pd.DataFrame:
    """A row for each arm, and a column for each of these metrics at its last step."""
    last = results[results.metric.isin(headings)].groupby(["arm", "seed", "metric"], observed=True).tail(1)
    table = last.groupby(["arm", "metric"], observed=True).value.agg(_with_error).unstack(fill_value="")
    table = table[[metric for metric in headings if metric in table]].rename(columns=headings)
    return table.assign(seeds=last.groupby("arm", observed=True).seed.nunique())


def curves(axes: Any, results: pd.DataFrame, *, legend: bool = True) -> None:
    """For each arm, the mean over seeds at each step, in a band from the worst seed to the best."""
    for arm, colour, _, rows in by_arm(results):
        seeds = rows.pivot_table("value", "step", "seed").ffill()
        axes.plot(seeds.index, seeds.mean(axis=1), "o-" if len(seeds) <= 12 else "-", color=colour, label=arm, ms=3)
        axes.fill_between(seeds.index, seeds.min(axis=1), seeds.max(axis=1), color=colour, alpha=0.13, linewidth=0)
    if legend and not results.empty:
        axes.legend()


def dots(axes: Any, results: pd.DataFrame) -> None:
    """A dot for each arm and seed, joined across the arms."""
    arms = list(results.arm.cat.categories)
    for _, rows in results.groupby("seed"):
        axes.plot(rows.arm.cat.codes, rows.value, color="0.8", linewidth=1)
    for _, colour, _, rows in by_arm(results):
        axes.plot(rows.arm.cat.codes, rows.value, "o", color=colour)
    axes.set_xticks(range(len(arms)), [*map(as_text, arms)], rotation=30 if len(arms) > 3 else 0)
    axes.set_xlim(-0.4, len(arms) - 0.6)
