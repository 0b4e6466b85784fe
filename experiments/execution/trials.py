"""Runs one trial, on its own random streams and a fixed number of threads."""

import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
import scipy.linalg  # noqa: F401  (its BLAS must be loaded before its threads can be limited)
import torch
from threadpoolctl import ThreadpoolController

from dubio._version import __version__
from dubio.core.errors import ConvergenceWarning, InputError
from dubio.core.randomness import derive
from dubio.experiments.config.experiment import TrialSpec
from dubio.experiments.config.provenance import versions
from dubio.experiments.execution.jobs import Job, TrialIndex, TrialResult
from dubio.experiments.tasks.base import Trial
from dubio.experiments.user_code.files import unpacked
from dubio.experiments.user_code.imports import IMPORTS
from dubio.experiments.user_code.sources import SourceFile


@lru_cache(1)
def _thread_pools(modules_loaded: int) -> ThreadpoolController:
    """Looking for them takes longer than a small trial, and only an import can bring a new one."""
    return ThreadpoolController()


@contextmanager
def _thread_limit(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(threads)
        with _thread_pools(len(sys.modules)).limit(limits=threads):
            yield
    finally:
        torch.set_num_threads(before)


def run_trial(spec: TrialSpec, threads: int) -> TrialResult:
    task, arm, seed = spec
    trial = Trial(derive(seed, "task", task.name), derive(seed, "arm", task.name, arm.name))
    began = time.perf_counter()
    try:
        with (
            _thread_limit(threads),
            IMPORTS.in_trial(trial.arm_seed),
            chdir(Path.cwd()),  # the user's code may change folder
            redirect_stdout(sys.stderr),  # and print, but standard output is kept for the results
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", ConvergenceWarning)
            began = time.perf_counter()
            task.run(arm, trial)
            seconds = time.perf_counter() - began - trial._seconds_saving
        if not trial._rows:
            raise InputError(f"{type(task).__name__}.run recorded nothing; call trial.log(metric, value) in it")
    except (Exception, SystemExit):
        return TrialResult.failed(traceback.format_exc(), time.perf_counter() - began)
    messages = list(dict.fromkeys(str(warning.message) for warning in caught))
    return TrialResult(trial._rows, messages, seconds, versions(), trial._saved_name, trial._saved)


@lru_cache(1)
def _unpacked_job(job: Job) -> tuple[Any, Path]:
    """The task and its arms, and the folder to work in, which stands for the user's if the disk is not shared."""

    if job.version != __version__:
        raise InputError(f"the worker has dubio {__version__}, not {job.version}; install the same")
    home = None
    if job.folders is None:
        home = unpacked(job.files | {name: contents for name, (_, contents, _) in job.sources.items()})
    sources = {
        name: SourceFile(home / name if home else Path(path), contents, digest)
        for name, (path, contents, digest) in job.sources.items()
    }
    if IMPORTS.owner != job.code:
        IMPORTS.forget()
        IMPORTS.add([home] if home else [Path(folder) for folder in job.folders or ()], sources)
        IMPORTS.owner = job.code
    with chdir(home or Path.cwd()):
        for module in job.modules:
            # One that only loads data may not import here. If a trial needs it, that trial will say what is wrong.
            with suppress(Exception, SystemExit), IMPORTS.importing():
                import_module(module)
        with IMPORTS.importing():
            contents, default_type = cloudpickle.loads(job.contents)
    IMPORTS.default_type = default_type
    return contents, home or Path.cwd()


def run_job(job: Job, index: TrialIndex) -> TrialResult:

    try:
        (task, arms), home = _unpacked_job(job)
    except Exception:
        return TrialResult.failed(traceback.format_exc())
    with chdir(home):
        return run_trial(TrialSpec(task, arms[index.arm], index.seed), job.threads)
