"""Dynamic programming as the textbooks have it."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dubio.agents.mdp import episodic, sweeps
from dubio.agents.mdp.chains import EPSILON, Chain, solve_directly, solve_exactly
from dubio.agents.mdp.solution import Accuracy, Solution, require_mdp
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.settings import Count, checked
from dubio.models import MDP
from dubio.models.mdp.policies import chances_of
from dubio.models.mdp.table import Table

MAX_PLAN_ENTRIES = 250_000_000


def policy_evaluation(
    mdp: MDP, policy: Any, method: Literal["auto", "direct", "iterative"] = "auto", tolerance: float | None = None
) -> Tensor:
    """`[S]`: the value of each state under `policy`, which solves `V = r + discount P V`.

    `policy` is a solution, actions `[S]`, probabilities `[S, A]`, or a fixed function from state to action.
    "direct" factorises the system, and "iterative" repeats it until the error is below `tolerance`. "auto" is exact
    to rounding as "direct" is, but tries a Krylov method first on a large MDP.
    """
    from scipy.sparse import csr_array

    accuracy = Accuracy(mdp, tolerance)
    method, chances = checked(method, Literal["auto", "direct", "iterative"], "method"), chances_of(mdp, policy)
    rows = np.flatnonzero(chances)
    mixing = csr_array((chances.ravel()[rows], (rows // mdp.actions, rows)), shape=(mdp.states, chances.size))
    matrix, rewards = mixing @ mdp._table.matrix(), mixing @ mdp._table.rewards.ravel()
    matrix.sort_indices()
    if mdp.discount == 1:
        matrix = episodic.ending_chain(matrix, rewards)
        accuracy.reach, accuracy.can_end = episodic.longest_episode(matrix), True
    if method == "iterative":
        values, _, bound, _ = _iterate(Table.of(matrix, rewards[:, None]), mdp.discount, accuracy)
        accuracy.check(values, bound)
    else:
        values = (solve_directly if method == "direct" else solve_exactly)(matrix, rewards, mdp.discount)
    return torch.from_numpy(values)


def value_iteration(mdp: MDP, tolerance: float | None = None) -> Solution:
    """Repeats `V = max_a (r + discount P V)` until the values and their greedy policy are within `tolerance`.

    The default is that of `solve`. At discount 1 small changes prove nothing, so exact evaluations come between sweeps.
    """
    accuracy = Accuracy(mdp, tolerance)
    if mdp.discount == 1:
        return episodic.solve(mdp, accuracy, sweeps_between=100)
    return accuracy.solution(*_iterate(mdp._table, mdp.discount, accuracy))


def _iterate(table: Table, discount: float, accuracy: Accuracy) -> tuple[np.ndarray, np.ndarray, float, int]:
    values, policy, count = table.rewards.max(1), table.rewards.argmax(1), 0
    following, least, stalled = np.empty_like(values), np.inf, 0
    with progress("value iteration", None, "sweep") as bar:
        while True:
            low, high, _ = sweeps.bellman(table, discount, values, following, policy, 0.0)
            span, goal, bound, shift = accuracy.assess(low, high, sweeps.rise_between(values, following)[1])
            # In exact arithmetic the span keeps falling, so a long pause is rounding.
            count, stalled, least = count + 1, 0 if span < least else stalled + 1, min(least, span)
            if span <= goal or stalled > 100 + 3 * accuracy.reach:
                return values + shift, policy, bound, count
            if count % 16 == 0:
                bar.set_postfix_str(f"error below {bound:.2g}", refresh=False)
                bar.update(16)


def policy_iteration(mdp: MDP, tolerance: float | None = None) -> Solution:
    """Evaluates a policy exactly and acts greedily on its values, keeping its action in a tie, until none changes.

    The result is exact but for rounding. It warns if that leaves more error than `tolerance`.
    """
    accuracy = Accuracy(mdp, tolerance)
    if mdp.discount == 1:
        return episodic.solve(mdp, accuracy, sweeps_between=0)
    table, whole, firsts = mdp._table, mdp._table.matrix(), np.arange(mdp.states) * mdp.actions
    (values, backed_up), policy, rounds, changed = np.zeros((2, mdp.states)), table.rewards.argmax(1), 0, 1
    with progress("policy iteration", None, "round") as bar:
        while changed:
            matrix, rewards = whole[firsts + policy], table.rewards.ravel()[firsts + policy]
            values, rounds = solve_exactly(matrix, rewards, mdp.discount, values), rounds + 1
            residual = sweeps.largest_residual(Chain.of(matrix, rewards), mdp.discount, values)
            noise = residual + 2 * EPSILON * abs(values).max()
            low, high, changed = sweeps.bellman(table, mdp.discount, values, backed_up, policy, 4 * noise)
            bar.update()
    return accuracy.solution(values, policy, (max(high, -low) + 2 * noise) / (1 - mdp.discount), rounds)


def backward_induction(mdp: MDP, horizon: int, *, final_values: Any = None) -> Solution:
    """The best plan for `horizon` steps, at any discount. `policy[t]` and `values[t]` are for step t, counted from 0.

    `values` has one more row, `final_values` `[S]`: what it is worth to be in each state when the steps have run out.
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
            sweeps.bellman(mdp._table, mdp.discount, values[step + 1], values[step], policy[step], 0.0)
            bar.update()
    rounding = 2 * EPSILON * horizon * max(values.max(), -values.min())
    return Solution(torch.from_numpy(values), torch.from_numpy(policy), float(rounding), horizon)
