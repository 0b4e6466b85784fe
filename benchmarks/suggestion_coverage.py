"""How often a suggestion's result falls inside its 90% interval, from the 13th run to the 36th, in batches of 4."""

from functools import partial

import pandas as pd

from benchmarks.campaigns.problems import TUNED_ON, Bench, Problem, problem
from benchmarks.harness import Ledger, arguments, show
from benchmarks.regret import BATCH
from dubio import agents

SEEDS, RUNS, START = range(500, 506), 36, 12


def coverage(task: Problem, seed: int) -> float:
    optimizer, bench, inside = agents.Optimizer(task.space, minimize="y", seed=seed), Bench(task, seed), []
    for _ in range(RUNS // BATCH):
        batch = optimizer.ask(BATCH)
        batch["y"] = [bench(row)["loss"] for row in batch.to_dict("records")]
        inside += batch.y.between(batch.y_lower, batch.y_upper).tolist()
        optimizer.tell(batch)
    return sum(inside[START:]) / (RUNS - START)


def main() -> None:
    options = arguments(__doc__)
    ledger, table = Ledger(options.resume), []
    for name in options.only or (*TUNED_ON[:4], "noisy_hartmann3", "noisy_styblinski3"):
        task = problem(name, options.data)
        shares = pd.Series(ledger.get(f"coverage, {name}, seed {s}", partial(coverage, task, s)) for s in SEEDS)
        table.append([name, f"{shares.mean():.0%}"])
    show(["problem", "inside"], table)


if __name__ == "__main__":
    main()
