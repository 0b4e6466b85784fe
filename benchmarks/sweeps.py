"""What a run adds to its trials, and how time and memory grow with ten times the trials, rows or saved bytes."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Ledger, arguments, cases, in_process, one_thread, show, sized

SWEEP = """
seeds = {{ count = 10 }}
[[task]]
name = "sweep"
kind = "regression"
data = {{ kind = "sklearn", name = "linnerud" }}
[[task.arm]]
name = "linear"
model = {{ kind = "linear_regression", noise_variance = 1 }}
grid = {{ model.prior_variance = {values} }}
"""
TABLE = """
[[task]]
name = "table"
kind = "regression"
data = { kind = "table", path = "table.csv", target = "y" }
arm = [{ name = "linear", model = "linear_regression" }]
"""
TRIALS = sized(1000, 10)
JOBS = {  # what each is, its unit, and its smaller size
    "trials": ("The sweep above", "trials", TRIALS),
    "rows": ("One regression on a CSV file of 10 columns", "rows", sized(100_000, 1000)),
    "saved megabytes": ("Loading and saving an ensemble", "MB", sized(20, 1)),
}


def sweep(folder: Path, trials: int) -> Path:
    (config := folder / "sweep.toml").write_text(SWEEP.format(values=list(range(1, trials // 10 + 1))))
    return config


def overhead() -> dict[str, float]:
    """The whole command, start-up and report included, less the time inside the trials."""
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "dubio", "run", str(sweep(Path(name), TRIALS)), "--out", f"{name}/out"]
        seconds = []
        for _ in range(2):
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
        inside = sum(json.loads(path.read_bytes())["seconds"] for path in Path(name).rglob("result.json"))
    return {"whole": seconds[0], "inside": inside, "again": seconds[1]}


def prepare(case: str, size: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    if case == "trials":
        sweep(folder, size)
    elif case == "rows":
        table = pd.DataFrame(rng.normal(size=(size, 8)).round(5)).add_prefix("x")
        table.assign(y=table.sum(axis=1).round(3), site=rng.choice(list("abc"), size)).to_csv(
            folder / "table.csv", index=False
        )
        (folder / "sweep.toml").write_text(TABLE)


def grown(case: str, size: int, folder: Path) -> dict[str, float]:
    """Processor seconds, and the megabytes by which the peak of memory rises, after the imports."""
    import dubio
    from dubio import experiments, inference, models

    job: Any = lambda: experiments.run(folder / "sweep.toml", folder / "out")  # noqa: E731
    experiments.run(sweep(Path(tempfile.mkdtemp(dir=folder)), 10), folder / "warm")
    if case == "saved megabytes":
        x, width = np.linspace(0, 1, 8), round((size * 1e6 / 8 / 5) ** 0.5)  # five members, in float64
        if not (path := folder / "model.dubio").exists():
            dubio.fit(models.NeuralNetwork(hidden=(width, width)), x, x, inference.Ensemble(steps=1)).save(path)
            return {"megabytes on disk": path.stat().st_size / 1e6}
        job = lambda: dubio.load(path).save(folder / "copy.dubio")  # noqa: E731
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    job()
    return {
        "seconds": time.process_time() - began,
        "megabytes": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024,
    }


def growth(case: str, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        prepare(case, size, Path(name))
        found: dict[str, float] = {}
        while "seconds" not in found:
            found |= in_process("benchmarks.sweeps", "grown", case, size, name)[0]
        return found


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, rows = Ledger(options.resume), []
    if "overhead" in (chosen := options.only or ["overhead", *JOBS]):
        found = ledger.get("sweeps/overhead", overhead)
        times = [found["whole"], found["inside"], found["whole"] - found["inside"], found["again"]]
        headings = ["The whole command", "Fitting and scoring", "Overhead", "Running it again, with all done"]
        show(headings, [[f"{1000 * seconds / TRIALS:.1f} ms" for seconds in times]], "sweeps:overhead")
    one_thread()
    for case in filter(chosen.__contains__, JOBS):
        job, unit, usual = JOBS[case]
        for title, size in cases([(job, usual), ("", 10 * usual)]):
            found = ledger.get(f"sweeps/{case}/{size}", lambda case=case, size=size: growth(case, size))
            amount = f"{found.get('megabytes on disk', size):,.0f} {unit}"
            rows.append([title, amount, f"{found['seconds']:.3g}", f"{found['megabytes']:.0f}"])
    show(["Job", "Size", "Seconds", "Memory, MB"], rows, "sweeps:growth")


if __name__ == "__main__":
    if sys.argv[1:2] == ["grown"]:
        print(json.dumps(grown(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))
    else:
        main()
