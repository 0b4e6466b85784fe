"""dubio's Numba target means what Python means, and each of its reliances on private parts of Numba still holds."""

import gc
import inspect
import re
import sys
from itertools import product

import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.errors import TypingError

from dubio.native import jit, linking, lowering, records, target
from dubio.native.jit import inlined, inner, native, native_in_place

BOUNDS = (-9, -4, -1, 0, 2, 4, 9)


@pytest.fixture(autouse=True)
def _no_cache(monkeypatch):
    monkeypatch.setattr(jit.cache, "fetch", lambda key: None)
    monkeypatch.setattr(jit.cache, "keep", lambda key, contents: None)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, lambda a: a[::-1, :, ::2]])
def test_elements_and_views_are_numpys(layout):
    @native
    def views(a, i, low, high):
        a[i, -1, 0] += a[0][i, low % 3] ** 2
        return a[i], a[low:high], a[i, low:], a[:high, i], a[1:-1, low:high, i], a[i, i, -2], len(a[low:]), a.shape

    for i, low, high in product((-3, -1, 0, 2), BOUNDS, BOUNDS):
        ours, theirs = (layout(np.arange(120.0).reshape(4, 5, 6)) for _ in range(2))
        for found, expected in zip(views(ours, i, low, high), views.py_func(theirs, i, low, high), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
        np.testing.assert_array_equal(ours, theirs)


def test_ranges_and_arithmetic_are_pythons():
    @native
    def walk(values, low, high, step):
        total, last = 0.0, 99
        for i in range(low, high):
            total, last = 2 * total + values[i] + i // 4 + i % -3, i
        for i in range(high, low, -3):
            total = 2 * total + values[i] / 8
        for i in range(2, high, 3):
            total = 2 * total + values[i - 7]
        for i in range(low, high, step):
            total = 2 * total + values[i]
        for count, i in enumerate(range(low, high, 2)):
            total = 2 * total + count * i
        return total, last, np.array([i + 1 for i in range(low, high, 2)]).size

    values = np.arange(10.0)
    for bounds in product(BOUNDS, BOUNDS, (-2, 1, 3)):
        assert walk(values, *bounds) == walk.py_func(values, *bounds)
    with pytest.raises(ValueError, match="must not be zero"):
        walk(values, 0, 5, 0)


def test_views_keep_their_array_alive_and_then_let_go():
    @native
    def last_row(a):
        row = a[0]
        for i in range(len(a)):
            row = a[i, 1:]
        return row

    a = np.ones((3, 3))
    before, row = sys.getrefcount(a), last_row(a)
    assert sys.getrefcount(a) == before + 1
    del row
    assert sys.getrefcount(a) == before


def loops():
    @inner
    def summed(a):
        total = 0.0
        for i in range(len(a)):
            total += a[i]
        return total

    @inlined
    def twice(a):
        return summed(a) + summed(a[1:])

    @native
    def scaled(a):
        return summed(a) * min(len(a), 3)

    @native_in_place
    def other(a):
        return twice(a) + scaled(a)

    @native
    def entry(a):
        return summed(np.zeros(3)) + scaled(a)

    return summed, scaled, other, entry


def test_only_the_entry_gets_machine_code_and_its_callees_are_short_and_private():
    summed, _, _, entry = loops()
    with event.install_recorder("numba:compile") as compiles:
        assert entry(np.ones(4)) == 12
    compiled = {seen.data["dispatcher"] for _, seen in compiles.buffer}
    assert all(isinstance(one, target.Loop) for one in compiled), "Numba's overloads must use the target too"
    assert [one for one in compiled if one.overloads[one.signatures[0]].library._finalized] == [entry]
    [text] = summed.overloads[summed.signatures[0]].library._texts
    assert len(re.findall("^  ", text, re.MULTILINE)) < 70  # Numba's own lowering writes over 300 instructions
    whole = entry.inspect_llvm(entry.signatures[0])
    assert len(re.findall("^define internal .*6summedB", whole, re.MULTILINE)) == 1
    assert "llvm.loop.unroll.runtime.disable" in text


def test_the_code_does_not_depend_on_what_was_compiled_before():
    def code(*, after_others):
        _, scaled, other, entry = loops()
        a = np.ones(4)
        assert not after_others or (other(a), scaled(a)) == (19, 12)
        entry(a)
        lines = entry.inspect_asm(entry.signatures[0]).splitlines()
        return [line.split()[0] for line in lines if re.match(r"\s+[a-z]", line)]

    assert code(after_others=True) == code(after_others=False)


def test_users_numba_code_works_beside_ours_and_with_it():
    summed, *_ = loops()
    theirs = numba.njit(lambda a: np.zeros(2) + summed(a))
    assert theirs(np.ones(3)).tolist() == [3, 3]
    assert not isinstance(theirs.overloads[theirs.signatures[0]].library, linking.Library)
    doubled = numba.njit(lambda a: 2 * a[0])
    assert native(lambda a: doubled(a) + 1)(np.ones(3)) == 3


def test_a_failed_compile_leaves_the_collector_running():
    with pytest.raises(TypingError):
        native(lambda a: a.nothing)(1.0)
    assert gc.isenabled()


@pytest.mark.parametrize("module", [jit, linking, lowering, records, target])
def test_each_override_still_overrides_something(module):
    own = re.compile("_direct_.*|_is_counted|_as|_member|_record|_has_axes|_select|_reached|_key|record|__init__")
    for kind in vars(module).values():
        if inspect.isclass(kind) and kind.__module__ == module.__name__:
            methods = [name for name, value in vars(kind).items() if hasattr(value, "__get__") and name[:2] != "__"]
            assert [name for name in methods if not (own.fullmatch(name) or hasattr(kind.__base__, name))] == []
