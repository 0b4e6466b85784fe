"""The change of units between users' data and the numbers that models see."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dubio.core.records import Record

_ROUNDING = 8 * torch.finfo(torch.float64).eps
_BULK, _FAR = 0.9, 8.0  # a value is far at this many times the distance within which that share of its column lies
_FLATTENING = 2.0  # far values are set aside only where they multiply a column's scale by more than this
_TAIL = 0.1  # in sds: tamed values stay so near the rest that a network need hardly extrapolate to them
_FEWEST_VALUES = 8  # among which any can be called far


@dataclass(frozen=True, eq=False)
class Units(Record, kind="units"):
    """For each column, `user's value = shift + scale * model's value`."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def identity(cls, columns: int) -> Self:
        return cls(torch.zeros(columns, dtype=torch.float64), torch.ones(columns, dtype=torch.float64))

    @classmethod
    def of(cls, values: Tensor, *, centre: bool = True) -> Self:
        """Units in which each column of `values` `[N, C]` has mean 0 (if centred) and mean square 1.

        A constant column has no spread, so its own size serves as its scale, or 1 if it is all zeros.
        """
        size = values.abs().amax(0)
        size = torch.where(size > 0, size, 1.0)
        # Working relative to the first row and to the size keeps constants exact and squares in range.
        shift = values[0] + (values - values[0]).mean(0) if centre else torch.zeros_like(size)
        spread = ((values - shift) / size).square().mean(0).sqrt()
        return cls(shift, size * torch.where(spread > _ROUNDING, spread, 1.0))

    @classmethod
    def robust(cls, values: Tensor, *, centre: bool = True) -> Self:
        """The units of `of`, except that a column which a few far values would flatten takes those of the rest."""
        plain, far = cls.of(values, centre=centre), far_values(values, centre=centre)
        shift, scale = plain.shift, plain.scale
        for column in far.any(0).nonzero()[:, 0].tolist():
            bulk = cls.of(values[~far[:, column], column, None], centre=centre)
            if _FLATTENING * bulk.scale[0] < scale[column]:
                shift[column], scale[column] = bulk.shift[0], bulk.scale[0]
        return cls(shift, scale)

    @classmethod
    def exact(cls, values: Tensor, *, centre: bool = True) -> Self:
        """Units near those of `of`, in which none of `values` is rounded.

        Scales are powers of two. A column is centred only if it lies within a factor of two of its mean, where
        subtraction is exact; any other is about as wide as it is far from zero, and has little to gain.
        """
        mean = cls.of(values, centre=centre).shift
        ratios = values / mean
        shift = mean.where((ratios.amin(0) > 0.5) & (ratios.amax(0) < 2), 0.0)
        size = (values - shift).abs().amax(0)
        size = size.where(size > 0, shift.abs())
        return cls(shift, (size / torch.frexp(size).mantissa).where(size > 0, 1.0))

    def then(self, further: "Units") -> "Units":
        """These units, followed by a change to `further` ones."""
        return Units(self.to_user(further.shift), self.scale * further.scale)

    def to_model(self, values: Tensor) -> Tensor:
        return (values - self.shift) / self.scale

    def to_user(self, values: Tensor) -> Tensor:
        return self.shift + self.scale * values


@dataclass(frozen=True, eq=False)
class TamedUnits(Units, kind="tamed_units"):
    """Units that draw values beyond `reach` in by a double logarithm, for a model that would bend to one far row."""

    reach: Tensor  # in the model's units; infinite in a column that has no far values

    @classmethod
    def of_far(cls, values: Tensor) -> Self | None:
        """`Units.robust`, tamed beyond the bulk of each column whose far values it sets aside; or None."""
        units = Units.robust(values)
        if not (tamed := units.scale != Units.of(values).scale).any():
            return None
        reach = units.to_model(values).abs().where(~far_values(values), 0.0).amax(0)
        return cls(units.shift, units.scale, reach.where(tamed, torch.inf))

    def to_model(self, values: Tensor) -> Tensor:
        near = (plain := super().to_model(values)).clamp(-self.reach, self.reach)
        excess = (plain - near) / _TAIL
        return near + _TAIL * excess.sign() * excess.abs().log1p().log1p()

    def to_user(self, values: Tensor) -> Tensor:
        near = values.clamp(-self.reach, self.reach)
        excess = (values - near) / _TAIL
        return super().to_user(near + _TAIL * excess.sign() * excess.abs().expm1().expm1())


@dataclass(frozen=True, eq=False)
class Scaling(Record, kind="scaling"):
    """The units of the inputs and of the targets."""

    x: Units
    y: Units

    @classmethod
    def identity(cls, inputs: int, outputs: int = 1) -> Self:
        return cls(Units.identity(inputs), Units.identity(outputs))

    def target_variance(self, variance: float | None) -> float | None:
        """A variance that the user gave for one target, in the model's units."""
        return None if variance is None else variance / float(self.y.scale) ** 2


def far_values(values: Tensor, *, centre: bool = True) -> Tensor:
    """Which of `values` `[N, C]` lie far from the bulk of their column, seen from its median or else from zero.

    About a tenth can. Values at the median itself are not counted, so the rare ones of an indicator are not far.
    """
    columns = np.divide(values.detach().cpu().numpy().T, 2, order="C")  # sums of halves never overflow
    rows, each = len(values), np.arange(len(columns))
    middle = np.sort(columns)[:, [(rows - 1) // 2, rows // 2]].sum(1, keepdims=True) / 2 if centre else 0.0
    distances = np.abs(columns - middle)
    apart = (distances > _ROUNDING * np.abs(middle)).sum(1)
    reach = np.sort(distances)[each, rows - 1 - np.ceil((1 - _BULK) * (apart - 1)).astype(int).clip(0)]
    far = ((distances / _FAR > reach[:, None]) & (apart >= _FEWEST_VALUES)[:, None]).T
    return torch.from_numpy(far).to(values.device)
