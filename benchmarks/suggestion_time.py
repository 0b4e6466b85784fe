"""The time for one suggestion on Hartmann-6, beside BoTorch's default loop and Optuna's GP sampler.

All get the same random results. The first suggestion fits from nothing; the next follows one more result.
"""

import statistics
import time
import warnings
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.campaigns.peers import RandomSearch
from benchmarks.campaigns.problems import problem
from benchmarks.harness import Ledger, arguments, show
from benchmarks.regret import CONTENDERS

NAMES, SEEDS, LATER = ("dubio", "BoTorch", "Optuna GP"), 5, 1


def times(contender: str, results: int, seed: int) -> list[float]:
    task = problem("hartmann6", Path())
    agent, source, seconds = CONTENDERS[contender](task, seed), RandomSearch(task, seed), []
    for setting in (source.ask() for _ in range(results)):
        agent.tell(setting, task.loss(setting))
    for _ in range(1 + LATER):
        began = time.perf_counter()
        setting = agent.ask()
        seconds.append(time.perf_counter() - began)
        agent.tell(setting, task.loss(setting))
    return seconds


def measure(results: int) -> dict[str, list[float]]:
    """Medians, with the contenders taking turns so that they meet the same machine."""
    with warnings.catch_warnings(action="ignore"):
        for name in NAMES:
            times(name, 12, 0)
        found = pd.DataFrame([{name: times(name, results, seed) for name in NAMES} for seed in range(SEEDS)])
    return {
        name: [statistics.median(row[0] for row in rows), statistics.median(t for row in rows for t in row[1:])]
        for name, rows in found.items()
    }


def main() -> None:
    options = arguments(__doc__, needs_data=False)
    ledger, table = Ledger(options.resume), []
    for results in map(int, options.only or (50, 200)):
        found = ledger.get(f"suggestion, {results} results", partial(measure, results))
        for position, kind in enumerate(("first", "later")):
            seconds = [found[name][position] for name in NAMES]
            table.append(
                [results, kind, *(f"{1000 * s:.0f}" for s in seconds), *(f"{seconds[0] / s:.2f}" for s in seconds[1:])]
            )
    show(
        ["results", "suggestion", *(f"{name}, ms" for name in NAMES), *(f"share of {name}" for name in NAMES[1:])],
        table,
    )


if __name__ == "__main__":
    main()
