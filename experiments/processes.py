"""Trials in child processes, here or on a cluster's worker. This loads nothing heavy until a trial runs.

A trial has its process to itself, because threads, warnings and global generators belong to the whole process.
"""

import multiprocessing
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from typing import Any

import loky
from tqdm import tqdm

from dubio.core.errors import counted
from dubio.core.progress import note
from dubio.experiments.outcomes import Outcome
from dubio.experiments.parcels import Parcel, Ticket, run_from

ATTEMPTS = 3
KILLS_ITS_WORKER = "the process that ran it died each time; it may have crashed, or run out of memory"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_held: list[Parcel] = []
_this_thread = threading.local()


def _begin(parent: int) -> None:
    os.dup2(2, 1)  # standard output is kept for the results
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(parcel: Parcel | None, ticket: Ticket) -> Outcome | None:
    """A parcel is sent once. None says that this process is a fresh one, which never got it."""
    _held[:] = [parcel] if parcel else _held
    return run_from(_held[0], ticket) if _held else None


class _Child:
    """One process, which is replaced if it dies. It has an executor of its own, so that no other dies with it."""

    def __init__(self) -> None:
        self._executor: Any = None
        self._holds: Parcel | None = None
        self._stopped, self._lock = False, threading.Lock()

    def run(self, parcel: Parcel, ticket: Ticket) -> Outcome:
        if self._holds and self._holds.threads != parcel.threads:
            self._end()
        for _ in range(ATTEMPTS):
            try:
                outcome = self._submit(parcel, ticket).result() if self._holds == parcel else None
                if outcome is None:
                    self._holds = None
                    outcome = self._submit(parcel, ticket).result()
                self._holds = parcel
                return outcome
            except BrokenExecutor:
                self._end(kill=True)
        return Outcome.failed(KILLS_ITS_WORKER)

    def stop(self, *, kill: bool) -> None:
        self._stopped = True
        self._end(kill)

    def _submit(self, parcel: Parcel, ticket: Ticket) -> "Future[Any]":
        with self._lock:
            if self._stopped:
                raise InterruptedError("the run has stopped")
            if self._executor is None:
                settings = dict.fromkeys(_THREAD_SETTINGS, str(parcel.threads))
                self._executor = loky.ProcessPoolExecutor(1, initializer=_begin, initargs=(os.getpid(),), env=settings)
            return self._executor.submit(_run, None if self._holds else parcel, ticket)

    def _end(self, kill: bool = False) -> None:
        with self._lock:
            if self._executor is not None:
                self._executor.shutdown(kill_workers=kill)
            self._executor = self._holds = None


def run_in_child(parcel: Parcel, ticket: Ticket) -> Outcome:
    """What a cluster's worker calls. Each of its threads keeps one child from trial to trial."""
    # Dask's workers are daemons, which may have no children lest those outlive them. These end with their parent.
    multiprocessing.current_process().daemon = False
    return vars(_this_thread).setdefault("child", _Child()).run(parcel, ticket)


def in_processes(
    parcel: Callable[[int], Parcel], tickets: Sequence[Ticket], jobs: int, threads: int
) -> Iterator[tuple[Ticket, Outcome]]:
    """Each trial's outcome as it ends. `parcel` packs a task."""
    cores = loky.cpu_count()
    if min(jobs, len(tickets)) > (fitting := max(1, cores // threads)):
        note(f"running {fitting} at once, not {jobs}: {counted(cores, 'core')}, {counted(threads, 'thread')} a trial")
    children = [_Child() for _ in range(min(jobs, fitting))]
    idle, waiting, running = list(children), deque(tickets), dict[Future[Outcome], tuple[_Child, Ticket]]()
    with ThreadPoolExecutor(len(children)) as pool:
        try:
            while waiting or running:
                while waiting and idle:
                    child, ticket = idle.pop(), waiting.popleft()
                    running[pool.submit(child.run, parcel(ticket.task), ticket)] = child, ticket
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    child, ticket = running.pop(future)
                    idle.append(child)
                    yield ticket, future.result()
        finally:
            for child in children:
                child.stop(kill=child not in idle)
