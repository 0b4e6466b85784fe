"""Policy evaluation, value iteration, policy iteration and backward induction, as in Puterman (1994)."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dubio.agents.mdp import bellman, undiscounted
from dubio.agents.mdp.evaluation import EPSILON, max_residual, solve_directly, solve_exactly
from dubio.agents.mdp.solution import ErrorBounds, Solution, require_mdp
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.settings import Count, checked
from dubio.models import MDP
from dubio.models.mdp.policies import action_probs
from dubio.models.mdp.table import Table

MAX_PLAN_ENTRIES = 250_000_000


def policy_evaluation(
    mdp: MDP, policy: Any, method: Literal["auto", "direct", "iterative"] = "auto", tolerance: float | None = None
) -> Tensor:
    """`[S]`: the value of each state under `policy`, which solves `V = r + discount P V`.

    Args:
        mdp: The `models.MDP`.
        policy: A solution, actions `[S]`, probabilities `[S, A]`, or a fixed function from state to action.
        method: "direct" factorises the system, and "iterative" repeats the Bellman backup. "auto" is exact to
            rounding as "direct" is, but tries BiCGSTAB first on a large MDP.
        tolerance: The error at which "iterative" stops, in the units of the rewards. None is as in `solve`.
    """
    from scipy.sparse import csr_array

    bounds = ErrorBounds(mdp, tolerance)
    method = checked(method, Literal["auto", "direct", "iterative"], "method")
    probs = action_probs(policy, mdp._table.rewards, mdp._numbering)
    rows = np.flatnonzero(probs)
    mixing = csr_array((probs.ravel()[rows], (rows // mdp.actions, rows)), shape=(mdp.states, probs.size))
    matrix, rewards = mixing @ mdp._table.matrix(), mixing @ mdp._table.rewards.ravel()
    matrix.sort_indices()
    if mdp.discount == 1:
        matrix = undiscounted.absorbing_chain(matrix, rewards)
        bounds.scale, bounds.can_end = undiscounted.max_expected_steps(matrix), True
    if method == "iterative":
        values, _, bound, _ = _value_iteration(Table.of(matrix, rewards[:, None]), mdp.discount, bounds)
        bounds.check(values, bound)
    else:
        values = (solve_directly if method == "direct" else solve_exactly)(matrix, rewards, mdp.discount)
    return torch.from_numpy(values)


def value_iteration(mdp: MDP, tolerance: float | None = None) -> Solution:
    """Repeats `V = max_a (r + discount P V)` (Bellman, 1957), from the best immediate rewards.

    It stops by MacQueen's (1966) bounds, when the values and their greedy policy are both within `tolerance`. At
    discount 1 small changes prove nothing, so exact evaluations come between sweeps.

    Args:
        mdp: The `models.MDP`.
        tolerance: The error allowed in any state's value, in the units of the rewards. None is as in `solve`.
    """
    bounds = ErrorBounds(mdp, tolerance)
    if mdp.discount == 1:
        return undiscounted.solve(mdp, bounds, sweeps_between=100)
    return bounds.solution(*_value_iteration(mdp._table, mdp.discount, bounds))


def _value_iteration(table: Table, discount: float, bounds: ErrorBounds) -> tuple[np.ndarray, np.ndarray, float, int]:
    values, policy, count = table.rewards.max(1), table.rewards.argmax(1), 0
    following, least, stalled = np.empty_like(values), np.inf, 0
    with progress("value iteration", None, "sweep") as bar:
        while True:
            low, high, _ = bellman.backup(table, discount, values, following, policy, 0.0)
            span, goal, bound, shift = bounds.assess(low, high, bellman.max_increase(values, following)[1])
            # In exact arithmetic the span keeps falling, so a long pause is rounding.
            count, stalled, least = count + 1, 0 if span < least else stalled + 1, min(least, span)
            if span <= goal or stalled > 100 + 3 * bounds.scale:
                return values + shift, policy, bound, count
            if count % 16 == 0:
                bar.set_postfix_str(f"error below {bound:.2g}", refresh=False)
                bar.update(16)


def policy_iteration(mdp: MDP, tolerance: float | None = None) -> Solution:
    """Evaluates a policy exactly and acts greedily on its values until no action changes (Howard, 1960).

    An action is replaced only by one that is better by more than the evaluation's rounding, so ties cannot cycle.

    Args:
        mdp: The `models.MDP`.
        tolerance: It warns if rounding leaves more error than this. None is as in `solve`.
    """
    bounds = ErrorBounds(mdp, tolerance)
    if mdp.discount == 1:
        return undiscounted.solve(mdp, bounds, sweeps_between=0)
    table, whole, first_rows = mdp._table, mdp._table.matrix(), np.arange(mdp.states) * mdp.actions
    (values, backed_up), policy, rounds, changed = np.zeros((2, mdp.states)), table.rewards.argmax(1), 0, 1
    with progress("policy iteration", None, "round") as bar:
        while changed:
            matrix, rewards = whole[first_rows + policy], table.rewards.ravel()[first_rows + policy]
            values, rounds = solve_exactly(matrix, rewards, mdp.discount, values), rounds + 1
            noise = max_residual(matrix, rewards, mdp.discount, values) + 2 * EPSILON * abs(values).max()
            low, high, changed = bellman.backup(table, mdp.discount, values, backed_up, policy, 4 * noise)
            bar.update()
    return bounds.solution(values, policy, (max(high, -low) + 2 * noise) / (1 - mdp.discount), rounds)


def backward_induction(mdp: MDP, horizon: int, *, final_values: Any = None) -> Solution:
    """The best policy for a finite horizon, at any discount (Bellman, 1957).

    `policy[t]` and `values[t]` are for step t, counted from 0. `values` has one more row, `final_values`.

    Args:
        mdp: The `models.MDP`.
        horizon: The number of steps.
        final_values: `[S]`, the value of being in each state when the steps have run out. None is zero.
    """
    require_mdp(mdp)
    horizon = checked(horizon, Count, "horizon")
    if horizon * mdp.states > MAX_PLAN_ENTRIES:
        raise InputError(f"a plan for {horizon:,} steps has more than the limit of {MAX_PLAN_ENTRIES:,} entries")
    values, policy = np.zeros((horizon + 1, mdp.states)), np.zeros((horizon, mdp.states), np.int64)
    if final_values is not None:
        values[-1] = mdp._values(final_values, "final_values")
        if len(over := np.flatnonzero(mdp._outcomes.terminal & (values[-1] != 0))):
            raise InputError(f"final_values must be 0 in the terminal state {over[0]}; reward the move into it instead")
    with progress("backward induction", horizon) as bar:
        for step in reversed(range(horizon)):
            bellman.backup(mdp._table, mdp.discount, values[step + 1], values[step], policy[step], 0.0)
            bar.update()
    rounding = 2 * EPSILON * horizon * max(values.max(), -values.min())
    return Solution(torch.from_numpy(values), torch.from_numpy(policy), float(rounding), horizon)
