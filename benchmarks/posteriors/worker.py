"""A process for one library, which keeps what it has compiled, so that all compiling can be done before any timing."""

import functools
import logging
import math
import multiprocessing
import os
import warnings
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.posteriors.data import load
from benchmarks.posteriors.samplers import LIBRARIES, Run, Sampler, length_of


def _quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


@functools.cache
def _model(library: str, folder: Path, name: str) -> Any:
    return LIBRARIES[library](name, load(folder, name)[0], length_of(name))


@functools.cache
def _sampler(library: str, folder: Path, name: str, mass: str) -> Sampler:
    return _model(library, folder, name).sampler(mass)


def _compile(library: str, folder: Path, name: str, mass: str) -> None:
    sampler = _sampler(library, folder, name, mass)
    if library == "dubio":  # it compiles when it first runs
        sampler(0, math.inf)


def _run(library: str, folder: Path, name: str, mass: str, seed: int, limit: float) -> Run:
    return _sampler(library, folder, name, mass)(seed, limit)


class Worker:
    def __init__(self, library: str, folder: Path) -> None:
        self._library, self._folder = library, folder
        self._pool: ProcessPoolExecutor | None = None

    def _submit(self, function: Any, *args: Any) -> Future:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quiet)
        return self._pool.submit(function, self._library, self._folder, *args)

    def compile(self, name: str, mass: str) -> Future:
        return self._submit(_compile, name, mass)

    def run(self, name: str, mass: str, seed: int, limit: float) -> Run | None:
        """None if the run is cut off, after `limit` seconds."""
        try:
            return self._submit(_run, name, mass, seed, limit).result()
        except TimeoutError:
            if self._pool and self._library == "numpyro":  # nothing else stops JAX
                self._pool.submit(os._exit, 0)
                self.stop()
            return None

    def stop(self) -> None:
        """End the process. The next call starts another."""
        if self._pool:
            self._pool.shutdown()
            self._pool = None
