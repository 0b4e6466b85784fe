"""Which arm of a task did best, and whether the seeds can tell the others from it."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from dubio.core.errors import listing
from dubio.experiments.reports import summaries


class Ranking(NamedTuple):
    arms: list[str]  # the best first
    gaps_to_best: dict[str, str]  # each arm's gap to the best, as text
    verdict: str


def ranking(rank_by: Mapping[str, str], results: pd.DataFrame) -> Ranking | None:
    """Gaps are taken seed by seed, because the arms of a seed share their split, design or episodes."""
    present = set(results.metric)
    if (metric := next((name for name in rank_by if name in present), None)) is None:
        return None
    last = results[results.metric == metric].groupby(["arm", "seed"], observed=True).tail(1)
    scores = (1 if rank_by[metric] == "maximize" else -1) * last.pivot(index="seed", columns="arm", values="value")
    scores = scores.dropna(axis=1, how="all")
    if scores.shape[1] < 2:
        return None
    # Seeds differ in how hard they are, so an arm that lacks some is ranked on those that all have.
    shared = scores.dropna() if len(scores.dropna()) else scores
    best, *others = shared.mean().sort_values(ascending=False, kind="stable").index
    gaps = shared[others].rsub(shared[best], axis=0)
    means, margins = gaps.mean(), summaries.margin(gaps.sem(), gaps.count())
    gaps_to_best = {arm: summaries.with_margin(means[arm], margins[arm]) for arm in others}
    close = int((~(means > margins)).sum())
    if len(shared) < 2:
        evidence = "One seed cannot tell whether that is luck."
    elif close:
        rivals = "the other" + "s" * (close > 1) if close == len(others) else f"{close} of the other {len(others)}"
        evidence = f"The seeds cannot tell it from {rivals}."
    elif (margins <= 1e-9 * means).any():
        evidence = "A gap that is the same for every seed says nothing about luck."
    else:
        evidence = "Every other arm's gap has a 95% interval above zero."
    if len(shared) < (seeds := results.seed.nunique()):
        evidence += f" Only {len(shared)} of {seeds} seeds gave a figure for every arm, and the others are left out."
    name = "value" if metric == "best" else metric.replace("_", " ")
    tied = [arm for arm in others if means[arm] == 0]
    winners = f"{listing([best, *tied])} share" if tied else f"{best} has"
    gaps_to_best |= dict.fromkeys([best, *tied], "best")
    return Ranking([best, *others], gaps_to_best, f"{winners} the best {name}. {evidence}")
