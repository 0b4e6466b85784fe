import os
import platform
import subprocess
import sys

import pytest

from tests.checks import python

SCRIPT = """
import numpy as np, torch
from dubio.compiler import executable, tracing
built = []
build = executable._machine_code
executable._machine_code = lambda *args: built.append(1) or build(*args)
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
from dubio.compiler import executable, tracing
build = executable._machine_code
def show(assembly, machine):
    print("wide" if "ymm" in machine.emit_assembly(executable.llvm.parse_assembly(assembly)) else "narrow")
    return build(assembly, machine)
executable._machine_code = show
executable.Executable(tracing.trace(lambda x: [x.exp()], [torch.zeros(64, dtype=torch.float64)])[1])
"""
    settings = os.environ | {"DUBIO_CACHE": str(tmp_path), "NUMBA_CPU_FEATURES": ""}
    built = [python("-c", code, env=settings | {"NUMBA_CPU_NAME": name}).stdout for name in ("haswell", "nehalem")]
    assert built == ["wide\n", "narrow\n"]
