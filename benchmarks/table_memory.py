"""The peak of memory while `dubio predict` works through a file, and while a table is read for a fit."""

import json
import os
import resource
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.harness import Ledger, arguments, in_process, one_thread, show, sized

SIZES = sized((200_000, 2_000_000), [5000])
JOBS = {"predict": ".csv", "predict Parquet": ".parquet", "read": ".csv"}
TITLES = ("`dubio predict`, CSV to CSV", "`dubio predict`, Parquet to Parquet", "Reading the CSV file for a fit")


def prepare(rows: int, folder: Path) -> dict[str, float]:
    """Eight numbers, a label, a date and the target; and a linear model of them."""
    import numpy as np
    import pandas as pd

    import dubio

    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(rows, 8)).round(5)).add_prefix("x")
    y = (x.sum(axis=1) + rng.normal(size=rows)).round(3).rename("y")
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), "D")
    x = x.assign(site=rng.choice(["north", "south", "west"], rows), day=days)
    x.join(y).to_csv(folder / "table.csv", index=False)
    x.join(y).to_parquet(folder / "table.parquet")
    dubio.fit(dubio.models.LinearRegression(), x[:5000], y[:5000]).save(folder / "model.dubio")
    return {suffix: (folder / f"table{suffix}").stat().st_size / 1e6 for suffix in JOBS.values()}


def measure(job: str, folder: Path) -> dict[str, float]:
    """The process's peak in megabytes, before the job and after it."""
    import dubio
    from dubio.experiments.cli import app
    from dubio.experiments.tables.inputs import training_table
    from dubio.experiments.tables.options import ReadOptions

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6

    model, table = folder / "model.dubio", folder / f"table{JOBS[job]}"
    dubio.load(model)
    before = peak()
    if job == "read":
        training_table(table, "y", (), False, ReadOptions())
    else:
        out = ["--out", str(folder / "results.parquet")] if table.suffix == ".parquet" else []
        with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
            app(["predict", str(model), str(table), *out], standalone_mode=False)
    return {"before": before, "peak": peak()}


def at_size(rows: int) -> dict[str, dict[str, float]]:
    # A child starts with its parent's peak, so this process does none of the work itself.
    with tempfile.TemporaryDirectory() as folder:
        [sizes] = in_process("benchmarks.table_memory", "prepare", rows, folder)
        return {
            job: in_process("benchmarks.table_memory", "measure", job, folder)[0] | {"file": sizes[suffix]}
            for job, suffix in JOBS.items()
        }


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    one_thread()
    ledger, lines = Ledger(options.resume), []
    sizes = [int(size) for size in options.only or SIZES]
    found = {rows: ledger.get(f"table_memory/{rows}", lambda rows=rows: at_size(rows)) for rows in sizes}
    for job, title in zip(JOBS, TITLES, strict=True):
        for rows in sizes:
            run = found[rows][job]
            rise = run["peak"] - run["before"]
            figures = (f"{value:,.0f}" for value in (rows, run["file"], run["peak"], rise))
            lines.append([title if rows == sizes[0] else "", *figures])
    show(["Job", "Rows", "File, MB", "Peak, MB", "Rise, MB"], lines, "table_memory:peaks")


if __name__ == "__main__":
    if sys.argv[1:2] == ["prepare"]:
        print(json.dumps(prepare(int(sys.argv[2]), Path(sys.argv[3]))))
    elif sys.argv[1:2] == ["measure"]:
        print(json.dumps(measure(sys.argv[2], Path(sys.argv[3]))))
    else:
        main()
