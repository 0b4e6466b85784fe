"""Exact dynamic programming over a finite horizon, by incremental pruning."""

from typing import Any

import numpy as np

from dubio.agents.pomdp.policies import BeliefPolicy, FinitePlan
from dubio.agents.pomdp.simulation import as_pomdp, reward_scale
from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.settings import Count, NonNegative, checked
from dubio.models import POMDP
from dubio.native.jit import native_in_place

MAX_NUMBERS = 2_000_000  # in one set of candidate vectors


def incremental_pruning(pomdp: POMDP, horizon: int, *, tolerance: float | None = None) -> FinitePlan:
    """The optimal policy for each of `horizon` steps, at every belief (Cassandra, Littman and Zhang, 1997).

    The linear programs are solved as matrix games, and a vector is dropped only on a certificate that is checked. The
    number of vectors can grow doubly exponentially with the horizon: this is for small problems.

    Args:
        pomdp: The `models.POMDP`, with any discount, 1 included.
        horizon: The number of steps.
        tolerance: A vector is pruned if it nowhere adds more than this; a step loses at most 2 O times as much. None
            is 1e-9 of the largest reward, or 1e-6 of the usual gap between rewards if that is less.
    """
    horizon, size = checked(horizon, Count, "horizon"), len(as_pomdp(pomdp).states)
    tolerance = 1e-9 * reward_scale(pomdp) if tolerance is None else checked(tolerance, NonNegative, "tolerance")
    vectors, policies = np.zeros((1, size)), list[BeliefPolicy]()
    with progress("backing up", horizon * len(pomdp.actions), "action") as bar:
        for done in range(horizon):
            options = []
            for action in range(len(pomdp.actions)):
                options.append(_cross_sum(pomdp, vectors, action, tolerance, done))
                bar.update()
            vectors, actions = np.concatenate(options), np.repeat(np.arange(len(options)), [*map(len, options)])
            kept = lark_filter(vectors, tolerance)
            vectors = vectors[kept]
            policies.append(BeliefPolicy(((np.arange(size), vectors, actions[kept]),), 0.0, size))
    return FinitePlan(pomdp, tuple(reversed(policies)))


def _cross_sum(pomdp: POMDP, vectors: np.ndarray, action: int, tolerance: float, done: int) -> np.ndarray:
    """r_a + g sum_o P_a diag(O_ao) alpha_o for every choice of each alpha_o, pruned after each observation."""
    (forward, likelihoods), sums = pomdp._by_action[action], pomdp._rewards[None, :, action]
    for observation in np.flatnonzero(np.diff(likelihoods.indptr)).tolist():
        terms = pomdp.discount * pomdp._joint(np.ones(sums.shape[1]), action, observation) * vectors @ forward
        terms = terms[lark_filter(terms, tolerance)]
        if len(sums) * terms.size > MAX_NUMBERS:
            raise InputError(
                f"a horizon of {done + 1} needs {len(sums) * len(terms):,} candidate vectors, which is past the limit "
                f"of {MAX_NUMBERS:,} numbers; shorten the horizon, raise the tolerance, or use point_based"
            )
        crossed = (sums[:, None] + terms).reshape(-1, sums.shape[1])
        sums = crossed[lark_filter(crossed, tolerance)] if min(len(sums), len(terms)) > 1 else crossed
    return sums


@native_in_place
def solve_matrix_game(margins: Any, tableau: Any, basis: Any, belief: Any, weights: Any) -> None:
    """The simplex method on the game in which one side picks a state, and the other a row of `margins` `[K, S]`.

    It fills in unnormalised mixtures: `belief` makes the least margin greatest, and `weights` makes the greatest least.
    Margins are within [-1, 1]. `tableau` is `[S + 1, K + 1]` and `basis` `[K + S]`, as workspace.
    """
    others, states = margins.shape
    for s in range(states + 1):
        for k in range(others):
            tableau[s, k] = margins[k, s] + 2 if s < states else -1.0
        tableau[s, others] = 1.0 if s < states else 0.0
    for label in range(others + states):
        basis[label] = label
    for _ in range(20 * (others + states)):
        column, row, steepest, tightest = -1, -1, -1e-13, np.inf
        for k in range(others):
            if tableau[states, k] < steepest:
                column, steepest = k, tableau[states, k]
        for s in range(states if column >= 0 else 0):
            if tableau[s, column] > 1e-11 and tableau[s, others] < tightest * tableau[s, column]:
                row, tightest = s, tableau[s, others] / tableau[s, column]
        if row < 0:
            break
        inverse = 1 / tableau[row, column]
        tableau[row, column] = 1.0
        for k in range(others + 1):
            tableau[row, k] *= inverse
        for s in range(states + 1):
            if s != row:
                factor, tableau[s, column] = tableau[s, column], 0.0
                for k in range(others + 1):
                    tableau[s, k] -= factor * tableau[row, k]
        basis[column], basis[others + row] = basis[others + row], basis[column]
    for k in range(others):
        if basis[k] >= others and tableau[states, k] > 0:
            belief[basis[k] - others] = tableau[states, k]
    for s in range(states):
        if basis[others + s] < others and tableau[s, others] > 0:
            weights[basis[others + s]] = tableau[s, others]


def witness(vector: np.ndarray, others: np.ndarray, tolerance: float) -> tuple[np.ndarray | None, np.ndarray]:
    """A belief at which `vector` should beat all `others`, or None; and a mixture of the others.

    None is given only if that mixture is within `tolerance` of `vector` in every state. That is checked here, so
    rounding in the simplex method can keep a useless vector but never lose a useful one.
    """
    margins, (count, size) = vector - others, others.shape
    belief, weights, scale = np.zeros(size), np.zeros(count), np.abs(margins).max() or 1.0
    tableau, basis = np.empty((size + 1, count + 1)), np.empty(count + size, np.int64)
    solve_matrix_game(margins / scale, tableau, basis, belief, weights)
    mixture = weights @ others / weights.sum()
    return None if (vector - mixture).max() <= tolerance else belief, mixture


def lark_filter(vectors: np.ndarray, tolerance: float) -> np.ndarray:
    """The positions of the rows to keep, so that their maximum falls by at most `tolerance` (Lark's filter)."""
    # In descending order of their entries, the first of several that tie at a belief is the one to keep.
    waiting = np.lexsort(-vectors.T[::-1])
    kept, ceiling = [waiting[0]], vectors[waiting[0]]
    rest = vectors[waiting]
    while (above := (rest > ceiling + tolerance).any(1)).any():
        waiting, rest = waiting[above], rest[above]
        belief, ceiling = witness(rest[len(rest) // 2], vectors[kept], tolerance)
        best = len(rest) // 2 if belief is None else int((rest @ belief).argmax())
        if belief is not None:
            kept.append(waiting[best])
            ceiling = rest[best]
        waiting, rest = np.delete(waiting, best), np.delete(rest, best, 0)
    return np.sort(kept)
