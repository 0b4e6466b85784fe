"""Turns graphs into machine code, through the LLVM that Numba ships, and calls it."""

import json
import subprocess
import sys
import threading
from bisect import bisect
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from dubio.compiler.codegen import machine_code, team
from dubio.compiler.codegen.lowering import aligned_zeros, lower
from dubio.compiler.graph import Node
from dubio.compiler.loops import packed
from dubio.native import cache
from dubio.native.fingerprint import source_hash
from dubio.native.jit import call_on_rows

Handle = tuple[int, int, int]
_LONG_ASSEMBLY = (400_000, 4_000_000)  # characters; past each, careful code generation costs more than it saves
_WORTH_A_THREAD = 10**7  # operations
_INTERRUPTIBLE = 200_000  # characters; LLVM does not hear Ctrl-C, so longer code is made in a process of its own


class Executable:
    """A native function from the concatenated inputs to the concatenated `outputs`, all flat float64."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        output = packed(outputs)
        self.output_size, self._lowered = output.size, lower(output)
        self.cost = self._lowered.cost
        self._engine = _load(self._lowered.assembly)
        self._address = self._engine.get_function_address("entry")
        self._threads = threading.local()

    def handle(self) -> Handle:
        """What `native.call` needs. It is valid on the calling thread, for as long as this object lives."""
        if not hasattr(self._threads, "work"):
            self._threads.work = aligned_zeros(self._lowered.work_size)
        if self._lowered.chunks > 1:
            team.fill_header(self._threads.work, self._lowered.chunks)
        return self._address, self._threads.work.ctypes.data, self._lowered.data.ctypes.data

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """The outputs `[R, outputs]` for each row of inputs `[R, inputs]`."""
        rows, outputs = np.ascontiguousarray(rows, np.float64), np.empty((len(rows), self.output_size))

        def fill(inputs: np.ndarray, results: np.ndarray) -> None:
            call_on_rows(self.handle(), inputs, results)

        parts = min(len(rows), len(rows) * self.cost // _WORTH_A_THREAD)
        if parts < 2 or self._lowered.chunks > 1 or (parts := min(parts, team.cores())) < 2:
            fill(rows, outputs)
        else:
            with ThreadPoolExecutor(parts) as pool:
                list(pool.map(fill, np.array_split(rows, parts), np.array_split(outputs, parts)))
        return outputs


@lru_cache(maxsize=64)
def _load(assembly: str) -> Any:
    with global_compiler_lock:  # LLVM's global context is shared with Numba
        # The host, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES says otherwise.
        triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
        options = {"cpu": cpu, "features": features, "opt": 2 - bisect(_LONG_ASSEMBLY, len(assembly))}
        key = repr((source_hash(machine_code.__file__), llvm.llvm_version_info, triple, options, assembly))
        if (code := cache.fetch(key)) is None:
            cache.keep(key, code := _generated(assembly, options))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine_code.target_machine(options))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine


def _generated(assembly: str, options: dict[str, Any]) -> bytes:
    if len(assembly) < _INTERRUPTIBLE:
        return machine_code.machine_code(assembly, options)
    command, job = [sys.executable, "-P", machine_code.__file__], json.dumps([assembly, options]).encode()
    return subprocess.run(command, input=job, capture_output=True, check=True).stdout
