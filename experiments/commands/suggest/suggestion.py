"""From the user's files to the table of suggestions, with what there is to say about it."""

import math
import sys
import warnings

import pandas as pd

from dubio.agents import Optimizer, Pool
from dubio.experiments.commands.arguments import write_page
from dubio.experiments.commands.suggest.campaign import Campaign, read_campaign
from dubio.experiments.commands.suggest.findings import findings
from dubio.experiments.commands.suggest.request import SuggestRequest

_MOST_RUNS = 300  # that are cross-validated unasked


def suggest_runs(request: SuggestRequest) -> pd.DataFrame:
    notes: list[str] = []

    def log(message: str) -> None:
        notes.append(message)
        print(f"dubio: {message}", file=sys.stderr)

    campaign = read_campaign(request, log)
    read = len(notes)
    optimizer = Optimizer(campaign.space, cost=campaign.cost, **request.goals.arguments(), **request.choices)
    for label, runs in campaign.earlier.items():
        optimizer.tell(runs, campaign=label)
    optimizer.tell(campaign.finished)
    optimizer.add_pending(campaign.pending)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        batch = optimizer.ask(request.n, replicates=request.replicates, shared=request.shared)
        batch = _rounded_and_labelled(batch, campaign, request)
        # A model of the user's may take long to fit ten more times.
        cheap = all(map(optimizer._modeller.is_default, request.goals.signs)) and len(campaign.finished) <= _MOST_RUNS
        held_out = optimizer.cross_validate() if cheap or request.cross_validate else None
        found = findings(optimizer, campaign, request, held_out)
        shares = optimizer.importance(intervals=True) if request.report else None
    said = optimizer._known().cautions()  # the findings have these, and name rows as the file does
    warned = (f"warning: {warning.message}" for warning in caught if str(warning.message) not in said)
    for message in [*found, *dict.fromkeys(warned)]:
        log(message)
    if shares is not None and request.report:
        from dubio.experiments.commands.suggest.report import render_report

        page = render_report(request, optimizer, batch, shares, held_out, notes[read:], notes[:read])
        write_page(request.report, page)
    if held_out is not None and request.cross_validate:
        return _rounded_and_labelled(held_out, campaign, request)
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
