"""The part of a space that obeys its constraints, and the way into it from outside.

Everything here is on `[N, K]` values of the K constrained factors, in the user's units.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import product

import numpy as np

from dubio.agents.optimization.constraints import Cardinality, Constraint, Linear
from dubio.agents.optimization.factors import Factor, Real
from dubio.core.errors import InputError, nearest

_SWEEPS = 200
_PARTIAL_LISTS_UP_TO = 2_000_000
_MOST_MILPS = 24  # points that rounding made infeasible, for each of which an integer program is solved
_WEIGHING_ERROR = 0.02  # of an equality's largest term: 0.33 + 0.33 + 0.33, as a lab writes it down, is 1


class FeasibleRegion:
    def __init__(self, factors: Mapping[str, Factor], constraints: Sequence[Constraint]) -> None:
        terms = [constraint._terms() for constraint in constraints if isinstance(constraint, Linear)]
        weights, lower, upper = zip(*terms, strict=True) if terms else ((), (), ())
        counted = [constraint for constraint in constraints if isinstance(constraint, Cardinality)]
        named = [*weights, *(dict.fromkeys(constraint.factors, 1.0) for constraint in counted)]
        for name in (name for terms in named for name in terms):
            if name not in factors:
                raise InputError(f"a constraint names the unknown factor {name!r}; {nearest(name, factors)}")
            if not isinstance(factors[name], Real):
                raise InputError(f"a constraint names {name!r}, which is a category; it takes only numbers")
        used = {n: f for n, f in factors.items() if isinstance(f, Real) and any(terms.get(n) for terms in named)}
        self.positions, self.factors = [list(factors).index(name) for name in used], list(used.values())
        self.matrix = np.array([[terms.get(name, 0.0) for name in used] for terms in weights]).reshape(-1, len(used))
        self.groups = [(np.isin(list(used), constraint.factors), constraint.at_most) for constraint in counted]
        for name in (name for constraint in counted for name in constraint.factors):
            if used[name].log or used[name]._rounded(np.zeros(1))[0]:
                raise InputError(f"Cardinality names {name!r}, which cannot be 0; change its range or its step")
        self.lower, self.upper = np.array(lower), np.array(upper)
        self._low, self._high = np.array([[factor.low, factor._top()] for factor in self.factors], float).T
        self._stepped = np.array([factor.step is not None for factor in self.factors])
        self._slack = 1e-12 * np.abs(self.matrix) @ np.maximum(np.abs(self._low), np.abs(self._high))
        if (inside := self._nearest_by_milp((self._low + self._high) / 2)) is None:
            raise InputError("no setting obeys all the constraints; check them against the factors' ranges and steps")
        self._example = inside

    def holding(self, held: np.ndarray, example: np.ndarray) -> "FeasibleRegion":
        """The part in which the factors marked as `held` are as in the valid `example` `[K]`."""
        part = copy(self)
        vars(part).pop("_centre", None)
        part._low, part._high = (np.where(held, example, end) for end in (self._low, self._high))
        part._example = example
        return part

    def holds(self, values: np.ndarray, *, as_recorded: bool = False) -> np.ndarray:
        """Which rows obey every constraint. Rows `as_recorded` by a lab may have been rounded."""
        return self._within_sums(values, as_recorded) & self._few_enough(values != 0)

    def _few_enough(self, used: np.ndarray) -> np.ndarray:
        return np.all([np.ones(len(used)), *(used[:, group].sum(1) <= most for group, most in self.groups)], 0)

    def unused(self, values: np.ndarray, priorities: np.ndarray | None = None) -> np.ndarray:
        """Which factors of each row a cardinality sets to 0: the smallest, or those with the lowest `priorities`."""
        sizes = np.abs(values) / np.maximum(self._high - self._low, 1e-300) if priorities is None else priorities
        sizes = np.where(self._low == self._high, np.where(self._low == 0, -1, np.inf), sizes)
        zeros = np.zeros(values.shape, bool)
        for group, most in self.groups:
            order = np.argsort(-np.where(zeros, -2, sizes)[:, group], axis=1, kind="stable")
            zeros[:, group] |= order.argsort(1) >= most
        return zeros

    def swaps(self, values: np.ndarray) -> Iterator[np.ndarray]:
        """Rows like `values` `[K]`, in which a factor that was 0 takes the place of one that was not."""
        sizes = np.maximum(np.abs(self._low), np.abs(self._high))
        for group, _ in self.groups:
            for old, new in product(np.flatnonzero(group & (values != 0)), np.flatnonzero(group & (values == 0))):
                row = values.copy()
                row[old], row[new] = 0.0, values[old] / sizes[old] * sizes[new]
                yield row

    def _within_sums(self, values: np.ndarray, as_recorded: bool = False) -> np.ndarray:
        totals, slack = values @ self.matrix.T, self._slack
        if as_recorded:
            largest = np.abs(self.matrix * (self._high - self._low)).max(1)
            slack = np.where(self.lower == self.upper, _WEIGHING_ERROR * largest, 1e5 * slack)
        return ((totals >= self.lower - slack) & (totals <= self.upper + slack)).all(1)

    def spread(self, values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
        """Points of the box, moved inside. They land on the boundary, so `quantiles` `[N]` draw them in from it."""
        moved = self._projected(values, np.ones(len(self.factors), bool))
        totals, margin = moved @ self.matrix.T, 1e3 * self._slack
        at_limit = (np.minimum(totals - self.lower, self.upper - totals) < margin) & (self.lower < self.upper)
        on_edge = ~self.holds(values) & (at_limit.any(1) | ((moved == self._low) | (moved == self._high)).any(1))
        share = np.where(on_edge, quantiles ** (1 / len(self.factors)), 1.0)
        return self._centre + share[:, None] * (moved - self._centre)

    @cached_property
    def share(self) -> float:
        """Roughly how much of the box is inside."""
        quantiles = np.random.default_rng(0).random((len(self.factors), 1000))
        columns = [factor._at_quantiles(column) for factor, column in zip(self.factors, quantiles, strict=True)]
        return float(self.holds(np.array(columns, float).T).mean())

    @cached_property
    def _centre(self) -> np.ndarray:
        """A point well inside: the mean of the projected corners of the box."""
        ends = np.random.default_rng(0).integers(2, size=(512, len(self.factors)))
        corners = self._low + ends * (self._high - self._low)
        return self._projected(corners, np.ones(len(self.factors), bool)).mean(0)

    def repaired(self, values: np.ndarray, priorities: np.ndarray | None = None) -> np.ndarray:
        """For each row, a setting near it that is on the factors' steps and obeys every constraint.

        Stepped factors are rounded one at a time, and those still free make up the difference.
        """
        free = np.ones(values.shape, bool)
        result = self._projected(values, free)
        if self.groups:
            free = ~self.unused(result, priorities)
            result = self._projected(result * free + 0.0, free)
        for k in np.flatnonzero(self._stepped):
            free[:, k], factor = False, self.factors[k]
            rounded = factor._rounded(result[:, k])
            other = factor._rounded(rounded + np.sign(result[:, k] - rounded) * factor.step)
            result[:, k] = rounded
            result[:, k] = np.where(self._reachable(result, free), rounded, other)
            result = self._projected(result, free)
        infeasible = np.flatnonzero(~self.holds(result))
        result[infeasible] = self._example
        for row in infeasible[: _MOST_MILPS if len(infeasible) > len(values) / 2 else 0]:
            if (solution := self._nearest_by_milp(values[row])) is not None:
                result[row] = solution
        return result

    def balanced(self, values: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows with their `free` factors moved to meet the linear constraints; and which of them got there."""
        moved = self._projected(values, free)
        return moved, self._within_sums(moved)

    def listed(self) -> np.ndarray | None:
        """Every setting in the region, unless there are far too many."""
        rows, free = self._low[None], np.ones(len(self.factors), bool)
        for k, factor in enumerate(self.factors):
            if len(rows) * factor._count() > _PARTIAL_LISTS_UP_TO:
                return None
            levels = factor._levels()
            rows, free[k] = rows.repeat(len(levels), 0), False
            rows[:, k] = np.resize(levels, len(rows))
            rows = rows[self._reachable(rows, free) & self._few_enough((rows != 0) & ~free)]
        return rows

    def _reachable(self, values: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Whether each constraint, taken alone, can still be met by moving the `free` factors."""
        ends = np.stack([self.matrix * self._low, self.matrix * self._high])
        fixed = (values * ~free) @ self.matrix.T
        least, most = fixed + free @ ends.min(0).T, fixed + free @ ends.max(0).T
        return ((most >= self.lower - self._slack) & (least <= self.upper + self._slack)).all(1)

    def _projected(self, values: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Alternating projections onto the constraints. A factor at its bound leaves the rest to the others."""
        values, reach = np.clip(values, self._low, self._high), free * (self._high - self._low) ** 2
        # Aiming just inside an inequality keeps it true whatever the order in which its terms are added.
        margins = np.minimum(0.1 * self._slack, (self.upper - self.lower) / 2)
        for _ in range(_SWEEPS):
            converged = True
            for weights, low, high, margin, slack in zip(
                self.matrix, self.lower, self.upper, margins, self._slack, strict=True
            ):
                totals = values @ weights
                gaps = (np.clip(totals, low + margin, high - margin) - totals)[:, None]
                direction = weights * reach * np.where(gaps * weights > 0, values < self._high, values > self._low)
                rate = (direction @ weights)[:, None]
                values = np.clip(values + gaps * direction / np.where(rate > 0, rate, np.inf), self._low, self._high)
                converged &= not ((np.abs(gaps) > 0.01 * slack) & (rate > 0)).any()
            if converged:
                break
        return values

    def _nearest_by_milp(self, target: np.ndarray) -> np.ndarray | None:
        """The valid setting nearest to `target` `[K]`, by an integer program over steps, distances and switches."""
        from scipy.optimize import Bounds, LinearConstraint, milp

        count, width = len(self.factors), self._high - self._low
        span, eye, none = np.where(width > 0, width, 1.0), np.eye(count), np.zeros((count, count))
        unit = np.array([factor.step or own for factor, own in zip(self.factors, span, strict=True)])
        scaled, start = self.matrix * unit, self.matrix @ self._low
        size, position, share = np.abs(scaled).max(1), (target - self._low) / span, np.diag(unit / span)
        low, high = self._low / span, self._high / span
        rows = [
            (
                np.pad(scaled / size[:, None], ((0, 0), (0, 2 * count))),
                (self.lower - start) / size,
                (self.upper - start) / size,
            ),
            (np.hstack([share, eye, none]), position, math.inf),
            (np.hstack([share, -eye, none]), -math.inf, position),
            # A factor whose switch is off is 0.
            (np.hstack([share, none, -np.diag(low)]), -low, math.inf),
            (np.hstack([share, none, -np.diag(high)]), -math.inf, -low),
            *((np.pad(1.0 * group, (2 * count, 0))[None], 0, most) for group, most in self.groups),
        ]
        counted = np.any([np.zeros(count), *(group for group, _ in self.groups)], 0)
        found = milp(
            np.repeat([0.0, 1.0, 0.0], count),
            constraints=[LinearConstraint(*row) for row in rows if len(row[0])],
            integrality=np.concatenate([self._stepped, np.zeros(count), counted]),
            bounds=Bounds(
                np.concatenate([np.zeros(2 * count), ~counted]),
                np.concatenate([width / unit + 1e-9, np.full(count, math.inf), np.ones(count)]),
            ),
            options={"node_limit": 10_000, "mip_rel_gap": 0.05},
        )
        if found.x is None:
            return None
        values = self._low + unit * found.x[:count]
        for k in np.flatnonzero(self._stepped):
            values[k] = self.factors[k]._rounded(values[k])
        on = found.x[2 * count :] > 0.5
        values = self._projected(np.where(on, values, 0.0)[None], on & ~self._stepped)
        return values[0] if self.holds(values)[0] else None
