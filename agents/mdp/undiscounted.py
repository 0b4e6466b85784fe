"""Discount 1: stochastic shortest paths (Bertsekas and Tsitsiklis, 1991). A proper policy is one whose episodes end.

Unlike there, an episode also counts as over once it can stay for ever among actions whose reward is zero.
"""

from typing import Any

import numpy as np

from dubio.agents.mdp import bellman, reachability
from dubio.agents.mdp.evaluation import EPSILON, max_residual, solve_exactly
from dubio.agents.mdp.solution import ErrorBounds, Solution
from dubio.core.errors import InputError, listing
from dubio.core.progress import progress
from dubio.models import MDP
from dubio.models.mdp.table import Table

_ADVICE = "use a discount below 1, mark states as terminal, or plan for a finite horizon with backward_induction"
_WIDEST_MARGIN = 10_000  # times the rounding in an evaluation


def _can_terminate(matrix: Any) -> np.ndarray:
    return matrix.sum(axis=1) < reachability.CERTAIN


def _improper_states(matrix: Any, ends: np.ndarray) -> np.ndarray:
    """The states from which a chain never reaches one of those that can end."""
    chain = Table.of(matrix, np.zeros((len(ends), 1)))
    _, depths = reachability.backward_bfs(chain, np.flatnonzero(ends), together=True)
    return np.flatnonzero(depths < 0)


def absorbing_chain(matrix: Any, rewards: np.ndarray) -> Any:
    """A policy's chain, made to end wherever all its further rewards are zero. An improper policy is an error."""
    zero_reward = reachability.zero_reward_actions(Table.of(matrix, rewards[:, None]))
    matrix = matrix.multiply(~zero_reward).tocsr()
    matrix.eliminate_zeros()
    if len(improper := _improper_states(matrix, _can_terminate(matrix))):
        raise InputError(
            f"at discount 1 this policy has no value: from state {listing(improper.tolist())} its episodes never end "
            f"and its rewards go on; {_ADVICE}"
        )
    return matrix


def max_expected_steps(matrix: Any) -> float:
    """The largest mean number of steps, which is how many times a residual can be collected."""
    steps = solve_exactly(matrix, np.ones(matrix.shape[0]), 1.0)
    if not 0.5 < steps.min() <= steps.max() < 1e13:
        raise InputError(f"at discount 1 the episodes are too long for their values to be computed; {_ADVICE}")
    return float(steps.max())


def _with_stop_action(table: Table, zero_reward: np.ndarray) -> Table:
    """With one more action, which ends the episode, wherever all further rewards could be zero."""
    states, actions = table.rewards.shape
    indptr = np.insert(table.indptr, np.arange(1, states + 1) * actions, table.indptr[actions::actions])
    return table._replace(indptr=indptr, rewards=np.column_stack([table.rewards, np.where(zero_reward, 0, -np.inf)]))


def _proper_policy(table: Table, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A proper policy, and the states in the order of their distance from termination."""
    matrix, shape = table.matrix(), table.rewards.shape
    order, depths = reachability.backward_bfs(table, np.flatnonzero(ends.any(1)), together=True)
    if len(order) < len(depths):
        raise InputError(
            f"at discount 1 episodes must be able to end, but from state {listing(np.flatnonzero(depths < 0).tolist())}"
            f" no policy ends them or stops their rewards; {_ADVICE}"
        )
    rows = table.rows()
    nearer = (depths[table.targets] < depths[rows // shape[1]]) & (table.probs > 0)
    advancing = ends | (np.bincount(rows[nearer], minlength=table.rewards.size) > 0).reshape(shape)
    distances = np.where(advancing & np.isfinite(table.rewards), (matrix @ (depths + 1.0)).reshape(shape), np.inf)
    distances[ends[:, -1], -1] = -1
    return distances.argmin(1), order


def _initial_policy(table: Table, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `_proper_policy`, but it heads for a true ending where it can, unless that takes too long to evaluate.

    From a policy that stops at once, values spread by only a step in each round, and the states near that front gain
    by steering away from it. On a large grid, such choices add up to episodes that almost never end.
    """
    if ends[:, -1].any():
        true_ends = ends.copy()
        true_ends[:, -1] &= reachability.backward_bfs(table, np.flatnonzero(ends[:, :-1].any(1)), together=True)[1] < 0
        policy, order = _proper_policy(table, true_ends)
        steps = solve_exactly(table.matrix()[np.arange(len(ends)) * ends.shape[1] + policy], np.ones(len(ends)), 1.0)
        if 0.5 < steps.min() <= steps.max() < 1e6:
            return policy, order
    return _proper_policy(table, ends)


def solve(mdp: MDP, bounds: ErrorBounds, sweeps_between: int) -> Solution:
    """Policy iteration among the proper policies, with Gauss-Seidel sweeps between its evaluations.

    Values only rise, and an action is only replaced by a strictly better one. So a policy that becomes improper has
    found a cycle of positive reward, unless rounding broke a tie. So the change is first undone a few times, each with
    a wider margin for "better". A cycle with no positive reward can only come of rounding, and is always undone.
    """
    zero_reward = reachability.zero_reward_actions(mdp._table)
    table = _with_stop_action(mdp._table, zero_reward.sum(1) > 0)
    ends = _can_terminate(table.matrix()).reshape(mdp.states, -1) & np.isfinite(table.rewards)
    policy, order = _initial_policy(table, ends)
    table, ranks = reachability.reordered(table, order, 1.0)
    policy, whole, first_rows = policy[order], table.matrix(), np.arange(mdp.states) * (mdp.actions + 1)
    values, backed_up, rounds = np.zeros(mdp.states), np.empty(mdp.states), 0
    last_proper, margin = policy.copy(), 8.0
    with progress("solving", None, "round") as bar:
        while True:
            matrix, rewards = whole[first_rows + policy], table.rewards.ravel()[first_rows + policy]
            if len(improper := _improper_states(matrix, ends[order, policy])):
                if margin > _WIDEST_MARGIN and rewards[improper].max() > 0:
                    states = listing(np.sort(order[improper]).tolist())
                    raise InputError(
                        f"at discount 1 the values are unbounded: from state {states} "
                        f"a policy can collect rewards for ever, and its episodes never end; {_ADVICE}"
                    )
                policy[improper], margin = last_proper[improper], 8 * margin
                continue
            last_proper[:] = policy
            values, rounds = solve_exactly(matrix, rewards, 1.0, values), rounds + 1
            if not np.isfinite(values).all():
                max_expected_steps(matrix)
            noise = max_residual(matrix, rewards, 1.0, values) + 4 * EPSILON * abs(values).max()
            low, high, changed = bellman.backup(table, 1.0, values, backed_up, policy, margin * noise)
            if not changed:
                break
            for sweep in range(sweeps_between):
                if not bellman.gauss_seidel(table, values, policy, margin * noise, sweep % 4 == 2)[1]:
                    break
            bar.update()
    bound = (max(high, -low) + 2 * noise) * max_expected_steps(matrix)
    policy = np.where(policy[ranks] == mdp.actions, zero_reward.argmax(1), policy[ranks])
    return bounds.solution(values[ranks], policy, bound, rounds)
