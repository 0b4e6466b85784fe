"""Where a target can lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from dubio.core.errors import InputError, counted, listing
from dubio.inference.auto.limits import ClippedWarp, RoundedWarp
from dubio.inference.warping import Warp

_FEWEST_TO_INFER = 10  # rows
_FEWEST_AT_LIMIT, _LEAST_SHARE_AT_LIMIT = 5, 0.02  # for a limit to get a probability of its own


@dataclass(frozen=True)
class Support:
    least: float = -math.inf
    most: float = math.inf
    whole: bool = False

    @classmethod
    def given(cls, setting: Any, y: Tensor) -> Self:
        """From `Auto.support`, checked against `y` `[N, 1]`."""
        named = {"real": cls(), "positive": cls(0.0), "count": cls(0.0, whole=True)}
        support = named[setting] if isinstance(setting, str) else cls(float(setting[0]), float(setting[1]))
        wrong = (y < support.least) | (y > support.most) | (support.whole & (y != y.round()))
        if wrong.any():
            raise InputError(
                f"y has {counted(int(wrong.sum()), 'value')} outside support={setting!r}, such as {y[wrong][0]:.6g} "
                f"(rows {listing(wrong.nonzero()[:, 0].tolist())}); correct them, or give another support"
            )
        return support

    @classmethod
    def inferred(cls, y: Tensor) -> Self:
        if len(y) < _FEWEST_TO_INFER or y.min() < 0 or y.min() == y.max():
            return cls()
        # Whole numbers that keep well away from zero, such as marks or years, are a scale and not a count.
        whole = bool((y == y.round()).all() and y.min() < 3 * y.std() and y.max() < 2**50)
        for top in (1.0, 100.0):
            # A single value at the very top is the mark of a column that was divided by its largest.
            if y.max() <= top and (y > 0.95 * top).sum() >= _FEWEST_AT_LIMIT and (y == top).sum() != 1:
                return cls(0.0, top, whole)
        return cls(0.0, whole=whole)

    def atoms(self, y: Tensor) -> list[float]:
        """The limits at which `y` piles up, unless it has no other values."""
        fewest = max(_FEWEST_AT_LIMIT, _LEAST_SHARE_AT_LIMIT * len(y))
        found = [limit for limit in (self.least, self.most) if (y == limit).sum() >= fewest]
        return found if not torch.isin(y, y.new_tensor(found)).all() else found[:-1]

    def without(self, atoms: list[float]) -> "Support":
        if not self.whole:
            return self
        return replace(self, least=self.least + (self.least in atoms), most=self.most - (self.most in atoms))

    def limited(self, y: Tensor, softness: float = 0.0) -> tuple[Callable[[Warp], Warp], Tensor]:
        """A function that keeps a `Warp` within this support, and `y` as that warp should be shaped for."""
        if self.whole:
            return lambda warp: RoundedWarp(**warp._state(), least=self.least, most=self.most), y
        if self == Support():
            unlimited: dict[str, Any] = {"least": -math.inf, "most": math.inf, "softness": 1.0, "gap": 0.0}
            return lambda warp: ClippedWarp(**warp._state(), **unlimited) if warp.is_nonlinear else warp, y
        gaps = torch.minimum(y - self.least, self.most - y)
        gap = float(gaps[gaps > 0].min()) if (gaps > 0).any() else 1e-9 * min(1.0, self.most - self.least)
        spread = float((y - y.median()).abs().median()) or gap
        limits: dict[str, Any] = {
            "least": self.least,
            "most": self.most,
            "softness": softness or min(gap, spread) / 16,
            "gap": gap / 2,
        }
        plain = ClippedWarp(**Warp.affine(y)._state(), **limits)
        return lambda warp: ClippedWarp(**warp._state(), **limits), plain.unclipped(plain.inside(y))
