"""Regret after 8 batches of 4 on fourteen problems, beside BoTorch, Ax, BayBE, Optuna's GP and chance.

`--only` takes contenders and problems. The peers take hours, so their regrets are kept in campaigns/peer_regrets.json,
and only those that it lacks are measured. Seeds are the outer loop, so an interrupted run has covered every problem.
"""

import argparse
import sys
import time
import warnings
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.campaigns.problems import HELD_OUT, TUNED_ON, Bench, Problem, problem
from benchmarks.harness import QUICK, Ledger, arguments, one_thread, show, sized

BATCH, ROUNDS = 4, sized(8, 3)
_FEWEST_SEEDS = 3  # on every problem, for a contender to count in the ranks and the gaps
KEPT = None if QUICK else Path(__file__).parent / "campaigns" / "peer_regrets.json"
HALVES = {"regret:tuned": ("Tuned on", TUNED_ON), "regret:held_out": ("Held out", HELD_OUT)}
CONTENDERS = {
    "dubio": ("contenders", "Dubio"),
    "BoTorch": ("peers", "BoTorchLoop"),
    "Ax": ("platforms", "Ax"),
    "BayBE": ("platforms", "BayBE"),
    "Optuna": ("peers", "OptunaGP"),
    "random": ("contenders", "RandomSearch"),
}


def contender(name: str) -> type:
    module, attribute = CONTENDERS[name]
    return getattr(import_module(f"benchmarks.campaigns.{module}"), attribute)


def campaign(who: str, task: Problem, seed: int) -> float:
    bench, agent, began = Bench(task, seed), contender(who)(task, seed), time.process_time()
    with warnings.catch_warnings(action="default" if who == "dubio" else "ignore"):
        for _ in range(ROUNDS):
            settings = agent.ask(BATCH)
            agent.tell(settings, [bench(setting) for setting in settings])
            if task.pool is not None and bench.regrets[-1] == 0:  # nothing better is left to find
                break
    print(f"  {time.process_time() - began:.1f} s", file=sys.stderr)
    return float(f"{bench.regrets[-1]:.5g}")


def cell(regrets: pd.Series) -> str:
    error = f" ± {regrets.sem():.2g}" if regrets.count() > 1 else ""
    return f"{regrets.mean():.3g}{error} ({regrets.count()})" if regrets.count() else ""


def summarise(title: str, runs: pd.DataFrame, table: str) -> None:
    """`runs` has a row for each problem and seed, and a column for each contender, blank where it was not run."""
    groups, rows = (runs := runs.dropna(axis=1, how="all")).groupby("problem", sort=False), []
    judged = runs.columns[groups.count().min() >= _FEWEST_SEEDS]
    for name, own in groups:
        rows.append([name.replace("_", " "), *(cell(own[who]) for who in runs), ""])
        if "dubio" in judged and len(judged) > 1:
            pair = own[["dubio", own[judged.drop("dubio")].mean().idxmin()]]
            gap, error = np.subtract(*pair.mean()), np.hypot(*pair.sem())
            rows[-1][-1] = f"{gap / error:+.1f}" if error else f"{gap:+g}"
    ranks = groups.mean()[judged].rank(axis=1).mean()
    rows.append(["Mean rank", *(f"{ranks[who]:.2f}" if who in judged else "" for who in runs), ""])
    show([title, *runs, "Gap"], rows, table)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--seeds", type=int, default=sized(10, 1))
    parser.add_argument("--kept", action="store_true", help="run no peer, and use the seeds that are kept")
    options = arguments(__doc__, parents=[parser])
    ours, kept = Ledger(options.resume), Ledger(KEPT)
    names, contenders = (
        [name for name in every if name in (options.only or ())] or list(every)
        for every in (sized(TUNED_ON + HELD_OUT, ("branin", "ackley4")), CONTENDERS)
    )
    tasks, runs = {name: problem(name, options.data) for name in names}, {}
    one_thread()
    for seed, name, who in product(range(options.seeds), names, contenders):
        key, ledger = f"{name}, {who}, seed {seed}", ours if who in ("dubio", "random") else kept
        measure = partial(campaign, who, tasks[name], seed)
        regret = kept.find(key) if options.kept and ledger is kept else ledger.get(key, measure)
        runs.setdefault((name, seed), {})[who] = regret
    table = pd.DataFrame.from_dict(runs, orient="index", dtype=float).rename_axis(["problem", "seed"])
    for marker, (title, half) in HALVES.items():
        if (rows := table.index.isin(half, level="problem")).any():
            summarise(title, table[rows], marker)


if __name__ == "__main__":
    main()
