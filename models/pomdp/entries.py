"""Tables that are filled by entries with wildcards, where a later entry overrides an earlier one."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np

from dubio.core.errors import InputError

MAX_ENTRIES = 20_000_000
MAX_OUTCOMES = 200_000_000
Index = int | None  # None is a wildcard


def _last_of_each(keys: np.ndarray) -> np.ndarray:
    """The position of each distinct key's last occurrence, in the order of the keys."""
    return len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]


def _span(index: Index) -> slice:
    return slice(None) if index is None else slice(index, index + 1)


class ProbabilityEntries:
    """A sparse `[S * A, columns]` table, kept as a log of what was written so that zeros cost nothing."""

    def __init__(self, states: int, actions: int, columns: int) -> None:
        self.states, self.actions, self.columns = states, actions, columns
        self.lines = np.zeros((states, actions), np.int64)  # the last line that wrote to each row
        self._since = np.zeros((states, actions), np.int64)  # where in the log each row was last replaced whole
        self._keys, self._values, self._expanded = array("q"), array("d"), 0

    def set_cells(self, state: Index, action: Index, column: int, value: float, line: int) -> None:
        if state is None or action is None:
            self._write(state, action, np.array([column]), np.array([value]), line)
        else:
            self._keys.append((state * self.actions + action) * self.columns + column)
            self._values.append(value)
            self.lines[state, action] = line

    def set_rows(self, state: Index, action: Index, row: np.ndarray, line: int) -> None:
        """`row` has an entry for each column, or one for all."""
        self._since[_span(state), _span(action)] = len(self._keys)
        row = np.broadcast_to(row, self.columns) if row.any() else row
        columns = np.flatnonzero(row)
        self._write(state, action, columns, row[columns], line)

    def set_matrix(self, action: Index, keys: np.ndarray, values: np.ndarray, line: int) -> None:
        """`keys` are flat positions in a `[S, columns]` matrix that is zero elsewhere."""
        self._since[:, _span(action)] = len(self._keys)
        self._count_entries(None, action, len(keys) / self.states, line)
        states, columns = np.divmod(keys, self.columns)
        actions = np.arange(self.actions)[_span(action), None]
        self._log((states * self.actions + actions) * self.columns + columns, values)

    def set_lines(self, action: Index, lines: np.ndarray) -> None:
        self.lines[:, _span(action)] = lines[:, None]

    def matrix(self) -> Any:
        from scipy.sparse import csr_array

        last = _last_of_each(keys := np.array(self._keys, np.int64))
        (rows, columns), values = np.divmod(keys[last], self.columns), np.array(self._values)[last]
        kept = (last >= self._since.ravel()[rows]) & (values > 0)
        return csr_array((values[kept], (rows[kept], columns[kept])), shape=(self.lines.size, self.columns))

    def _write(self, state: Index, action: Index, columns: np.ndarray, values: np.ndarray, line: int) -> None:
        self._count_entries(state, action, len(columns), line)
        if len(columns):
            states = np.arange(self.states)[:, None] if state is None else state
            rows = np.ravel(states * self.actions + (np.arange(self.actions) if action is None else action))
            self._log(rows[:, None] * self.columns + columns, values)

    def _count_entries(self, state: Index, action: Index, per_row: float, line: int) -> None:
        lines = self.lines[_span(state), _span(action)]
        self._expanded += int(lines.size * max(per_row, 0.1))  # clearing rows is cheap, but not free
        if self._expanded > MAX_ENTRIES:
            raise InputError(f"line {line}: the entries so far expand to more than the limit of {MAX_ENTRIES:,}")
        lines[...] = line

    def _log(self, keys: np.ndarray, values: np.ndarray) -> None:
        self._keys.frombytes(keys.astype(np.int64).tobytes())
        self._values.frombytes(np.broadcast_to(values, keys.shape).tobytes())


class RewardEntries:
    """R(a, s, s', o). Wildcards are never expanded: entries are looked up for the outcomes that can happen."""

    def __init__(self, states: int, actions: int, observations: int) -> None:
        self._shape = (states, actions)
        self._strides = (states * states * observations, states * observations, observations, 1)
        # For each choice of which indices are given: keys, values and lines of succession.
        self._logs: dict[tuple[bool, ...], Any] = defaultdict(lambda: (array("q"), array("d"), array("q")))
        self._count = 0

    def set(self, indices: list[Index], values: np.ndarray) -> None:
        """`values` run over the axes that `indices` leaves out."""
        given = (*(index is not None for index in indices), *[True] * (4 - len(indices)))
        first = sum((index or 0) * stride for index, stride in zip(indices, self._strides, strict=False))
        keys, logged, order = self._logs[given]
        self._count += 1
        keys.extend(range(first, first + len(values)))
        logged.frombytes(values.tobytes())
        order.extend([self._count] * len(values))

    def expected(self, transitions: Any, emissions: Any) -> np.ndarray:
        """`[S, A]`: the mean over next states and observations."""
        tables = {}
        for given, log in self._logs.items():
            last = _last_of_each(np.array(log[0]))
            tables[given] = [np.array(part)[last] for part in log]
        moves, result = transitions.tocoo(), np.zeros(transitions.shape[0])
        states, actions = np.divmod(moves.row.astype(np.int64), self._shape[1])
        arrivals = moves.col.astype(np.int64) * self._shape[1] + actions
        observed = any(given[3] for given in tables)
        counts = np.diff(emissions.indptr)[arrivals] if observed else np.ones(moves.nnz, np.int64)
        if counts.sum() > MAX_OUTCOMES:
            raise InputError(f"rewards depend on the observation in more than the limit of {MAX_OUTCOMES:,} outcomes")
        for part in np.array_split(np.arange(moves.nnz), 1 + counts.sum() // 2**20):
            weights, seen = moves.data[part], np.zeros(len(part), np.int64)
            if observed:
                emitted = emissions[arrivals[part]].tocoo()
                part, weights, seen = part[emitted.row], weights[emitted.row] * emitted.data, emitted.col
            entry_rewards = self._latest(tables, np.stack([actions[part], states[part], moves.col[part], seen], 1))
            np.add.at(result, moves.row[part], weights * entry_rewards)
        return result.reshape(self._shape)

    def _latest(self, tables: dict[tuple[bool, ...], Any], cells: np.ndarray) -> np.ndarray:
        entry_rewards, latest = np.zeros(len(cells)), np.zeros(len(cells), np.int64)
        for given, (keys, values, order) in tables.items():
            wanted = cells @ (np.array(self._strides) * given)
            at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            newer = (keys[at] == wanted) & (order[at] > latest)
            entry_rewards[newer], latest[newer] = values[at[newer]], order[at[newer]]
        return entry_rewards
