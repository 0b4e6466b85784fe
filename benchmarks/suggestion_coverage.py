"""How often a suggestion's result falls inside its 90% interval, from the 11th run of a campaign to the 36th."""

from functools import partial

import pandas as pd

from benchmarks.campaigns.problems import Bench, Problem, problem
from benchmarks.harness import Ledger, arguments, show
from dubio import agents

SEEDS, RUNS, START = range(500, 504), 36, 10


def coverage(task: Problem, seed: int) -> float:
    optimizer, bench, inside = agents.Optimizer(task.space, minimize="y", seed=seed), Bench(task, seed), []
    for _ in range(RUNS):
        row = optimizer.ask().to_dict("records")[0]
        inside.append(row["y_lower"] < (y := bench(row)["loss"]) < row["y_upper"])
        optimizer.tell(pd.DataFrame([row | {"y": y}]))
    return sum(inside[START:]) / (RUNS - START)


def main() -> None:
    options = arguments(__doc__)
    ledger, table = Ledger(options.resume), []
    for name in options.only or ("noisy_hartmann3", "crossed_barrel", "mixed_reactor"):
        task = problem(name, options.data)
        shares = pd.Series(ledger.get(f"coverage, {name}, seed {s}", partial(coverage, task, s)) for s in SEEDS)
        table.append([name, f"{shares.mean():.0%}"])
    show(["problem", "inside"], table)


if __name__ == "__main__":
    main()
