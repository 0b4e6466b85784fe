"""The rows that a stack is fitted to, and the earlier origins from which its forecasts are checked."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.holdout import MIN_TIMES, Holdout
from dubio.core.protocols import Table
from dubio.inference.auto.candidates import CandidateFits
from dubio.inference.auto.features import Features

FEWEST_TO_TEST = 20  # rows; with fewer, not beating the mean says little
_MOST_AHEAD = 1000  # rows after an origin


class Origin(NamedTuple):
    """Masks `[N]` of the rows before a time, and of those after it that are predicted from them."""

    before: Tensor
    after: Tensor


@dataclass(frozen=True, eq=False)
class Training:
    """`clock` is the column of `x` that tells the time, if one does."""

    x: Tensor
    table: Table
    effort: int
    seed: int
    times: Tensor  # [N], by which the origins were placed
    origins: tuple[Origin, ...] = ()
    clock: int | None = None

    @classmethod
    def of(cls, x: Tensor, table: Table, effort: int, seed: int) -> "Training":
        holdout, clock = table.holdout, None
        if holdout.times is not None:
            likeness = torch.stack([torch.stack([column, holdout.times]).corrcoef()[0, 1] for column in x.T])
            clock = int(likeness.nan_to_num().argmax()) if (likeness > 0.95).any() else None
        elif table.dates and len(x) >= FEWEST_TO_TEST:
            clock = min(table.dates, key=lambda at: int(x[:, at].isnan().sum()))
            times = x[:, clock].nan_to_num(float(x[:, clock].nanmedian()))
            holdout = Holdout(holdout.groups, times if len(times.unique()) >= MIN_TIMES else None)
        origins = []
        if holdout.times is not None:
            for before, after in holdout.origins(4 if len(x) <= 1000 else 3 if len(x) <= 3000 else 2, seed):
                rows = before, after[:: -(-len(after) // _MOST_AHEAD)]
                origins.append(Origin(*(torch.zeros(len(x), dtype=torch.bool).index_fill(0, at, True) for at in rows)))
        times = x.new_zeros(len(x)) if holdout.times is None else holdout.times
        return cls(x, table, effort, seed, times, tuple(origins), clock if origins else None)

    @property
    def by_time(self) -> bool:
        """Whether the user asked for forecasts, so that they alone decide the weights and the scores."""
        return self.table.holdout.times is not None and bool(self.origins)

    def at(self, rows: Tensor) -> "Training":
        """For the `rows` of a mask."""
        origins = (Origin(before[rows], after[rows]) for before, after in self.origins)
        usable = tuple(origin for origin in origins if origin.before.sum() > 1 and origin.after.any())
        return replace(self, x=self.x[rows], table=self.table.at(rows), times=self.times[rows], origins=usable)

    def candidates(self, targets: Tensor) -> tuple[Features, CandidateFits]:
        features, values = Features.of(self.x, targets, self.table, self.seed)
        return features, CandidateFits(
            values, self.effort, self.seed, features.raw, self.table.holdout.groups, self.table.searched
        )


def without_copies(x: Tensor, y: Tensor) -> Tensor:
    """The rows to use. A held-out row whose copy was trained on would reward memorising.

    Rows with equal inputs are copies only if their targets mostly agree; replicates, whose targets vary, all stay.
    """
    x = x.nan_to_num(torch.inf)
    found = np.unique(x.numpy(), axis=0, return_index=True, return_inverse=True, return_counts=True)
    firsts, group, sizes = (torch.from_numpy(part).reshape(-1) for part in found[1:])
    # Where a few settings recur many times, new rows will repeat them too, so memorising is right.
    if len(x) >= 5 * len(sizes) and 2 * max(len(column.unique()) for column in x.T) <= len(sizes):
        return torch.arange(len(x))
    position, first = torch.arange(len(x)), firsts[group]
    unanimous = torch.zeros_like(sizes).scatter_add(0, group, (y != y[first])[:, 0].long()) == 0
    # Where targets often agree by chance, groups must disagree ten times more rarely than that would have them.
    chance = float((y.unique(return_counts=True)[1] / len(y)).square().sum())
    repeated = unanimous[sizes > 1].double()
    if len(sizes) < FEWEST_TO_TEST or not repeated.mean() >= (0.5 if chance < 0.1 else 1 - (1 - chance) / 10):
        return position
    return position[(first == position) | ~unanimous[group]]


def no_better(gains: Tensor) -> bool:
    """Whether each row's gain over the baseline is, on average, within two standard errors of none."""
    return len(gains) >= FEWEST_TO_TEST and bool(gains.mean() < 2 * gains.std() / len(gains) ** 0.5)


def weights_by_name(names: list[str], weights: Tensor) -> dict[str, float]:
    found = dict(zip(names, weights.tolist(), strict=True))
    return {
        f"weight_{name}": found.get(name, 0.0)
        for name in ("linear", "gaussian_process", "network", "stepped_network", "trees")
    }
