"""What the statements of a file in Cassandra's format mean. See docs/pomdps.md."""

from functools import cached_property
from typing import Any

import numpy as np

from dubio.core.errors import InputError, nearest, warn
from dubio.models.pomdp.entries import Index, ProbabilityEntries, RewardEntries
from dubio.models.pomdp.lexer import DECLARATIONS, Statement, is_whole, number_in, quoted, statements

MAX_FILE_BYTES = 128 * 2**20
MAX_SIZES = {"states": 1_000_000, "actions": 10_000, "observations": 100_000}
MAX_PAIRS = 10_000_000  # states times actions
_ROUNDING, _COARSE_ROUNDING = 1e-4, 5e-3  # how far from 1 a row may sum: silently, and with a warning
_AXES = {
    "T": ("actions", "states", "states"),
    "O": ("actions", "states", "observations"),
    "R": ("actions", "states", "states", "observations"),
}


class _Declaration:
    """What a declaration gives: a count, or names."""

    def __init__(self, statement: Statement) -> None:
        words, self.noun, limit = statement.words, statement.keyword, MAX_SIZES[statement.keyword]
        counts = len(words) == 1 and not np.isnan(number_in(words[0]))
        if not words or (counts and not (is_whole(words[0].removeprefix("+")) and float(words[0]) > 0)):
            raise statement.error(f"'{self.noun}:' needs a whole number from 1 up, or a list of names")
        if (float(words[0]) if counts else len(words)) > limit:
            raise statement.error(f"there are more {self.noun} than the limit of {limit:,}")
        self.size = int(float(words[0])) if counts else len(words)
        self.names = None if counts else tuple(words)
        self.positions: dict[str, int] = {}
        for position, name in enumerate(self.names or ()):
            if name == "*" or self.positions.setdefault(name, position) != position:
                raise statement.error(f"{quoted(name)} cannot name one of the {self.noun}: it is taken", position)

    def index(self, statement: Statement, at: int) -> Index:
        if (word := statement.words[at]) in self.positions:
            return self.positions[word]
        if word == "*":
            return None
        if is_whole(word) and len(word) < 20 and int(word) < self.size:
            return int(word)
        numbered = is_whole(word) or not self.names
        advice = (
            f"they are numbered 0 to {self.size - 1}" if numbered else nearest(word[:40], list(self.positions)[:200])
        )
        raise statement.error(f"{quoted(word)} is not one of the {self.noun}; {advice}", at)

    def __getitem__(self, position: int) -> str:
        return quoted(self.names[position]) if self.names else str(position)


class _CassandraParser:
    def __init__(self) -> None:
        self.header: dict[str, Statement] = {}
        self.axes: dict[str, _Declaration] = {}
        self.tables: dict[str, Any] = {}

    def take(self, statement: Statement) -> None:
        keyword = statement.keyword.split()[0]
        if keyword in _AXES:
            self._entry(statement)
        elif (keyword in DECLARATIONS and self.tables) or (keyword == "start" and "start" in vars(self)):
            raise statement.error(f"'{keyword}:' must come before the entries that depend on it")
        elif keyword in DECLARATIONS:
            self.axes[keyword] = _Declaration(statement)
            sizes = [self.axes[noun].size for noun in ("states", "actions") if noun in self.axes]
            if np.prod(sizes) > MAX_PAIRS:
                raise statement.error(f"states times actions is more than the limit of {MAX_PAIRS:,}")
        else:
            self.header[keyword] = statement

    def finish(self, last: Statement, discount: float | None) -> dict[str, Any]:
        self._begin(last)
        if discount is None:
            if (statement := self.header.get("discount")) is None:
                raise InputError("line 1: there is no 'discount:' line; add one, or pass discount=")
            if not 0 <= (discount := float(statement.numbers(0, 1)[0])) <= 1:
                raise statement.error(f"the discount must be from 0 to 1, not {discount}")
        values = self.header.get("values")
        meaning = " ".join(values.words).lower().removesuffix("s") if values else "reward"
        if values and meaning not in ("reward", "cost"):
            raise values.error(f"'values:' must be reward or cost, not {quoted(' '.join(values.words))}")
        start, transitions, emissions = self.start, self._checked("T", last), self._checked("O", last)
        rewards = self.tables["R"].expected(transitions, emissions)
        return {
            "transitions": transitions,
            "emissions": emissions,
            "rewards": rewards if meaning == "reward" else 0 - rewards,
            "discount": discount,
            "start": start,
        } | {noun: axis.names for noun, axis in self.axes.items()}

    @cached_property
    def start(self) -> np.ndarray:
        states, statement = self.axes["states"], self.header.get("start")
        if statement is None or (statement.keyword, statement.words) == ("start", ["uniform"]):
            return np.full(states.size, 1 / states.size)
        words = statement.words
        one_state = len(words) == 1 and is_whole(words[0]) and (states.size > 1 or words == ["0"])
        if statement.keyword == "start" and not one_state and not (words and np.isnan(number_in(words[0]))):
            probs = statement.numbers(0, states.size, probabilities=True)
            _require_near_one(probs.sum(), f"line {statement.line}: the start probabilities")
            return probs / probs.sum()
        listed = np.zeros(states.size, bool)
        for index in {states.index(statement, at) for at in range(len(words))}:
            listed[index] = True
        if not (chosen := ~listed if statement.keyword == "start exclude" else listed).any():
            raise statement.error(f"'{statement.keyword}:' leaves no state to start in")
        return chosen / chosen.sum()

    def _begin(self, statement: Statement) -> None:
        if self.tables:
            return
        if absent := [noun for noun in DECLARATIONS if noun not in self.axes]:
            raise statement.error(f"'{absent[0]}:' has not been declared by this point")
        states, actions, observations = (self.axes[noun].size for noun in DECLARATIONS)
        self.tables = {
            "T": ProbabilityEntries(states, actions, states),
            "O": ProbabilityEntries(states, actions, observations),
            "R": RewardEntries(states, actions, observations),
        }

    def _entry(self, statement: Statement) -> None:
        self._begin(statement)
        keyword, count, line = statement.keyword, statement.colons + 1, statement.line
        axes, table = _AXES[keyword], self.tables[keyword]
        if not len(axes) - 2 <= count <= min(len(axes), len(statement.words)):
            form = " : ".join(noun.removesuffix("s") for noun in axes)
            raise statement.error(
                f"the form is '{keyword}: {form} number', or one or two indices fewer and more numbers"
            )
        indices = [self.axes[noun].index(statement, at) for at, noun in enumerate(axes[:count])]
        states, columns = self.axes["states"].size, self.axes[axes[-1]].size
        size = (1, columns, states * columns)[len(axes) - count]
        if keyword == "R":
            table.set(indices, statement.numbers(count, size))
            return
        action, state, column = (*indices, None, None)[:3]
        word = statement.words[count] if len(statement.words) == count + 1 and count < 3 else ""
        if word == "uniform":
            table.set_rows(state, action, np.array([1 / columns]), line)
        elif word == "reset" and keyword == "T":
            table.set_rows(state, action, self.start, line)
        elif word == "identity" and count == 1 and columns == states:
            table.set_matrix(action, np.arange(states) * (states + 1), np.ones(states), line)
        elif word in ("identity", "reset"):
            raise statement.error("'identity' stands only for a whole square matrix, and 'reset' for rows of T", count)
        else:
            values = statement.numbers(count, size, probabilities=True)
            if count == 1:
                table.set_matrix(action, np.flatnonzero(values), values[values > 0], line)
                table.set_lines(action, statement.lines(1 + columns * np.arange(states)))
            elif column is None:
                table.set_rows(state, action, values, line)
            else:
                table.set_cells(state, action, column, values[0], line)

    def _checked(self, keyword: str, last: Statement) -> Any:
        table = self.tables[keyword]
        sums = (matrix := table.matrix()).sum(1)
        errors = np.abs(sums - 1)
        worst = int(np.argmax(np.minimum(errors, 2 * _COARSE_ROUNDING)))
        state, action = divmod(worst, table.actions)
        row = f"action {self.axes['actions'][action]} and state {self.axes['states'][state]}"
        if not (line := table.lines[state, action]):
            raise last.error(f"the file ends with no {keyword} entry for {row}")
        _require_near_one(sums[worst], f"line {line}: the {keyword} probabilities for {row}")
        matrix.data /= np.repeat(sums, np.diff(matrix.indptr))
        return matrix


def _require_near_one(total: float, what: str) -> None:
    if abs(total - 1) > _COARSE_ROUNDING:
        raise InputError(f"{what} sum to {total:.7g}, not 1")
    if abs(total - 1) > _ROUNDING:
        warn(f"{what} sum to {total:.7g}; such rows were taken as rounded, and rescaled", UserWarning)


def parse(text: str, discount: float | None = None) -> dict[str, Any]:
    """The arguments of `POMDP`."""
    reader = _CassandraParser()
    for statement in statements(text):
        reader.take(statement)
    return reader.finish(statement, discount)
