"""An MDP's numbers as compressed rows, one for each state and action, and the checks on users' arrays."""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, counted, warn

MAX_ENTRIES = 2**31 - 1
_FULL_FROM = 0.3  # the share of nonzero entries past which rows are quicker to read whole than through an index


class Table(NamedTuple):
    """Row `s * A + a` holds the entries `indptr[row]:indptr[row + 1]`. What it lacks of 1 is the probability of ending.

    A row with an entry for every state has them in order. Indices are unsigned, which spares native loops a test.
    """

    indptr: np.ndarray
    targets: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray  # [S, A], and minus infinity for a forbidden action

    @classmethod
    def of(cls, matrix: Any, rewards: np.ndarray) -> "Table":
        """From a CSR matrix in canonical form."""
        return cls(matrix.indptr.astype(np.uint32), matrix.indices.astype(np.uint32), matrix.data, rewards)

    def rows(self) -> np.ndarray:
        """The row of each entry."""
        return np.repeat(np.arange(self.rewards.size), np.diff(self.indptr))

    def matrix(self) -> Any:
        """`[S * A, S]`, sharing this table's memory."""
        from scipy.sparse import csr_array

        arrays = self.probs, self.targets.view(np.int32), self.indptr.view(np.int32)
        return csr_array(arrays, shape=(self.rewards.size, len(self.rewards)))


def is_sparse(values: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)


def numbers(values: Any, name: str) -> Any:
    """A float64 copy: a canonical CSR matrix of whatever is sparse, and else an array."""
    from scipy.sparse import coo_array, csr_array

    if isinstance(values, torch.Tensor) and values.layout != torch.strided:
        entries = values.detach().cpu().to_sparse_coo().coalesce()
        values = coo_array((entries.values().double().numpy(), tuple(entries.indices().numpy())), shape=values.shape)
    if not is_sparse(values):
        if type(values) is np.ndarray and values.dtype.kind in "biuf":
            return np.array(values, np.float64, order="C")
        return as_tensor(values, name).numpy()
    if values.ndim == 3 and values.shape[0] == values.shape[2]:
        values = values.reshape((-1, values.shape[2]))
    if values.ndim != 2 or values.dtype.kind == "c":
        raise InputError(f"sparse {name} must be real and [states * actions, states], but the shape is {values.shape}")
    if max(values.nnz, *values.shape) > MAX_ENTRIES:
        raise InputError(f"{name} has more than the limit of {MAX_ENTRIES:,} entries or rows")
    matrix = csr_array(values, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def transition_rows(transitions: Any) -> Any:
    """`[S * A, S]` as a CSR matrix, not yet checked."""
    from scipy.sparse import csr_array

    given = numbers(transitions, "transitions")
    shape = given.shape
    if len(shape) not in (2, 3) or 0 in shape or (shape[0] != shape[2] if len(shape) == 3 else shape[0] % shape[1]):
        swapped = len(shape) == 3 and shape[1] == shape[2]
        raise InputError(
            f"transitions must be [states, actions, states] or [states * actions, states], but the shape is {shape}"
            + "; if actions come first, swap the first two axes" * swapped
        )
    if is_sparse(given):
        return given
    if given.size > MAX_ENTRIES:
        raise InputError(f"transitions has more than the limit of {MAX_ENTRIES:,} entries; pass a sparse matrix")
    rows = given.reshape(-1, shape[-1])
    if np.count_nonzero(rows) < _FULL_FROM * rows.size:
        return csr_array(rows)
    targets = np.tile(np.arange(shape[-1], dtype=np.int32), len(rows))
    return csr_array((rows.ravel(), targets, np.arange(len(rows) + 1, dtype=np.int32) * shape[-1]), shape=rows.shape)


def describe_rows(rows: np.ndarray, actions: int) -> str:
    """The first of some faulty rows, and a count of the rest."""
    state, action = divmod(int(rows[0]), actions)
    return f"state {state}, action {action}" + f" (and {counted(len(rows) - 1, 'other pair')})" * (len(rows) > 1)


def normalised(matrix: Any, used: np.ndarray) -> Any:
    """`matrix` with exact distributions in the rows that `used` `[S, A]` marks, and nothing in the others."""
    actions, used, lengths = used.shape[1], used.ravel(), np.diff(matrix.indptr)
    if not used.all():
        kept, lengths = np.repeat(used, lengths), lengths * used
        indptr = np.concatenate([[0], lengths.cumsum()])
        matrix = type(matrix)((matrix.data[kept], matrix.indices[kept], indptr), shape=matrix.shape)
    if not matrix.data.min(initial=0) >= 0:
        entries = np.flatnonzero(~(matrix.data >= 0))
        rows = np.unique(np.searchsorted(matrix.indptr, entries, "right") - 1)
        raise InputError(
            f"the transitions of {describe_rows(rows, actions)} must be probabilities, "
            f"but that to state {matrix.indices[entries[0]]} is {matrix.data[entries[0]]:g}"
        )
    sums = matrix.sum(axis=1)
    gaps = np.where(used, abs(sums - 1), 0)
    if len(rows := np.flatnonzero(gaps > 1e-6)):
        advice = "; if the episode ends there, use terminal=, and if the action is forbidden, allowed="
        raise InputError(
            f"the transitions of {describe_rows(rows, actions)} sum to {sums[rows[0]]:.8g}, not 1"
            + advice * bool(sums[rows[0]] == 0)
        )
    if gaps.max() > 1e-15:
        matrix.data /= np.repeat(sums, lengths)
    return matrix


def reward_numbers(rewards: Any) -> Any:
    """As `numbers`. Repeated entries are right for probabilities, so rewards are easily built with the same ones."""
    if is_sparse(rewards) and rewards.format in ("coo", "csr", "csc"):
        nonzero = rewards.copy()
        nonzero.eliminate_zeros()
        entries = nonzero.nnz
        nonzero.sum_duplicates()
        if nonzero.nnz < entries:
            warn(
                "the sparse rewards have several entries in the same place, which were added up, not averaged; "
                "give each place once, or pass the mean rewards [states, actions]",
                UserWarning,
            )
    return numbers(rewards, "rewards")


def reward_rows(rewards: Any, states: int, actions: int) -> tuple[np.ndarray, Any]:
    """Rewards `[S, A]`, and None; or, if they depend on the next state, zeros and those rewards `[S * A, S]`."""
    given, pairs = reward_numbers(rewards), states * actions
    if given.shape in ((states, actions), (pairs,), (pairs, 1)):
        return (given.toarray() if is_sparse(given) else given).reshape(states, actions), None
    if given.shape in ((states, actions, states), (pairs, states)):
        return np.zeros((states, actions)), given.reshape((pairs, states))
    raise InputError(
        f"rewards has shape {given.shape}, but with {counted(states, 'state')} and {counted(actions, 'action')} it "
        f"should be {(states, actions)}, or have the shape of the transitions"
    )


def whole_numbers(values: np.ndarray, count: int, name: str, noun: str) -> np.ndarray:
    if len(faulty := np.argwhere(~((values >= 0) & (values < count) & (values == values.round())))):
        at = f" at position {', '.join(map(str, faulty[0]))}" * (values.size > 1)
        raise InputError(f"{name} holds {values[tuple(faulty[0])]:g}{at}, but the {noun} are 0 to {count - 1}")
    return values.astype(np.int64)


def state_mask(given: Any, states: int, name: str) -> np.ndarray:
    """From a list of states, or from one truth value for each."""
    given = list(given) if isinstance(given, set | frozenset) else given
    values, mask = as_tensor(given, name).numpy().ravel(), np.zeros(states, bool)
    if np.asarray(given).dtype == bool:
        if len(values) != states:
            raise InputError(f"{name} has {counted(len(values), 'truth value')}, but there are {states} states")
        return values != 0
    listed = whole_numbers(values, states, name, "states")
    if len(listed) == states > 1 and listed.max() <= 1:
        raise InputError(f"{name} could be a list of states or a mask; for a mask, use True and False")
    mask[listed] = True
    return mask


def start_distribution(start: Any, states: int) -> np.ndarray:
    """From one state, or from a probability for each."""
    probs = as_tensor(start, "start").numpy()
    if probs.ndim == 0:
        return np.bincount(whole_numbers(probs[None], states, "start", "states"), minlength=states).astype(np.float64)
    if probs.shape != (states,) or not (probs.min() >= 0 and abs(probs.sum() - 1) <= 1e-6):
        raise InputError(
            f"start must be one state, or {states} probabilities that sum to 1, "
            f"but it has shape {probs.shape}, least entry {probs.min(initial=np.inf):g} and sum {probs.sum():.8g}"
        )
    return probs / probs.sum()
