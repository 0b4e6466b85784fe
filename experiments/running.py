"""Runs an experiment's missing trials, then writes its results and its report."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from dubio.core.errors import InputError, counted, listing
from dubio.experiments.cluster import connected, on_cluster
from dubio.experiments.experiment import Experiment, Trial
from dubio.experiments.folders import RunFolder
from dubio.experiments.outcomes import Outcome
from dubio.experiments.parcels import Parcel, Ticket
from dubio.experiments.processes import in_processes
from dubio.experiments.provenance import changes
from dubio.experiments.report import render_report
from dubio.experiments.trials import run_trial

COLUMNS = ["task", "arm", "seed", "step", "metric", "value"]


class Summary(NamedTuple):
    results: str  # the text of results.csv
    table: pd.DataFrame
    failures: dict[str, str]  # each failed trial's traceback
    warnings: list[str]  # of the run as a whole


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_experiment(experiment: Experiment, out: Path, jobs: int = 1, cluster: Any = None) -> Summary:
    if cluster is not None and jobs > 1:
        raise InputError("give jobs or a cluster, not both: a cluster runs a trial on each thread of its workers")
    folder, trials = RunFolder(out, experiment), _by_ticket(experiment)
    with ExitStack() as stack:
        client = None if cluster is None else stack.enter_context(connected(cluster))
        stack.enter_context(folder.locked())
        outcomes = {ticket: found for ticket, trial in trials.items() if (found := folder.finished(trial))}
        missing = [ticket for ticket in trials if ticket not in outcomes]
        if others := folder.others(trials.values()):
            _say(f"The results will leave out {counted(others, 'trial')} in {out} that this config does not ask for.")
        earlier = experiment.earlier_results
        expected = earlier.read_bytes() if earlier and earlier.is_file() and not earlier.parent.samefile(out) else None
        record = folder.describe()
        doubts = [doubt for before in experiment.recorded for doubt in changes(before, record, "the original run")]
        if timed := experiment.timed_arms():
            doubts.append(f"{listing(timed)} will not reproduce, for a budget in seconds; count the work instead")
        said = _warn(doubts + _other_versions(outcomes, record), [])
        _say(f"{experiment.name}: {counted(len(missing), 'trial')} to run, {len(outcomes)} already done")
        ended = stack.enter_context(closing(_execute(experiment, trials, missing, jobs, client)))
        for count, (ticket, outcome) in enumerate(ended, 1):
            if not outcome.failure:
                folder.keep(trials[ticket], outcome)
            outcomes[ticket] = outcome._replace(fitted=b"")
            status = f"failed\n{outcome.failure}" if outcome.failure else f"{outcome.seconds:.1f} s"
            _say("\n  warning: ".join([f"[{count}/{len(missing)}] {trials[ticket]}: {status}", *outcome.warnings]))
        ordered = [(trial, outcomes[ticket]) for ticket, trial in trials.items()]
        rows = [(task.name, arm.name, seed, *row) for (task, arm, seed), outcome in ordered for row in outcome.rows]
        results = pd.DataFrame(rows, columns=COLUMNS)
        folder.write("results.csv", text := results.to_csv(index=False, lineterminator="\n"))
        if expected == text.encode():
            _say(f"The results are the same as {earlier}, byte for byte.")
        elif expected is not None:
            doubts.append(f"the results are not the same as {earlier}")
        said = _warn(doubts + _other_versions(outcomes, record), said)
        folder.write("report.html", render_report(experiment, results, ordered, record, said))
    failures = {str(trial): outcome.failure for trial, outcome in ordered if outcome.failure}
    _say(f"{counted(len(failures), 'trial')} failed. " * bool(failures) + f"The report is {out / 'report.html'}")
    return Summary(text, results, failures, said)


def _by_ticket(experiment: Experiment) -> dict[Ticket, Trial]:
    return {
        Ticket(at_task, at_arm, seed): Trial(task, arm, seed)
        for at_task, (task, arms) in enumerate(experiment.tasks)
        for at_arm, arm in enumerate(arms)
        for seed in task.seeds or experiment.seeds
    }


def _other_versions(outcomes: dict[Ticket, Outcome], record: dict[str, Any]) -> list[str]:
    others = dict.fromkeys(tuple(outcome.versions.items()) for outcome in outcomes.values())
    return [doubt for other in others for doubt in changes({"versions": dict(other)}, record, "some trials")]


def _warn(doubts: list[str], said: list[str]) -> list[str]:
    for doubt in dict.fromkeys(doubts):
        if doubt not in said:
            _say(f"warning: {doubt}")
    return list(dict.fromkeys(doubts))


def _execute(
    experiment: Experiment, trials: dict[Ticket, Trial], missing: Sequence[Ticket], jobs: int, client: Any
) -> Generator[tuple[Ticket, Outcome], None, None]:
    ended: Iterator[tuple[Ticket, Outcome]]
    if client is not None:
        ended = on_cluster(experiment, missing, client)
    elif jobs > 1:
        parcel = lru_cache(2)(lambda task: Parcel(experiment, task, shares_disk=True))
        ended = in_processes(parcel, missing, jobs, experiment.threads)
    else:
        ended = ((ticket, run_trial(trials[ticket], experiment.threads)) for ticket in missing)
    yield from ended
