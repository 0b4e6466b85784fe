"""Run the benchmarks, each in a process of its own, and write their tables into docs/benchmarks.

A failure does not stop the others. The same command goes on from where it was interrupted, and retries what failed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import NO_DATA
from benchmarks.pages import PAGES, publish, published, tables_in
from dubio.core.files import write_whole

HERE = Path(__file__).parent


def scripts() -> dict[str, Path]:
    """The benchmarks by name: the modules that take the harness's arguments."""
    modules = {path.stem: path for path in HERE.glob("[!_]*.py") if path.stem != "harness"}
    packages = {path.parent.name: path for path in HERE.glob("*/__main__.py")}
    return {
        name: path for name, path in sorted((modules | packages).items()) if "arguments(" in path.read_text("utf-8")
    }


def run(name: str, folder: Path, data: Path | None, quick: bool, pages: Path = PAGES) -> str:
    """Run one benchmark unless `folder` holds its tables already, and say how it ended."""
    output, log = folder / "tables.md", folder / "log.txt"
    if output.exists():
        return "done before"
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", f"benchmarks.{name}", "--resume", str(folder / "measurements.json")]
    command += ["--data", str(data)] * bool(data) + ["--quick"] * quick
    environment = {key: value for key, value in os.environ.items() if key != "BENCHMARKS_QUICK"} | {"PYTHONUTF8": "1"}
    with log.open("wb") as errors:
        finished = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, env=environment, check=False)
    if finished.returncode == NO_DATA:
        return "left out, since it needs --data"
    if finished.returncode:
        last = log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
        return f"FAILED with status {finished.returncode}: {last}"
    tables = tables_in(finished.stdout.decode().replace("\r\n", "\n"))
    # Without data, a benchmark may leave out some of its tables.
    if data and (unmatched := tables.keys() ^ published(name, pages).keys()):
        return f"FAILED: its output and the pages do not both have {', '.join(sorted(unmatched))}"
    changed = publish(tables, pages) if data and not quick else []
    write_whole(output, finished.stdout)
    return "done" + "".join(f", wrote {page.name}" for page in changed)


def main() -> None:
    known = scripts()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(known)}")
    parser.add_argument("--data", type=Path, help="the folder of data sets; see docs/benchmarks")
    parser.add_argument("--quick", action="store_true", help="only see that each runs; the pages stay as they are")
    parser.add_argument("--again", action="store_true", help="first forget what these benchmarks have measured")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no benchmark {', '.join(unknown)}; choose from {', '.join(known)}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")
    if not (options.data or options.quick):
        parser.error("a full run needs --data (DATA=DIR for make); docs/benchmarks says what the folder holds")
    names, failures = options.names or list(known), []
    results = Path("runs", "benchmarks-quick" if options.quick else "benchmarks")
    if "nuts" in names and options.data and "CMDSTAN" not in os.environ:
        print("CMDSTAN is not set, so nuts may not find Stan; see docs/benchmarks/index.md")
    for name in names if options.again else ():
        shutil.rmtree(results / name, ignore_errors=True)
    print(f"Each benchmark's progress is in {results / 'NAME' / 'log.txt'}")
    for number, name in enumerate(names, 1):
        print(f"{number}/{len(names)} {name}: ", end="", flush=True)
        began = time.perf_counter()
        outcome = run(name, results / name, options.data, options.quick)
        print(f"{outcome} ({time.perf_counter() - began:,.0f} s)", flush=True)
        failures += [name] * outcome.startswith("FAILED")
    if not options.quick:
        print("Only tables are written. Read the pages' prose, and the README, against them.")
    if failures:
        sys.exit(f"{len(failures)} of {len(names)} failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
