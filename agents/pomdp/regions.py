"""Regions: sets of states outside which the beliefs after some step are zero.

Where a part of the state can be seen, as a robot's own place often can, beliefs and vectors then need only a few
entries, and a backup only the vectors of a few regions.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dubio.agents.pomdp.bounds import Alpha, LowerBound, UpperBound
from dubio.core.errors import InputError
from dubio.models import POMDP

_FEW_STATES = 128  # up to which one region is quicker
_MAX_EXTRA = 256  # regions besides those of the observations
MAX_BRANCHING = 50_000_000  # numbers in the successors of one belief


class Branches(NamedTuple):
    """The K pairs of an action and an observation that lead from one region into `target`, in the order of actions."""

    target: "Region"
    actions: np.ndarray  # [K]
    arrivals: np.ndarray  # [K, W']: for each of the target's states, a column of the region's `moves`
    likelihoods: np.ndarray  # [K, W']


class Region:
    def __init__(self, states: np.ndarray, atlas: "Atlas") -> None:
        self.states, self._atlas = states, atlas
        self.visited: dict[bytes, Any] = {}

    @cached_property
    def lower(self) -> LowerBound:
        return LowerBound(self.states, self._atlas.blind, self._atlas.late)

    @cached_property
    def upper(self) -> UpperBound:
        return UpperBound(self._atlas.informed[:, self.states])

    @cached_property
    def rewards(self) -> np.ndarray:
        """`[A, W]`."""
        return self._atlas.pomdp._rewards[self.states].T.copy()

    @cached_property
    def _reach(self) -> list[tuple[np.ndarray, Any]]:
        """For each action, the next states that can be reached, and their probabilities `[reached, W]`."""
        tables = [forward[:, self.states] for forward, _ in self._atlas.pomdp._by_action]
        return [(reached := np.flatnonzero(np.diff(table.indptr)), table[reached]) for table in tables]

    @cached_property
    def moves(self) -> tuple[Any, list[tuple[slice, Any]]]:
        """The probabilities `[M, W]` of all pairs of an action and a next state, and each action's part transposed."""
        from scipy.sparse import vstack

        ends = np.cumsum([len(reached) for reached, _ in self._reach]).tolist()
        parts = [
            (slice(end - len(reached), end), _quickest(table.T))
            for end, (reached, table) in zip(ends, self._reach, strict=True)
        ]
        return _quickest(vstack([table for _, table in self._reach])), parts

    @cached_property
    def branches(self) -> list[Branches]:
        found, numbers = defaultdict(list), 0
        for action, ((reached, _), (part, _)) in enumerate(zip(self._reach, self.moves[1], strict=True)):
            table = self._atlas.pomdp._by_action[action][1][:, reached].sorted_indices()
            for observation in np.flatnonzero(np.diff(table.indptr)).tolist():
                if self._atlas.late():
                    raise TimeoutError
                entries = slice(*table.indptr[observation : observation + 2])
                possible = reached[table.indices[entries]]
                target = self._atlas.holding(possible, action, observation)
                if (numbers := numbers + len(target.states)) > MAX_BRANCHING:
                    raise InputError(f"one belief's successors hold more than the limit of {MAX_BRANCHING:,} numbers")
                arrivals, likelihoods = np.zeros(len(target.states), np.intp), np.zeros(len(target.states))
                at = target.states.searchsorted(possible)
                arrivals[at], likelihoods[at] = part.start + table.indices[entries], table.data[entries]
                found[target].append((action, arrivals, likelihoods))
        return [Branches(target, *map(np.array, zip(*rows, strict=True))) for target, rows in found.items()]


def _quickest(matrix: Any) -> Any:
    return matrix.toarray() if matrix.shape[0] * matrix.shape[1] < 20_000 + 4 * matrix.nnz else matrix.tocsr()


class Atlas:
    """Makes regions as they are needed. `blind` and `informed` are the first bounds, over all states."""

    def __init__(self, pomdp: POMDP, blind: np.ndarray, informed: np.ndarray, late: Callable[[], bool]) -> None:
        self.pomdp, self.informed, self.late = pomdp, informed, late
        self.floor = float(pomdp._rewards.min() / (1 - pomdp.discount))  # no policy earns less from any state
        self.whole = Region(np.arange(len(pomdp.states)), self)
        self.blind = [Alpha(self.whole.states, vector, action, [], None) for action, vector in enumerate(blind)]
        self.regions, self._extra = [self.whole], 0
        self._containing: dict[int, list[Region]] = defaultdict(list)
        self.first = self._around(np.flatnonzero(pomdp._start), True) or self.whole

    def holding(self, possible: np.ndarray, action: int, observation: int) -> Region:
        """A region for the states that are possible after this pair. Few and large regions share the most vectors."""
        table = self.pomdp._by_action[action][1]
        emitting = np.sort(table.indices[slice(*table.indptr[observation : observation + 2])])
        if len(emitting) > max(8 * len(possible), _FEW_STATES) and (
            region := self._around(possible, self._extra < _MAX_EXTRA, extra=True)
        ):
            return region
        return self._around(emitting, True) or self.whole

    def _around(self, states: np.ndarray, may_add: bool, extra: bool = False) -> Region | None:
        if len(self.whole.states) <= max(_FEW_STATES, 2 * len(states)):
            return self.whole
        for region in self._containing[states[0]]:
            if len(region.states) <= 4 * len(states) and np.isin(states, region.states).all():
                return region
        if not may_add:
            return None
        self.regions.append(region := Region(states, self))
        self._extra += extra
        for state in states.tolist():
            self._containing[state].append(region)
        return region
