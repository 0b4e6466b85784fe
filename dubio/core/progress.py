"""Progress bars on standard error, shown only once work has proved to be long."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tqdm import tqdm

_LOG_INTERVAL = 15.0  # seconds between lines in a file


class _LoggedBar(tqdm):
    """For a file, which cannot take back what is written: whole lines, and nothing to erase at the end."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and self.fp is not None:
            self.fp.write(f"{self}\n")
            self.fp.flush()
        return False


def _is_live() -> bool:
    """Whether standard error is a terminal or a notebook, where a line can be written over."""
    return type(sys.stderr).__module__.startswith("ipykernel") or getattr(sys.stderr, "isatty", bool)()


def _bar(description: str, **options: Any) -> tqdm:
    silent = {"disable": True} if sys.stderr is None else {}  # as under pythonw on Windows
    return (tqdm if _is_live() else _LoggedBar)(desc=description, leave=False, **silent, **options)


def progress(description: str, total: int | None, unit: str = "step") -> tqdm:
    if _is_live():
        return _bar(description, total=total, unit=unit, delay=1.5, mininterval=0.2)
    form = "{desc}: {n_fmt} of {total_fmt} {unit}s, {elapsed}, {remaining} left{postfix}"
    form = form if total else "{desc}: {n_fmt} {unit}s, {elapsed}{postfix}"
    seconds = dict.fromkeys(("delay", "mininterval", "maxinterval"), _LOG_INTERVAL)
    return _bar(description, total=total, unit=unit, bar_format=form, **seconds)


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """The time that has passed, for work that has no steps to count."""
    ended, began = threading.Event(), time.monotonic()
    delay, interval = (1.5, 0.5) if _is_live() else (_LOG_INTERVAL / 3, _LOG_INTERVAL)

    def line() -> str:
        return f"{description}: {time.monotonic() - began:.0f} s"

    def show() -> None:
        if not ended.wait(delay):
            with _bar(line(), bar_format="{desc}") as bar:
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
