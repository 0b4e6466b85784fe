"""Partial dependence (Friedman, 2001) of each function drawn from a posterior, centred on its own mean."""

import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from dubio.core.arrays import find_column
from dubio.core.columns.cells import Kind, Spelling, typed
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, Unavailable, listing
from dubio.core.progress import progress
from dubio.core.randomness import torch_stream

if TYPE_CHECKING:
    from dubio.core.posterior import Posterior

_VALUES = 20
_BLOCK = 2**18  # values drawn at a time, which bounds the memory
_MOST_PANELS, _MOST_LABELS, _MOST_OUTPUTS = 12, 10, 8


class Effects(Mapping[Any, pd.DataFrame]):
    """Maps each column to a DataFrame of its `value`, and the `effect` there with its band from `lower` to `upper`.

    Several targets add the column `target`, and classes the column `class`; of two classes, only the second is given.
    """

    def __init__(self, tables: dict[Any, pd.DataFrame], outcome: str, level: float) -> None:
        self._tables, self._outcome, self._level = tables, outcome, level

    def __getitem__(self, column: Any) -> pd.DataFrame:
        return self._tables[column].copy()

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"Effects(of {listing(list(self))})"

    def plot(self, figure: Any = None) -> Any:
        """Draw the 12 largest effects, for each target, on a Matplotlib `figure` or a new one, and return it."""
        from matplotlib import pyplot, rc_context

        whole = pd.concat(self._tables, names=["column", None])
        targets = list(whole.groupby("target", sort=False)) if "target" in whole else [(self._outcome, whole)]
        figure = figure or pyplot.figure(layout="constrained")
        panels = min(len(self), _MOST_PANELS)
        across = 2 if panels == 4 else min(panels, 3)
        down = math.ceil(panels / across)
        figure.set_size_inches(9 if across > 1 else 5, 0.5 + 2.5 * down * len(targets))
        with rc_context({"text.parse_math": False, "date.converter": "concise"}):  # names may hold dollar signs
            for block, (target, rows) in enumerate(targets):
                largest = rows.effect.abs().groupby("column", sort=False).max().nlargest(panels).index
                first = None
                for at, column in enumerate([name for name in self if name in largest]):
                    place = block * down * across + at + 1
                    axes = figure.add_subplot(down * len(targets), across, place, sharey=first)
                    table, first = self._tables[column], first or axes
                    _panel(axes, table[table.target == target] if "target" in table else table)
                    axes.set_title(_fitted(column, 34), fontsize="medium")
                    axes.set_ylabel("" if at % across else _fitted(f"effect on {target}", 28))
            handles, labels = figure.axes[-1].get_legend_handles_labels()
            if len(labels) > 1:
                figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize="small")
        figure.suptitle(f"Each column's effect, with its {100 * self._level:g}% band", fontsize="large")
        return figure


def _fitted(name: Any, width: int, lines: int = 2) -> str:
    wrapped = textwrap.wrap(str(name), width)
    return "\n".join(wrapped[:lines]) + "…" * (len(wrapped) > lines)


def _panel(axes: Any, table: pd.DataFrame) -> None:
    """Curves over numbers and dates, with a dotted line for a blank; or a point and its bar at each label."""
    outputs = list(table.groupby("class", sort=False))[:_MOST_OUTPUTS] if "class" in table else [("", table)]
    axes.axhline(0, color="0.8", linewidth=0.8)
    for at, (name, rows) in enumerate(outputs):
        style = {"color": f"C{at}"}
        label = f" {_fitted(name, 24)}"  # a legend would skip a name that starts with an underscore
        if rows.value.dtype.kind in "fM":
            given = rows.dropna(subset="value")
            axes.plot(given.value, given.effect, ".-", markersize=4, label=label, **style)
            axes.fill_between(given.value, given.lower, given.upper, alpha=0.2, linewidth=0, **style)
            for effect in rows.effect[rows.value.isna()]:
                axes.axhline(effect, linestyle=":", **style)
                axes.set_xlabel("dotted: when blank", fontsize="small")
        else:
            rows = rows.iloc[:_MOST_LABELS]
            places = np.arange(len(rows)) + 0.6 * ((at + 0.5) / len(outputs) - 0.5)
            axes.vlines(places, rows.lower, rows.upper, alpha=0.4, linewidth=3, **style)
            axes.plot(places, rows.effect, "o", markersize=4, label=label, **style)
            names = ["(blank)" if pd.isna(value) else _fitted(value, 22, 1) for value in rows.value]
            slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "fontsize": "x-small"}
            axes.set_xticks(range(len(rows)), names, **(slant if len(names) * max(map(len, names)) > 26 else {}))
            axes.set_xlim(-0.6, len(rows) - 0.4)
    if table.value.dtype.kind == "f":
        axes.locator_params("x", nbins=5)


def partial_dependence(
    posterior: "Posterior",
    table: pd.DataFrame,
    columns: Sequence[Any] | None,
    level: float,
    seed: int,
    draws: int = 200,
    rows: int = 50,
) -> Effects:
    """Each of so many `draws` is averaged over a sample of so many `rows`."""
    layout, example = posterior._layout, posterior.predict(table.iloc[:1])
    classes = example.classes if isinstance(example, ClassPredictive) else None
    sample = table.iloc[torch.randperm(len(table), generator=torch_stream(seed, "effects"))[:rows].numpy()]
    functions, step = (
        _functions(posterior, draws, seed),
        _BLOCK // (draws * rows * (len(classes) if classes else 1)) + 1,
    )

    def averaged(at: int, values: pd.Series) -> torch.Tensor:
        """`[draws, values, outputs]`."""
        varied = sample.iloc[np.tile(np.arange(len(sample)), len(values))].reset_index(drop=True)
        varied.isetitem(at, values.repeat(len(sample)).array)
        with torch.no_grad():
            found = functions(varied)
        return found.reshape(len(found), len(values), len(sample), -1).mean(2)

    levels, tables = torch.tensor([(1 - level) / 2, (1 + level) / 2], dtype=torch.float64), {}
    positions = range(table.shape[1]) if columns is None else _positions(columns, table)
    with progress("varying inputs", len(positions), "column") as bar:
        for at in positions:
            values, shares = _grid(table.iloc[:, at], layout.columns[at].holds if layout.columns else "number")
            means = torch.cat([averaged(at, values[start : start + step]) for start in range(0, len(values), step)], 1)
            effects = means - (shares[:, None] * means).sum(1, keepdim=True)
            ends = effects.quantile(levels, 0) * (1 if len(effects) > 1 else torch.nan)
            bands = torch.cat([effects.mean(0, keepdim=True), ends]).permute(2, 1, 0).numpy()
            each = [pd.DataFrame(band, columns=["effect", "lower", "upper"]) for band in bands]
            tables[table.columns[at]] = _named([pd.concat([values, one], axis=1) for one in each], classes, layout)
            bar.update()
    name = layout.target_name or (layout.target_names or ["y"])[0]
    if classes:
        name = f"P({name} = {classes[1]})" if len(classes) == 2 else f"P({name})"
    return Effects(tables, name, level)


def _functions(posterior: "Posterior", draws: int, seed: int) -> Callable[[pd.DataFrame], torch.Tensor]:
    try:
        return posterior.draw(draws, seed)
    except Unavailable:  # without a joint distribution there is a mean, but no band
        return lambda x: (
            found.probs[None] if isinstance(found := posterior.predict(x), ClassPredictive) else found.mean[None]
        )


def _positions(columns: Sequence[Any], table: pd.DataFrame) -> list[int]:
    wanted, names = [columns] if np.ndim(columns) == 0 else list(columns), [str(name) for name in table.columns]
    found = [find_column(str(name), names) for name in wanted]
    if not found or None in found:
        raise InputError(f"columns is {wanted}, but it takes some of {listing([repr(name) for name in table.columns])}")
    return [at for at in found if at is not None]


def _grid(cells: pd.Series, kind: Kind) -> tuple[pd.Series, torch.Tensor]:
    """Values that the column takes, and the share of the rows that each stands for. A blank is one of them."""
    cells = typed(cells, kind, Spelling(remedies={}), lambda row: f"column {cells.name!r} of x, row {row}")
    if kind in ("number", "date"):
        counts = cells.value_counts().sort_index()
        if len(counts) > _VALUES:
            runs = np.arange(len(counts)) * _VALUES // len(counts)
            middles = counts.index[(2 * np.arange(_VALUES) + 1) * len(counts) // (2 * _VALUES)]
            counts = counts.groupby(runs).sum().set_axis(middles)
        values = pd.Series(counts.index, dtype=cells.dtype)
        if blanks := int(cells.isna().sum()):
            values, counts = values.reindex(range(len(values) + 1)), pd.Series([*counts, blanks])
    else:
        counts = cells.value_counts(dropna=False).iloc[:_VALUES]
        counts = counts.sort_index() if len(counts) <= _MOST_LABELS else counts
        values = pd.Series(counts.index, dtype=cells.dtype)
    return values.rename("value"), torch.tensor((counts / counts.sum()).to_numpy(float))


def _named(each: list[pd.DataFrame], classes: tuple[Any, ...] | None, layout: Any) -> pd.DataFrame:
    """One table of the outputs' tables, which says whose each row is."""
    if classes and len(classes) == 2:
        return each[-1].assign(**{"class": classes[1]})
    if len(each) == 1:
        return each[0]
    named = zip(classes or layout.target_names or range(len(each)), each, strict=True)
    return pd.concat([one.assign(**{"class" if classes else "target": name}) for name, one in named], ignore_index=True)
