"""Choosing the variables of a joint distribution by position or by name."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from dubio.core.arrays import is_series
from dubio.core.errors import InputError, counted, nearest

Names = tuple[str, ...] | None


def checked_names(names: Any, count: int) -> Names:
    if names is None:
        return None
    found = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in found) or not len(set(found)) == len(found) == count:
        raise InputError(f"names should be {counted(count, 'different string')}, one for each variable, not {names!r}")
    return found


def positions(which: Any, count: int, names: Names) -> list[int]:
    """`which` is a position, a name, a slice, or a sequence of positions and names."""
    if isinstance(which, slice):
        return list(range(count)[which])
    which = which.tolist() if hasattr(which, "tolist") else which
    found = []
    for item in which if isinstance(which, Iterable) and not isinstance(which, str) else [which]:
        if isinstance(item, str) and item not in (names or ()):
            raise InputError(f"no variable is named {item!r}; {nearest(item, names or ())}")
        if not isinstance(item, str) and (
            isinstance(item, bool) or not isinstance(item, Integral) or not -count <= int(item) < count
        ):
            raise InputError(f"{item!r} is not a variable: give a name, or a position from 0 to {count - 1}")
        found.append(names.index(item) if names and isinstance(item, str) else int(item) % count)
    if len(set(found)) < len(found):
        raise InputError(f"{which!r} holds a variable twice")
    return found


def evidence(given: Any, count: int, names: Names) -> tuple[list[int], list[Any], list[int]]:
    """From `{variable: value}`: the given positions, their values, and the other positions."""
    given = given.to_dict() if is_series(given) else given
    if not isinstance(given, Mapping) or any(np.ndim(value) for value in given.values()):
        raise InputError(f"give one value for each known variable, as in {{0: 1.5}}, not {given!r}")
    known = positions(list(given), count, names)
    if len(known) == count:
        raise InputError("every variable is given, so none is left to have a distribution")
    return known, list(given.values()), [position for position in range(count) if position not in known]


def names_at(names: Names, chosen: list[int]) -> Names:
    if not chosen:
        raise InputError("choose at least one variable")
    return None if names is None else tuple(names[position] for position in chosen)


def matching_order(names: Names, others: Names, count: int) -> list[int]:
    """Where another distribution keeps each of these variables. Without names on both sides, position decides."""
    return list(range(count)) if names is None or others is None else positions(names, count, others)
