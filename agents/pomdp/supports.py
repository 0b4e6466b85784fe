"""Supports: sets of states outside which the beliefs after some step are zero.

Where a part of the state can be seen, as a robot's own place often can, beliefs and vectors then need only a few
entries, and a backup only the vectors of a few supports. This is the gain of mixed observability (Ong et al., 2010),
but found from the tables, with no factored model.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from dubio.agents.pomdp.bounds import AlphaVector, LowerBound, UpperBound
from dubio.core.errors import InputError
from dubio.models import POMDP

_FEW_STATES = 128  # up to which one support is quicker
_MAX_EXTRA = 256  # supports besides those of the observations
MAX_BRANCHING = 50_000_000  # numbers in the successors of one belief


class Branches(NamedTuple):
    """The K pairs of an action and an observation that lead from one support into `target`, in the order of actions."""

    target: "Support"
    actions: np.ndarray  # [K]
    arrivals: np.ndarray  # [K, W']: for each of the target's states, a row of the source's `transitions`
    likelihoods: np.ndarray  # [K, W']


class Support:
    def __init__(self, states: np.ndarray, index: "SupportIndex") -> None:
        self.states, self._index = states, index
        self.visited: dict[bytes, Any] = {}

    @cached_property
    def lower(self) -> LowerBound:
        return LowerBound(self.states, self._index.blind, self._index.timed_out)

    @cached_property
    def upper(self) -> UpperBound:
        return UpperBound(self._index.informed[:, self.states])

    @cached_property
    def rewards(self) -> np.ndarray:
        """`[A, W]`."""
        return self._index.pomdp._rewards[self.states].T.copy()

    @cached_property
    def _reachable(self) -> list[tuple[np.ndarray, Any]]:
        """For each action, the next states that can be reached, and their probabilities `[reached, W]`."""
        tables = [forward[:, self.states] for forward, _ in self._index.pomdp._by_action]
        return [(reached := np.flatnonzero(np.diff(table.indptr)), table[reached]) for table in tables]

    @cached_property
    def transitions(self) -> Any:
        """`[M, W]`: the probabilities of all pairs of an action and a next state."""
        from scipy.sparse import vstack

        return _dense_if_small(vstack([table for _, table in self._reachable]))

    @cached_property
    def by_action(self) -> list[tuple[slice, Any]]:
        """Each action's rows of `transitions`, and those rows transposed."""
        parts = starmap(slice, pairwise(np.cumsum([0, *(len(reached) for reached, _ in self._reachable)]).tolist()))
        return [(part, _dense_if_small(table.T)) for part, (_, table) in zip(parts, self._reachable, strict=True)]

    @cached_property
    def branches(self) -> list[Branches]:
        found, numbers = defaultdict(list), 0
        for action, ((reached, _), (part, _)) in enumerate(zip(self._reachable, self.by_action, strict=True)):
            table = self._index.pomdp._by_action[action][1][:, reached].sorted_indices()
            for observation in np.flatnonzero(np.diff(table.indptr)).tolist():
                if self._index.timed_out():
                    raise TimeoutError
                entries = slice(*table.indptr[observation : observation + 2])
                possible = reached[table.indices[entries]]
                target = self._index.support_after(possible, action, observation)
                if (numbers := numbers + len(target.states)) > MAX_BRANCHING:
                    raise InputError(f"one belief's successors hold more than the limit of {MAX_BRANCHING:,} numbers")
                arrivals, likelihoods = np.zeros(len(target.states), np.intp), np.zeros(len(target.states))
                at = target.states.searchsorted(possible)
                arrivals[at], likelihoods[at] = part.start + table.indices[entries], table.data[entries]
                found[target].append((action, arrivals, likelihoods))
        return [Branches(target, *map(np.array, zip(*rows, strict=True))) for target, rows in found.items()]


def _dense_if_small(matrix: Any) -> Any:
    return matrix.toarray() if matrix.shape[0] * matrix.shape[1] < 20_000 + 4 * matrix.nnz else matrix.tocsr()


class SupportIndex:
    """Makes supports as they are needed. `blind` and `informed` are the initial bounds, over all states."""

    def __init__(self, pomdp: POMDP, blind: np.ndarray, informed: np.ndarray, timed_out: Callable[[], bool]) -> None:
        self.pomdp, self.informed, self.timed_out = pomdp, informed, timed_out
        self.floor = float(pomdp._rewards.min() / (1 - pomdp.discount))  # no policy earns less from any state
        self.whole = Support(np.arange(len(pomdp.states)), self)
        self.blind = [AlphaVector(self.whole.states, vector, action, [], None) for action, vector in enumerate(blind)]
        self.supports, self._extra = [self.whole], 0
        self._containing: dict[int, list[Support]] = defaultdict(list)
        self.first = self._find_or_add(np.flatnonzero(pomdp._start), True) or self.whole

    def support_after(self, possible: np.ndarray, action: int, observation: int) -> Support:
        """A support for the states that are possible after this pair. Few and large supports share the most vectors."""
        table = self.pomdp._by_action[action][1]
        emitting = np.sort(table.indices[slice(*table.indptr[observation : observation + 2])])
        if len(emitting) > max(8 * len(possible), _FEW_STATES) and (
            support := self._find_or_add(possible, self._extra < _MAX_EXTRA, extra=True)
        ):
            return support
        return self._find_or_add(emitting, True) or self.whole

    def _find_or_add(self, states: np.ndarray, may_add: bool, extra: bool = False) -> Support | None:
        if len(self.whole.states) <= max(_FEW_STATES, 2 * len(states)):
            return self.whole
        for support in self._containing[states[0]]:
            if len(support.states) <= 4 * len(states) and np.isin(states, support.states).all():
                return support
        if not may_add:
            return None
        self.supports.append(support := Support(states, self))
        self._extra += extra
        for state in states.tolist():
            self._containing[state].append(support)
        return support
