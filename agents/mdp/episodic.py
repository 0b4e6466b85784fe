"""Discount 1, where a value is a plain sum of rewards and exists only if that sum stops growing.

An episode counts as over when it ends, or when it comes to rest where nothing more is paid.
"""

from typing import Any

import numpy as np

from dubio.agents.mdp import graphs, sweeps
from dubio.agents.mdp.chains import EPSILON, solve_exactly
from dubio.agents.mdp.solution import Accuracy, Solution
from dubio.core.errors import InputError, listing
from dubio.core.progress import progress
from dubio.models import MDP
from dubio.models.mdp.table import Table

_ADVICE = "use a discount below 1, mark states as terminal, or plan for a finite horizon with backward_induction"
_WIDEST_MARGIN = 10_000  # times the rounding in an evaluation


def _ending(matrix: Any) -> np.ndarray:
    return matrix.sum(axis=1) < graphs.CERTAIN


def _endless(matrix: Any, ends: np.ndarray) -> np.ndarray:
    """The states from which a chain never reaches one of those that can end."""
    _, depths = graphs.search_back(Table.of(matrix, np.zeros((len(ends), 1))), np.flatnonzero(ends), together=True)
    return np.flatnonzero(depths < 0)


def ending_chain(matrix: Any, rewards: np.ndarray) -> Any:
    """A policy's chain, made to end wherever it would rest. It is an error if it goes on being paid."""
    resting = graphs.resting_actions(Table.of(matrix, rewards[:, None]))
    matrix = matrix.multiply(~resting).tocsr()
    matrix.eliminate_zeros()
    if len(endless := _endless(matrix, _ending(matrix))):
        raise InputError(
            f"at discount 1 this policy has no value: from state {listing(endless.tolist())} its episodes never end "
            f"and its rewards go on; {_ADVICE}"
        )
    return matrix


def longest_episode(matrix: Any) -> float:
    """The largest mean number of steps, which is how many times a residual can be collected."""
    steps = solve_exactly(matrix, np.ones(matrix.shape[0]), 1.0)
    if not 0.5 < steps.min() <= steps.max() < 1e13:
        raise InputError(f"at discount 1 the episodes are too long for their values to be computed; {_ADVICE}")
    return float(steps.max())


def _with_stopping(table: Table, resting: np.ndarray) -> Table:
    """With one more action, which ends the episode, wherever it could rest."""
    states, actions = table.rewards.shape
    starts = np.insert(table.starts, np.arange(1, states + 1) * actions, table.starts[actions::actions])
    return table._replace(starts=starts, rewards=np.column_stack([table.rewards, np.where(resting, 0, -np.inf)]))


def _first_policy(table: Table, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A policy whose episodes end, and the states in the order of their distance from an ending."""
    matrix, shape = table.matrix(), table.rewards.shape
    order, depths = graphs.search_back(table, np.flatnonzero(ends.any(1)), together=True)
    if len(order) < len(depths):
        raise InputError(
            f"at discount 1 episodes must be able to end, but from state {listing(np.flatnonzero(depths < 0).tolist())}"
            f" no policy ends them or stops their rewards; {_ADVICE}"
        )
    rows = np.repeat(np.arange(table.rewards.size), np.diff(table.starts))
    nearer = (depths[table.targets] < depths[rows // shape[1]]) & (table.chances > 0)
    advancing = ends | (np.bincount(rows[nearer], minlength=table.rewards.size) > 0).reshape(shape)
    distances = np.where(advancing & np.isfinite(table.rewards), (matrix @ (depths + 1.0)).reshape(shape), np.inf)
    distances[np.isfinite(table.rewards[:, -1]), -1] = -1
    return distances.argmin(1), order


def solve(mdp: MDP, accuracy: Accuracy, sweeps_between: int) -> Solution:
    """Policy iteration among the policies that end, with sweeps of value iteration between its evaluations.

    Values only rise, and an action is only replaced by a strictly better one. So a policy that stops ending has found
    a cycle that pays more than it costs, unless rounding broke a tie. So it is first taken back a few times, each with
    a wider margin for "better".
    """
    resting = graphs.resting_actions(mdp._table)
    table = _with_stopping(mdp._table, resting.sum(1) > 0)
    ends = _ending(table.matrix()).reshape(mdp.states, -1) & np.isfinite(table.rewards)
    policy, order = _first_policy(table, ends)
    table, ranks = graphs.for_sweeping(table, order, 1.0)
    policy, whole, firsts = policy[order], table.matrix(), np.arange(mdp.states) * (mdp.actions + 1)
    values, backed_up, rounds = np.zeros(mdp.states), np.empty(mdp.states), 0
    ending, margin = policy.copy(), 8.0
    with progress("solving", None, "round") as bar:
        while True:
            matrix, rewards = whole[firsts + policy], table.rewards.ravel()[firsts + policy]
            if len(endless := _endless(matrix, ends[order, policy])):
                if margin > _WIDEST_MARGIN:
                    states = listing(np.sort(order[endless]).tolist())
                    raise InputError(
                        f"at discount 1 the values are unbounded: from state {states} "
                        f"a policy can collect rewards for ever, and its episodes never end; {_ADVICE}"
                    )
                policy[endless], margin = ending[endless], 8 * margin
                continue
            ending[:] = policy
            values, rounds = solve_exactly(matrix, rewards, 1.0, values), rounds + 1
            if not np.isfinite(values).all():
                longest_episode(matrix)
            noise = abs(rewards + matrix @ values - values).max() + 4 * EPSILON * abs(values).max()
            low, high, changed = sweeps.bellman(table, 1.0, values, backed_up, policy, margin * noise)
            if not changed:
                break
            for sweep in range(sweeps_between):
                if not sweeps.gauss_seidel(table, values, policy, margin * noise, sweep % 4 == 2)[1]:
                    break
            bar.update()
    bound = (max(high, -low) + 2 * noise) * longest_episode(matrix)
    policy = np.where(policy[ranks] == mdp.actions, resting.argmax(1), policy[ranks])
    return accuracy.solution(values[ranks], policy, bound, rounds)
