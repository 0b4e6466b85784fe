"""The bounds that a search starts from. They hold however few sweeps there is time for."""

from collections.abc import Callable

import numpy as np

from dubio.models import POMDP
from dubio.models.pomdp.entries import outcomes

_MAX_OUTCOMES = 10_000_000  # of a next state and an observation, over all states and actions
_MAX_SWEEPS, _MAX_PRODUCTS = 5000, 2e9


def _bracket(
    future: Callable[[np.ndarray], np.ndarray], pomdp: POMDP, products: int, stop: Callable[[], bool]
) -> tuple[np.ndarray, np.ndarray]:
    """MacQueen's bounds `[S, A]`, below and above the fixed point of Q = r + g future(Q)."""
    values, rewards, discount = np.zeros_like(pomdp._rewards), pomdp._rewards, pomdp.discount
    change = values = rewards
    for _ in range(int(min(_MAX_SWEEPS, 1 + _MAX_PRODUCTS / products))):
        if np.ptp(change) <= 1e-10 * (1 - discount) * np.ptp(rewards) or stop():
            break
        values, before = rewards + discount * future(values).reshape(rewards.shape), values
        change = values - before
    return values + discount / (1 - discount) * change.min(), values + discount / (1 - discount) * change.max()


def blind(pomdp: POMDP, stop: Callable[[], bool]) -> np.ndarray:
    """`[A, S]`: at most what repeating each action for ever earns, and at least min r / (1 - g)."""
    from scipy.sparse import csr_array

    moves, count = pomdp._transitions.tocoo(), len(pomdp.actions)
    repeated = csr_array((moves.data, (moves.row, moves.col * count + moves.row % count)), (moves.shape[0],) * 2)
    below, _ = _bracket(lambda values: repeated @ values.ravel(), pomdp, moves.nnz, stop)
    return np.maximum(below, pomdp._rewards.min(0) / (1 - pomdp.discount)).T.copy()


def informed(pomdp: POMDP, stop: Callable[[], bool]) -> np.ndarray:
    """`[A, S]`: Hauskrecht's fast informed bound, the value of an agent that is told each state one step late.

    Where that has too many terms, it is the looser value of one that is told at once (QMDP).
    """
    from scipy.sparse import csr_array

    moves, emissions, count = pomdp._transitions.tocoo(), pomdp._emissions, len(pomdp.actions)
    arrivals = moves.col.astype(np.int64) * count + moves.row % count
    if np.diff(emissions.indptr)[arrivals].sum() * count > _MAX_OUTCOMES or stop():
        return _bracket(lambda values: pomdp._transitions @ values.max(1), pomdp, moves.nnz, stop)[1].T.copy()
    owners, entries = outcomes(emissions, arrivals)
    keys = moves.row[owners].astype(np.int64) * emissions.shape[1] + emissions.indices[entries]
    keys, rows = np.unique(keys, return_inverse=True)
    chances = moves.data[owners] * emissions.data[entries]
    joint, pairs = (
        csr_array((chances, (rows, moves.col[owners])), (len(keys), moves.shape[1])),
        keys // emissions.shape[1],
    )

    def future(values: np.ndarray) -> np.ndarray:
        return np.bincount(pairs, (joint @ values).T.copy().max(0))

    return _bracket(future, pomdp, joint.nnz * count, stop)[1].T.copy()
