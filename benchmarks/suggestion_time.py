"""The time for a batch of suggestions, fit included, beside BoTorch's default loop at its better thread count.

Both get the same 50 random results on six factors. `--only` takes cases and batch sizes. BoTorch's large batches take
minutes, so it is stopped once it has taken `--patience` times as long as dubio, and the ratio is then a lower bound.
"""

import argparse
import statistics
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks.campaigns.contenders import Dubio, RandomSearch
from benchmarks.campaigns.peers import BoTorchLoop
from benchmarks.campaigns.problems import Problem, problem
from benchmarks.harness import Ledger, arguments, show, sized

RESULTS, SIZES, THREADS = 50, sized((4, 24, 96), (2,)), (1, 2)


def cases() -> dict[str, Problem]:
    plain = problem("hartmann6", Path())
    return {
        "one objective": plain,
        "with a limit": replace(plain, excess=lambda setting: sum(value**2 for value in setting.values()) - 1.5),
        "two objectives": replace(plain, second=lambda setting: sum((value - 0.7) ** 2 for value in setting.values())),
    }


class Impatient(BoTorchLoop):
    deadline = float("inf")

    def acquisition(self) -> Any:
        (score := super().acquisition()).register_forward_hook(self._check)
        return score

    def _check(self, *_: Any) -> None:
        if time.perf_counter() > self.deadline:
            raise TimeoutError


def seconds(kind: type, task: Problem, size: int, seed: int, limit: float = float("inf")) -> float:
    agent, settings = kind(task, seed), RandomSearch(task, seed).ask(RESULTS)
    agent.tell(settings, [task.outcomes(setting) for setting in settings])
    agent.deadline = (began := time.perf_counter()) + limit
    with suppress(TimeoutError), warnings.catch_warnings(action="ignore"):
        agent.ask(size)
    return min(time.perf_counter() - began, limit)


def measure(task: Problem, size: int, patience: float) -> list[float]:
    """Medians over seeds, of which a large batch gets one."""
    seeds, theirs = range(3 if size <= 4 else 1), []
    ours = statistics.median(seconds(Dubio, task, size, seed) for seed in seeds)
    for threads in THREADS:
        torch.set_num_threads(threads)
        theirs.append(statistics.median(seconds(Impatient, task, size, seed, patience * ours) for seed in seeds))
    return [ours, min(theirs), min(theirs) >= patience * ours]


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--patience", type=float, default=6.0)
    options, tasks, table = arguments(__doc__, needs_data=False, parents=[parser]), cases(), []
    ledger, only = Ledger(options.resume), options.only or ()
    names, sizes = ([each for each in every if str(each) in only] or every for every in (list(tasks), SIZES))
    for name in names:
        seconds(Dubio, tasks[name], 2, 0), seconds(Impatient, tasks[name], 1, 0)
    for size, name in product(sizes, names):
        key = f"suggestion, {name}, batch of {size}"
        ours, theirs, stopped = ledger.get(key, partial(measure, tasks[name], size, options.patience))
        table.append([name, size, f"{ours:.3g}", *("over " * stopped + f"{x:.3g}" for x in (theirs, theirs / ours))])
    show(["Case", "Batch", "dubio, s", "BoTorch, s", "Times as fast"], table, "suggestion_time:batches")


if __name__ == "__main__":
    main()
