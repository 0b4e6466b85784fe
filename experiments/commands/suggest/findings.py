"""What there is to say about a campaign, in sentences."""

import math
from typing import Any

import pandas as pd

from dubio.agents import Optimizer
from dubio.agents.optimization.campaign import LONE_BEST
from dubio.core.errors import counted, listing, rows_text
from dubio.experiments.commands.suggest.campaign import Campaign
from dubio.experiments.commands.suggest.infer_space import int_if_whole
from dubio.experiments.commands.suggest.request import SuggestRequest


def findings(
    optimizer: Optimizer, campaign: Campaign, request: SuggestRequest, held_out: pd.DataFrame | None
) -> list[str]:
    found = _relevance(optimizer)
    if optimizer._starting():
        start = "go where the earlier runs did well" if optimizer._modeller.informed else "fill the space"
        found.append(f"these settings {start}; a model chooses once {optimizer._opening} runs have come back")
    if campaign.finished.empty:
        return found
    found += [*optimizer._known().lacking_signal(), *_suspects(optimizer, campaign), *_best(optimizer, campaign)]
    if held_out is not None:
        found += filter(None, (_accuracy(held_out, name) for name in request.goals.outcomes))
    hint = str(optimizer.stopping_hint(request.gain))
    return [*found, hint[0].lower() + hint[1:-1]]


def _relevance(optimizer: Optimizer) -> list[str]:
    found, fits, used = [], optimizer._known().fits, dict.fromkeys(optimizer._goals.outcomes, 0)
    for (label, name), earlier in optimizer._modeller.earlier_fits.items():
        if earlier is None or earlier.lacks_signal:
            found.append(f"the runs in {label} show no signal in {name}, so they are not used for that")
            continue
        used[name] += 1
        if name in fits and (average := fits[name].average):
            slope, scaling = average.processes.draws.coefficients[:, used[name]].mean(), average.scaling
            scale = scaling.x.scale[len(fits[name].inputs.groups) + used[name] - 1]
            factor = slope * fits[name].orientation * float(scaling.y.scale / scale)
            found.append(f"the effects on {name} in {label} carry over by a factor of about {_two_digits(factor)}")
    return found


def _suspects(optimizer: Optimizer, campaign: Campaign) -> list[str]:
    lone = optimizer._known().lone_bests().items()
    return [f"{name} in {rows_text(campaign.finished.index[[row]])} {LONE_BEST}" for name, row in lone] + [
        f"{name} in {rows_text(campaign.finished.index[~fit.ordinary.numpy()])} is so far from the other results that "
        "it is left out of their model; unless it is a penalty, check it or run it again"
        for name, fit in optimizer._known().fits.items()
        if fit.ordinary is not None and not fit.ordinary.all()
    ]


def _best(optimizer: Optimizer, campaign: Campaign) -> list[str]:
    front, (name, *others) = optimizer.pareto_front(), optimizer._goals.signs
    rows = campaign.finished.index[front.index].tolist()
    if front.empty:
        found = ["no run so far has a result within the limits and constraints"]
    elif others:
        found = [f"the Pareto front has {counted(len(rows), 'run')}: rows {listing(rows, len(rows))}"]
    else:
        best = front.to_dict("records")[0]
        found = [f"best observed: {name} = {best[name]:.10g} in row {rows[0]}, at {_setting(best, campaign)}"]
    if not others and (predicted := optimizer.best_predicted()):
        mean, low, high = (predicted[f"{name}_{suffix}"] for suffix in ("mean", "lower", "upper"))
        digits = 2 - math.floor(math.log10(high - low)) if high > low else 2 - math.floor(math.log10(abs(mean) or 1))
        mean, low, high = (f"{round(value, digits):.12g}" for value in (mean, low, high))
        found.append(f"best predicted: {name} = {mean} (90%: {low} to {high}), at {_setting(predicted, campaign)}")
    return found


def _accuracy(held_out: pd.DataFrame, name: str) -> str | None:
    table = held_out[[name + suffix for suffix in ("", "_mean", "_lower", "_upper")]].dropna()
    if (count := len(table)) < 3:
        return None
    value, mean, low, high = (column for _, column in table.items())
    # Medians, so that one penalty does not decide the comparison.
    own, plain = (_two_digits((value - guess).abs().median()) for guess in (mean, (value.sum() - value) / (count - 1)))
    return (
        f"cross-validation: held-out predictions of {name} typically miss by {own}, and "
        f"the mean of the other runs by {plain}; {value.between(low, high).sum()} of {count} results are within "
        "their 90% intervals"
    )


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"


def _setting(row: dict[str, Any], campaign: Campaign) -> str:
    values = {name: int_if_whole(row[name]) for name in campaign.space.factors}
    return ", ".join(f"{name} = {f'{v:.10g}' if isinstance(v, float) else v}" for name, v in values.items())
