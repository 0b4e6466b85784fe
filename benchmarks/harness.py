"""What the benchmarks share: arguments, timing, separate processes, and results that survive an interruption."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from benchmarks.pages import marked
from dubio.core.files import write_whole

T = TypeVar("T")

# Known on import, so that constants can depend on it. A benchmark's own processes inherit it through the environment.
QUICK = "--quick" in sys.argv or "BENCHMARKS_QUICK" in os.environ
NO_DATA = 77  # the exit status of a benchmark that was left out
THREADS = (1, 2)


def sized(full: T, quick: T) -> T:
    return quick if QUICK else full


def cases(every: Iterable[T]) -> list[T]:
    """All the cases or seeds, or with --quick only the first, which should be the smallest."""
    return list(every)[: sized(None, 1)]


def arguments(
    description: str | None, *, needs_data: bool = True, parents: Sequence[argparse.ArgumentParser] = ()
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, parents=parents, allow_abbrev=False)
    parser.add_argument("--data", type=Path, help="the folder of data sets; see docs/benchmarks")
    parser.add_argument("--resume", type=Path, help="a file that keeps finished measurements, which are not repeated")
    parser.add_argument("--only", nargs="*", help="a subset of the cases")
    parser.add_argument("--quick", action="store_true", help="only see that it runs; the figures mean nothing")
    options = parser.parse_args()
    if needs_data and not options.data:
        parser.exit(NO_DATA, "This benchmark needs --data, the folder of data sets that docs/benchmarks describes.\n")
    if options.quick:
        os.environ["BENCHMARKS_QUICK"] = "1"
    # Every fresh process would otherwise compile a checkout's source, which an installed package never does.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return options


class Ledger:
    """Measurements by name. Quick ones are kept apart, so that a full run never resumes from them."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._found = json.loads(path.read_bytes()) if path and path.exists() else {}

    def find(self, name: str) -> Any:
        """The measurement, or None if it has not been made."""
        return self._found.get(sized(name, f"quick {name}"))

    def get(self, name: str, measure: Callable[[], Any], *, again: bool = False) -> Any:
        name = sized(name, f"quick {name}")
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
    while len(times) < sized(3, 1) or sum(times) < sized(seconds, 0):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return min(times)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count):
            yield
    finally:
        torch.set_num_threads(before)


def at_best_threads(function: Callable[[], Any], seconds: float = 1.0) -> float:
    """A peer's `best_time` at its better thread count."""
    times = []
    for count in THREADS:
        with using_threads(count):
            times.append(best_time(function, seconds))
    return min(times)


def one_thread() -> None:
    """From here on, in this process and in those that it starts."""
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):  # to import it would raise the peak of memory, which a child inherits
        torch.set_num_threads(1)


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


def show(headings: Sequence[str], rows: Sequence[Sequence[object]], table: str | None = None) -> None:
    """Print a Markdown table. With a name, as "BENCHMARK:NAME", it is one that a page of docs/benchmarks holds."""
    text = "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *rows))
    print(marked(table, text) if table else text, end="\n\n", flush=True)


def state(sentence: str, name: str) -> None:
    """Print figures in a sentence, which a page holds as it does a table."""
    print(marked(name, sentence), end="\n\n", flush=True)
