"""From the user's files to the table of suggestions, with what there is to say about it."""

import math
import sys
import warnings
from typing import Any

import pandas as pd

from dubio.agents import Optimizer, Pool
from dubio.core.errors import counted
from dubio.experiments.commands.arguments import write_page
from dubio.experiments.commands.suggest.campaign import Campaign, read_campaign
from dubio.experiments.commands.suggest.infer_space import int_if_whole
from dubio.experiments.commands.suggest.request import SuggestRequest


def suggest_runs(request: SuggestRequest) -> pd.DataFrame:
    notes: list[str] = []

    def log(message: str) -> None:
        notes.append(message)
        print(f"dubio: {message}", file=sys.stderr)

    campaign = read_campaign(request, log)
    read = len(notes)
    optimizer = Optimizer(campaign.space, **request.goals.arguments(), **request.choices)
    optimizer.tell(campaign.finished)
    optimizer.add_pending(campaign.pending)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        batch = _rounded_and_labelled(optimizer.ask(request.n, replicates=request.replicates), campaign, request)
        findings = _findings(optimizer, campaign, request)
    for message in [*findings, *dict.fromkeys(f"warning: {warning.message}" for warning in caught)]:
        log(message)
    if request.report:
        from dubio.experiments.commands.suggest.report import render_report

        write_page(request.report, render_report(request, optimizer, batch, notes[read:], notes[:read]))
    return batch


def _rounded_and_labelled(batch: pd.DataFrame, campaign: Campaign, request: SuggestRequest) -> pd.DataFrame:
    """Predictions keep only the digits that their intervals support, and a pool's rows get their labels back."""
    for name in request.goals.outcomes:
        ends = [f"{name}_{suffix}" for suffix in ("mean", "lower", "upper")]
        if (width := (batch[ends[2]] - batch[ends[1]]).min()) > 0:
            batch[ends] = batch[ends].map(round, ndigits=3 - math.floor(math.log10(width)))
    names = list(campaign.space.factors)
    for name in batch.columns[len(names) :]:
        if name.endswith(("_p_improve", "p_feasible")):
            batch[name] = batch[name].map(lambda chance: float(f"{chance:.3g}"))
    if campaign.pool is None or not isinstance(campaign.space, Pool):
        return batch
    labelled = batch.merge(campaign.pool.drop_duplicates(names), "left", names)
    return labelled[[*campaign.pool.columns, *batch.columns[len(names) :]]]


def _findings(optimizer: Optimizer, campaign: Campaign, request: SuggestRequest) -> list[str]:
    found, front, goals = [], optimizer.pareto_front(), request.goals
    if optimizer._starting():
        found.append(f"these settings fill the space; a model chooses once {optimizer._initial} runs have come back")
    if campaign.finished.empty:
        return found
    rows, name = campaign.finished.index[front.index].tolist(), goals.outcomes[0]
    if front.empty:
        found.append("no run so far has a result within the limits and constraints")
    elif len(goals.signs) > 1:
        found.append(f"the Pareto front has {counted(len(rows), 'run')}: rows {', '.join(map(str, rows))}")
    else:
        best = front.to_dict("records")[0]
        found.append(f"best observed: {name} = {best[name]:.10g} in row {rows[0]}, at {_setting(best, campaign)}")
    if len(goals.signs) == 1 and (predicted := optimizer.best_predicted()):
        mean, low, high = (predicted[f"{name}_{suffix}"] for suffix in ("mean", "lower", "upper"))
        digits = 2 - math.floor(math.log10(high - low)) if high > low else 6
        mean, low, high = (f"{round(value, digits):.12g}" for value in (mean, low, high))
        found.append(f"best predicted: {name} = {mean} (90%: {low} to {high}), at {_setting(predicted, campaign)}")
    hint = str(optimizer.stopping_hint())
    return [*found, hint[0].lower() + hint[1:-1]]


def _setting(row: dict[str, Any], campaign: Campaign) -> str:
    values = {name: int_if_whole(row[name]) for name in campaign.space.factors}
    return ", ".join(f"{name} = {f'{v:.10g}' if isinstance(v, float) else v}" for name, v in values.items())
