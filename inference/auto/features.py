"""From a table's numbers to what Auto's members see: no blanks, no far values, labels as effects, dates with cycles."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dubio.core.columns.encoding import MIN_BLANKS
from dubio.core.protocols import Table
from dubio.core.records import Record
from dubio.core.scaling import Units
from dubio.inference.auto.label_effects import label_effects, ridge_residuals

_FAR = 6.0  # interquartile ranges beyond a quartile
_CYCLES = {365.2425: 6, 7.0: 3, 1.0: 4}  # periods in days, and the harmonics of each that may be used
_EFFECT_FOLDS, _MOST_INDICATORS = 10, 48
_LEAST_SCALE = 0.3  # of an indicator


def often_blank(x: Tensor) -> Tensor:
    """The columns with enough blanks to learn from."""
    return x.isnan().sum(0) >= MIN_BLANKS


@dataclass(frozen=True, eq=False)
class Squash(Record, kind="squash"):
    """Columns stay as they are between `low` and `high`, and beyond them grow as a logarithm."""

    columns: Tensor
    low: Tensor
    high: Tensor
    width: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """For the columns that have far values. `x` may have blanks."""
        shares = x.new_tensor([0.1, 0.25, 0.5, 0.75, 0.9])
        tenth, first, median, third, ninth = x[:: len(x) // 100_000 + 1].nanquantile(shares, 0)
        distances = (x - median).abs()
        width = (third - first).where(third > first, distances.where(distances > 0, math.nan).nanmedian(0).values)
        far = ((x < first - _FAR * width) | (x > third + _FAR * width)).any(0)
        # Sizes that span orders of magnitude are a logarithm throughout.
        sizes = (tenth > 0) & ~(x < 0).any(0) & (ninth > 20 * tenth) & (ninth - median > 3 * (median - tenth))
        parts = (first - width).where(~sizes, 0.0), (third + width).where(~sizes, 0.0), tenth.where(sizes, width)
        return cls((far | sizes).nonzero()[:, 0].clone(), *(part[far | sizes] for part in parts))

    def __call__(self, x: Tensor) -> Tensor:
        values = x[..., self.columns]
        inside = values.clamp(self.low, self.high)
        return x.index_copy(-1, self.columns, inside + self.width * ((values - inside) / self.width).asinh())


@dataclass(frozen=True, eq=False)
class Features(Record, kind="auto_features"):
    """Standardised features. The last `raw` are unsquashed copies, with which a linear member can be exact."""

    fill: Tensor  # [D], each column's median
    numbers: Tensor  # the columns that are used as they are
    flagged: Tensor  # those that also get an indicator of being blank
    squash: Squash
    units: Units
    pooled: tuple[int, ...] = ()
    effects: tuple[Tensor, ...] = ()  # for each pooled column, [labels + 1, C]; the last row is for any other label
    cycles: tuple[tuple[int, float], ...] = ()  # a column and a period
    indicators: tuple[int, ...] = ()  # columns of 0 and 1, such as labels', each of which can scale the noise
    blank_labels: tuple[int, ...] = ()

    @classmethod
    def of(cls, x: Tensor, targets: Tensor, table: Table, seed: int) -> tuple[Self, Tensor]:
        """With the features of the training rows `x`. `targets` `[N, C]` choose cycles and give labels effects."""
        numbers = torch.tensor([at for at in range(x.shape[1]) if at not in (*table.pooled, *table.unused)]).long()
        flagged = numbers[often_blank(x[:, numbers])]
        # Columns that are blank together need one indicator.
        firsts = {x[:, at].isnan().numpy().tobytes(): at for at in reversed(flagged.tolist())}
        flagged, fill = torch.tensor(sorted(firsts.values())).long(), x.nanmedian(0).values.nan_to_num()
        ones, zeros = (x == 1).sum(0), (x == 0).sum(0)
        rarer = ones.minimum(zeros) * (ones + zeros + x.isnan().sum(0) == len(x))
        common = [
            at
            for at in rarer.argsort(descending=True, stable=True).tolist()
            if rarer[at] >= MIN_BLANKS and at in numbers
        ]
        squash = Squash.of(x[:, numbers])
        features = cls(fill, numbers, flagged, squash, Units.identity(1), indicators=tuple(common[:_MOST_INDICATORS]))
        features = replace(features, blank_labels=table.blank_labels)
        effects: list[Tensor] = []
        if table.dates or table.pooled:
            features = replace(features, cycles=_clear_cycles(x, table.dates, features._design(x), targets))
        if pooled := tuple(at for at in table.pooled if at not in table.unused):
            codes = [x[:, at].nan_to_num(float(x[:, at].nan_to_num().max()) + 1).long() for at in pooled]
            found = label_effects(codes, features._design(x), targets, table.holdout.folds(len(x), seed, _EFFECT_FOLDS))
            tables = tuple(torch.nn.functional.pad(each, (0, 0, 0, 1)) for each, _ in found)
            features, effects = replace(features, pooled=pooled, effects=tables), [own for _, own in found]
            # A label's count tells how sure its effect is, and has no use without one.
            idle = [at + 1 for at, each in zip(pooled, tables, strict=True) if not each.shape[1]]
            if idle and len(kept := numbers[~torch.isin(numbers, torch.tensor(idle))]):
                features = replace(features, numbers=kept, squash=Squash.of(x[:, kept]))
        values = features._unscaled(x, effects)
        units, indicators = Units.of(values), ((values == 0) | (values == 1)).all(0)
        # Scaled by its own spread, a rare label would be a far row.
        features = replace(features, units=Units(units.shift, units.scale.maximum(_LEAST_SCALE * indicators)))
        return features, features.units.to_model(values)

    @property
    def raw(self) -> int:
        return len(self.squash.columns)

    def blanks(self, x: Tensor) -> Tensor:
        return x[..., self.flagged].isnan().double()

    def causes_of_noise(self, x: Tensor) -> Tensor:
        """The indicators, which multiply it, and then the blanks, which add to it."""
        return torch.cat([x[..., [*self.indicators, *self.blank_labels]].nan_to_num().clamp(0, 1), self.blanks(x)], -1)

    def __call__(self, x: Tensor) -> Tensor:
        each = zip(self.pooled, self.effects, strict=True)
        effects = [table[x[..., at].nan_to_num(-1).round().long().clamp(-1, len(table) - 1)] for at, table in each]
        return self.units.to_model(self._unscaled(x, effects))

    def _unscaled(self, x: Tensor, effects: list[Tensor]) -> Tensor:
        filled = self.fill.where(x.isnan(), x)
        numbers, angles = filled[..., self.numbers], [_waves(filled[..., at], period) for at, period in self.cycles]
        return torch.cat(
            [self.squash(numbers), self.blanks(x), *angles, *effects, numbers[..., self.squash.columns]], -1
        )

    def _design(self, x: Tensor) -> Tensor:
        values = self._unscaled(x, [])
        return Units.of(values).to_model(values)[:, : values.shape[1] - self.raw]


def _waves(days: Tensor, period: float) -> Tensor:
    angle = days * (2 * math.pi / period)
    return torch.stack([angle.sin(), angle.cos()], -1)


def _clear_cycles(x: Tensor, dates: tuple[int, ...], design: Tensor, targets: Tensor) -> tuple[tuple[int, float], ...]:
    """The calendar's harmonics that the dates can resolve and that add to a linear fit, by Schwarz's criterion."""
    candidates = []
    for at in dates:
        days = x[:, at][~x[:, at].isnan()].unique()
        span, step = (float(days[-1] - days[0]), float(days.diff().median())) if len(days) > 1 else (0.0, 0.0)
        for period, harmonics in _CYCLES.items():
            wanted = range(1, harmonics + 1) if span >= 1.5 * period else ()
            candidates += [(at, period / harmonic) for harmonic in wanted if period / harmonic >= 1.9 * step]
    waves, chosen = {(at, period): _waves(x[:, at].nan_to_num(), period) for at, period in candidates}, []
    while waves and len(x) > 2 * design.shape[1] + 8:
        left, *new = ridge_residuals(design, torch.cat([targets, *waves.values()], 1)).split(
            [targets.shape[1], *[2] * len(waves)], 1
        )
        gains = torch.stack([(left.square().sum(0) / ridge_residuals(one, left).square().sum(0)).max() for one in new])
        if not (len(x) - design.shape[1]) * gains.max().log() > 2 * math.log(len(x)) + 2:
            break
        chosen.append(list(waves)[int(gains.argmax())])
        design = torch.cat([design, waves.pop(chosen[-1])], 1)
    return tuple(chosen)
