"""Trials in child processes, here or on a cluster's worker. This loads nothing heavy until a trial runs.

A trial has its process to itself, because threads, warnings and global generators belong to the whole process.
"""

import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

import loky
from tqdm import tqdm

from dubio.core.errors import counted
from dubio.core.progress import note
from dubio.experiments.execution.jobs import Job, TrialIndex, TrialResult

ATTEMPTS = 3
WORKER_DIED = "the process that ran it died each time; it may have crashed, or run out of memory"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
_cached_job: list[Job] = []
_this_thread = threading.local()


def _wait_for_end_of(parent: int) -> None:
    if sys.platform == "win32":
        # There getppid() outlives the parent, and in a virtual environment it names a launcher that stands between.
        import _winapi

        with suppress(OSError):  # it has ended already
            _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.2)


def _initialize_worker(parent: int) -> None:
    os.dup2(2, 1)  # standard output is kept for the results
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak

    def end_with_parent() -> None:
        _wait_for_end_of(parent)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(job: Job | None, index: TrialIndex) -> TrialResult | None:
    """A job is sent once. None says that this process is a fresh one, which never got it."""
    from dubio.experiments.execution.trials import run_job

    _cached_job[:] = [job] if job else _cached_job
    return run_job(_cached_job[0], index) if _cached_job else None


class _WorkerProcess:
    """One process, which is replaced if it dies. It has an executor of its own, so that no other dies with it."""

    def __init__(self) -> None:
        self._executor: Any = None
        self._sent_job: Job | None = None
        self._stopped, self._lock = False, threading.Lock()

    def run(self, job: Job, index: TrialIndex) -> TrialResult:
        if self._sent_job and self._sent_job.threads != job.threads:
            self._end()
        for _ in range(ATTEMPTS):
            try:
                result = self._submit(job, index).result() if self._sent_job == job else None
                if result is None:
                    self._sent_job = None
                    result = self._submit(job, index).result()
                self._sent_job = job
                return result
            except BrokenExecutor:
                self._end(kill=True)
        return TrialResult.failed(WORKER_DIED)

    def stop(self, *, kill: bool) -> None:
        self._stopped = True
        self._end(kill)

    def _submit(self, job: Job, index: TrialIndex) -> "Future[Any]":
        with self._lock:
            if self._stopped:
                raise InterruptedError("the run has stopped")
            if self._executor is None:
                settings = dict.fromkeys(_THREAD_SETTINGS, str(job.threads))
                self._executor = loky.ProcessPoolExecutor(
                    1, initializer=_initialize_worker, initargs=(os.getpid(),), env=settings
                )
            return self._executor.submit(_run, None if self._sent_job else job, index)

    def _end(self, kill: bool = False) -> None:
        with self._lock:
            if self._executor is not None:
                self._executor.shutdown(kill_workers=kill)
            self._executor = self._sent_job = None


def run_in_child(job: Job, index: TrialIndex) -> TrialResult:
    """What a cluster's worker calls. Each of its threads keeps one child from trial to trial."""
    # Dask's workers are daemons, which may have no children lest those outlive them. These end with their parent.
    multiprocessing.current_process().daemon = False
    return vars(_this_thread).setdefault("child", _WorkerProcess()).run(job, index)


def in_processes(
    job_for: Callable[[int], Job], indices: Sequence[TrialIndex], jobs: int, threads: int
) -> Iterator[tuple[TrialIndex, TrialResult]]:
    """Each trial's result as it ends. `job_for` packs a task."""
    cores = loky.cpu_count()
    if min(jobs, len(indices)) > (fitting := max(1, cores // threads)):
        note(f"running {fitting} at once, not {jobs}: {counted(cores, 'core')}, {counted(threads, 'thread')} a trial")
    children = [_WorkerProcess() for _ in range(min(jobs, fitting))]
    idle, waiting = list(children), deque(indices)
    running: dict[Future[TrialResult], tuple[_WorkerProcess, TrialIndex]] = {}
    with ThreadPoolExecutor(len(children)) as pool:
        try:
            while waiting or running:
                while waiting and idle:
                    child, index = idle.pop(), waiting.popleft()
                    running[pool.submit(child.run, job_for(index.task), index)] = child, index
                # On Windows a wait without a limit does not hear Ctrl-C.
                for future in wait(running, 0.5, FIRST_COMPLETED).done:
                    child, index = running.pop(future)
                    idle.append(child)
                    yield index, future.result()
        finally:
            for child in children:
                child.stop(kill=child not in idle)
