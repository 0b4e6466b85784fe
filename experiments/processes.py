"""Trials in local processes. Each has an executor of its own, so that one's death touches no other's trial."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from functools import lru_cache
from typing import Any

import loky

from dubio.core.errors import counted
from dubio.core.progress import note
from dubio.experiments.experiment import Experiment
from dubio.experiments.parcels import Parcel, Ticket, run_from
from dubio.experiments.trials import Outcome

ATTEMPTS = 3
KILLS_ITS_WORKER = "the process that ran it died each time; it may have crashed, or run out of memory"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_held: list[Parcel] = []


def _begin(parent: int) -> None:
    os.dup2(2, 1)  # standard output is kept for the results

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(parcel: Parcel | None, ticket: Ticket) -> Outcome | None:
    """A parcel is sent once. None says that this process is a fresh one, which never got it."""
    _held[:] = [parcel] if parcel else _held
    return run_from(_held[0], ticket) if _held else None


class _Worker:
    def __init__(self, threads: int) -> None:
        settings = dict.fromkeys(_THREAD_SETTINGS, str(threads))
        self.executor = loky.ProcessPoolExecutor(1, initializer=_begin, initargs=(os.getpid(),), env=settings)
        self.task: int | None = None


def in_processes(experiment: Experiment, tickets: Sequence[Ticket], jobs: int) -> Iterator[tuple[Ticket, Outcome]]:
    """Each trial's outcome as it ends."""
    cores, threads = loky.cpu_count(), experiment.threads
    if min(jobs, len(tickets)) > (fitting := max(1, cores // threads)):
        note(f"running {fitting} at once, not {jobs}: {counted(cores, 'core')}, {counted(threads, 'thread')} a trial")
    parcel = lru_cache(2)(lambda task: Parcel(experiment, task, shares_disk=True))
    idle = [_Worker(threads) for _ in range(min(jobs, fitting, len(tickets)))]
    waiting, deaths = deque(tickets), Counter[Ticket]()
    running: dict[Future[Any], tuple[_Worker, Ticket]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                worker, ticket = idle[-1], waiting.popleft()
                try:
                    future = worker.executor.submit(
                        _run, None if worker.task == ticket.task else parcel(ticket.task), ticket
                    )
                except BrokenExecutor as error:
                    (future := Future()).set_exception(error)
                worker.task, running[future] = ticket.task, (idle.pop(), ticket)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                worker, ticket = running.pop(future)
                if died := isinstance(future.exception(), BrokenExecutor):
                    worker.executor.shutdown(kill_workers=True)
                    worker, deaths[ticket] = _Worker(threads), deaths[ticket] + 1
                idle.append(worker)
                if deaths[ticket] == ATTEMPTS:
                    yield ticket, Outcome.failed(KILLS_ITS_WORKER)
                elif died or (outcome := future.result()) is None:
                    worker.task = None
                    waiting.appendleft(ticket)
                else:
                    yield ticket, outcome
    finally:
        for worker in idle:
            worker.executor.shutdown()
        for worker, _ in running.values():
            worker.executor.shutdown(kill_workers=True)
