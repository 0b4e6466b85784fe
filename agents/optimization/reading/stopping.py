"""Whether to stop: the posterior chance that more runs gain a stated amount, as in Wilson's (2024) regret bound."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import ExpectedImprovement
from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.factors import Category
from dubio.agents.optimization.fitting.outcomes import OutcomeModel
from dubio.agents.optimization.pareto import undominated
from dubio.agents.optimization.search import CandidateSearch, around
from dubio.agents.optimization.spaces import Pool
from dubio.core.errors import counted
from dubio.core.randomness import derive, normal, torch_stream

_RISK = 0.05  # half of what may go wrong, since a campaign asks again and again
_USUAL_GAIN = 0.1  # of the sd of the results
_FEW_RUNS = 3
_CANDIDATES, _SHORTLIST, _DRAWS = 2048, 384, 256


@dataclass(frozen=True)
class StoppingHint:
    """Advice, not proof: a model can miss a narrow peak that no run has come near.

    Args:
        stop: Whether to consider stopping.
        reason: Why, in words.
        chance: That further runs can gain `gain`. None if it is too early to say.
        gain: The amount for each objective, in its units.
    """

    stop: bool
    reason: str
    chance: float | None = None
    gain: dict[str, float] | None = None

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{'Consider stopping' if self.stop else 'Keep going'}: {self.reason}."


def stopping_hint(
    campaign: CampaignModels, search: CandidateSearch, initial: int, given: Mapping[str, float]
) -> StoppingHint:
    """Stopping takes a small chance of a gain, a best result that has stood, and no reason to doubt the model."""
    runs, space = campaign.runs, campaign.runs.space
    if space._listed is not None and not len(space._untried(search.tried)):
        return StoppingHint(True, f"all {len(space._listed):,} settings have been tried")
    patience = min(max(5, 2 * len(space.factors)), 15)
    if len(runs.settings) < initial + patience:
        return StoppingHint(False, f"it is too early to judge from {counted(len(runs.settings), 'run')}")
    if not campaign.complete:
        return StoppingHint(False, "fewer than two runs have given a result")
    if not len(rows := (runs.valid() & campaign.ordinary).nonzero()[:, 0]):
        return StoppingHint(False, "no run has met the limits and constraints yet")
    if len(runs.goals.gains(runs.values[rows]).unique(dim=0)) == 1:
        return StoppingHint(False, "the results that count are all the same, so they point nowhere yet")
    if unclear := [name for name in runs.goals.signs if campaign.fits[name].lacks_signal]:
        return StoppingHint(False, f"there is no signal yet in {unclear[0]}; replicates or wider ranges may show one")
    gain = {name: given.get(name) or _usual_gain(campaign, name) for name in runs.goals.signs}
    amounts = runs.values.new_tensor(list(gain.values()))
    chance, single = _chance_of_gain(campaign, search, rows, amounts), len(gain) == 1
    best, idle = "the best result" if single else "the Pareto front", _runs_since_progress(campaign, rows, amounts)
    words = "under 1%" if chance < 0.01 else "over 99%" if chance > 0.99 else f"{chance:.0%}"
    stated = " or ".join(f"{amount:g} in {name}" for name, amount in gain.items())
    outlook = f"the chance that more runs gain {stated} is {words}"
    if idle < patience:
        recent = f"{counted(idle, 'run')} ago" if idle else "in the last run"
        return StoppingHint(False, f"{best} clearly improved {recent}, and {outlook}", chance, gain)
    history = f"{best} has not clearly improved for {counted(idle, 'run')}"
    if chance >= _RISK:
        return StoppingHint(False, f"{history}, but {outlook}", chance, gain)
    if doubt := _blind_spot(campaign, search, rows):
        return StoppingHint(False, f"by the model {outlook}, but {doubt}", chance, gain)
    return StoppingHint(True, f"{history}, and {outlook}", chance, gain)


def _usual_gain(campaign: CampaignModels, name: str) -> float:
    """A small part of the results' spread, but no less than the noise near the best, which would hide it."""
    runs, fit, (rows, values) = campaign.runs, campaign.fits[name], campaign.measured(name)
    best = runs.goals.gain(name, values).argmax()
    exact, measured = _draws(fit, runs.space._features([runs.settings[rows[best]]]), derive(campaign.seed, "noise"))
    spread = values[best].abs() if fit.on_log_scale else values.std()  # over decades, the largest few set the sd
    amount = max(_USUAL_GAIN * float(spread), float((measured - exact).std()))
    return float(f"{amount:.1g}")


def _draws(fit: OutcomeModel, features: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """For a model that has no functions to draw, points are independent, which can only overstate a chance of gain."""
    if (found := fit.draws(features, _DRAWS, seed)) is not None:
        return found
    predictive, shocks = fit.predict(features), normal(torch_stream(seed, "draws"), 2, _DRAWS, len(features))
    exact = predictive.mean.T + predictive.epistemic_variance.sqrt().T * shocks[0]
    return fit._outcome(exact), fit._outcome(exact + predictive.aleatoric_variance.sqrt().T * shocks[1])


def _chance_of_gain(campaign: CampaignModels, search: CandidateSearch, rows: Tensor, amounts: Tensor) -> float:
    """The share of function draws in which a setting on offer, within the limits, beats the best runs by `amounts`."""
    runs, space, goals = campaign.runs, campaign.runs.space, campaign.runs.goals
    tried = space._features([runs.settings[row] for row in rows.tolist()])
    means = torch.stack([campaign.fits[name].mean(tried) for name in goals.signs], 1)
    leaders = tried[undominated(goals.gains(means))]
    offered = _shortlist(campaign, search, leaders)
    each = [
        _draws(campaign.fits[name], torch.cat([offered, leaders]), derive(campaign.seed, "hint", name))
        for name in goals.outcomes
    ]
    exact, measured = (torch.stack(parts, 2) for parts in zip(*each, strict=True))

    def beats(values: Tensor, front: Tensor) -> bool:
        ahead = (goals.gains(values)[:, None] - amounts > goals.gains(front)).any(2).all(1)
        return bool((ahead & goals.met(values)).any())

    count, observed = len(offered), runs.values[rows][undominated(goals.gains(runs.values[rows]))]
    # A pool's rows are run once, so what the model takes for noise may be a row's own merit, and counts too.
    lucky = min(count, len(runs.settings)) if isinstance(space, Pool) else 0
    pairs = zip(exact, measured, strict=True)
    return sum(beats(draw[:count], draw[count:]) or beats(seen[:lucky], observed) for draw, seen in pairs) / _DRAWS


def _shortlist(campaign: CampaignModels, search: CandidateSearch, leaders: Tensor) -> Tensor:
    """The features of the most promising settings on offer, the best first."""
    space, seed, step = campaign.runs.space, derive(campaign.seed, "hint"), len(campaign.runs.settings) + 1
    acquisition = ExpectedImprovement(over="predicted")
    if space._listed is None:
        pick, near = campaign.choose(acquisition, search, step)[0], around(space._cube.to_model(leaders), seed)
        points = space._points([pick, *space._nearest(near), *space._sobol(_CANDIDATES, seed)])
    else:
        points = space._listed_points[space._untried(search.tried)]
    with campaign.scoring(acquisition, [], step) as (score, *_):
        return space._cube.to_user(points[search.order(score, points)[0][:_SHORTLIST]])


def _runs_since_progress(campaign: CampaignModels, rows: Tensor, amounts: Tensor) -> int:
    gains = campaign.runs.goals.gains(campaign.runs.values[rows])
    front, last = gains[:1], 0
    for position, gain in enumerate(gains):
        if not (front + amounts / 2 >= gain).all(1).any():
            front, last = torch.cat([front, gain[None]]), position
            front = front[undominated(front)]
    return len(campaign.runs.settings) - 1 - int(rows[last])


def _blind_spot(campaign: CampaignModels, search: CandidateSearch, rows: Tensor) -> str | None:
    """What a smooth model is sure of without good reason."""
    runs, space, goals = campaign.runs, campaign.runs.space, campaign.runs.goals
    first, gains = goals.outcomes[0], goals.gains(runs.values[rows])[:, 0]
    perfect = 0.0 if first in goals.targets else max(goals.gain(first, end) for end in campaign.fits[first].bounds)
    if len(goals.signs) == 1 and gains.max() >= perfect:
        return None  # nothing can be better
    tied = space._points([runs.settings[row] for row in rows[gains == gains.max()].tolist()])
    # Rounded results tie at the top of any peak, but those runs lie close together.
    if len(goals.signs) == 1 and len(tied) >= _FEW_RUNS and (tied - tied[0]).abs().max() > 0.2:
        return f"{len(tied)} runs share the best result, and a plateau does not show what lies above it"
    if campaign.gaps:
        return str(campaign.gaps[0])
    offered = None if space._listed is None else [space._listed[row] for row in space._untried(search.tried).tolist()]
    for position, (name, factor) in enumerate(space.factors.items()):
        if isinstance(factor, Category) and factor.descriptors is None:
            counts = Counter(setting[position] for setting in runs.settings)
            values = factor.values if offered is None else dict.fromkeys(setting[position] for setting in offered)
            if counts[rare := min(values, key=counts.__getitem__)] < _FEW_RUNS:
                return f"{name} = {rare} has had only {counted(counts[rare], 'run')}"
    return None
