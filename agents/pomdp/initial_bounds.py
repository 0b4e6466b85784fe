"""The blind-policy and fast informed bounds, which a search starts from. They hold after any number of sweeps."""

from collections.abc import Callable

import numpy as np

from dubio.models import POMDP

_MAX_OUTCOMES = 10_000_000  # of a next state and an observation, over all states and actions
_MAX_SWEEPS, _MAX_PRODUCTS = 5000, 2e9


def _macqueen_bounds(
    future: Callable[[np.ndarray], np.ndarray], pomdp: POMDP, products: int, stop: Callable[[], bool]
) -> tuple[np.ndarray, np.ndarray]:
    """MacQueen's bounds `[S, A]`, below and above the fixed point of Q = r + g future(Q)."""
    rewards, discount = pomdp._rewards, pomdp.discount
    change = values = rewards
    for _ in range(int(min(_MAX_SWEEPS, 1 + _MAX_PRODUCTS / products))):
        if np.ptp(change) <= 1e-10 * (1 - discount) * np.ptp(rewards) or stop():
            break
        values, before = rewards + discount * future(values).reshape(rewards.shape), values
        change = values - before
    return values + discount / (1 - discount) * change.min(), values + discount / (1 - discount) * change.max()


def blind_policy_bound(pomdp: POMDP, stop: Callable[[], bool]) -> np.ndarray:
    """`[A, S]`: at most what repeating each action for ever earns (Hauskrecht, 1997), and at least min r / (1 - g)."""
    from scipy.sparse import csr_array

    moves, count = pomdp._transitions.tocoo(), len(pomdp.actions)
    repeated = csr_array((moves.data, (moves.row, moves.col * count + moves.row % count)), (moves.shape[0],) * 2)
    below, _ = _macqueen_bounds(lambda values: repeated @ values.ravel(), pomdp, moves.nnz, stop)
    return np.maximum(below, pomdp._rewards.min(0) / (1 - pomdp.discount)).T.copy()


def fast_informed_bound(pomdp: POMDP, stop: Callable[[], bool]) -> np.ndarray:
    """`[A, S]`: the value of an agent that is told each state one step late (Hauskrecht, 2000).

    Where that has too many terms, it is QMDP (Littman, Cassandra and Kaelbling, 1995), whose agent is told at once.
    """
    from scipy.sparse import csr_array

    moves, emissions, count = pomdp._transitions.tocoo(), pomdp._emissions, len(pomdp.actions)
    arrivals = moves.col.astype(np.int64) * count + moves.row % count
    if np.diff(emissions.indptr)[arrivals].sum() * count > _MAX_OUTCOMES or stop():
        return _macqueen_bounds(lambda values: pomdp._transitions @ values.max(1), pomdp, moves.nnz, stop)[1].T.copy()
    emitted = emissions[arrivals].tocoo()
    keys = moves.row[emitted.row].astype(np.int64) * emitted.shape[1] + emitted.col
    keys, rows = np.unique(keys, return_inverse=True)
    probs, pairs = moves.data[emitted.row] * emitted.data, keys // emitted.shape[1]
    joint = csr_array((probs, (rows, moves.col[emitted.row])), (len(keys), moves.shape[1]))

    def future(values: np.ndarray) -> np.ndarray:
        return np.bincount(pairs, (joint @ values).T.copy().max(0))

    return _macqueen_bounds(future, pomdp, joint.nnz * count, stop)[1].T.copy()
