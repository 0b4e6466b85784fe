"""A POMDP as text in Cassandra's format."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

# Other programs reserve these words, and take only such names.
_RESERVED = "discount values states actions observations start include exclude uniform identity reset reward cost T O R"
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")


def _number(value: float) -> str:
    """Exact, and with no exponent, which some programs cannot read."""
    return np.format_float_positional(value, trim="0")


def _declared(noun: str, names: Sequence[Any]) -> tuple[list[str], Sequence[Any]]:
    """The lines that declare these names, and the words that entries use for them."""
    reserved = _RESERVED.split()
    if all(isinstance(name, str) and _NAME.fullmatch(name) and name not in reserved for name in names):
        return [f"{noun}: {' '.join(names)}"], names
    notes = [] if isinstance(names, range) else [f"# {position} is {name!r}" for position, name in enumerate(names)]
    return [f"{noun}: {len(names)}", *notes], range(len(names))


def lines_of(
    names: Sequence[Any], transitions: Any, emissions: Any, rewards: np.ndarray, discount: float, start: np.ndarray
) -> Iterator[str]:
    yield from (f"discount: {_number(discount)}", "values: reward")
    words = []
    for noun, given in zip(("states", "actions", "observations"), names, strict=True):
        lines, used = _declared(noun, given)
        words.append(used)
        yield from lines
    states, actions, observations = words
    yield f"start: {' '.join(map(_number, start))}"
    for keyword, matrix, columns in (("T", transitions, states), ("O", emissions, observations)):
        yield ""
        entries = matrix.tocoo()
        for row, column, value in zip(entries.row.tolist(), entries.col.tolist(), entries.data, strict=True):
            state, action = divmod(row, len(actions))
            yield f"{keyword}: {actions[action]} : {states[state]} : {columns[column]} {_number(value)}"
    yield ""
    for state, action in np.argwhere(rewards).tolist():
        yield f"R: {actions[action]} : {states[state]} : * : * {_number(rewards[state, action])}"
