"""Keeps the last few slow traces, for a fit of the same program to the same data."""

import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from dubio.compiler.graph import Unsupported
from dubio.compiler.paths import Path
from dubio.core.snapshot import Snapshot
from dubio.inference.programs.density import Density

SLOW = 0.2  # seconds


class _Entry(NamedTuple):
    form: Hashable
    snapshot: Snapshot
    path: Path


KEPT = deque[_Entry](maxlen=4)


def reuse(density: Density, purpose: Hashable, trace: Callable[[], Path], adopt: Callable[[Path], None]) -> None:
    """Adopt `trace()`; or what it gave before, if nothing that the program can reach has changed since.

    `adopt` raises `Unsupported` for a path that disagrees with the program, as after a change in a file that it reads.
    """
    form, program = (purpose, tuple(density.raw), density.jacobian, density.batching), density.program
    if candidates := [entry for entry in KEPT if entry.form == form]:
        now = Snapshot(program.function, program.arguments)
        for entry in (entry for entry in candidates if now.equals(entry.snapshot)):
            try:
                return adopt(entry.path)
            except Unsupported:
                KEPT.clear()
    began = time.perf_counter()
    path = trace()
    is_slow = time.perf_counter() - began > SLOW
    adopt(path)
    if is_slow and not density.sites.parameters:  # those lie in Pyro's own store
        KEPT.appendleft(_Entry(form, Snapshot(program.function, program.arguments), path))
