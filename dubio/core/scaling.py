"""The change of units between users' data and the numbers that models see."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dubio.core.records import Record

_ROUNDING = 8 * torch.finfo(torch.float64).eps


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
