"""Policy evaluation: solvers for the linear system `(I - discount P) v = r` of a policy's Markov chain."""

from functools import cached_property
from typing import Any, NamedTuple

import numba
import numpy as np

from dubio.agents.mdp.bellman import LONG_ROW, longest_rows, scalar_loop
from dubio.models.mdp.table import Table
from dubio.native.jit import copy, dot, inner

EPSILON = float(np.finfo(np.float64).eps)
_ONE = np.uint64(1)
_DENSE_UP_TO = 300  # states


class PolicyChain(NamedTuple):
    """The row of state s holds the entries `row_starts[s]:row_ends[s]`."""

    row_starts: np.ndarray
    row_ends: np.ndarray
    targets: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray
    actions: np.ndarray  # whose rows these are

    @classmethod
    def allocate(cls, table: Table) -> tuple["PolicyChain", int, int]:
        """A workspace for any policy's rows, its number of entries, and the longest row. Long rows are not copied."""
        states, edges = len(table.rewards), np.zeros(len(table.rewards) + 1, np.uint32)
        longest, size = longest_rows(table, edges), int(edges[-1])
        targets, probs = table[1:3] if size >= 4 * LONG_ROW * states else (np.zeros(size, np.uint32), np.zeros(size))
        chain = cls(edges[:-1], edges[:-1].copy(), targets, probs, np.empty(states), np.full(states, -1))
        return chain, size, longest

    @classmethod
    def of(cls, matrix: Any, rewards: np.ndarray) -> "PolicyChain":
        """From a CSR matrix in canonical form."""
        indptr, targets, probs, _ = Table.of(matrix, rewards)
        return cls(indptr[:-1], indptr[1:], targets, probs, rewards, np.empty(0, np.int64))


def solve_deterministic(chain: PolicyChain, discount: float) -> np.ndarray:
    """The values of a chain with one entry in a row at most, by doubling the number of steps that are summed."""
    places = np.minimum(chain.row_starts, len(chain.targets) - 1)
    targets, values = chain.targets[places].astype(np.intp), chain.rewards.copy()
    weights = discount * chain.probs[places] * (chain.row_ends > chain.row_starts)
    while weights.max() > EPSILON:
        values += weights * values[targets]
        weights, targets = weights * weights[targets], targets[targets]
    return values


class BiCGSTAB:
    """BiCGSTAB (van der Vorst, 1992) for a chain's values, preconditioned by a relaxed diagonal incomplete LU.

    Unlike the original, it keeps the iterate with the least residual, and its shadow residual is a fixed vector.
    """

    def __init__(self, states: int, entries: int) -> None:
        self._states, self._entries = states, entries

    @cached_property
    def _workspace(self) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        vectors, edges = np.empty((9, self._states)), np.zeros((2, self._states + 1), np.uint32)
        targets, weights = np.empty((2, self._entries), np.uint32), np.empty((2, self._entries))
        # A fixed irregular vector. The usual choice, the first residual, breaks down on chains that only move forwards.
        vectors[0] = (np.arange(1, self._states + 1, dtype=np.uint32) * np.uint32(2654435761)) ** 2 / 2**32 + 0.1
        return (edges[0], targets[0], weights[0], edges[1], targets[1], weights[1]), vectors

    def improve(
        self,
        chain: PolicyChain,
        discount: float,
        values: np.ndarray,
        reduction: float,
        steps: int,
        relaxation: float = 1.0,
    ) -> tuple[float, int]:
        """Tries to shrink the residual of `values` by the factor `reduction`. Gives the factor reached, and the steps.

        `relaxation`, from 0 to 1, is the share of the factorisation's dropped entries that is moved to its diagonal.
        """
        return _bicgstab(chain, discount, values, *self._workspace, reduction, steps, relaxation)


@numba.njit(inline="always")
def _incomplete_lu(
    chain: Any, discount: float, values: Any, factors: Any, excess: Any, later: Any, rhs: Any, relaxation: float
) -> None:
    """Writes the system for the error of `values`, its rows divided by their pivots, as `(2 + excess) I - L - U`."""
    row_starts, row_ends, targets, probs, rewards, _ = chain
    lower_edges, lower_targets, lower, upper_edges, upper_targets, upper = factors
    below = above = np.uint64(0)
    for state in range(len(values)):
        entry, last = np.uint64(row_starts[state]), np.uint64(row_ends[state])
        diagonal, returning, total = 1.0, 0.0, 0.0
        while entry < last:
            target, weight = targets[entry], discount * probs[entry]
            total += weight * values[target]
            if target < state:
                lower_targets[below], lower[below] = target, weight
                below, returning = below + _ONE, returning + weight * later[target]
            elif target > state:
                upper_targets[above], upper[above] = target, weight
                above += _ONE
            else:
                diagonal -= weight
            entry += _ONE
        scale, onward = 1 / max(diagonal - relaxation * returning, 1e-15), 0.0
        for kept in range(np.uint64(lower_edges[state]), below):
            lower[kept] *= scale
        for kept in range(np.uint64(upper_edges[state]), above):
            upper[kept] *= scale
            onward += upper[kept]
        lower_edges[state + 1], upper_edges[state + 1], later[state] = below, above, onward
        excess[state], rhs[state] = diagonal * scale - 2, (rewards[state] + total - values[state]) * scale


@scalar_loop
def _triangular_solve(edges: Any, targets: Any, weights: Any, vector: Any, backwards: bool) -> None:
    for position in range(len(vector)):
        state = np.uint64(len(vector) - 1 - position if backwards else position)
        entry, last, total = np.uint64(edges[state]), np.uint64(edges[state + _ONE]), vector[state]
        while entry < last:
            total += weights[entry] * vector[targets[entry]]
            entry += _ONE
        vector[state] = total


@inner
def _preconditioned_product(factors: Any, excess: Any, vector: Any, spare: Any, out: Any, yes: bool, no: bool) -> None:
    """`out = (I - L)^-1 A (I - U)^-1 vector`, for the price of one product with A (Eisenstat's trick)."""
    copy(vector, spare)
    _triangular_solve(factors[3], factors[4], factors[5], spare, yes)
    for i in range(len(out)):
        out[i] = vector[i] + excess[i] * spare[i]
    _triangular_solve(factors[0], factors[1], factors[2], out, no)
    for i in range(len(out)):
        out[i] += spare[i]


@scalar_loop
def _bicgstab(
    chain: Any,
    discount: float,
    values: Any,
    factors: Any,
    vectors: Any,
    reduction: float,
    steps: int,
    relaxation: float,
) -> tuple[float, int]:
    shadow, excess, spare, r, p = vectors[0], vectors[1], vectors[2], vectors[3], vectors[4]
    v, t, x, best = vectors[5], vectors[6], vectors[7], vectors[8]
    yes, no, size = steps >= 0, steps < 0, len(values)  # as constants, each would be compiled for separately
    _incomplete_lu(chain, discount, values, factors, excess, spare, r, relaxation)
    _triangular_solve(factors[0], factors[1], factors[2], r, no)
    for i in range(size):
        p[i], x[i], best[i] = r[i], 0.0, 0.0
    first = least = dot(r, r)
    rho, step = dot(shadow, r), 0
    while step < steps and least > reduction**2 * first:
        step += 1
        _preconditioned_product(factors, excess, p, spare, v, yes, no)
        alpha = rho / dot(shadow, v)
        for i in range(size):
            r[i] -= alpha * v[i]
        _preconditioned_product(factors, excess, r, spare, t, yes, no)
        omega = dot(t, r) / max(dot(t, t), 1e-300)
        for i in range(size):
            x[i] += alpha * p[i] + omega * r[i]
            r[i] -= omega * t[i]
        now, previous, rho = dot(r, r), rho, dot(shadow, r)
        if now < least:  # the residual does not fall steadily
            least = now
            copy(x, best)
        beta = rho / previous * alpha / omega
        if not abs(beta) < np.inf:
            break
        for i in range(size):
            p[i] = r[i] + beta * (p[i] - omega * v[i])
    _triangular_solve(factors[3], factors[4], factors[5], best, yes)
    for i in range(size):
        values[i] += best[i]
    return (least / first) ** 0.5 if first > 0 else 0.0, step


def max_residual(matrix: Any, rewards: np.ndarray, discount: float, values: np.ndarray) -> float:
    """The Bellman residual of a policy, in the max norm."""
    return abs(rewards + discount * (matrix @ values) - values).max()


def solve_directly(matrix: Any, rewards: np.ndarray, discount: float) -> np.ndarray:
    """By an LU factorisation, dense or sparse. It is infinite if the system is singular."""
    from scipy.sparse import eye_array
    from scipy.sparse.linalg import splu

    states = len(rewards)
    try:
        if states <= _DENSE_UP_TO or matrix.nnz > 0.02 * states**2:
            return np.linalg.solve(np.eye(states) - discount * matrix.toarray(), rewards)
        return splu((eye_array(states) - discount * matrix).tocsc()).solve(rewards)
    except (np.linalg.LinAlgError, RuntimeError):
        return np.full(states, np.inf)


def solve_exactly(matrix: Any, rewards: np.ndarray, discount: float, guess: np.ndarray | None = None) -> np.ndarray:
    """To rounding. A Krylov method goes first, because a large chain's LU factors can fill the memory."""
    if len(rewards) > _DENSE_UP_TO:
        chain, solver = PolicyChain.of(matrix, rewards), BiCGSTAB(len(rewards), matrix.nnz)
        values, failures = np.zeros(len(rewards)) if guess is None else guess.copy(), 0
        residual, largest_reward = max_residual(matrix, rewards, discount, values), abs(rewards).max()
        while failures < 4 and np.isfinite(values).all():
            if residual <= (goal := 16 * EPSILON * max(abs(values).max(), largest_reward)):
                return values
            solver.improve(chain, discount, values, max(0.1 * goal / residual, 1e-10), 100, 1.0 - failures % 2)
            residual, before = max_residual(matrix, rewards, discount, values), residual
            failures += not residual < before / 2
    return solve_directly(matrix, rewards, discount)
