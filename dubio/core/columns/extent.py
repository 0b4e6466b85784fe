"""Where the training inputs lay, to tell which new rows are far from all of them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.core.records import Record
from dubio.core.scaling import Units

_MARGIN = 0.25  # of a column's range
_REACH = 2.0  # times the distance of the farthest training row
_RIDGE = 0.01  # so that a column which repeats another may differ from it by a little
_MOST_COLUMNS, _MOST_ROWS = 200, 20_000


@dataclass(frozen=True, eq=False)
class Extent(Record, kind="extent"):
    """Each column's range `[D]`, and an ellipsoid around the rows: `whitening` `[D, D]` maps it to the unit ball."""

    low: Tensor
    high: Tensor
    centre: Tensor
    whitening: Tensor  # [D, 0] where there are too few rows, or too many columns, to shape it
    dates: tuple[int, ...] = ()  # the columns in which any value beyond the range is far

    @classmethod
    def of(cls, x: Tensor, dates: tuple[int, ...] = ()) -> Self:
        sample, columns = x[:: -(-len(x) // _MOST_ROWS)], x.shape[1]
        units, whitening = Units.of(sample), x.new_zeros(columns, 0)
        if columns <= _MOST_COLUMNS and len(sample) >= 3 * columns + 10:
            scaled = units.to_model(sample)
            variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
            sphering = axes / (variances + _RIDGE).sqrt()
            farthest = (scaled @ sphering).norm(dim=1).max().clamp_min(1)
            whitening = sphering / units.scale[:, None] / (_REACH * farthest)
        return cls(x.amin(0), x.amax(0), units.shift, whitening, dates)

    def beyond_range(self, x: Tensor) -> Tensor:
        """Which entries of `x` `[N, D]` are well past their column's range."""
        margin = _MARGIN * (self.high - self.low)
        later = margin.index_fill(0, torch.tensor(self.dates, dtype=torch.int64), 0.0)
        return (x < self.low - margin) | (x > self.high + later)

    def far(self, x: Tensor) -> Tensor:
        """Which rows have such an entry, or combine ordinary values as no training row came close to doing."""
        return self.beyond_range(x).any(1) | (((x - self.centre) @ self.whitening).norm(dim=1) > 1)
