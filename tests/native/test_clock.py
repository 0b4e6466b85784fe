from types import SimpleNamespace

import numba
from numba.extending import overload

from dubio.native import clock


def test_the_working_clock_stands_still_while_numba_compiles(monkeypatch):
    wall = [0.0]
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: wall[0]))
    monkeypatch.setattr(clock._COMPILING, "_total", 0.0)

    def slow_to_compile():
        raise NotImplementedError

    @overload(slow_to_compile)
    def _():
        wall[0] += 100
        return lambda: 1

    began = clock.working_time()
    assert numba.njit(lambda: slow_to_compile())() == 1
    wall[0] += 2
    assert wall[0] >= 102
    assert clock.working_time() - began == 2
