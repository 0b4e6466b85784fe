"""One self-contained HTML page for a run."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from dubio.experiments.config import Experiment, Trial
from dubio.experiments.tasks.base import Task
from dubio.experiments.trials import Outcome

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.prop_cycle": cycler(color=["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"]),
    "legend.frameon": False,
    "svg.hashsalt": "dubio",
}


def _picture(task: Task, results: pd.DataFrame) -> str:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        task.plot(results, figure)
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(buffer.getvalue()).decode()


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
                "picture": None if rows.empty else _picture(task, rows),
                "warnings": [(trial, text) for trial, outcome in own for text in outcome.warnings],
                "failures": [(trial, outcome.failure.splitlines()[-1]) for trial, outcome in own if outcome.failure],
                "seconds": sum(outcome.seconds for _, outcome in own),
            }
        )
    template = (Path(__file__).parent / "report.html.j2").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(template)
    return page.render(experiment=experiment, sections=sections, record=record, trials=len(outcomes))
