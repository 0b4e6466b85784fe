"""Runs one trial, on its own random streams and a fixed number of threads."""

import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from functools import lru_cache
from pathlib import Path

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)
import torch
from threadpoolctl import ThreadpoolController

from dubio.core.errors import ConvergenceWarning
from dubio.core.randomness import derive
from dubio.experiments.experiment import Trial
from dubio.experiments.outcomes import Outcome
from dubio.experiments.own_imports import IMPORTS
from dubio.experiments.provenance import versions
from dubio.experiments.tasks.base import Streams


@lru_cache(1)
def _thread_pools(modules_loaded: int) -> ThreadpoolController:
    """Looking for them takes longer than a small trial, and only an import can bring a new one."""
    return ThreadpoolController()


@contextmanager
def _limited(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with _thread_pools(len(sys.modules)).limit(limits=threads):
            yield
    finally:
        torch.set_num_threads(before)


def run_trial(trial: Trial, threads: int) -> Outcome:
    task, arm, seed = trial
    streams = Streams(derive(seed, "task", task.name), derive(seed, "arm", task.name, arm.name))
    began = time.perf_counter()
    try:
        # The user's code may change folder, and print: standard output is kept for the results.
        with _limited(threads), IMPORTS.in_trial(streams.arm), chdir(Path.cwd()), redirect_stdout(sys.stderr):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", ConvergenceWarning)
                began = time.perf_counter()
                found, fitted = task.run(arm, streams)
                seconds = time.perf_counter() - began
            rows = [(int(step), metric, float(value)) for step, metric, value in found]
            with tempfile.TemporaryDirectory() as folder:
                fitted.save(path := Path(folder) / "fitted.dubio")
                contents = path.read_bytes()
    except (Exception, SystemExit):
        return Outcome.failed(traceback.format_exc(), time.perf_counter() - began)
    messages = list(dict.fromkeys(str(warning.message) for warning in caught))
    return Outcome(rows, messages, seconds, versions(), contents)
