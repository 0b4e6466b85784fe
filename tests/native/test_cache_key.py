"""A cached loop is rebuilt after any change that it can see, and only then."""

import importlib
import shutil
import sys

import pytest

from dubio.native import jit

FILES = {
    "__init__": "",
    "opcodes": "import numpy as np\nADD, MULTIPLY, DEEP = 1, 2, 3\nTABLE = np.array([4] * 2000)",
    "derived": "from loops.opcodes import DEEP\nTWICE = 2 * DEEP",
    "records": "from typing import NamedTuple\nclass Pair(NamedTuple):\n    left: int\n    right: int",
    "callee": """
from dubio.native.jit import inner
from loops.derived import TWICE
@inner
def scaled(x):
    return 10 * x + TWICE
""",
    "main": """
from dubio.native.jit import native
from loops import callee, opcodes
from loops.opcodes import ADD, TABLE
@native
def loop(pair):
    return ADD, opcodes.MULTIPLY, callee.scaled(1), TABLE[1000], pair.left
""",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports the package in a folder afresh, and gives its loop's result and whether that was compiled."""
    monkeypatch.setenv("DUBIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "first" / "loops").mkdir(parents=True)
    for name, text in FILES.items():
        (tmp_path / "first" / "loops" / f"{name}.py").write_text(text)

    def run(folder="first"):
        monkeypatch.syspath_prepend(tmp_path / folder)
        try:
            loop = importlib.import_module("loops.main").loop
            return loop(importlib.import_module("loops.records").Pair(5, 6)), not loop.stats.cache_hits
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == "loops"]:
                del sys.modules[name]

    assert run() == ((1, 2, 16, 4, 5), True)
    return run


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("opcodes", "1, 2, 3", "7, 2, 3", (7, 2, 16, 4, 5)),
        ("opcodes", "1, 2, 3", "1, 7, 3", (1, 7, 16, 4, 5)),
        ("opcodes", "1, 2, 3", "1, 2, 7", (1, 2, 24, 4, 5)),
        ("opcodes", "[4] * 2000", "[4] * 1000 + [7] + [4] * 999", (1, 2, 16, 7, 5)),
        ("callee", "10 * x", "20 * x", (1, 2, 26, 4, 5)),
        ("records", "left: int\n    right", "right: int\n    left", (1, 2, 16, 4, 6)),
    ],
    ids=["by name", "through a module", "in a callee", "inside an array", "a callee", "the order of fields"],
)
def test_a_change_in_another_file_rebuilds_the_loop(run, tmp_path, file, old, new, expected):
    (tmp_path / "first" / "loops" / f"{file}.py").write_text(FILES[file].replace(old, new))
    assert run() == (expected, True)


def test_another_checkout_shares_the_cache_and_another_version_does_not(run, tmp_path, monkeypatch):
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    assert run("second") == ((1, 2, 16, 4, 5), False)
    monkeypatch.setattr(jit, "__version__", "0.0.0")
    assert run("second") == ((1, 2, 16, 4, 5), True)
