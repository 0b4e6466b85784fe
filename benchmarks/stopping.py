"""Whether the hint on stopping holds: once it says stop, a campaign goes on as long again, and may gain little."""

from functools import partial
from typing import Any

import pandas as pd

from benchmarks.campaigns.problems import Bench, Problem, problem
from benchmarks.harness import Ledger, arguments, cases, show, sized
from dubio import agents

SEEDS, MOST_RUNS, EVERY = cases(range(500, 510)), sized(60, 10), 5


def campaign(task: Problem, seed: int) -> dict[str, Any]:
    """When the hint first said stop, if it did, and whether the noiseless best then gained more than it stated."""
    optimizer, bench = agents.Optimizer(task.space, minimize="y", seed=seed), Bench(task, seed)

    def run(count: int) -> None:
        for _ in range(count):
            row = optimizer.ask().to_dict("records")[0]
            optimizer.tell(pd.DataFrame([row | {"y": bench(row)["loss"]}]))

    for runs in range(EVERY, MOST_RUNS + 1, EVERY):
        run(EVERY)
        if (hint := optimizer.stopping_hint()).stop and hint.gain:
            run(runs if task.pool is None else min(runs, len(task.pool) - runs))
            return {"runs": runs, "wrong": bool(bench.regrets[runs - 1] - bench.regrets[-1] > hint.gain["y"])}
    return {"runs": None, "wrong": False}


def main() -> None:
    options = arguments(__doc__)
    ledger, table = Ledger(options.resume), []
    for name in options.only or cases(("crossed_barrel", "arylation", "noisy_hartmann3", "mixed_reactor")):
        task = problem(name, options.data)
        found = pd.DataFrame(ledger.get(f"stopping, {name}, seed {s}", partial(campaign, task, s)) for s in SEEDS)
        stopped = found.runs.dropna()
        median = f"{stopped.median():.0f}" if len(stopped) else ""
        table.append([name.replace("_", " "), len(stopped), median, found.wrong.sum()])
    show(["Problem", f"Stopped, of {len(SEEDS)}", "Median runs", "Gained more"], table, "stopping:hints")


if __name__ == "__main__":
    main()
