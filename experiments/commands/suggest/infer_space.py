"""Telling a table's factors from its other columns, and inferring their ranges from the values that were used."""

import itertools
import math
import re

import numpy as np
import pandas as pd
import torch

from dubio.agents import Category, Integer, Mixture, Real, Space
from dubio.agents.optimization.factors import Factor
from dubio.agents.optimization.fitting.wild import lone_maximum
from dubio.core.arrays import loosely
from dubio.core.columns.cells import kind_of

_LABEL = re.compile(
    r"(run|trial|exp|experiment|sample|entry|row)?(id|no\.?|nr\.?|number|#)?|(std|standard|run)?order|std|index|name|unnamed:\d+"
)
_REMARK = re.compile(r"(note|comment|remark)s?")
_ENOUGH_ROWS = 8  # to tell a label from a factor by its values alone
_MIXTURES_AMONG = 12
_LOG_RATIO = 100


def not_a_factor(column: pd.Series, measured: pd.Series | None = None) -> str | None:
    """Why a column cannot be a factor, if so. `measured` says which rows have an outcome."""
    kind, name, values = kind_of(column), loosely(str(column.name)), column.dropna()
    if values.empty:
        return "is empty"
    if kind == "date" or name in ("date", "datetime", "timestamp"):
        return "holds dates"
    if _REMARK.fullmatch(name) or (kind == "text" and 2 * len(values) < len(column)):
        return "looks like remarks"
    if measured is not None and not measured.all() and column.notna().equals(measured):
        return "is blank wherever the outcome is, so it looks measured"
    whole = kind == "number" and bool((values % 1 == 0).all())
    if values.is_unique and (kind == "text" or whole):
        counts = whole and values.iloc[0] in (0, 1) and bool((values.diff().iloc[1:] == 1).all())
        if _LABEL.fullmatch(name) or (len(values) >= _ENOUGH_ROWS and (kind == "text" or counts)):
            return "looks like a label for each row"
    return None


def infer_space(table: pd.DataFrame) -> Space:
    """Ranges from the least to the greatest value, and a mixture where columns always add up to 1 or to 100."""
    mixtures = _mixtures(table)
    exact = {name for mixture in mixtures for name in mixture.factors}
    return Space({name: _factor(column, name in exact) for name, column in table.items()}, constraints=mixtures)


def stretched_ranges(space: Space, table: pd.DataFrame) -> list[tuple[str, int]]:
    """Each factor and position where a value stands alone, so far out that it makes most of the range."""
    found = []
    for (name, factor), sign in itertools.product(space.factors.items(), (1, -1)):
        if isinstance(factor, Real):
            values = torch.tensor(table[name].to_numpy(float))
            if (row := lone_maximum(sign * (values.log() if factor.log else values))) is not None:
                found.append((name, row))
    return found


def _factor(column: pd.Series, in_mixture: bool) -> Factor:
    if kind_of(column) != "number" or column.nunique() == 1:
        return Category(tuple(sorted(map(int_if_whole, column.unique()))))
    low, high = float(column.min()), float(column.max())
    log = not in_mixture and low > 0 and high >= _LOG_RATIO * low and column.median() < low + (high - low) / 5
    if (column % 1 == 0).all() and not (in_mixture and high <= 1):
        return Integer(int(low), int(high), log=bool(log))
    # Suggestions need no more decimals than the ends have, so long as that leaves them fifty levels.
    for decimals in () if log else range(max(0, math.ceil(math.log10(50 / (high - low)))), 5):
        if (low, high) == (round(low, decimals), round(high, decimals)):
            return Real(low, high, step=float(f"1e-{decimals}"))
    return Real(low, high, log=bool(log))


def int_if_whole(value: object) -> object:
    """Tables hold all numbers as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _mixtures(table: pd.DataFrame) -> list[Mixture]:
    names = [name for name, c in table.items() if kind_of(c) == "number" and c.nunique() > 1 and c.min() >= 0]
    if len(table) < 4:
        return []
    values, found, used = table[names].to_numpy()[:200], [], set[int]()
    sizes = range(2, len(names) + 1) if len(names) <= _MIXTURES_AMONG else [len(names)]
    for group in (group for size in sizes for group in itertools.combinations(range(len(names)), size)):
        for total in (1, 100):
            sums = values[:, group].sum(1)
            # Rounded shares miss their total a little, but most rows hit it.
            adds_up = np.abs(sums / total - 1).max() < 0.021 and np.isclose(sums, total, 1e-3).mean() > 0.5
            if adds_up and used.isdisjoint(group):
                found.append(Mixture(tuple(names[i] for i in group), total=total))
                used.update(group)
    return found
