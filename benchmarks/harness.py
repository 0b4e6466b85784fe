"""What the benchmarks share: arguments, timing, separate processes, and results that survive an interruption."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dubio.core.files import write_whole


def arguments(
    description: str | None, *, needs_data: bool = True, parents: Sequence[argparse.ArgumentParser] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, parents=parents)
    parser.add_argument("--data", type=Path, required=needs_data, help="the folder of data sets; see docs/benchmarks")
    parser.add_argument("--resume", type=Path, help="a file that keeps finished measurements, which are not repeated")
    parser.add_argument("--only", nargs="*", help="a subset of the cases")
    return parser.parse_args()


class Ledger:
    """Measurements by name."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._found = json.loads(path.read_bytes()) if path and path.exists() else {}

    def find(self, name: str) -> Any:
        """The measurement, or None if it has not been made."""
        return self._found.get(name)

    def get(self, name: str, measure: Callable[[], Any], *, again: bool = False) -> Any:
        if again or name not in self._found:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            self._found[name] = measure()
            if self._path:
                write_whole(self._path, json.dumps(self._found, indent=1).encode())
        return self._found[name]


def best_time(function: Callable[[], Any], seconds: float = 1.0) -> float:
    """The shortest of at least three calls, repeated for about `seconds`, after one call to warm up."""
    function()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


def in_process(module: str, *args: object, limit: float | None = None) -> list[Any]:
    """The JSON lines that a module prints in a process of its own, up to the time `limit`."""
    command = [sys.executable, "-m", module, *map(str, args)]
    try:
        finished = subprocess.run(command, capture_output=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired as stopped:
        output = stopped.stdout or b""
    else:
        if finished.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{finished.stderr.decode()}")
        output = finished.stdout
    return [json.loads(line) for line in output.decode().splitlines() if line.startswith("{")]


def show(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
