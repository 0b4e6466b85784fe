"""Default NUTS on posteriordb's thirteen reference posteriors: how many seeds are right, and how many warn.

A seed is right if every parameter's mean and standard deviation lie within a limit of the reference's, counted in
Monte Carlo standard errors of the difference. By Bonferroni's bound, the limit is one that an exact sampler exceeds
anywhere in the whole table with a chance of 5%.
"""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Ledger, arguments, cases, show
from benchmarks.posteriors.accuracy import errors, limit
from benchmarks.posteriors.data import REFERENCES, load

SEEDS = cases(range(20))
SMALLEST_ESS = 400  # with fewer effective draws, a chain's own standard errors are too wide to be a test


def measure(folder: Path, name: str, seed: int) -> dict[str, Any]:
    import dubio
    from benchmarks.posteriors import in_pyro

    data, reference = load(folder, name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dubio.ConvergenceWarning)
        trace = dubio.sample(getattr(in_pyro, name), kwargs=data, seed=seed)
    found = errors({site: trace[site].numpy() for site in trace}, reference)
    return found | {"problems": list(trace.problems), "compiled": trace.compiled, "seconds": trace.seconds["run"]}


def is_right(run: dict[str, Any], largest: float) -> bool:
    return run["mean"] < largest and run["sd"] < largest and run["ess"] >= SMALLEST_ESS


def main() -> None:
    options = arguments(__doc__)
    ledger, rows = Ledger(options.resume), []
    largest = limit(2 * len(SEEDS) * sum(len(load(options.data, name)[1]) for name in REFERENCES))
    for name in options.only or cases(REFERENCES):
        runs = [ledger.get(f"reference {name} {seed}", partial(measure, options.data, name, seed)) for seed in SEEDS]
        wrong = [str(seed) for seed, run in zip(SEEDS, runs, strict=True) if not is_right(run, largest)]
        right = f"{len(runs) - len(wrong)}" + (f" (not {', '.join(wrong)})" if wrong else "")
        worst = [f"{max(run[key] for run in runs):.1f}" for key in ("mean", "sd")]
        least = f"{min(run['ess'] for run in runs):,.0f}"
        rows.append([name, right, sum(bool(run["problems"]) for run in runs), *worst, least])
    print(f"The limit is {largest:.1f} standard errors.\n")
    show(
        ["posterior", f"right, of {len(SEEDS)}", "warned", "worst mean", "worst sd", "smallest ESS"],
        rows,
        "references:seeds",
    )


if __name__ == "__main__":
    main()
