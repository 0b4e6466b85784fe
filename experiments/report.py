"""One self-contained HTML page for a run."""

from functools import partial
from typing import Any

import pandas as pd

from dubio.experiments.config import Experiment, Trial
from dubio.experiments.pages import picture, render
from dubio.experiments.trials import Outcome


def render_report(
    experiment: Experiment, results: pd.DataFrame, outcomes: list[tuple[Trial, Outcome]], record: dict[str, Any]
) -> str:
    sections = []
    for task, arms in experiment.tasks:
        rows = results[results.task == task.name]
        rows = rows.assign(arm=pd.Categorical(rows.arm, [arm.name for arm in arms]))
        own = [(trial, outcome) for trial, outcome in outcomes if trial.task is task]
        sections.append(
            {
                "task": task,
                "table": None if rows.empty else task.table(rows),
                "picture": None if rows.empty else picture(partial(task.plot, rows)),
                "warnings": [(trial, text) for trial, outcome in own for text in outcome.warnings],
                "failures": [(trial, outcome.failure.splitlines()[-1]) for trial, outcome in own if outcome.failure],
                "seconds": sum(outcome.seconds for _, outcome in own),
            }
        )
    return render("report.html.j2", experiment=experiment, sections=sections, record=record, trials=len(outcomes))
