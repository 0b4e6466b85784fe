"""Search spaces: the settings on offer. A setting is a tuple with one value for each factor."""

import itertools
import math
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.constraints import Constraint
from dubio.agents.optimization.factors import Category, Factor, Integer, Real
from dubio.agents.optimization.region import FeasibleRegion
from dubio.core.arrays import column_names, is_table
from dubio.core.errors import InputError, listing
from dubio.core.records import Record
from dubio.core.scaling import Units

if TYPE_CHECKING:
    import pandas as pd

Setting = tuple[Any, ...]
_LISTED_UP_TO = 20_000  # a finite space no larger than this is searched exhaustively
_MOST_CATEGORIES = 1000
_LEAST_SHARE = 0.03


@dataclass(frozen=True, eq=False)
class Space(Record, kind="space"):
    """Every combination of the named factors: `Space({"temp": Real(20, 100), "solvent": Category([...])})`.

    Args:
        factors: A `Real`, `Integer` or `Category` for each name.
        constraints: Each a `LinearConstraint`, `Mixture` or `Cardinality`. Every suggestion obeys them, steps included.
    """

    factors: Mapping[str, Factor]
    _: KW_ONLY
    constraints: Sequence[Constraint] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.factors, Mapping) or not self.factors:
            raise InputError('a Space takes a dictionary of factors, such as {"temp": Real(20, 100)}')
        for name, factor in self.factors.items():
            if not isinstance(name, str) or not isinstance(factor, Factor):
                raise InputError(f"the factor {name!r} needs a text name and a Real, Integer or Category: {factor!r}")
            if isinstance(factor, Category) and len(factor.values) > _MOST_CATEGORIES:
                raise InputError(
                    f"the factor {name!r} has {len(factor.values):,} categories (at most {_MOST_CATEGORIES:,}); "
                    "if it only labels the rows, leave it out"
                )
        if not isinstance(self.constraints, Sequence) or not all(isinstance(c, Constraint) for c in self.constraints):
            raise InputError(
                f"constraints must be a list of LinearConstraint, Mixture and Cardinality, not {self.constraints!r}"
            )
        object.__setattr__(self, "factors", dict(self.factors))
        object.__setattr__(self, "constraints", tuple(self.constraints))
        self._region  # noqa: B018  (constraints that cannot be met fail here)

    @cached_property
    def _region(self) -> FeasibleRegion | None:
        return FeasibleRegion(self.factors, self.constraints) if self.constraints else None

    @cached_property
    def _held(self) -> dict[int, Any]:
        """The factors, by position, that have one value in this part of a space."""
        return {}

    def _only(self, settings: list[Setting]) -> Self:
        """A part of a listed space, in the same cube."""
        part = copy(self)
        vars(part).update(_listed=settings, _listed_points=self._points(settings))
        vars(part).pop("_positions", None)
        return part

    def _holding(self, positions: list[int], example: Setting) -> Self:
        """The part in which the factors at `positions` are as in the valid `example`."""
        part = copy(self)
        if self._listed is not None:
            part = self._only([s for s in self._listed if all(s[i] == example[i] for i in positions)])
        vars(part)["_held"] = {position: example[position] for position in positions}
        if (region := self._region) is not None:
            values = np.array([example[position] for position in region.positions], float)
            vars(part)["_region"] = region.holding(np.isin(region.positions, positions), values)
        return part

    def _features_of(self, positions: Sequence[int]) -> Tensor:
        """Which features belong to the factors at `positions`."""
        return torch.from_numpy(np.isin(range(len(self.factors)), positions).repeat(self._widths))

    def _movable(self, setting: Setting) -> Tensor:
        """The features that may move from `setting`: not those that are held, or that a cardinality keeps at 0."""
        fixed = list(self._held)
        if (region := self._region) is not None and region.groups:
            zeros = region.unused(np.array([[setting[position] for position in region.positions]], float))
            fixed += np.array(region.positions)[zeros[0]].tolist()
        return ~self._features_of(fixed)

    @cached_property
    def _cube(self) -> Units:
        """From the unit cube, where the search works, to features."""
        low, high = torch.from_numpy(np.concatenate([factor._bounds() for factor in self.factors.values()], 1))
        return Units(low, high - low)

    @cached_property
    def _owners(self) -> list[Factor]:
        """The factor behind each feature."""
        return [factor for factor in self.factors.values() for _ in factor._bounds()[0]]

    @cached_property
    def _widths(self) -> list[int]:
        """How many features each factor has."""
        return [factor._bounds().shape[1] for factor in self.factors.values()]

    @cached_property
    def _constrained_features(self) -> Tensor:
        starts = np.cumsum([0, *self._widths])
        return torch.from_numpy(starts[self._region.positions if self._region else []])

    @cached_property
    def _linear_constraints(self) -> list[tuple[np.ndarray, float, bool]]:
        """In the cube: weights, the least that their sum may be, and whether it must be equal to that.

        One on a log-scaled factor is not linear there, and is left to the repair.
        """
        if (region := self._region) is None:
            return []
        features, logs, found = self._constrained_features, [factor.log for factor in region.factors], []
        for row, low, high in zip(region.matrix, region.lower, region.upper, strict=True):
            weights, start = np.zeros(len(self._owners)), row @ self._cube.shift[features].numpy()
            weights[features.numpy()] = row * self._cube.scale[features].numpy()
            for sign, end in () if row[logs].any() else ((1, low),) if low == high else ((1, low), (-1, high)):
                if np.isfinite(end):
                    size = sign * np.abs(weights).max()
                    found.append((weights / size, float((end - start) / size), bool(low == high)))
        return found

    @cached_property
    def _continuous(self) -> Tensor:
        return torch.tensor([factor._count() == math.inf for factor in self._owners])

    @cached_property
    def _fine(self) -> Tensor:
        """Which features are continuous, or have steps under a fiftieth of their range."""
        return torch.tensor([isinstance(f, Real) and f._count() > 51 for f in self._owners])

    def _read(self, table: Any) -> list[Setting]:
        if (names := column_names(table)) is None:
            raise InputError(
                f"settings must be a DataFrame with a column for each factor, not a {type(table).__name__}"
            )
        for name in self.factors:
            if name not in names:
                raise InputError(f"the table has no column {name!r}; it has {listing(names, 20)}")
        columns = [factor._read(table.iloc[:, names.index(name)], name) for name, factor in self.factors.items()]
        return list(zip(*columns, strict=True))

    def _table(self, settings: Sequence[Setting], columns: Mapping[str, Any] = {}) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame({name: [s[i] for s in settings] for i, name in enumerate(self.factors)} | dict(columns))

    def _features(self, settings: Sequence[Setting]) -> Tensor:
        columns = zip(*settings, strict=True) if settings else [()] * len(self.factors)
        blocks = [factor._features(column) for factor, column in zip(self.factors.values(), columns, strict=True)]
        return torch.from_numpy(np.concatenate(blocks, 1))

    def _points(self, settings: Sequence[Setting]) -> Tensor:
        return self._cube.to_model(self._features(settings))

    def _nearest(self, points: Tensor) -> list[Setting]:
        """A valid setting near each point of the cube."""
        factors = list(self.factors.values())
        blocks = self._cube.to_user(points).split(self._widths, 1)
        return self._repaired([factor._nearest(block.numpy()) for factor, block in zip(factors, blocks, strict=True)])

    def _sobol(self, count: int, seed: int) -> list[Setting]:
        """The first `count` points of a space-filling sequence.

        Points that break a constraint are passed over, which keeps it uniform; or moved, if too few would remain.
        """
        region = self._region
        drawn = int(2 * (count + 20) / region.share) if region and region.share >= _LEAST_SHARE else count
        sequence = torch.quasirandom.SobolEngine(len(self.factors) + bool(region), scramble=True, seed=seed)
        quantiles = sequence.draw(drawn, dtype=torch.float64).numpy().T
        if region is not None and drawn > count:
            values = [f._at_quantiles(q) for f, q in zip(region.factors, quantiles[region.positions], strict=True)]
            quantiles = quantiles[:, np.argsort(~region.holds(np.array(values, float).T), kind="stable")[:count]]
        columns = [factor._at_quantiles(q) for factor, q in zip(self.factors.values(), quantiles, strict=False)]
        return self._repaired(columns, quantiles[-1])

    def _sample(self, count: int, seed: int) -> Tensor:
        """`count` valid points of the cube, spread evenly. A small space gives some more than once."""
        if self._listed is None:
            return self._points(self._sobol(count, seed))
        rows = torch.randperm(max(count, len(self._listed)), generator=torch.Generator().manual_seed(seed))
        return self._listed_points[rows[:count] % len(self._listed)]

    def _repaired(self, columns: list[list[Any]], inwards: np.ndarray | None = None) -> list[Setting]:
        for position, value in self._held.items():
            columns[position] = [value] * len(columns[position])
        if (region := self._region) is not None:
            values = np.array([columns[position] for position in region.positions], float).T
            if inwards is None:
                values = region.repaired(values)
            else:  # a design uses factors at random, for keeping the largest would leave out small amounts
                priorities = np.random.default_rng(int(inwards[0] * 2**32)).random(values.shape)
                values = region.repaired(region.spread(values, inwards), priorities)
            for position, factor, column in zip(region.positions, region.factors, values.T, strict=True):
                columns[position] = factor._plain(column)
        return list(zip(*columns, strict=True))

    def _neighbours(self, setting: Setting) -> list[Setting]:
        """Valid settings one step or one category away, or with one factor in the place of another."""
        moves = [
            (*setting[:position], value, *setting[position + 1 :])
            for position, factor in enumerate(self.factors.values())
            for value in factor._neighbours(setting[position])
        ]
        if (region := self._region) is not None:
            for swapped in region.swaps(np.array([setting[position] for position in region.positions], float)):
                changes = dict(zip(region.positions, swapped, strict=True))
                moves.append(tuple(changes.get(position, value) for position, value in enumerate(setting)))
        return self._repaired([list(column) for column in zip(*moves, strict=True)]) if moves else []

    def _obeyed_by(self, settings: Sequence[Setting]) -> Tensor:
        """Which of a lab's settings obey the constraints."""
        if (region := self._region) is None or not settings:
            return torch.ones(len(settings), dtype=torch.bool)
        values = np.array([[setting[position] for position in region.positions] for setting in settings], float)
        return torch.from_numpy(region.holds(values, as_recorded=True))

    @cached_property
    def _listed(self) -> list[Setting] | None:
        """Every setting, if there are few enough to list."""
        factors, region = list(self.factors.values()), self._region
        bound = region.positions if region else []
        loose = [position for position in range(len(factors)) if position not in bound]
        parts: list[Any] = [()]
        if region is not None:
            if (rows := region.listed()) is None or len(rows) > _LISTED_UP_TO:
                return None
            columns = [factor._plain(column) for factor, column in zip(region.factors, rows.T, strict=True)]
            parts = list(zip(*columns, strict=True))
        if len(parts) * math.prod(factors[position]._count() for position in loose) > _LISTED_UP_TO:
            return None
        order = np.argsort(bound + loose).tolist()
        rests = list(itertools.product(*(factors[position]._levels() for position in loose)))
        return [tuple((part + rest)[i] for i in order) for part in parts for rest in rests]

    @cached_property
    def _listed_points(self) -> Tensor:
        return self._points(self._listed or [])

    @cached_property
    def _positions(self) -> dict[Setting, int]:
        return {setting: position for position, setting in enumerate(self._listed or ())}

    def _untried(self, taken: Sequence[Setting]) -> Tensor:
        """Positions in a listed space."""
        free = torch.ones(len(self._positions), dtype=torch.bool)
        free[[self._positions[setting] for setting in taken if setting in self._positions]] = False
        return free.nonzero()[:, 0]


class Pool(Space, kind="pool"):
    """Only the settings in the rows of a table.

    Args:
        candidates: A DataFrame with no blanks. Columns of text or truth values are categories.
        descriptors: For some columns, by name, a table as `Category` takes it. They are categories, whatever they hold.
    """

    def __init__(self, candidates: Any, *, descriptors: Mapping[str, Any] | None = None) -> None:
        if not is_table(candidates) or candidates.empty:
            raise InputError("a Pool takes a DataFrame with a row for each setting on offer")
        if not isinstance(descriptors := {} if descriptors is None else descriptors, Mapping):
            raise InputError('descriptors takes a table for each column that has one, such as {"ligand": table}')
        if unknown := [name for name in descriptors if name not in (column_names(candidates) or ())]:
            raise InputError(f"there are descriptors for {unknown[0]!r}, but the pool has no such column")
        factors: dict[str, Factor] = {}
        for name, (_, column) in zip(column_names(candidates) or (), candidates.items(), strict=True):
            if blank := np.flatnonzero(column.isna()).tolist():
                raise InputError(f"the pool's column {name!r} has blanks (rows {listing(blank)})")
            try:
                if column.dtype.kind not in "iuf" or name in descriptors:
                    factors[name] = Category(tuple(column.unique()), descriptors=descriptors.get(name))
                else:
                    low, high = float(column.min()), float(column.max())
                    high = high if high > low else low + max(1, abs(low))
                    factors[name] = Real(low, high) if column.dtype.kind == "f" else Integer(int(low), int(high))
            except InputError as error:
                raise InputError(f"the pool's column {name!r} cannot be a factor: {error}") from None
        super().__init__(factors)
        self._listed = list(dict.fromkeys(super()._read(candidates)))

    @cached_property
    def _offered(self) -> dict[int, np.ndarray]:
        reals = [position for position, factor in enumerate(self.factors.values()) if type(factor) is Real]
        return {position: np.unique([setting[position] for setting in self._positions]) for position in reals}

    def _read(self, table: Any) -> list[Setting]:
        """Numbers that went through float32 or a short format are taken for the pool's own."""
        columns = [list(column) for column in zip(*super()._read(table), strict=True)]
        for position, offered in self._offered.items() if columns else ():
            closest = offered[np.searchsorted((offered[1:] + offered[:-1]) / 2, column := columns[position])]
            column[:] = np.where(np.isclose(column, closest, rtol=1e-6, atol=0), closest, column).tolist()
        return list(zip(*columns, strict=True))

    def _state(self) -> dict[str, Any]:
        described = {name: rows for name, f in self.factors.items() if (rows := getattr(f, "descriptors", None))}
        return {"names": tuple(self.factors), "settings": self._listed, "descriptors": described}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "Pool":
        import pandas as pd

        return cls(
            pd.DataFrame(list(state["settings"]), columns=list(state["names"])), descriptors=state.get("descriptors")
        )

    def __repr__(self) -> str:
        return f"Pool({len(self._positions):,} settings of {listing(list(self.factors))})"
