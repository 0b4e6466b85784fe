"""NUTS on 21 posteriors: the smallest bulk ESS a second, beside the best of Stan, nutpie and NumPyro."""

import argparse
import math
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks.harness import Ledger, arguments, cases, show, state
from benchmarks.posteriors.accuracy import errors, smallest_ess
from benchmarks.posteriors.data import POSTERIORS, load
from benchmarks.posteriors.samplers import length_of
from benchmarks.posteriors.worker import Worker

# What is usually fastest goes first, because the best rate so far sets the time limit of the rest.
MASSES = {"nutpie": ["low_rank", "diagonal"], "stan": ["dense", "diagonal"], "numpyro": ["dense", "diagonal"]}
PEERS, SIDES = tuple(MASSES), ("dubio", *MASSES)
# A warm-up's longest window has fewer draws than these have parameters, so it cannot estimate a dense matrix.
TOO_LARGE_FOR_DENSE = ("volatility", "logistic_mixed")
SEEDS = cases((1, 2, 3))
GAUSSIAN_REGRESSIONS = ("kidiq", "earnings", "diamonds", "kilpisjarvi", "blr", "ark")
SHORTEST_LIMIT, LONGEST_LIMIT = 4.0, 240.0  # seconds for one run
LARGEST_ERROR, SMALLEST_ESS = 5.0, 50  # a run beyond either has not converged

Runs = list[dict[str, Any]]


class Rate(NamedTuple):
    """Effective draws a second. With `is_bound`, a run was cut off and the true rate is lower."""

    value: float
    mass: str = ""
    is_bound: bool = False

    def __str__(self) -> str:
        digits = f"{self.value:,.0f}" if self.value >= 100 else f"{self.value:.3g}"
        return "< " * self.is_bound + digits + (f" ({self.mass})" if self.mass != "default" else "")


def masses(side: str, name: str) -> list[str]:
    if (side, name) == ("nutpie", "lotka_volterra"):  # see in_pymc
        return []
    return [mass for mass in MASSES.get(side, ["default"]) if mass != "dense" or name not in TOO_LARGE_FOR_DENSE]


def rates(runs: Runs, *, tracing: bool = False) -> list[Rate]:
    """For each mass matrix, the median over seeds."""
    found = []
    for mass in dict.fromkeys(run["mass"] for run in runs):
        seeds = [run for run in runs if run["mass"] == mass]
        value = median(run["ess"] / (run["seconds"] + tracing * run.get("tracing", 0)) for run in seeds)
        found.append(Rate(value, mass, any(run.get("cut_off") for run in seeds)))
    return found


def best_of_peers(found: dict[str, Runs], *, bounds: bool = True) -> float:
    peers = (rate for peer in PEERS for rate in rates(found.get(peer, [])))
    return max((rate.value for rate in peers if bounds or not rate.is_bound), default=0.0)


def largest_ess(name: str) -> float:
    """The most that ArviZ reports for a run of this posterior's length, however antithetic its draws."""
    draws = length_of(name).chains * length_of(name).draws
    return draws * math.log10(draws)


def time_limit(name: str, rival: float) -> float:
    """The time after which a run could not match the `rival` rate even with the largest possible ESS."""
    return min(max(largest_ess(name) / rival, SHORTEST_LIMIT), LONGEST_LIMIT) if rival else LONGEST_LIMIT


def measure(worker: Worker, side: str, name: str, folder: Path, found: dict[str, Runs]) -> Runs:
    """Every run of one side. `found` holds those of the others."""
    runs, reference = [], load(folder, name)[1]
    for mass in masses(side, name):
        limit = time_limit(name, best_of_peers(found | {side: runs}, bounds=False))
        for seed in SEEDS:
            if (run := worker.run(name, mass, seed, limit)) is None:
                runs.append({"mass": mass, "ess": largest_ess(name), "seconds": limit, "cut_off": True})
                break
            error = errors(run.draws, reference)["mean"] if reference else 0.0
            times = {"seconds": run.seconds, "tracing": run.tracing}
            runs.append({"mass": mass, "ess": smallest_ess(run.draws), "error": error, **times})
    print("  " + ", ".join(map(str, rates(runs))), file=sys.stderr, flush=True)
    return runs


def report(results: dict[str, dict[str, Runs]]) -> None:
    """The ratios count a run that was cut off at its bound, so they can only be too low."""
    rows, ratios, doubts = [], {}, []
    for name, found in results.items():
        row = [name, *(max(rates(found.get(side, [])), default="") for side in SIDES)]
        if found.get("dubio") and all(peer in found for peer in PEERS):
            ours = [rates(found["dubio"], tracing=tracing)[0].value for tracing in (False, True)]
            ratios[name] = [rate / best_of_peers(found) for rate in ours]
            row += [f"{ratio:.2f}" for ratio in ratios[name]]
        rows.append(row + [""] * (len(SIDES) + 3 - len(row)))
        doubts += [
            f"{side} ({run['mass']}) on {name}"
            for side, runs in found.items()
            for run in runs
            if not run.get("cut_off") and not (run["error"] < LARGEST_ERROR and run["ess"] > SMALLEST_ESS)
        ]
    summaries = {
        "median of {}": (median, list(ratios)),
        "median of the {} Gaussian regressions": (median, [name for name in ratios if name in GAUSSIAN_REGRESSIONS]),
        "median of the other {}": (median, [name for name in ratios if name not in GAUSSIAN_REGRESSIONS]),
        "minimum of {}": (min, list(ratios)),
    }
    for label, (statistic, names) in summaries.items():
        if names:
            columns = (f"{statistic(column):.2f}" for column in zip(*map(ratios.get, names), strict=True))
            rows.append([label.format(len(names)), *[""] * len(SIDES), *columns])
    show(["posterior", "dubio", "nutpie", "Stan", "NumPyro", "over the best", "with tracing"], rows, "nuts:rates")
    unconverged = "; ".join(dict.fromkeys(doubts))
    state(f"These had not converged: {unconverged}." if doubts else "Every run that ended converged.", "nuts:doubts")


def main() -> None:
    extra = argparse.ArgumentParser(add_help=False)
    extra.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="measure only these; none just reports")
    extra.add_argument("--again", action="store_true", help="measure them even if --resume holds their results")
    extra.add_argument("--wait-for", type=Path, help="after compiling, start the timing only once this file exists")
    options = arguments(__doc__, parents=[extra])
    ledger = Ledger(options.resume)
    results = {
        name: {side: runs for side in SIDES if (runs := ledger.find(f"nuts {name} {side}")) is not None}
        for name in options.only or cases(POSTERIORS)
    }
    workers = {side: Worker(side, options.data) for side in SIDES if side in options.sides}
    wanted = [(name, side) for name in results for side in workers if options.again or side not in results[name]]
    print("compiling", file=sys.stderr, flush=True)
    for compiling in [workers[side].compile(name, mass) for name, side in wanted for mass in masses(side, name)]:
        compiling.result()
    if "dubio" in workers:
        workers["dubio"].stop()  # so that it traces each program afresh, with only its cache on disk
    print("compiled", file=sys.stderr, flush=True)
    while options.wait_for and not options.wait_for.exists():
        time.sleep(1)
    for name, side in wanted:
        task = partial(measure, workers[side], side, name, options.data, results[name])
        results[name][side] = ledger.get(f"nuts {name} {side}", task, again=True)
    for worker in workers.values():
        worker.stop()
    report(results)


if __name__ == "__main__":
    main()
