"""What prior knowledge saves: runs to the top 1% of a table, with descriptors and with an earlier campaign.

`--only` takes "descriptors", "BayBE" and "transfer". BayBE's counts are kept in campaigns/peer_regrets.json.
"""

import argparse
import warnings
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.campaigns.problems import Problem, problem, replay
from benchmarks.harness import Ledger, arguments, show, sized
from benchmarks.regret import BATCH, KEPT, contender
from dubio.agents import Pool

MOST_RUNS, EARLIER_RUNS = sized(100, 8), 100
# Each iodide follows the bromide of the same ring, as the table numbers them.
RELATED = {3: 2, 6: 5, 9: 8, 12: 11, 15: 14}


def runs_needed(agent: Any, task: Problem) -> int:
    """In whole batches, and at most `MOST_RUNS`."""
    assert task.pool is not None
    bar = np.quantile([task.loss(row) for row in task.pool.to_dict("records")], 0.01)
    for runs in range(BATCH, MOST_RUNS + 1, BATCH):
        settings = agent.ask(BATCH)
        agent.tell(settings, outcomes := [task.outcomes(setting) for setting in settings])
        if min(run["loss"] for run in outcomes) <= bar:
            return runs
    return MOST_RUNS


def described(task: Problem, data: Path) -> Problem:
    tables = {
        f"{kind.title()}_SMILES": pd.read_csv(data / "lab" / f"arylation_{kind}s.csv", index_col=f"{kind}_SMILES")
        for kind in ("base", "ligand", "solvent")
    }
    return replace(task, space=Pool(task.pool, descriptors=tables))


def arylation(who: str, task: Problem, seed: int) -> int:
    with warnings.catch_warnings(action="default" if who == "dubio" else "ignore"):
        return runs_needed(contender(who)(task, seed), task)


def amination(table: pd.DataFrame, halide: int, earlier: str, seed: int) -> int:
    """The `earlier` campaign is "none", or random rows of the "related" halide, or those with yields "shuffled"."""
    own, other = (table[table.aryl_halide == each].drop(columns="aryl_halide") for each in (halide, RELATED[halide]))
    labels = dict.fromkeys(("additive", "base", "ligand"), str)
    agent = contender("dubio")(task := replay(own.astype(labels), -1), seed)
    other = other.astype(labels).merge(task.pool).sample(EARLIER_RUNS, random_state=seed)
    if earlier != "none":
        yields = other["yield"].to_numpy()
        losses = -(np.random.default_rng(seed).permutation(yields) if earlier == "shuffled" else yields)
        agent.optimizer.tell(other.assign(loss=losses), campaign="earlier")
    return runs_needed(agent, task)


def amination_table(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "lab" / "aryl_amination.csv").drop(columns="entry").dropna()


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--seeds", type=int, default=sized(20, 1))
    parser.add_argument("--kept", action="store_true", help="do not run BayBE, and use the seeds that are kept")
    options = arguments(__doc__, parents=[parser])
    ledger, only, found = Ledger(options.resume), options.only or ("descriptors", "BayBE", "transfer"), {}
    plain, table = problem("arylation", options.data), amination_table(options.data)
    full = described(plain, options.data)
    cases = {
        "descriptors": {
            "arylation, dubio, no descriptors": partial(arylation, "dubio", plain),
            "arylation, dubio, descriptors": partial(arylation, "dubio", full),
        },
        "BayBE": {"arylation, BayBE, descriptors": partial(arylation, "BayBE", full)},
        "transfer": {
            f"amination, earlier campaign: {kind}": lambda seed, kind=kind: amination(
                table, list(RELATED)[seed % len(RELATED)], kind, seed
            )
            for kind in ("none", "related", "shuffled")
        },
    }
    for seed, group in product(range(options.seeds), only):
        for name, measure in cases[group].items():
            book = Ledger(KEPT) if group == "BayBE" else ledger
            key, waived = f"{name}, seed {seed}", options.kept and group == "BayBE"
            found.setdefault(name, []).append(book.find(key) if waived else book.get(key, partial(measure, seed)))
    runs = pd.DataFrame(found, dtype=float)
    rows = [
        [name, each.count(), f"{each.mean():.1f} ± {each.sem():.1f}", f"{each.median():g}"]
        for name, each in runs.items()
    ]
    show(["Case", "Seeds", "Mean runs", "Median"], rows, "suggestion_knowledge:runs")


if __name__ == "__main__":
    main()
