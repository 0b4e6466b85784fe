"""Whether a row holds the sums or the means of a block of rows, and how easily an ordinary row could do so too."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MOST_DECIMALS = 9
_DESIGN_LEVELS = 5  # a factor with so few levels has its mean at the design's centre point
_SO_FAR_OUT = 0.1  # the chance that an ordinary value is over twice the size of all others
_WEAKEST = 0.1  # the largest chance of a sum that counts: 1 + 2 = 3 says nothing


def last_place(values: np.ndarray) -> np.ndarray:
    """The value of each number's last decimal: 0.01 for 2.35, and 1 for a whole number."""
    places = np.full(values.shape, 10.0**-_MOST_DECIMALS)
    for decimals in reversed(range(_MOST_DECIMALS)):
        places[np.abs(values.round(decimals) - values) <= 1e-12 * np.abs(values)] = 10.0**-decimals
    return places


@dataclass(frozen=True, eq=False)
class Profile:
    """What each column `[C]` is like in the table's first rows."""

    place: np.ndarray  # the last decimal of most cells
    step: np.ndarray  # the least difference between two values
    spread: np.ndarray  # the interquartile range, or 0 for the levels of a design
    reach: np.ndarray  # twice the second largest size, past which an ordinary value seldom lies
    counts_rows: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        place, step, spread, reach, counts_rows = np.zeros((5, values.shape[1]))
        for at, column in enumerate(values.T):
            if len(levels := np.unique(column := column[~np.isnan(column)])) > 1:
                place[at] = np.quantile(last_place(column), 0.5, method="lower")
                step[at] = np.diff(levels).min()
                spread[at] = np.ptp(np.quantile(column, [0.25, 0.75])) * (len(levels) > _DESIGN_LEVELS)
                reach[at] = 2 * np.sort(np.abs(column))[-2]
                counts_rows[at] = (np.diff(column) == 1).mean() > 0.6
        return cls(place, step, spread, reach, counts_rows > 0)


@dataclass(frozen=True, eq=False)
class Match:
    """How many columns hold a sum, a mean that is no mere constant, or neither; one entry for each comparison."""

    sums: np.ndarray
    means: np.ndarray
    misses: np.ndarray
    chance: np.ndarray  # that an ordinary row agrees in those columns
    rows: np.ndarray  # in the block
    numbered: np.ndarray  # whether the row has its own number in a column that counts the rows

    @property
    def is_exact(self) -> np.ndarray:
        return (self.misses == 0) & (self.sums + self.means > 0)


def compare(values: np.ndarray, places: np.ndarray, neighbour: np.ndarray, block: np.ndarray, like: Profile) -> Match:
    """Rows of `values` `[..., C]`, rounded to `places`, against the counts and sums `[2, ..., C]` of blocks.

    `neighbour` is a row of the block. A mean that equals it may be a constant, which any row would repeat.
    """
    count, total = block
    with np.errstate(all="ignore"):
        # A spreadsheet adds up the unrounded terms, whose errors add like noise.
        noise = np.where(like.place < 1, like.place, 0) * np.sqrt(count) / 2 + 1e-11 * np.abs(total)
        slack, mean_slack = places / 2 + noise, places / 2 + noise / count
        is_mean = np.abs(values - total / count) <= mean_slack
        is_sum = (np.abs(values - total) <= slack) & (count > 1) & (total != 0) & ~is_mean
        varied = is_mean & (values != neighbour) & (count > 1)
        by_sum = np.maximum(2 * slack, like.step) / np.abs(values)
        by_sum *= np.where(np.abs(values) > like.reach * (1 + 1e-6), _SO_FAR_OUT, 1)
        by_mean = np.maximum(2 * mean_slack, like.step) / like.spread
    chance = np.where(is_sum & (by_sum <= _WEAKEST), by_sum, np.where(varied & (by_mean < 1), by_mean, 1))
    missed = ~np.isnan(values) & ~is_sum & ~is_mean
    return Match(
        is_sum.sum(-1),
        varied.sum(-1),
        (missed & ~like.counts_rows).sum(-1),
        chance.prod(-1),
        count.max(-1),
        (missed & like.counts_rows).any(-1),
    )
