"""Which states lead to which: the order for Gauss-Seidel sweeps, and where episodes can end."""

from typing import Any

import numpy as np

from dubio.agents.mdp.sweeps import loop
from dubio.models.mdp.table import Table

CERTAIN = 1 - 1e-13  # a probability that differs from 1 only by rounding
_ONE = np.uint64(1)


@loop
def _transpose(table: Any, edges: Any, rows: Any) -> None:
    starts, targets, chances, _ = table
    for entry in range(len(targets)):
        edges[targets[entry] + _ONE + _ONE] += chances[entry] > 0
    for state in range(2, len(edges)):
        edges[state] += edges[state - 1]
    for row in range(len(starts) - 1):
        for entry in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            if chances[entry] > 0:
                rows[edges[targets[entry] + _ONE]] = row
                edges[targets[entry] + _ONE] += 1


def arrivals(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows that can lead to state s are `rows[edges[s]:edges[s + 1]]`."""
    edges, rows = np.zeros(len(table.rewards) + 2, np.uint32), np.empty_like(table.targets)
    _transpose(table, edges, rows)
    return edges, rows


@loop
def _search(edges: Any, rows: Any, actions: int, roots: Any, together: bool, order: Any, depths: Any) -> int:
    head = tail = 0
    for position in range(len(roots)):
        if depths[roots[position]] < 0:
            order[tail], depths[roots[position]] = roots[position], 0
            tail += 1
        while head < tail and (not together or position == len(roots) - 1):
            state, head = order[head], head + 1
            for entry in range(np.uint64(edges[state]), np.uint64(edges[state + 1])):
                source = rows[entry] // np.uint32(actions)
                if depths[source] < 0:
                    order[tail], depths[source] = source, depths[state] + 1
                    tail += 1
    return tail


def search_back(table: Table, roots: np.ndarray, *, together: bool) -> tuple[np.ndarray, np.ndarray]:
    """The states that can reach `roots`, nearest first, and each state's least number of steps, or -1.

    Unless they go `together`, each root is searched from in turn.
    """
    order, depths = np.empty(len(table.rewards), np.int64), np.full(len(table.rewards), -1)
    count = _search(*arrivals(table), table.rewards.shape[1], roots, together, order, depths)
    return order[:count], depths


@loop
def _renumber(table: Any, order: Any, ranks: Any, discount: float, result: Any) -> None:
    starts, targets, chances, rewards = table
    new_starts, new_targets, new_chances, new_rewards = result
    size, actions = np.uint64(0), rewards.shape[1]
    for state in range(len(order)):
        for action in range(actions):
            row, begin, stay = np.uint64(order[state] * actions + action), size, 0.0
            for entry in range(np.uint64(starts[row]), np.uint64(starts[row + _ONE])):
                if ranks[targets[entry]] == state:
                    stay += discount * chances[entry]
                elif chances[entry] > 0:
                    new_targets[size], new_chances[size] = ranks[targets[entry]], discount * chances[entry]
                    size += _ONE
            if stay >= CERTAIN:
                new_targets[begin], new_chances[begin], size = state, stay, begin + _ONE
            elif stay > 0:
                for entry in range(begin, size):
                    new_chances[entry] /= 1 - stay
                new_rewards[state, action] /= 1 - stay
            new_starts[state * actions + action + 1] = size


def for_sweeping(table: Table, order: np.ndarray, discount: float) -> tuple[Table, np.ndarray]:
    """An undiscounted table with the same values, whose state i is the old state `order[i]`; and the inverse order.

    Each action is repeated until it leaves its state, so one backup does the work of all those repeats.
    """
    ranks = np.empty(len(order), np.uint32)
    ranks[order] = np.arange(len(order))
    arrays = np.zeros_like(table.starts), np.empty_like(table.targets), np.empty_like(table.chances)
    result = Table(*arrays, table.rewards.take(order, 0))
    _renumber(table, order, ranks, discount, result)
    size = result.starts[-1]
    return result._replace(targets=result.targets[:size], chances=result.chances[:size]), ranks


@loop
def _strike_out(edges: Any, rows: Any, free: Any, counts: Any, pending: Any) -> None:
    tail = 0
    for state in range(len(counts)):
        if counts[state] == 0:
            pending[tail], tail = state, tail + 1
    while tail:
        state, tail = pending[tail - 1], tail - 1
        for entry in range(np.uint64(edges[state]), np.uint64(edges[state + 1])):
            source, action = divmod(np.int64(rows[entry]), free.shape[1])
            if free[source, action]:
                free[source, action] = False
                counts[source] -= 1
                if counts[source] == 0:
                    pending[tail], tail = source, tail + 1


def resting_actions(table: Table) -> np.ndarray:
    """`[S, A]`: the actions that pay nothing, and after which it is possible to be paid nothing for ever."""
    free = table.rewards == 0
    _strike_out(*arrivals(table), free, free.sum(1), np.empty(len(free), np.int64))
    return free
