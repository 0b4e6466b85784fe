"""The exceptions and warnings that users can catch, and the phrases that their messages share."""

import difflib
import warnings
from collections.abc import Collection, Iterable, Sequence
from inspect import currentframe


class InputError(ValueError):
    """Data, settings or a file that dubio cannot use. The message names the cause and the place."""


class SpaceExhausted(InputError):
    """Every setting in a search space has been tried or is pending."""


class Unavailable(InputError, AttributeError):
    """A posterior lacks an optional capability. Being an AttributeError lets `hasattr` ask for one."""


class MissingHook(InputError, TypeError):
    """A user's subclass lacks something that its base class asks for."""


class ConvergenceWarning(UserWarning):
    """A fit finished, but its result should not be trusted as it is."""


def warn(message: str, category: type[Warning] = ConvergenceWarning) -> None:
    """Warn at the user's own line, however deep inside dubio the cause was found."""
    frame, level = currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("dubio."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest valid spelling, or else all of them."""
    valid = sorted(choices)
    close = difflib.get_close_matches(word.lower(), valid, n=1, cutoff=0.5)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(valid)}" if valid else "there are none to choose from"


def listing(items: Sequence[object], most: int = 6) -> str:
    """The first few items, and a count of the rest."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def rows_text(rows: Collection[object]) -> str:
    return f"{'row' if len(rows) == 1 else 'rows'} {listing(list(rows))}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
