"""Trials on a Dask cluster, whose workers need dubio but no shared disk."""

import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from typing import Any

from dubio.core.errors import InputError
from dubio.core.progress import note
from dubio.experiments.config.experiment import Experiment
from dubio.experiments.execution.jobs import Job, TrialIndex, TrialResult
from dubio.experiments.execution.processes import WORKER_DIED, run_in_child

_SECONDS_TO_CONNECT = 10


@contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """A client of the scheduler at an address, or of a Dask cluster object."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('a cluster needs Dask: pip install "dubio[cluster]"') from None
    if not cluster:  # Dask would start a cluster of its own
        raise InputError("the cluster's address is empty; it looks like tcp://HOST:8786")
    try:
        client = Client(cluster, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {cluster}: {error}") from None
    with client:
        yield client


def on_cluster(
    experiment: Experiment, indices: Sequence[TrialIndex], client: Any
) -> Iterator[tuple[TrialIndex, TrialResult]]:
    """Each trial's result as it ends. The scheduler runs a lost worker's trials again."""

    @lru_cache(2)
    def job_for(task: int) -> Any:
        # As a task's result, unlike scattered data, it can be made again when the workers that hold it are lost.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            packed = Job(experiment, task, shares_disk=False)
            return client.submit(copy, packed, key=f"job-{packed.token}")

    try:
        suspects = []
        for index, result in _submitted(client, job_for, indices):
            if result is None:
                suspects.append(index)
            else:
                yield index, result
        # Dask blames all the trials that a dying worker held, so each gets another chance alone.
        for suspect in suspects:
            job_for.cache_clear()
            for index, result in _submitted(client, job_for, [suspect]):
                yield index, result or TrialResult.failed(WORKER_DIED)
    except Exception as error:
        if client.status == "running" and not isinstance(error, OSError | CancelledError):
            raise
        raise InputError("lost the Dask scheduler; finished trials are kept, so run again to go on") from error


def _submitted(
    client: Any, job_for: Any, indices: Sequence[TrialIndex]
) -> Iterator[tuple[TrialIndex, TrialResult | None]]:
    """Keeps each worker busy with little queued, so that workers who join later get their share."""
    from distributed import KilledWorker

    waiting, running = deque(indices), dict[Any, TrialIndex]()
    threads, counted_at, ended = 0, -1.0, threading.Event()
    while waiting or running:
        if time.monotonic() > counted_at + 1:
            threads, counted_at = sum(client.nthreads().values()), time.monotonic()
            if not threads:
                note("the cluster has no workers yet; waiting for one")
        # A cluster that grows on demand must see more work than it has room for.
        while waiting and len(running) < 2 * threads + 2:
            index = waiting.popleft()
            future = client.submit(run_in_child, job_for(index.task), index, key=f"trial-{uuid.uuid4().hex}")
            future.add_done_callback(lambda _: ended.set())
            running[future] = index
        ended.wait(1)
        ended.clear()
        for future in [future for future in running if future.done()]:
            try:
                result = future.result()
            except KilledWorker:
                result = None
            except (OSError, CancelledError):
                raise
            except Exception as error:
                raise InputError(f"a worker cannot run dubio ({error!r}); install it there, as it is here") from error
            yield running.pop(future), result
