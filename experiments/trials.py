"""Runs one trial, on its own random streams and a fixed number of threads."""

import tempfile
import time
import traceback
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)
import torch
from threadpoolctl import threadpool_limits

from dubio.core.errors import ConvergenceWarning
from dubio.core.randomness import derive
from dubio.experiments.config import Trial, parse_config
from dubio.experiments.tasks.base import Row, Streams


class Outcome(NamedTuple):
    rows: list[Row]
    warnings: list[str]
    seconds: float
    fitted: bytes = b""
    failure: str = ""  # a traceback


def run_trial(trial: Trial, threads: int) -> Outcome:
    task, arm, seed = trial
    streams = Streams(derive(seed, "task", task.name), derive(seed, "arm", task.name, arm.name))
    began, threads_before = time.perf_counter(), torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with threadpool_limits(threads), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            rows, fitted = task.run(arm, streams)
        with tempfile.TemporaryDirectory() as folder:
            fitted.save(path := Path(folder) / "fitted.dubio")
            contents = path.read_bytes()
    except Exception:
        return Outcome([], [], time.perf_counter() - began, failure=traceback.format_exc())
    finally:
        torch.set_num_threads(threads_before)
    messages = list(dict.fromkeys(str(warning.message) for warning in caught))
    return Outcome(rows, messages, time.perf_counter() - began, contents)


@cache
def _trials_of(config: str, folder: Path) -> tuple[list[Trial], int]:
    experiment = parse_config(config, "", folder)
    return experiment.trials(), experiment.threads


def run_in_worker(config: str, folder: Path, position: int) -> Outcome:
    """A worker rebuilds the trial from the resolved config, so nothing of the user's has to be pickled."""
    trials, threads = _trials_of(config, folder)
    return run_trial(trials[position], threads)
