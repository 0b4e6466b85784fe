"""Which states lead to which: the order for Gauss-Seidel sweeps, and where episodes can end."""

from typing import Any

import numpy as np

from dubio.agents.mdp.bellman import scalar_loop
from dubio.models.mdp.table import Table

CERTAIN = 1 - 1e-13  # a probability that differs from 1 only by rounding
_ONE = np.uint64(1)


@scalar_loop
def _transpose(table: Any, edges: Any, rows: Any) -> None:
    """SciPy's `tocsc` does the same, but its overhead is a third of the time that a small MDP takes to solve."""
    indptr, targets, probs, _ = table
    for entry in range(len(targets)):
        edges[targets[entry] + _ONE + _ONE] += probs[entry] > 0
    for state in range(2, len(edges)):
        edges[state] += edges[state - 1]
    for row in range(len(indptr) - 1):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            if probs[entry] > 0:
                rows[edges[targets[entry] + _ONE]] = row
                edges[targets[entry] + _ONE] += 1


def predecessors(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows that can lead to state s are `rows[edges[s]:edges[s + 1]]`."""
    edges, rows = np.zeros(len(table.rewards) + 2, np.uint32), np.empty_like(table.targets)
    _transpose(table, edges, rows)
    return edges, rows


@scalar_loop
def _bfs(edges: Any, rows: Any, actions: int, roots: Any, together: bool, order: Any, depths: Any) -> int:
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


def backward_bfs(table: Table, roots: np.ndarray, *, together: bool) -> tuple[np.ndarray, np.ndarray]:
    """The states that can reach `roots`, nearest first, and each state's least number of steps, or -1.

    Unless they go `together`, each root is searched from in turn.
    """
    order, depths = np.empty(len(table.rewards), np.int64), np.full(len(table.rewards), -1)
    count = _bfs(*predecessors(table), table.rewards.shape[1], roots, together, order, depths)
    return order[:count], depths


@scalar_loop
def _renumber(table: Any, order: Any, ranks: Any, discount: float, result: Any) -> None:
    indptr, targets, probs, rewards = table
    new_indptr, new_targets, new_probs, new_rewards = result
    size, actions = np.uint64(0), rewards.shape[1]
    for state in range(len(order)):
        for action in range(actions):
            row, begin, stay = np.uint64(order[state] * actions + action), size, 0.0
            for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + _ONE])):
                if ranks[targets[entry]] == state:
                    stay += discount * probs[entry]
                elif probs[entry] > 0:
                    new_targets[size], new_probs[size] = ranks[targets[entry]], discount * probs[entry]
                    size += _ONE
            if stay >= CERTAIN:
                new_targets[begin], new_probs[begin], size = state, stay, begin + _ONE
            elif stay > 0:
                for entry in range(begin, size):
                    new_probs[entry] /= 1 - stay
                new_rewards[state, action] /= 1 - stay
            new_indptr[state * actions + action + 1] = size


def reordered(table: Table, order: np.ndarray, discount: float) -> tuple[Table, np.ndarray]:
    """An undiscounted table with the same values, whose state i is the old state `order[i]`; and the inverse order.

    Each action is repeated until it leaves its state, so one backup does the work of all those repeats.
    """
    ranks = np.empty(len(order), np.uint32)
    ranks[order] = np.arange(len(order))
    arrays = np.zeros_like(table.indptr), np.empty_like(table.targets), np.empty_like(table.probs)
    result = Table(*arrays, table.rewards.take(order, 0))
    _renumber(table, order, ranks, discount, result)
    size = result.indptr[-1]
    return result._replace(targets=result.targets[:size], probs=result.probs[:size]), ranks


@scalar_loop
def _eliminate_actions(edges: Any, rows: Any, free: Any, counts: Any, pending: Any) -> None:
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


def zero_reward_actions(table: Table) -> np.ndarray:
    """`[S, A]`: the actions with reward zero, after which all rewards can be zero for ever."""
    free = table.rewards == 0
    _eliminate_actions(*predecessors(table), free, free.sum(1), np.empty(len(free), np.int64))
    return free
