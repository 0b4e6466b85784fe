"""Runs an experiment's missing trials, then writes its results and its report."""

import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from dubio.core.errors import counted
from dubio.experiments.config import Experiment
from dubio.experiments.folders import RunFolder
from dubio.experiments.report import render_report
from dubio.experiments.trials import Outcome, run_in_worker, run_trial

COLUMNS = ["task", "arm", "seed", "step", "metric", "value"]


class Summary(NamedTuple):
    results: str  # the text of results.csv
    failures: int


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_experiment(experiment: Experiment, out: Path, jobs: int) -> Summary:
    folder, trials = RunFolder(out, experiment), experiment.trials()
    with folder.locked():
        outcomes = {position: found for position, trial in enumerate(trials) if (found := folder.finished(trial))}
        record = folder.describe()
        missing = [position for position in range(len(trials)) if position not in outcomes]
        _say(f"{experiment.name}: {counted(len(missing), 'trial')} to run, {len(outcomes)} already done")
        for count, (position, outcome) in enumerate(_execute(experiment, missing, jobs), 1):
            if not outcome.failure:
                folder.keep(trials[position], outcome)
            outcomes[position] = outcome._replace(fitted=b"")
            status = f"failed\n{outcome.failure}" if outcome.failure else f"{outcome.seconds:.1f} s"
            _say("\n  warning: ".join([f"[{count}/{len(missing)}] {trials[position]}: {status}", *outcome.warnings]))
        ordered = [(trial, outcomes[position]) for position, trial in enumerate(trials)]
        rows = [(task.name, arm.name, seed, *row) for (task, arm, seed), outcome in ordered for row in outcome.rows]
        results = pd.DataFrame(rows, columns=COLUMNS)
        folder.write("results.csv", text := results.to_csv(index=False, lineterminator="\n"))
        folder.write("report.html", render_report(experiment, results, ordered, record))
    failures = sum(bool(outcome.failure) for _, outcome in ordered)
    _say(f"{counted(failures, 'trial')} failed. " * bool(failures) + f"The report is {out / 'report.html'}")
    return Summary(text, failures)


def _execute(experiment: Experiment, positions: list[int], jobs: int) -> Iterator[tuple[int, Outcome]]:
    """Each trial's outcome as it ends."""
    if min(jobs, len(positions)) <= 1:
        trials = experiment.trials()
        yield from ((position, run_trial(trials[position], experiment.threads)) for position in positions)
        return
    config = experiment.resolved()
    pool = ProcessPoolExecutor(min(jobs, len(positions)), multiprocessing.get_context("spawn"))
    try:
        futures = {pool.submit(run_in_worker, config, experiment.folder, position): position for position in positions}
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except BrokenExecutor:
                yield futures[future], Outcome([], [], 0.0, failure="a worker process died; run again to continue")
    except BaseException:
        for worker in multiprocessing.active_children():
            worker.terminate()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
