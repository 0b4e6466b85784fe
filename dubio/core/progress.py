"""Progress bars on standard error, shown only once work has proved to be long."""

import sys
from functools import cache

from tqdm import tqdm


def progress(description: str, total: int | None, unit: str = "step") -> tqdm:
    # A log file gets a line now and then; a terminal gets a live bar.
    delay, interval = (1.5, 0.2) if sys.stderr.isatty() else (15.0, 15.0)
    return tqdm(desc=description, total=total, unit=unit, delay=delay, mininterval=interval, leave=False)


@cache
def note(message: str) -> None:
    """One line on standard error, once in a process."""
    print(f"dubio: {message}", file=sys.stderr)
