"""Runs an experiment's missing trials, then writes its results and its report."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dubio.core.errors import InputError, counted, listing
from dubio.experiments.config.experiment import Experiment, TrialSpec
from dubio.experiments.config.provenance import changes
from dubio.experiments.execution.cluster import connected, on_cluster
from dubio.experiments.execution.jobs import Job, TrialIndex, TrialResult
from dubio.experiments.execution.processes import in_processes
from dubio.experiments.execution.report import render_report
from dubio.experiments.execution.run_folder import RunFolder
from dubio.experiments.execution.trials import run_trial

COLUMNS = ["task", "arm", "seed", "step", "metric", "value"]


class RunSummary(NamedTuple):
    results: str  # the text of results.csv
    table: pd.DataFrame
    failures: dict[str, str]  # each failed trial's traceback
    warnings: list[str]  # of the run as a whole


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_experiment(experiment: Experiment, out: Path, jobs: int = 1, cluster: Any = None) -> RunSummary:
    if cluster is not None and jobs > 1:
        raise InputError("give jobs or a cluster, not both: a cluster runs a trial on each thread of its workers")
    folder, trials = RunFolder(out, experiment), _by_index(experiment)
    with ExitStack() as stack:
        client = None if cluster is None else stack.enter_context(connected(cluster))
        stack.enter_context(folder.locked())
        trial_results = {index: found for index, trial in trials.items() if (found := folder.finished(trial))}
        missing = [index for index in trials if index not in trial_results]
        if others := folder.others(trials.values()):
            _log(f"The results will leave out {counted(others, 'trial')} in {out} that this config does not ask for.")
        earlier = experiment.earlier_results
        expected = earlier.read_bytes() if earlier and earlier.is_file() and not earlier.parent.samefile(out) else None
        record = folder.describe()
        caveats = [caveat for before in experiment.recorded for caveat in changes(before, record, "the original run")]
        if timed := experiment.timed_arms():
            caveats.append(f"{listing(timed)} will not reproduce, for a budget in seconds; count the work instead")
        said = _warn(caveats + _other_versions(trial_results, record), [])
        _log(f"{experiment.name}: {counted(len(missing), 'trial')} to run, {len(trial_results)} already done")
        ended = stack.enter_context(closing(_execute(experiment, trials, missing, jobs, client)))
        for count, (index, result) in enumerate(ended, 1):
            if not result.failure:
                folder.keep(trials[index], result)
            trial_results[index] = result._replace(saved=b"")
            status = f"failed\n{result.failure}" if result.failure else f"{result.seconds:.1f} s"
            _log("\n  warning: ".join([f"[{count}/{len(missing)}] {trials[index]}: {status}", *result.warnings]))
        ordered = [(trial, trial_results[index]) for index, trial in trials.items()]
        rows = [(task.name, arm.name, seed, *row) for (task, arm, seed), result in ordered for row in result.rows]
        results = pd.DataFrame(rows, columns=COLUMNS)
        folder.write("results.csv", text := results.to_csv(index=False, lineterminator="\n"))
        if expected == text.encode():
            _log(f"The results are the same as {earlier}, byte for byte.")
        elif expected is not None:
            caveats.append(f"the results are not the same as {earlier}")
        said = _warn(caveats + _other_versions(trial_results, record), said)
        folder.write("report.html", render_report(experiment, results, ordered, record, said))
    failures = {str(trial): result.failure for trial, result in ordered if result.failure}
    _log(f"{counted(len(failures), 'trial')} failed. " * bool(failures) + f"The report is {out / 'report.html'}")
    return RunSummary(text, results, failures, said)


def _by_index(experiment: Experiment) -> dict[TrialIndex, TrialSpec]:
    return {
        TrialIndex(at_task, at_arm, seed): TrialSpec(task, arm, seed)
        for at_task, (task, arms) in enumerate(experiment.tasks)
        for at_arm, arm in enumerate(arms)
        for seed in task.seeds or experiment.seeds
    }


def _other_versions(trial_results: dict[TrialIndex, TrialResult], record: dict[str, Any]) -> list[str]:
    others = dict.fromkeys(tuple(result.versions.items()) for result in trial_results.values())
    return [caveat for other in others for caveat in changes({"versions": dict(other)}, record, "some trials")]


def _warn(caveats: list[str], said: list[str]) -> list[str]:
    for caveat in dict.fromkeys(caveats):
        if caveat not in said:
            _log(f"warning: {caveat}")
    return list(dict.fromkeys(caveats))


def _execute(
    experiment: Experiment, trials: dict[TrialIndex, TrialSpec], missing: Sequence[TrialIndex], jobs: int, client: Any
) -> Generator[tuple[TrialIndex, TrialResult], None, None]:
    ended: Iterator[tuple[TrialIndex, TrialResult]]
    if client is not None:
        ended = on_cluster(experiment, missing, client)
    elif jobs > 1:
        job_for = lru_cache(2)(lambda task: Job(experiment, task, shares_disk=True))
        ended = in_processes(job_for, missing, jobs, experiment.threads)
    else:
        ended = ((index, run_trial(trials[index], experiment.threads)) for index in missing)
    yield from ended
