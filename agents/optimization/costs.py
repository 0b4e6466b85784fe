"""What a run costs, known before it is made."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.factors import Category, Real
from dubio.agents.optimization.spaces import Setting, Space
from dubio.core.arrays import as_tensor
from dubio.core.columns.cells import as_label
from dubio.core.errors import InputError, nearest
from dubio.core.settings import Finite, NonNegative, Settings

_LEAST = 0.02  # of the mean cost, at most, is charged for a free run, which would be worth making for any gain
_DIFFERENCE = 1e-5


@dataclass(frozen=True)
class Cost(Settings, kind="cost"):
    """The cost of a run: `Cost(base=5, prices={"hours": 2, "solvent": {"water": 1, "ethanol": 4}})`, or a function.

    The gain that an acquisition expects is divided by it (Snoek, Larochelle and Adams 2012).

    Args:
        function: From a DataFrame of settings to their costs; or from one setting, as keywords or a dictionary, to its
            cost. A file does not hold it, so load with `code=agents.Cost(function)`.
        base: What every run costs.
        prices: For a number, the cost of each unit of it. For a category, the cost of each of its values.
    """

    function: Callable[..., Any] | None = None
    _: KW_ONLY
    base: NonNegative = 0.0
    prices: dict[str, Finite | dict[Any, Finite]] = field(default_factory=dict)

    _is_used_whole = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function is None and not self.prices:
            raise InputError("Cost: give a function or prices")

    def _holds_own_code(self) -> bool:
        return self.function is not None


class CostModel:
    """A `Cost` on one space."""

    def __init__(self, cost: Cost, space: Space) -> None:
        self._cost, self._space = cost, space
        for name, price in cost.prices.items():
            if (factor := space.factors.get(name)) is None:
                raise InputError(f"the cost names the unknown factor {name!r}; {nearest(name, space.factors)}")
            if isinstance(factor, Category) != isinstance(price, dict):
                wanted = "a price for each of its values" if isinstance(factor, Category) else "one price, for a unit"
                raise InputError(f"the cost of {name!r} needs {wanted}")
            priced = {as_label(value) for value in price} if isinstance(price, dict) else set()
            if absent := [value for value in getattr(factor, "values", ()) if as_label(value) not in priced]:
                raise InputError(f"the cost of {name!r} has no price for {absent[0]!r}")
        sample = space._listed or space._sobol(101, 0)
        self._function = cost.function and _on_tables(cost.function, space._table(sample[:101]))
        costs = self._of(sample)
        if not costs.any():
            raise InputError("the cost is 0 at every setting")
        self._least, self._listed_costs = min(_LEAST * costs.mean(), costs[costs > 0].min()), costs

    def _of(self, settings: Sequence[Setting]) -> np.ndarray:
        table, costs = self._space._table(settings), np.full(len(settings), float(self._cost.base))
        for name, price in self._cost.prices.items():
            if isinstance(price, dict):
                costs += table[name].map(as_label).map({as_label(key): each for key, each in price.items()}).to_numpy()
            else:
                costs += price * table[name].to_numpy()
        if self._function:
            if (own := as_tensor(self._function(table), "the cost").numpy().reshape(-1)).shape != costs.shape:
                raise InputError(f"the cost function gave {len(own)} values for {len(costs)} settings")
            costs += own
        if len(rows := np.flatnonzero(~(np.isfinite(costs) & (costs >= 0)))):
            setting = dict(zip(self._space.factors, settings[rows[0]], strict=True))
            raise InputError(f"the cost is {costs[rows[0]]:g} at {setting}; it must be a number of at least 0")
        return costs

    @cached_property
    def _rows(self) -> dict[bytes, int]:
        return {point.tobytes(): row for row, point in enumerate(self._space._listed_points.numpy())}

    def _costs_at(self, points: Tensor) -> np.ndarray:
        space = self._space
        if space._listed is not None:  # the function may be a table that knows only these settings
            rows = [self._rows.get(point.tobytes(), -1) for point in points.numpy()]
            rows = [row if row >= 0 else self._nearest(point) for row, point in zip(rows, points, strict=True)]
            return self._listed_costs[rows]
        blocks = (block.numpy() for block in space._cube.to_user(points.clamp(0, 1)).split(space._widths, 1))
        columns = [
            factor._values(block) if type(factor) is Real else factor._nearest(block)
            for factor, block in zip(space.factors.values(), blocks, strict=True)
        ]
        return self._of(list(zip(*columns, strict=True)))

    def _nearest(self, point: Tensor) -> int:
        return int((self._space._listed_points - point).square().sum(1).argmin())

    def __call__(self, points: Tensor) -> Tensor:
        """The log cost at points `[N, D]` of the cube. Its gradient, if one is wanted, is by differences."""
        if not points.requires_grad:
            return torch.from_numpy(np.log(self._costs_at(points).clip(self._least)))
        at, moves = points.detach(), _DIFFERENCE * torch.eye(points.shape[1], dtype=torch.float64)
        up, down = ((at[:, None] + sign * moves).clamp(0, 1) for sign in (1, -1))
        logs, above, below = self(torch.cat([at, up.flatten(0, 1), down.flatten(0, 1)])).split(
            [len(at), at.numel(), at.numel()]
        )
        slopes = (above - below).view_as(at) / (up - down).sum(2).clamp_min(_DIFFERENCE)
        return logs + ((points - at) * slopes).sum(1)


def takes(f: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(f).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _on_tables(function: Callable[..., Any], sample: Any) -> Callable[[Any], Any]:
    """Which of its three forms the user's function has shows only when it is called."""
    names = list(sample.columns)
    if takes(function, **dict.fromkeys(names)):
        return lambda table: [function(**row) for row in table.to_dict("records")]
    if not takes(function, sample):
        raise InputError(f"the cost must be a function of the keywords {', '.join(names)}, or of a table of them")
    try:
        if np.shape(function(sample.copy())) in ((len(sample),), (len(sample), 1)):
            return function
    except (TypeError, ValueError, KeyError, AttributeError):  # a fault of its own comes up again with one setting
        pass
    return lambda table: [function(_Setting(row)) for row in table.to_dict("records")]


class _Setting(dict[str, Any]):
    """A dictionary that can also be read like a table's row."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"a setting has no factor {name!r}")
        return self[name]
