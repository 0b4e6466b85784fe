"""One self-contained HTML page for a run."""

import traceback
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import pandas as pd

from dubio.core.errors import listing
from dubio.experiments.config.experiment import Experiment, TrialSpec
from dubio.experiments.execution.jobs import TrialResult
from dubio.experiments.reports.pages import render, svg_image
from dubio.experiments.reports.ranking import ranking
from dubio.experiments.tasks.base import Arm, Task

_MAX_ARMS_PLOTTED = 8
_MAX_TASKS_PLOTTED = 24
_MAX_MESSAGES = 50


def render_report(
    experiment: Experiment,
    results: pd.DataFrame,
    trial_results: list[tuple[TrialSpec, TrialResult]],
    record: dict[str, Any],
    caveats: list[str],
) -> str:
    by_task, rows = defaultdict(list), dict(iter(results.groupby("task")))
    for trial, result in trial_results:
        by_task[trial.task.name].append((trial, result))
    sections = []
    for position, (task, arms) in enumerate(experiment.tasks):
        own = by_task[task.name]
        section = {
            "task": task,
            "warnings": _grouped((trial, text) for trial, result in own for text in result.warnings),
            "failures": _grouped((trial, result.failure) for trial, result in own if result.failure),
            "seconds": sum(result.seconds for _, result in own),
            **dict.fromkeys(("caption", "table", "picture", "verdict", "remark", "fault")),
        }
        try:
            section["caption"] = task.caption()
            if task.name in rows:
                _summarise(section, task, arms, rows[task.name], position < _MAX_TASKS_PLOTTED)
        except Exception:  # infinite results, or a fault in a user's plot, must not cost the whole report
            section["fault"] = traceback.format_exc()
        sections.append(section)
    counts = {"trials": len(trial_results), "failed": sum(bool(result.failure) for _, result in trial_results)}
    return render("run.html.j2", experiment=experiment, sections=sections, record=record, caveats=caveats, **counts)


def _summarise(section: dict[str, Any], task: Task, arms: Iterable[Arm], rows: pd.DataFrame, plotted: bool) -> None:
    def of(names: list[str]) -> pd.DataFrame:
        chosen = rows[rows.arm.isin(names)]
        return chosen.assign(arm=pd.Categorical(chosen.arm, names))

    names = [arm.name for arm in arms]
    section["table"], order = pd.DataFrame(task.table(of(names))), names
    if ranked := ranking(task.rank_by, rows):
        gaps = [ranked.gaps_to_best.get(arm, "") for arm in section["table"].index]
        section["table"] = section["table"].assign(**{"gap to best": gaps})
        section["verdict"], order = ranked.verdict, ranked.arms
    if not plotted:
        section["remark"] = f"Only the first {_MAX_TASKS_PLOTTED} tasks are plotted."
        return
    if len(names) > _MAX_ARMS_PLOTTED:
        names = order[:_MAX_ARMS_PLOTTED]
        section["remark"] = f"The plot shows the {'best' if ranked else 'first'} {len(names)} arms."
    section["picture"] = svg_image(partial(task.plot, of(names)))


def _grouped(messages: Iterable[tuple[TrialSpec, str]]) -> list[tuple[str, str]]:
    """Each distinct message once, after the trials that gave it."""
    trials = defaultdict(list)
    for trial, text in messages:
        trials[text].append(trial)
    groups = [(listing(givers, 3), text) for text, givers in trials.items()]
    if len(groups) > _MAX_MESSAGES:
        groups[_MAX_MESSAGES:] = [("Others", f"{len(groups) - _MAX_MESSAGES} more messages went to standard error")]
    return groups
