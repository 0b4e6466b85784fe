"""Which factors matter."""

import math

import torch
from torch import Tensor

from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.fitting.outcomes import LEVEL
from dubio.core.randomness import derive, torch_stream

_POINTS, _DRAWS = 512, 96


def importance(campaign: CampaignModels) -> dict[str, Tensor]:
    """For each outcome and factor, the median total Sobol index over function draws and its interval: `[factors, 3]`.

    Jansen's (1999) estimator on shuffled factors. One that was never varied stays as it was, and has no interval.
    """
    runs, space = campaign.runs, campaign.runs.space
    sample = space._cube.to_user(space._sample(_POINTS, derive(campaign.seed, "importance")))
    order = torch.randperm(_POINTS, generator=torch_stream(campaign.seed, "shuffle"))
    owner = torch.arange(len(space.factors)).repeat_interleave(torch.tensor(space._widths))
    levels, shares = torch.tensor([0.5, (1 - LEVEL) / 2, (1 + LEVEL) / 2], dtype=torch.float64), {}
    for name, fit in campaign.fits.items():
        tried = space._features(runs.settings)[~runs.values[:, runs.goals.outcomes.index(name)].isnan()]
        varied = owner[(tried != tried[0]).any(0)].unique()
        features = torch.where(torch.isin(owner, varied), sample, tried[0])
        rows = torch.cat([features, *(torch.where(owner == i, features[order], features) for i in varied)])
        drawn = fit.draws(rows, _DRAWS, derive(campaign.seed, "importance", name))
        values = (fit.mean(rows)[None] if drawn is None else drawn[0]).unflatten(1, (-1, _POINTS))
        variances = values[:, :1].var(2)
        indices = (values[:, 1:] - values[:, :1]).square().mean(2) / (2 * variances)
        indices = indices.where(variances.sqrt() > 1e-13 * values.abs().max(), 0.0).clamp(max=1)
        shares[name] = values.new_tensor([0.0, math.nan, math.nan]).repeat(len(space.factors), 1)
        if len(varied):
            shares[name][varied] = indices.quantile(levels, 0).T
        if drawn is None:
            shares[name][:, 1:] = math.nan
    return shares
