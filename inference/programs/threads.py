"""Runs native loops off the main thread, which stays free to show progress and to hear Ctrl-C."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from dubio.compiler.codegen import team
from dubio.core.progress import progress
from dubio.inference.programs.callback import PythonCallback

Result = TypeVar("Result")


class Stopped(Exception):
    """Raised in a worker to abandon its chain."""


@cache
def _controller(scipy_is_loaded: bool) -> ThreadpoolController:
    """Finding the libraries takes milliseconds, so it is repeated only once SciPy has brought its own BLAS."""
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keeps results independent of the number of cores, and chains from competing with BLAS for them."""
    with _controller("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas"):
        yield


def in_threads(
    target: PythonCallback,
    jobs: int,
    steps: int | None,
    description: str,
    work: Callable[[int, np.ndarray], Result],
    *,
    in_turn: bool = False,
) -> list[Result]:
    """`work(job, counter)` for each job. It counts its steps in `counter[0]`, and ends when `target.stop` is set."""
    counters = np.zeros((jobs, 16), np.int64)  # a cache line or two apart
    # Pyro's handlers are global, so eager chains take turns.
    cores = team.cores()
    workers = min(jobs, cores) if target.compiled and not in_turn else 1
    with (
        single_threaded_blas(),
        ThreadPoolExecutor(workers, initializer=team.CORES.set, initargs=(cores // workers,)) as pool,
        progress(description, steps and jobs * steps) as bar,
    ):
        try:
            futures = [pool.submit(work, job, counters[job]) for job in range(jobs)]
            while wait(futures, 0.1, FIRST_EXCEPTION).not_done:
                if any(future.done() and future.exception() for future in futures):
                    target.stop[0] = 1
                bar.update(int(counters[:, 0].sum()) - bar.n)
        except BaseException:
            target.stop[0] = 1
            raise
    for error in (target.failure, *(future.exception() for future in futures)):
        if error is not None and not isinstance(error, Stopped):
            raise error
    return [future.result() for future in futures]


def check_running(target: PythonCallback) -> None:
    if target.stop[0]:
        raise Stopped
