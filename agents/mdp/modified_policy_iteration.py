"""Modified policy iteration, which takes up costlier ways of evaluating a policy only when cheap ones prove slow."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from dubio.agents.mdp import bellman, reachability, undiscounted
from dubio.agents.mdp.evaluation import EPSILON, BiCGSTAB, PolicyChain, solve_deterministic, solve_exactly
from dubio.agents.mdp.solution import ErrorBounds, Solution
from dubio.core.progress import progress
from dubio.models import MDP
from dubio.models.mdp.table import Table

_WORK_IN_A_CALL = 100_000_000  # entries read before Ctrl-C is heard
_WORK_FOR_A_THREAD = 250_000  # entries
_MAX_EFFORT = 32  # after which policies are evaluated exactly


def solve(mdp: MDP, tolerance: float | None = None) -> Solution:
    """The optimal values and policy, both to within `tolerance`, by dubio's fastest method.

    This is modified policy iteration (Puterman and Shin, 1978), with MacQueen's bounds (1966) and temporary action
    elimination (Hastings, 1976). Evaluation is not a fixed number of sweeps: it moves from relative value sweeps to
    BiCGSTAB, ordered Gauss-Seidel sweeps and exact solves, as each proves slow.

    Args:
        mdp: The `models.MDP`.
        tolerance: The error allowed in any state's value. None is 1e-6, times the rewards' size if that is below 1.
    """
    bounds = ErrorBounds(mdp, tolerance)
    if mdp.discount == 1:
        return undiscounted.solve(mdp, bounds, sweeps_between=12)
    threads = max(1, min(torch.get_num_threads(), len(mdp._table.targets) // _WORK_FOR_A_THREAD))
    with ExitStack() as stack:
        submit = stack.enter_context(ThreadPoolExecutor(threads - 1)).submit if threads > 1 else None
        solver = _ModifiedPolicyIteration(mdp._table, mdp.discount, bounds, threads, submit)
        bar, shown_from = None, time.monotonic() + 0.2  # making a bar takes longer than solving a small MDP
        while not solver.certify():
            solver.advance()
            if bar is None and time.monotonic() > shown_from:
                bar = stack.enter_context(progress("solving", None, "round"))
            if bar is not None:
                bar.set_postfix_str(f"error below {solver.bound:.2g}", refresh=False)
                bar.update()
    return bounds.solution(solver.values + solver.shift, solver.policy, solver.bound, solver.rounds)


class _ModifiedPolicyIteration:
    """Only `certify` decides when to stop, so nothing that `advance` does can make the answer wrong."""

    def __init__(
        self, table: Table, discount: float, bounds: ErrorBounds, threads: int, submit: Callable[..., Any] | None
    ) -> None:
        self._table, self._discount, self._bounds, self._submit = table, discount, bounds, submit
        states, actions = table.rewards.shape
        self.values, self._previous, self._last_backed_up = np.zeros((3, states))
        self.policy, (self._chain, entries, self._longest) = table.rewards.argmax(1), PolicyChain.allocate(table)
        self._q_bounds, self._drift, self._sweep_cost = table.rewards.copy(), 0.0, entries + states
        block = actions * (1 + 1024 // actions)
        edges = [states * part // threads for part in range(threads + 1)]
        self._parts = [(*part, *np.empty((2, block), np.uint32), np.empty(block)) for part in pairwise(edges)]
        self._bicgstab = BiCGSTAB(states, entries)
        self._arrays = tuple(table), tuple(self._chain)  # a native call takes plain tuples more quickly
        # Sweeps in place converge faster, except where one sweep of either kind all but erases an error.
        self._in_place = bounds.can_end or (entries < 12 * states and states > 100)
        # Ordering costs several passes over the table, and after it no action is eliminated.
        self._work, self._patience = 0, min(max(actions, 4), 20) * len(table.targets)
        self._ordered: _OrderedGaussSeidel | None = None
        self._fast_mixing, self._best_span, self._stalled, self._effort, self.rounds = True, np.inf, 0, 1, 0
        self._best_total, self._non_improvements = -np.inf, 0  # of the exact evaluations
        self._load_policy()

    def certify(self) -> bool:
        """One exact Bellman backup, which improves the policy and bounds the error."""
        rise, size = bellman.max_increase(self._last_backed_up, self.values)
        self._drift += self._discount * (max(rise, 0.0) if self._bounds.can_end else rise)
        self._drift += 4 * EPSILON * (size + abs(self._drift))
        self._previous, self.values = self.values, self._previous
        if self.rounds:
            low, high, self._changed, work = self._back_up()
        else:  # from values of 0, the backup is the best reward
            self.values[:], self._changed = self._chain.rewards, len(self.values)
            low, high, work = float(self.values.min()), float(self.values.max()), 0
        self._span, self._goal, self.bound, self.shift = self._bounds.assess(low, high, size)
        self._work, self.rounds = self._work + work + self._sweep_cost, self.rounds + 1
        self._stalled = 0 if self._span < 0.8 * self._best_span else self._stalled + 1
        if not self._stalled:
            self._best_span = self._span
        elif self._stalled % 4 == 0:  # inexact evaluations can cycle, which exact ones cannot
            self._effort = min(2 * self._effort, 2 * _MAX_EFFORT)
        only_rounding = self._non_improvements > 3 or (self._stalled > 12 and self._span < 1000 * EPSILON * size)
        return self._span <= self._goal or only_rounding

    def _back_up(self) -> tuple[float, float, int, int]:
        """Each state's result is its own, so the number of threads changes nothing."""
        state = self._previous, self.values, self.policy, self._q_bounds, self._drift
        back_up = partial(bellman.backup_with_elimination, *self._arrays, self._discount, *state)
        if self._submit is None:
            return back_up(self._parts[0])
        others = [self._submit(back_up, part) for part in self._parts[1:]]
        lows, highs, changed, work = zip(back_up(self._parts[0]), *(other.result() for other in others), strict=True)
        return min(lows), max(highs), sum(changed), sum(work)

    def _load_policy(self) -> None:
        bellman.load_policy(self._arrays[0], self.policy, self._arrays[1], 0, len(self.policy))

    def advance(self) -> None:
        """Moves the values towards the optimal ones."""
        if self._ordered is None and not self._fast_mixing and self._work > self._patience:
            self._ordered = _OrderedGaussSeidel(self._table, self._discount, self.values)
        inexact = self._longest > 1 and self._effort <= _MAX_EFFORT
        if self._ordered is not None and (inexact or self.rounds % 2):
            self._ordered.improve(self.values, self.policy, self._goal, self._effort, evaluate=inexact)
            self._load_policy()
        elif self._longest == 1:
            self.values[:], self._fast_mixing = solve_deterministic(self._chain, self._discount), False
        elif inexact:
            self._evaluate()
        else:
            self._evaluate_exactly()

    def _evaluate_exactly(self) -> None:
        """Policy iteration. Its values fail to rise only when rounding hides what is left to gain."""
        rows = np.arange(len(self.policy)) * self._table.rewards.shape[1] + self.policy
        self.values[:] = solve_exactly(self._table.matrix()[rows], self._chain.rewards, self._discount, self.values)
        total = self.values.sum()
        self._non_improvements += not total > self._best_total
        self._best_total = max(self._best_total, total)

    def _evaluate(self) -> None:
        """Partial policy evaluation. The fewer actions are still changing, the more accurate it is."""
        states, span, max_steps = len(self.values), self._span, 1 + _WORK_IN_A_CALL // self._sweep_cost
        goal = span * min(0.1, 3 * self._changed / states) / self._effort
        if goal < 100 * self._goal:  # the last few sweeps cost less than another round
            goal = 0.4 * self._goal
        if self._fast_mixing:
            spare, feedback = (self.values, 0.5) if self._in_place else (self._previous, 1.0)
            mean_change = float(np.subtract(self.values, self._previous, out=self._previous).sum()) / states
            gain = (0.0, 0.0) if self._bounds.can_end else (self._discount * mean_change, feedback)
            span, done = bellman.relative_sweeps(
                self._arrays[1], self._discount, self.values, spare, *gain, goal, max_steps
            )
            self._work, self._fast_mixing = self._work + done * self._sweep_cost, done == max_steps or span <= goal
        if not self._fast_mixing:
            steps = self._effort * max(6, len(self._table.targets) // self._sweep_cost) * (1 if self._changed else 4)
            _, done = self._bicgstab.improve(
                self._chain, self._discount, self.values, goal / span, min(steps, max_steps)
            )
            self._work += 6 * (done + 1) * self._sweep_cost  # a step takes as long as six sweeps


class _OrderedGaussSeidel:
    """Gauss-Seidel sweeps in backward breadth-first order from the best states, so that values propagate far."""

    def __init__(self, table: Table, discount: float, values: np.ndarray) -> None:
        self._order, _ = reachability.backward_bfs(table, np.argsort(-values, kind="stable"), together=False)
        self._table, self._ranks = reachability.reordered(table, self._order, discount)
        self._chain, entries, _ = PolicyChain.allocate(self._table)
        self._bicgstab, self._max_steps = BiCGSTAB(len(values), entries), 1 + _WORK_IN_A_CALL // (entries + len(values))

    def improve(self, all_values: np.ndarray, all_policy: np.ndarray, goal: float, effort: int, evaluate: bool) -> None:
        """Six rounds at most, in place. Without `evaluate`, they only sweep over all actions."""
        values, policy = all_values[self._order], all_policy[self._order]
        for turn in range(6):
            if turn % 3 == 2:  # some states are led elsewhere, against the order
                bellman.gauss_seidel(self._table, values, policy, 0.01 * goal, True)
            largest, changed = bellman.gauss_seidel(self._table, values, policy, 0.01 * goal, False)
            if largest < 0.5 * goal:
                break
            if evaluate:
                bellman.load_policy(tuple(self._table), policy, tuple(self._chain), 0, len(policy))
                self._evaluate(values, 0.3 * goal, changed, effort)
        all_values[:], all_policy[:] = values[self._ranks], policy[self._ranks]

    def _evaluate(self, values: np.ndarray, goal: float, changed: int, effort: int) -> None:
        first, last, done = bellman.chain_gauss_seidel(self._chain, values, goal, min(10 * effort, self._max_steps))
        if last > max(goal, first * 0.93**done):
            reduction = max(goal / last, min(0.1, changed / len(values)) / effort)
            steps = min((8 if changed else 32) * effort, self._max_steps)
            self._bicgstab.improve(self._chain, 1.0, values, reduction, steps)
