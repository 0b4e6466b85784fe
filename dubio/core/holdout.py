"""How rows are held out, so that a check resembles the model's use: at random, by group, or forwards in time."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import warn_if_shuffled
from dubio.core.errors import InputError, counted, listing
from dubio.core.randomness import balanced_choice, torch_stream

FOLDS = 5
MIN_GROUPS, MIN_TIMES = 3, 4
_FIRST_ORIGIN, _HORIZON = 0.5, 0.25  # as shares of the rows


@dataclass(frozen=True, eq=False)
class Holdout:
    """Each row's group `[N]`, as a number from 0, and its time `[N]`. With neither, rows are held out at random."""

    groups: Tensor | None = None
    times: Tensor | None = None

    @classmethod
    def of(cls, x: Any, rows: int, groups: Any, times: Any) -> Self:
        """From the user's own labels, and numbers or dates, for the `rows` of `x`."""
        import pandas as pd

        from dubio.core.columns.cells import Spelling, kind_of, typed
        from dubio.core.columns.encoding import as_days

        def column(values: Any, name: str, fewest: int) -> Any:
            if isinstance(values, str) or np.ndim(values) != 1 or len(values) != rows:
                hint = f", such as x[{values!r}]" if isinstance(values, str) else ""
                raise InputError(f"{name} must hold one value for each of the {rows} rows{hint}")
            warn_if_shuffled(x, values, f"x and {name}")
            cells = pd.Series(values.numpy() if isinstance(values, Tensor) else values).reset_index(drop=True)
            if name == "times":
                spelling = Spelling(remedies={"day_first": "convert them with pandas.to_datetime"})
                cells = typed(cells, None, spelling, lambda row: f"times, row {row}")
            if len(blanks := cells.index[cells.isna()]):
                raise InputError(
                    f"{name} has {counted(len(blanks), 'missing value')} (rows {listing(blanks.tolist())})"
                )
            if (distinct := cells.nunique()) < fewest:
                raise InputError(f"{name} has {counted(distinct, 'distinct value')}; holding some out takes {fewest}")
            return cells

        if groups is not None:
            groups = torch.from_numpy(pd.factorize(column(groups, "groups", MIN_GROUPS))[0])
        if times is not None:
            if kind_of(cells := column(times, "times", MIN_TIMES)) not in ("number", "date"):
                raise InputError(f"times must be numbers or dates, not {cells[0]!r}")
            times = torch.tensor(as_days(cells) if kind_of(cells) == "date" else cells.to_numpy())
        return cls(groups, times)

    def at(self, rows: Tensor) -> "Holdout":
        return Holdout(*(None if values is None else values[rows] for values in (self.groups, self.times)))

    def folds(self, rows: int, seed: int, count: int = FOLDS) -> Tensor:
        """Each row's fold, from 0. A group stays together, and the folds are about equally large."""
        generator = torch_stream(seed, "rows")
        if self.groups is None:
            return balanced_choice(generator, count, rows)
        _, group, sizes = self.groups.unique(return_inverse=True, return_counts=True)
        shuffled = torch.randperm(len(sizes), generator=generator)
        fold = torch.empty_like(sizes)
        fold[shuffled[sizes[shuffled].argsort(descending=True, stable=True)]] = balanced_choice(
            generator, count, len(sizes)
        )
        return fold[group].unique(return_inverse=True)[1]

    def origins(self, count: int, seed: int) -> list[tuple[Tensor, Tensor]]:
        """Rolling origins (Tashman, 2000), latest first: the rows before a time, and up to a quarter that follow it.

        With groups too, the rows that follow are of other groups than those before.
        """
        assert self.times is not None
        ordered, splits = self.times.sort().values, []
        fold = None if self.groups is None else self.folds(len(ordered), seed, MIN_GROUPS)
        last = 1 - _HORIZON / (2 if count > 2 else 1.25)
        shares = np.linspace(last, _FIRST_ORIGIN + (0.1 if count < 3 else 0), count)
        starts = {float(ordered[int(share * len(ordered))]): share for share in shares}
        for position, (start, share) in enumerate(starts.items()):
            end = max(start, ordered[min(int((share + _HORIZON) * len(ordered)), len(ordered) - 1)].item())
            before, after = self.times < start, (self.times >= start) & (self.times <= end)
            if fold is not None and (chosen := fold[after].unique()).numel():
                apart = fold == chosen[position % len(chosen)]
                before, after = before & ~apart, after & apart
            if before.sum() > 1 and after.any():
                splits.append((before.nonzero()[:, 0], after.nonzero()[:, 0]))
        return splits
