"""The clock for budgets in seconds. It stands still while Numba compiles, so an empty cache shortens no search."""

import threading
import time
from typing import Any

from numba.core import event


class _Compiling(event.Listener):
    """Numba holds one lock while it compiles or loads code, and takes it again for each callee."""

    def __init__(self) -> None:
        self._lock, self._depth, self._since, self._total = threading.Lock(), 0, 0.0, 0.0

    def on_start(self, _: Any) -> None:
        with self._lock:
            self._since = self._since if self._depth else time.perf_counter()
            self._depth += 1

    def on_end(self, _: Any) -> None:
        with self._lock:
            self._total += time.perf_counter() - self._since if self._depth == 1 else 0.0
            self._depth = max(self._depth - 1, 0)

    def now(self) -> float:
        with self._lock:
            return (self._since if self._depth else time.perf_counter()) - self._total


_COMPILING = _Compiling()
event.register("numba:compiler_lock", _COMPILING)


def working_time() -> float:
    """Seconds since some fixed moment, less those that this process has spent compiling."""
    return _COMPILING.now()
