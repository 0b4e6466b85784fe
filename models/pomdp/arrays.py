"""Users' arrays as the checked sparse tables of a POMDP, whose row `s * A + a` is for state s and action a."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError
from dubio.models.mdp.table import reward_numbers

Names = Sequence[Any]
TOLERANCE = 1e-5  # of a sum of probabilities, which allows for float32 and for six decimals


def names_of(names: Any, count: int, noun: str) -> Names:
    if names is None or (isinstance(names, range) and names == range(count)):
        return range(count)
    names = tuple(names) if np.iterable(names) and not isinstance(names, str | set) else names
    if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{noun} must be a list of {count} names, as text, not {names!r:.80}")
    if len(names) != count:
        raise InputError(f"{noun} has {len(names)} names, but the arrays have {count} {noun}")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise InputError(f"more than one of the {noun} is named {repeated[0]!r}")
    return tuple(map(str, names))


def distributions(rows: Any, name: str, states: Names, actions: Names) -> Any:
    """`rows` as CSR without stored zeros, each rescaled to sum to 1."""
    from scipy.sparse import csr_array

    matrix = csr_array(rows)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    sums, owners = matrix.sum(1), np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    for faulty, fault in ((owners[matrix.data < 0], ""), (np.flatnonzero(~(np.abs(sums - 1) <= TOLERANCE)), "sum")):
        if len(faulty):
            state, action = divmod(faulty[0], len(actions))
            fault = f"sum to {sums[faulty[0]]:.7g}, not 1" if fault else "hold a negative probability"
            raise InputError(f"{name} for state {states[state]!r} and action {actions[action]!r} {fault}")
    # Rows that are right to rounding stay as they are, so that writing and reading changes nothing.
    matrix.data /= np.where(np.abs(sums - 1) > 1e-14, sums, 1)[owners]
    return matrix


def expected_rewards(rewards: Any, transitions: Any, emissions: Any, states: Names, actions: Names) -> np.ndarray:
    """`[S, A]`, from rewards that may also depend on the next state, and on the observation."""
    rewards, full = reward_numbers(rewards), (len(states), len(actions), len(states), emissions.shape[1])
    if not isinstance(rewards, np.ndarray) and rewards.shape == full[:2]:
        rewards = rewards.toarray()
    if not isinstance(rewards, np.ndarray) and rewards.shape == transitions.shape:
        rewards = transitions.multiply(rewards).sum(1).reshape(full[:2])
    if rewards.ndim < 2 or rewards.shape != full[: rewards.ndim]:
        raise InputError(
            f"rewards must be [S, A] = {full[:2]}, [S, A, S] or [S, A, S, O], but their shape is {rewards.shape}"
        )
    if rewards.ndim > 2:
        moves = transitions.tocoo()
        rows, arrivals, weights = moves.row, moves.col.astype(np.int64), moves.data
        entry_rewards = rewards.reshape(*transitions.shape, -1)[rows, arrivals]
        if rewards.ndim == 4:
            emitted = emissions[arrivals * len(actions) + rows % len(actions)].tocoo()
            rows, weights = rows[emitted.row], weights[emitted.row] * emitted.data
            entry_rewards = entry_rewards[emitted.coords]
        rewards = np.bincount(rows, weights * entry_rewards.ravel()).reshape(full[:2])
    for state, action in np.argwhere(~(np.abs(rewards) < 1e200))[:1]:
        raise InputError(
            f"the reward for state {states[state]!r} and action {actions[action]!r} is {rewards[state, action]}; "
            "it must be finite, and below 1e200 in size"
        )
    return rewards


def as_beliefs(values: Any, size: int, name: str = "the belief") -> np.ndarray:
    """`[S]` or `[N, S]`, rescaled to sum to 1."""
    plain = type(values) is np.ndarray and values.dtype == np.float64
    beliefs = values if plain else as_tensor(values, name).numpy()
    if beliefs.ndim not in (1, 2) or beliefs.shape[-1] != size:
        raise InputError(f"{name} must hold a probability for each of {size} states, but its shape is {beliefs.shape}")
    sums = beliefs.sum(-1, keepdims=True)
    if not (fine := (np.abs(sums[..., 0] - 1) <= 10 * TOLERANCE) & (beliefs.min(-1) >= 0)).all():
        place, row = f" in row {fine.argmin()}" * (beliefs.ndim > 1), np.atleast_2d(beliefs)[fine.argmin()]
        raise InputError(
            f"{name} must be probabilities that sum to 1, but{place} the sum is {row.sum():.7g} "
            f"and the least is {row.min():.7g}"
        )
    return beliefs / np.where(np.abs(sums - 1) > 1e-14, sums, 1)
