import os
import platform
import subprocess
import sys

import pytest
import torch

from dubio.compiler import tracing
from dubio.compiler.codegen import executable
from dubio.compiler.codegen.lowering import lower
from dubio.compiler.loops import packed
from tests.checks import python

SCRIPT = """
import numpy as np, torch
from dubio.compiler import tracing
from dubio.compiler.codegen import executable
built = []
build = executable._generated
executable._generated = lambda *args: built.append(1) or build(*args)
scale = torch.tensor([2.0, 3.0, {}], dtype=torch.float64)
_, outputs, _ = tracing.trace(lambda x: [(x * scale).cumsum(0)], [torch.zeros(3, dtype=torch.float64)])
print(executable.Executable(outputs)(np.ones((1, 3)))[0, -1], len(built))
"""


def start(cache, last=4.0):
    command, environment = [sys.executable, "-c", SCRIPT.format(last)], os.environ | {"DUBIO_CACHE": str(cache)}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_cache_is_shared_by_processes_serves_other_data_and_heals(tmp_path):
    assert [process.communicate()[0].split()[0] for process in (start(tmp_path), start(tmp_path))] == ["9.0", "9.0"]
    assert start(tmp_path, last=7.5).communicate() == ("12.5 0\n", "")
    entries = sorted(tmp_path.iterdir())
    for position, entry in enumerate(entries):
        whole = entry.read_bytes()
        entry.write_bytes(whole[:100] if position == 0 else whole[:500] + bytes(200) + whole[700:])
    assert start(tmp_path).communicate()[0] == "9.0 1\n"
    assert start(tmp_path).communicate() == ("9.0 0\n", "")
    assert sorted(tmp_path.iterdir()) == entries


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "cache").communicate()[0] == "9.0 1\n"


def test_freshly_compiled_loops_give_what_cached_ones_give(tmp_path):
    code = """
import numpy as np, dubio
x = np.random.default_rng(0).normal(size=(500, 4))
method = dubio.inference.Ensemble(members=2, steps=900)
print(dubio.fit(dubio.models.NeuralNetwork(hidden=(32, 32)), x, x[:, 0] * x[:, 1], method).predict(x[:3]).mean.tolist())
"""
    fresh, cached = (python("-c", code, env=os.environ | {"DUBIO_CACHE": str(tmp_path)}) for _ in range(2))
    assert (fresh.returncode, "compiling" in fresh.stderr, "compiling" in cached.stderr) == (0, True, False)
    assert fresh.stdout == cached.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_code_is_made_for_the_processor_that_numba_is_told_of_and_cached_apart(tmp_path):
    code = """
import numpy as np, torch
from dubio.compiler import tracing
from dubio.compiler.codegen import executable
build = executable._generated
def show(assembly, options):
    machine = executable.machine_code.target_machine(options)
    print("wide" if "ymm" in machine.emit_assembly(executable.llvm.parse_assembly(assembly)) else "narrow")
    return build(assembly, options)
executable._generated = show
executable.Executable(tracing.trace(lambda x: [x.exp()], [torch.zeros(64, dtype=torch.float64)])[1])
"""
    settings = os.environ | {"DUBIO_CACHE": str(tmp_path), "NUMBA_CPU_FEATURES": ""}
    built = [python("-c", code, env=settings | {"NUMBA_CPU_NAME": name}).stdout for name in ("haswell", "nehalem")]
    assert built == ["wide\n", "narrow\n"]


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_ends_a_long_compile_before_it_has_made_anything(tmp_path):
    code = """
import os, signal, subprocess, torch
from dubio.compiler import tracing
from dubio.compiler.codegen import executable
def chain(x):
    for power in range(2, 400):
        x = x.roll(power).sin().exp().log1p() * x[power % 64]
    return [x]
outputs, communicate, children = tracing.trace(chain, [torch.zeros(500)])[1], subprocess.Popen.communicate, []
def interrupted(child, *args, **kwargs):
    children.append(child)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    return communicate(child, *args, **kwargs)
subprocess.Popen.communicate = interrupted
try:
    executable.Executable(outputs)
except KeyboardInterrupt:
    print(children[0].wait())
"""
    assert python("-c", code, env=os.environ | {"DUBIO_CACHE": str(tmp_path)}).stdout == "-9\n"
    assert not list(tmp_path.iterdir())


def test_code_from_another_process_is_the_same(monkeypatch):
    outputs = tracing.trace(lambda x: [x.exp().cumsum(0)], [torch.zeros(20)])[1]
    job = lower(packed(outputs)).assembly, {"opt": 2}
    here = executable._generated(*job)
    monkeypatch.setattr(executable, "_INTERRUPTIBLE", 0)
    assert executable._generated(*job) == here
