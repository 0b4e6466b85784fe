"""A function with Python branches, compiled once for each path that is met. Its guards say which one applies."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import carray

from dubio.compiler.codegen.executable import Executable, Handle
from dubio.compiler.graph import Node, Unsupported, lift
from dubio.compiler.primitives.routine import link
from dubio.native.jit import call

MAX_PATHS = 128
_ROW = 6  # the handles of a path's guard and of its body


class Path:
    """Groups of outputs, each compiled when it is first asked for, and the guard under which they are right."""

    def __init__(self, guard: Node | None, *groups: Sequence[Node]) -> None:
        self.has_guard = guard is not None
        self.guard: Callable[[], Executable] = cache(lambda: Executable([guard or lift(1)]))
        self.group: Callable[[int], Executable] = cache(lambda position: Executable(groups[position]))
        # A guard often needs most of the work that the outputs need.
        self.guarded: Callable[[int], Executable] = cache(lambda at: Executable([guard or lift(1), *groups[at]]))

    def holds(self, rows: np.ndarray) -> np.ndarray:
        return self.guard()(rows)[:, 0] == 1 if self.has_guard else np.ones(len(rows), bool)


class Paths:
    """`discover(inputs)` traces the path that is taken there, or gives None where the function has no value."""

    def __init__(self, first: Path, discover: Callable[[np.ndarray], Path | None]) -> None:
        self.first, self._known, self._discover = first, [first], discover
        self._lock, self._threads = threading.RLock(), threading.local()  # tracing changes global state

    def __call__(self, rows: np.ndarray, group: int, eager: Callable[[np.ndarray], Any]) -> np.ndarray:
        """A group's outputs for each row of inputs. `eager` gives those of a row to which no path applies."""
        if not self.first.has_guard:
            return self.first.group(group)(rows)
        if group:
            found = self.first.guarded(group)(rows)
            results, pending, tried = found[:, 1:], np.flatnonzero(found[:, 0] != 1), 1
        else:  # which native loops call too, so it has code of its own anyway
            results, pending, tried = np.empty((len(rows), self.first.group(0).output_size)), np.arange(len(rows)), 0
        with self._lock:
            while pending.size:
                if tried == len(self._known) and not self._add_path(rows[pending[0]]):
                    results[pending[0]], pending = eager(rows[pending[0]]), pending[1:]
                    continue
                holds = (path := self._known[tried]).holds(rows[pending])
                if holds.any():
                    results[pending[holds]] = path.group(group)(rows[pending[holds]])
                pending, tried = pending[~holds], tried + 1
            if hasattr(self._threads, "table"):
                self._fill_table()
        return results

    def covers(self, inputs: np.ndarray) -> bool:
        return any(path.holds(inputs[None])[0] for path in self._known)

    def handle(self, fallback: Handle) -> Handle:
        """The first group for native loops on this thread. On a path that is new to the thread it calls `fallback`."""
        if not self.first.has_guard:
            return self.first.group(0).handle()
        if not hasattr(self._threads, "table"):
            self._threads.table = np.array([0, *fallback, *[0] * (_ROW * MAX_PATHS)], np.int64)
            with self._lock:
                self._fill_table()
        return link(dispatch, 4, 0).address, self._threads.table.ctypes.data, 0

    def _add_path(self, inputs: np.ndarray) -> bool:
        path = self._discover(inputs)
        if path is None or not path.holds(inputs[None])[0]:  # on a boundary, rounding can decide either way
            return False
        if len(self._known) == MAX_PATHS:
            raise Unsupported(f"its branches or masks on parameters take more than {MAX_PATHS} paths; use torch.where")
        self._known.append(path)
        return True

    def _fill_table(self) -> None:
        table = self._threads.table
        for position, path in enumerate(self._known[table[0] :], table[0]):
            table[4 + _ROW * position :][:_ROW] = *path.guard().handle(), *path.group(0).handle()
        table[0] = len(self._known)


def dispatch(inputs: Any, outputs: Any, work: Any, _: Any) -> None:
    """Its work is a table: the number of paths, the fallback's handle, and a row for each path."""
    table, x, y = carray(work, 4 + _ROW * MAX_PATHS).view(np.int64), carray(inputs, 1), carray(outputs, 1)
    for row in range(4, 4 + _ROW * table[0], _ROW):
        call((table[row], table[row + 1], table[row + 2]), x, y)
        if y[0] == 1:
            call((table[row + 3], table[row + 4], table[row + 5]), x, y)
            return
    call((table[1], table[2], table[3]), x, y)
