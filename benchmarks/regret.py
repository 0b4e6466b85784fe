"""Regret after 50 evaluations on four measured campaigns and four functions, beside BoTorch, Optuna and chance.

`--only` takes contenders and problems. Seeds are the outer loop, so an interrupted run has covered every problem.
"""

import time
import warnings
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits

from benchmarks.campaigns.peers import PEERS
from benchmarks.campaigns.problems import NAMES, Bench, Problem, problem
from benchmarks.harness import Ledger, arguments, show
from dubio import agents

BUDGET = 50
SEEDS = {"dubio": 20, "BoTorch": 3, "Optuna GP": 20, "Optuna TPE": 20, "random": 20}


class Dubio:
    def __init__(self, problem: Problem, seed: int) -> None:
        self._optimizer = agents.Optimizer(problem.space, minimize="loss", seed=seed)
        self._names = list(problem.space.factors)

    def ask(self) -> dict[str, Any]:
        return self._optimizer.ask(1)[self._names].to_dict("records")[0]

    def tell(self, setting: dict[str, Any], loss: float) -> None:
        self._optimizer.tell(pd.DataFrame([setting | {"loss": loss}]))


CONTENDERS = {"dubio": Dubio, **PEERS}


def campaign(contender: str, task: Problem, seed: int) -> dict[str, Any]:
    began, bench, agent = time.process_time(), Bench(task, seed), CONTENDERS[contender](task, seed)
    with warnings.catch_warnings(action="default" if contender == "dubio" else "ignore"):
        for _ in range(BUDGET):
            setting = agent.ask()
            agent.tell(setting, bench(setting))
    return {"regrets": bench.regrets, "seconds": time.process_time() - began}


def summarise(title: str, runs: pd.DataFrame, column: str) -> None:
    groups = runs.groupby(["problem", "contender"], sort=False)[column]
    means, errors = groups.mean().unstack(sort=False), groups.sem().unstack(sort=False)
    rows = []
    for name in means.index:
        cells = [f"{means.loc[name, who]:.3g} ± {errors.loc[name, who]:.2g}" for who in means]
        if "dubio" in means and means.shape[1] > 1:
            peer = means.loc[name].drop("dubio").idxmin()
            gap, error = means.loc[name, "dubio"] - means.loc[name, peer], np.hypot(*errors.loc[name, ["dubio", peer]])
            cells.append(f"{gap / error:+.1f}" if error else f"{gap:+g}")
        rows.append([name, *cells])
    rows.append(["mean rank", *(f"{rank:.2f}" for rank in means.rank(axis=1).mean()), ""])
    show([title, *means, "dubio less the best peer, in standard errors"], rows)


def main() -> None:
    options = arguments(__doc__)
    ledger, only, runs = Ledger(options.resume), options.only or (), []
    tasks = {name: problem(name, options.data) for name in [name for name in NAMES if name in only] or NAMES}
    contenders = [name for name in CONTENDERS if name in only] or list(CONTENDERS)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        for seed in range(max(SEEDS.values())):
            for name, task in tasks.items():
                for who in (who for who in contenders if seed < SEEDS[who]):
                    run = ledger.get(f"regret, {name}, {who}, seed {seed}", partial(campaign, who, task, seed))
                    runs.append((name, who, run["regrets"][-1], np.mean(run["regrets"][10:])))
    table = pd.DataFrame(runs, columns=["problem", "contender", "last", "along"])
    summarise(f"regret after {BUDGET}", table, "last")
    summarise(f"mean regret from 11 to {BUDGET}", table, "along")


if __name__ == "__main__":
    main()
