"""Hands a function's chunks to threads. They are torch's OpenMP threads, which wait for work without sleeping."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch

from dubio.compiler.assembly import Assembly, Value

BLOCKS = ("inputs", "outputs", "work", "data")
PARAMETERS = ", ".join(f"ptr noalias %{name}" for name in BLOCKS)
CORES = ContextVar[int]("the cores that one call may use, if not all of torch's", default=0)
_OPENMP = ("GOMP_parallel", "omp_get_wtime")
HEADER = 1 + len(_OPENMP)  # `work` begins with the number of threads and those functions' addresses
_PATIENCE = 16  # on a busy machine threads wait for each other; time lost so is followed by this much more without them


@cache
def _openmp() -> list[int]:
    """An address is 0 where torch was built without GNU's or LLVM's OpenMP."""
    library = ctypes.CDLL(torch._C.__file__)
    return [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0 for name in _OPENMP]


def cores() -> int:
    return CORES.get() or torch.get_num_threads()


def fill_header(work: np.ndarray, chunks: int) -> None:
    threads = min(chunks, cores()) if all(_openmp()) else 1
    work[:HEADER].view(np.int64)[:] = threads, *_openmp()


@contextmanager
def for_each_chunk(code: Assembly, chunks: int, timings: Value) -> Iterator[Value]:
    """Runs the body for 0, 1, ... below `chunks`. It is a function of its own, which sees only the four blocks.

    `timings` points to two numbers that start at zero and last from call to call.
    """
    body, member = code.name("@chunk"), code.name("@member")
    with code.function(f"{body}({PARAMETERS}, i64 %chunk)"):
        yield Value(code, "%chunk", 1, "i64")
    with code.function(f"{member}(ptr %job)"):
        job = Value(code, "%job", 1, "ptr")
        blocks = [code.load(code.offset(job, position), 1, "ptr") for position in range(len(BLOCKS))]
        with code.repeat() as go_on:
            chunk = code.value(f"atomicrmw add {code.offset(job, len(BLOCKS))}, i64 1 monotonic", 1, "i64")
            with code.when(chunk.binary("icmp slt", chunks)):
                code.line(f"call void {body}({', '.join(map(str, [*blocks, chunk]))})")
            go_on(chunk.binary("icmp slt", chunks - 1))
    job = code.array(len(BLOCKS) + 1)
    for position, value in enumerate([*(Value(code, f"%{name}", 1, "ptr") for name in BLOCKS), chunk.like(0)]):
        code.store(value, code.offset(job, position))
    _run_team(code, member, job, timings)


def _run_team(code: Assembly, member: str, job: Value, timings: Value) -> None:
    work, owing = Value(code, "%work", 1, "ptr"), code.offset(timings, 1)
    threads = code.load(work, 1, "i64").convert("trunc", "i32")
    with code.when(threads.binary("icmp sgt", 1)):
        parallel, clock = (code.load(code.offset(work, position), 1, "ptr").name for position in (1, 2))
        alone, debt, began = code.load(timings), code.load(owing), code.value(f"call double {clock}()")
        together = (alone > 0).binary("and", debt.binary("fcmp ole", 0))
        with code.when(together):
            code.line(f"call void {parallel}(ptr {member}, {job}, {threads}, i32 0)")
        code.line(f"call void {member}({job})")
        took = code.value(f"call double {clock}()") - began
        code.store(together.select(alone, (alone > 0).binary("and", alone < took).select(alone, took)), timings)
        code.store(together.select((took - alone) * _PATIENCE, debt - took), owing)
    code.line(f"call void {member}({job})")  # which finds nothing left to do, if it has run already
