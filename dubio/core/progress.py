"""Progress bars on standard error, shown only once work has proved to be long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tqdm import tqdm


def progress(description: str, total: int | None, unit: str = "step") -> tqdm:
    # A log file gets a line now and then; a terminal gets a live bar.
    delay, interval = (1.5, 0.2) if sys.stderr.isatty() else (15.0, 15.0)
    return tqdm(desc=description, total=total, unit=unit, delay=delay, mininterval=interval, leave=False)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """The time that has passed, for work that has no steps to count."""
    ended, began = threading.Event(), time.monotonic()
    delay, interval = (1.5, 0.5) if sys.stderr.isatty() else (5.0, 15.0)

    def line() -> str:
        return f"{description}: {time.monotonic() - began:.0f} s"

    def show() -> None:
        if not ended.wait(delay):
            with tqdm(desc=line(), bar_format="{desc}", leave=False) as bar:
                while not ended.wait(interval):
                    bar.set_description_str(line())

    (clock := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        clock.join()


@cache
def note(message: str) -> None:
    """One line on standard error, once in a process."""
    print(f"dubio: {message}", file=sys.stderr)
