"""The page that `dubio suggest --report` writes: progress, which factors matter, and the fitted surface."""

from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from dubio.agents import Category, Optimizer, Pool, Real
from dubio.experiments.commands.suggest.request import SuggestRequest
from dubio.experiments.reports.pages import render, svg_image
from dubio.experiments.reports.summaries import name_ticks, short_label

_MAX_SLICES, _MAX_BARS, _MAX_LEVELS = 6, 15, 15
_GRID = 41
_VERBS = {1.0: "raising", -1.0: "lowering", 0.0: "matching"}


def render_report(
    request: SuggestRequest,
    optimizer: Optimizer,
    batch: pd.DataFrame,
    shares: pd.DataFrame,
    held_out: pd.DataFrame | None,
    findings: list[str],
    notes: list[str],
) -> str:
    goals, sections = request.goals, []
    if len(optimizer.results):
        caption = "Results in the table's order, then the suggestions with their 90% intervals."
        sources = [svg_image(partial(_progress, optimizer, batch, name), (9, 3)) for name in goals.signs]
        if len(goals.signs) > 1:
            sources.append(svg_image(partial(_front, optimizer, batch), (9, 4)))
        sections.append(("Progress", caption, sources))
    if optimizer._known().complete:
        if held_out is not None:
            caption = "Each run as a model predicts it that was fitted without it, with its 90% interval."
            sources = [svg_image(partial(_held_out, held_out, name), (9, 4)) for name in goals.outcomes]
            sections.append(("Predicted against observed", caption, sources))
        caption = "Each factor's share of the variation in the outcome, with its interactions, and a 90% interval."
        size = (9, 1.1 + 0.22 * min(len(shares), _MAX_BARS) * len(goals.outcomes))
        sections.append(
            ("Which factors matter", caption, [svg_image(partial(_importance, shares, goals.outcomes), size)])
        )
        for name in goals.signs:
            factors = list(shares[name].sort_values(ascending=False, kind="stable").index)
            plots = _ResponsePlots(optimizer, batch, name, factors)
            sections.append((f"The fitted {name}", plots.caption(), plots.pictures()))
    title = " and ".join(f"{_VERBS[sign]} {name}" for name, sign in goals.signs.items())
    values = {"request": request, "batch": batch, "findings": findings, "notes": notes, "sections": sections}
    return render("suggest.html.j2", title=title[0].upper() + title[1:], **values)


def _progress(optimizer: Optimizer, batch: pd.DataFrame, name: str, figure: Any) -> None:
    axes, values, goals = figure.subplots(), optimizer.results[name].to_numpy(), optimizer._goals
    runs, valid = np.arange(1, len(values) + 1), optimizer._runs.valid().numpy()
    axes.plot(runs[valid], values[valid], "o", ms=4, label="result")
    if (invalid := ~valid & ~np.isnan(values)).any():
        axes.plot(runs[invalid], values[invalid], "o", ms=4, color="0.55", mfc="none", label="not within limits")
    if (failed := optimizer._goals.failed(optimizer._runs.values).numpy()).any():
        at_foot = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(runs[failed], np.zeros(failed.sum()), "X", color="C3", label="failed", **at_foot)
    gains = pd.Series(goals.gain(name, values)).where(valid)
    best = pd.Series(values).where(gains == gains.cummax()).ffill()
    if name in goals.targets:
        axes.axhline(goals.targets[name], color="0.5", linestyle=":", label="target")
    axes.step(runs, best, where="post", color="C2", label="best so far", zorder=1)
    mean, low, high = (batch[f"{name}_{suffix}"] for suffix in ("mean", "lower", "upper"))
    if mean.notna().all():
        coming = len(values) + 1 + np.arange(len(batch))
        axes.vlines(coming, low, high, color="C1")
        axes.plot(coming, mean, "D", ms=4, color="C1", label="suggested")
    axes.set(xlabel="run", ylabel=short_label(name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside right upper")


def _front(optimizer: Optimizer, batch: pd.DataFrame, figure: Any) -> None:
    axes, (across, up) = figure.subplots(), list(optimizer._goals.signs)[:2]
    results, front = optimizer.results, optimizer.pareto_front()
    axes.plot(results[across], results[up], "o", ms=4, color="0.65", label="result")
    axes.plot(front[across], front[up], "o", color="C0", label="Pareto front")
    axes.plot(batch[f"{across}_mean"], batch[f"{up}_mean"], "D", color="C1", label="suggested, as predicted")
    axes.set(xlabel=short_label(across), ylabel=short_label(up))
    figure.legend(loc="outside right upper")


def _held_out(table: pd.DataFrame, name: str, figure: Any) -> None:
    axes, table = figure.subplots(), table.dropna(subset=[name, f"{name}_mean"])
    value, mean, low, high = (table[name + suffix] for suffix in ("", "_mean", "_lower", "_upper"))
    inside = value.between(low, high)
    for rows, colour, label in ((inside, "C0", "within its interval"), (~inside, "C3", "outside it")):
        axes.vlines(value[rows], low[rows], high[rows], color=colour, alpha=0.35)
        axes.plot(value[rows], mean[rows], "o", ms=4, color=colour, label=label)
    ends = [value.min(), value.max()]
    axes.plot(ends, ends, color="0.5", linewidth=1, zorder=1, label="predicted = observed")
    axes.set(xlabel=f"observed {short_label(name)}", ylabel="predicted without the run")
    figure.legend(loc="outside right upper")


def _importance(shares: pd.DataFrame, names: list[str], figure: Any) -> None:
    shares = 100 * shares.loc[shares[names].max(axis=1).nlargest(_MAX_BARS).index[::-1]]
    axes, height, bars = figure.subplots(), 0.8 / len(names), []
    for position, name in enumerate(names):
        places = np.arange(len(shares)) + 0.4 - height * (position + 0.5)
        bars.append(axes.barh(places, shares[name], height))
        axes.hlines(places, shares[f"{name}_lower"], shares[f"{name}_upper"], color="0.2", linewidth=1)
    fixed = shares[[f"{name}_lower" for name in names]].isna().all(axis=1) & (shares[names] == 0).all(axis=1)
    axes.set_yticks(range(len(shares)), [short_label(name) + " (never varied)" * same for name, same in fixed.items()])
    axes.set(xlabel="share of the variation (%)")
    if len(bars) > 1:
        figure.legend(bars, [*map(short_label, names)], loc="outside right upper")


class _ResponsePlots:
    """One outcome's predictions around the run that is predicted to be best. `names` has the factors by importance."""

    def __init__(self, optimizer: Optimizer, batch: pd.DataFrame, outcome: str, names: list[str]) -> None:
        self._optimizer, self._space, self._batch, self._outcome = optimizer, optimizer._space, batch, outcome
        self._names = [name for name in names if self._space.factors[name]._count() > 1]
        self._results, valid = optimizer.results, optimizer._runs.valid().numpy()
        gains = optimizer._goals.gain(outcome, optimizer.predict(self._results)[f"{outcome}_mean"])
        self._centre = optimizer._runs.settings[(gains[valid] if valid.any() else gains).idxmax()]

    def caption(self) -> str:
        held = ", ".join(f"{name} = {value}" for name, value in zip(self._space.factors, self._centre, strict=True))
        bound = " Constrained ones move as far as the constraints need." if self._space.constraints else ""
        return (
            f"Factors that are not on an axis are held at the most promising run: {held}.{bound} Bands are 90% "
            "intervals. Dots are all the runs, whatever their other factors were."
        )

    def pictures(self) -> list[str]:
        names = self._names[:_MAX_SLICES]
        columns = 2 if len(names) in (2, 4) else min(len(names), 3)
        rows = -(-len(names) // max(columns, 1))
        sources = [svg_image(partial(self._slices, names, rows, columns), (9, 2.7 * rows))] if names else []
        if len(numeric := [name for name in self._names if isinstance(self._space.factors[name], Real)]) > 1:
            sources.append(svg_image(partial(self._surface, *numeric[:2]), (9, 4.6)))
        return sources

    def _levels(self, name: str) -> list[Any]:
        factor = self._space.factors[name]
        if isinstance(factor, Category):
            return list(factor.values)
        low, high = factor._bounds()
        return list(dict.fromkeys(factor._nearest(np.linspace(low, high, _GRID))))

    def _predicted(self, *names: str) -> pd.DataFrame:
        grid = pd.MultiIndex.from_product([pd.Index(self._levels(name), dtype=object) for name in names], names=names)
        columns = [
            grid.get_level_values(name).tolist() if name in names else [value] * len(grid)
            for name, value in zip(self._space.factors, self._centre, strict=True)
        ]
        if (region := self._space._region) is None:
            return self._optimizer._predicted(list(zip(*columns, strict=True)))
        values = np.array([columns[position] for position in region.positions], float).T
        free = np.array([list(self._space.factors)[position] not in names for position in region.positions])
        moved, valid = region.balanced(values, free)
        if not valid.any():  # the factors on the axes are tied to each other
            moved, valid = region.balanced(values, np.ones_like(free))
        for position, column in zip(region.positions, moved.T, strict=True):
            columns[position] = column.tolist()
        return self._optimizer._predicted(list(compress(zip(*columns, strict=True), valid)))

    def _slices(self, names: list[str], rows: int, columns: int, figure: Any) -> None:
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
        ends = [f"{self._outcome}_{suffix}" for suffix in ("mean", "lower", "upper")]
        for axes, name in zip(panels.flat, names, strict=False):
            table, factor, tried = self._predicted(name), self._space.factors[name], self._results[name]
            if isinstance(factor, Real):
                table = table.groupby(name)[ends].mean()
                axes.fill_between(table.index, table[ends[1]], table[ends[2]], alpha=0.18, linewidth=0)
                axes.plot(table.index, table[ends[0]])
                self._scale(axes, "x", name)
            else:
                gains = self._optimizer._goals.gain(self._outcome, table[ends[0]])
                table = table.loc[gains.nlargest(_MAX_LEVELS).index]
                axes.vlines(range(len(table)), table[ends[1]], table[ends[2]], alpha=0.25, linewidth=7)
                axes.plot(range(len(table)), table[ends[0]], "_", ms=14, mew=2)
                name_ticks(axes, [*map(short_label, table[name])], room=28)
                axes.set(xlim=(-0.5, len(table) - 0.5), xlabel=short_label(name))
                tried = tried.map({value: position for position, value in enumerate(table[name])}).astype(float)
            axes.plot(tried, self._results[self._outcome], ".", color="0.45", ms=4)
        for axes in panels.flat[len(names) :]:
            axes.set_visible(False)
        for axes in panels[:, 0]:
            axes.set_ylabel(short_label(self._outcome))

    def _surface(self, across: str, up: str, figure: Any) -> None:
        axes, mean = figure.subplots(), f"{self._outcome}_mean"
        colours = "viridis" if self._optimizer._goals.signs[self._outcome] >= 0 else "viridis_r"
        table = self._predicted(across, up).groupby([up, across])[mean].mean()
        if isinstance(self._space, Pool):  # between a pool's rows there may be nothing that could be run
            offered = (self._space._listed or [])[:: 1 + len(self._space._listed or []) // 2000]
            table = self._optimizer._predicted(offered).groupby([up, across])[mean].mean()
        if isinstance(self._space, Pool) or (self._space.constraints and len(table) <= 4 * _GRID):
            ups, acrosses = (table.index.get_level_values(name) for name in (up, across))
            size = np.clip(240 / max(ups.nunique(), acrosses.nunique()), 9, 40) ** 2
            axes.margins(0.03 + size / 10_000)
            painted = axes.scatter(acrosses, ups, size, table, "s", cmap=colours, linewidths=0, rasterized=True)
        else:
            grid = table.unstack()
            painted = axes.contourf(grid.columns, grid.index, grid, 14, cmap=colours)
        averaged = ", averaged over the pool" if isinstance(self._space, Pool) else ""
        figure.colorbar(painted, label=f"predicted {short_label(self._outcome)}{averaged}")
        marks = {"mec": "black", "clip_on": False}
        axes.plot(self._results[across], self._results[up], "o", ms=5, mfc="white", label="tried", **marks)
        axes.plot(self._batch[across], self._batch[up], "D", ms=7, mfc="C1", label="suggested", **marks)
        self._scale(axes, "x", across)
        self._scale(axes, "y", up)
        figure.legend(loc="outside upper left", ncols=2)

    def _scale(self, axes: Any, axis: str, name: str) -> None:
        factor: Any = self._space.factors[name]
        axes.set(**{f"{axis}label": short_label(name), f"{axis}scale": "log" if factor.log else "linear"})
        if factor.step and factor.step % 1 == 0 and not factor.log:
            getattr(axes, f"{axis}axis").set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
