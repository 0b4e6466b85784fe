"""Compiled code that outlives a fit, for agents that fit one model again and again."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_KEPT = deque[list[Any]](maxlen=16)


def kept(model: object, form: Hashable, build: Callable[[], T], is_right: Callable[[T], bool]) -> T | None:
    """What `build` gave before for this very model and form, or else gives now; or None if neither `is_right`.

    A program may read a value that has changed since, so old code is checked like new.
    """
    entry = next((entry for entry in list(_KEPT) if entry[0] is model and entry[1] == form), None)
    if entry and is_right(entry[2]):
        return entry[2]
    built = build()
    if entry:
        entry[2] = built
    else:
        _KEPT.appendleft([model, form, built])
    return built if is_right(built) else None
