"""How often a result falls inside its 90% interval: for suggestions, and for the predicted best on pure noise."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import norm

from benchmarks.campaigns.problems import TUNED_ON, Bench, Problem, problem
from benchmarks.harness import Ledger, arguments, cases, show, sized
from benchmarks.regret import BATCH
from dubio import agents

SEEDS, RUNS, START = cases(range(500, 520)), sized(36, 16), 12
NOISE_TABLES, NOISE_RUNS = sized(200, 2), 20


def coverage(task: Problem, seed: int) -> float:
    optimizer, bench, inside = agents.Optimizer(task.space, minimize="y", seed=seed), Bench(task, seed), []
    for _ in range(RUNS // BATCH):
        batch = optimizer.ask(BATCH)
        batch["y"] = [bench(setting)["loss"] for setting in batch.to_dict("records")]
        inside += batch.y.between(batch.y_lower, batch.y_upper).tolist()
        optimizer.tell(batch)
    return sum(inside[START:]) / (RUNS - START)


def coverage_on_noise(seed: int) -> float:
    """The exact chance that a new run at the predicted best is inside, when every result is N(50, 5)."""
    space, rng = agents.Space({name: agents.Real(0, 1) for name in "abc"}), np.random.default_rng(seed)
    optimizer = agents.Optimizer(space, maximize="y", seed=seed)
    runs = pd.DataFrame(rng.random((NOISE_RUNS, 3)), columns=list("abc"))
    optimizer.tell(runs.assign(y=rng.normal(50, 5, NOISE_RUNS)))
    with warnings.catch_warnings(action="ignore"):  # that there is no signal
        best = optimizer.best_predicted()
    return float(np.diff(norm.cdf([best["y_lower"], best["y_upper"]], 50, 5))[0])


def row(name: str, shares: pd.Series) -> list[str]:
    return [name.replace("_", " "), f"{100 * shares.mean():.0f} ± {100 * shares.sem():.1f}"]


def main() -> None:
    options = arguments(__doc__)
    ledger, table = Ledger(options.resume), []
    for name in options.only or cases((*TUNED_ON[:4], "noisy_hartmann3", "noisy_styblinski3")):
        task = problem(name, options.data)
        shares = pd.Series(ledger.get(f"coverage, {name}, seed {s}", partial(coverage, task, s)) for s in SEEDS)
        table.append(row(name, shares))
    shares = pd.Series(ledger.get("coverage, noise", lambda: [coverage_on_noise(s) for s in range(NOISE_TABLES)]))
    show(
        ["Problem", "Inside, %"],
        [*table, row("the predicted best on pure noise", shares)],
        "suggestion_coverage:inside",
    )


if __name__ == "__main__":
    main()
