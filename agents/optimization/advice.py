"""Reading a campaign: whether to stop, and which factors matter."""

import math
from dataclasses import dataclass

import torch

from dubio.agents.optimization.acquisitions import ExpectedImprovement
from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.pareto import undominated
from dubio.agents.optimization.runs import Runs
from dubio.agents.optimization.search import CandidateSearch
from dubio.core.errors import counted
from dubio.core.randomness import derive, torch_stream

_NEGLIGIBLE = 0.01  # of the sd of the results
_LOST_IN_NOISE = 0.05  # of the sd of one measurement
_SAMPLE = 1024


@dataclass(frozen=True)
class StoppingHint:
    """Advice, not proof: a model can miss a narrow peak that no run has come near."""

    stop: bool
    reason: str

    def __bool__(self) -> bool:
        return self.stop

    def __str__(self) -> str:
        return f"{'Consider stopping' if self.stop else 'Keep going'}: {self.reason}."


def stopping_hint(campaign: CampaignModels, search: CandidateSearch, initial: int) -> StoppingHint:
    """Stopping takes both a best result that has stood for some runs and a model that expects little more."""
    runs, space = campaign.runs, campaign.runs.space
    if space._listed is not None and not len(space._untried(search.tried)):
        return StoppingHint(True, f"all {len(space._listed):,} settings have been tried")
    patience = min(max(5, 2 * len(space.factors)), 15)
    if len(runs.settings) < initial + patience:
        return StoppingHint(False, f"it is too early to judge from {counted(len(runs.settings), 'run')}")
    if not campaign.complete:
        return StoppingHint(False, "fewer than two runs have given a result")
    if not runs.valid().any():
        return StoppingHint(False, "no run has met the limits and constraints yet")
    if len(runs.goals.gains(runs.values[runs.valid()]).unique(dim=0)) == 1:
        return StoppingHint(False, "the results that count are all the same, so they point nowhere yet")
    idle, single = _runs_since_progress(runs), len(runs.goals.signs) == 1
    best = "the best result" if single else "the Pareto front"
    history = f"{best} has not clearly improved for {counted(idle, 'run')}"
    if idle < patience * len(runs.goals.signs):
        return StoppingHint(False, f"{best} improved " + (f"{counted(idle, 'run')} ago" if idle else "in the last run"))
    if not single:
        return StoppingHint(True, history)
    name = runs.goals.outcomes[0]
    fit = campaign.fits[name]
    setting, log_gain = campaign.choose(ExpectedImprovement(over="predicted"), search, len(runs.settings) + 1)
    measured = runs.values[:, 0][~runs.values[:, 0].isnan()]
    spread, unit = float(measured.std()), fit.unit_near(float(fit.mean(space._features([setting]))))
    gain = math.exp(log_gain) * unit
    noise = fit.posterior.predict(space._features([setting])).aleatoric_variance.sqrt()
    noise = unit * float(noise / fit.standard.scale.abs())
    outlook = f"the most promising run is expected to improve {name} by {gain:.2g}"
    if math.exp(log_gain) < _NEGLIGIBLE:
        return StoppingHint(True, f"{history}, and {outlook}, while the results have an sd of {spread:.2g}")
    if gain < _LOST_IN_NOISE * noise:
        return StoppingHint(True, f"{history}, and {outlook}, which noise with an sd of {noise:.2g} would hide")
    return StoppingHint(False, f"{history}, but {outlook}")


def _runs_since_progress(runs: Runs) -> int:
    rows = runs.valid().nonzero()[:, 0]
    gains = runs.goals.gains(runs.values[rows])
    margin, front, last = _NEGLIGIBLE * gains.std(0, correction=0), gains[:1], 0
    for position, gain in enumerate(gains):
        if not (front + margin >= gain).all(1).any():
            front, last = torch.cat([front, gain[None]]), position
            front = front[undominated(front)]
    return len(runs.settings) - 1 - int(rows[last])


def importance(campaign: CampaignModels) -> dict[str, list[float]]:
    """Total Sobol indices of each outcome's predicted mean, by Jansen's (1999) estimator on shuffled factors."""
    space, generator = campaign.runs.space, torch_stream(campaign.seed, "shuffle")
    features = space._cube.to_user(space._sample(_SAMPLE, derive(campaign.seed, "importance")))
    other = features[torch.randperm(_SAMPLE, generator=generator)]
    widths = torch.tensor([factor._bounds().shape[1] for factor in space.factors.values()])
    owner = torch.arange(len(widths)).repeat_interleave(widths)
    shares = {}
    for name, fit in campaign.fits.items():
        means = fit.mean(features)
        changes = [
            (fit.mean(torch.where(owner == i, other, features)) - means).square().mean() for i in range(len(widths))
        ]
        flat = means.std() <= 1e-9 * fit.unit_near(float(means[0]))
        shares[name] = [0.0 if flat else float(change / (2 * means.var())) for change in changes]
    return shares
