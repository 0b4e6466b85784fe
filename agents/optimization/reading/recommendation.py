"""The setting with the best predicted mean."""

import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import UCB
from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.search import CandidateSearch
from dubio.agents.optimization.spaces import Setting
from dubio.core.randomness import derive, torch_stream

_SOBOL_SAMPLES, _POPULATION, _ELITE, _GENERATIONS = 512, 40, 6, 80


def best_predicted(campaign: CampaignModels) -> Setting | None:
    """Maximises the very mean that is reported, among settings that are likely to work and to be within the limits.

    Those conditions have edges, which gradients do not see. So differential evolution (Zhang and Sanderson's 2009
    current-to-best form) goes on from the runs, a sample of the space, and the maximum that gradients find.
    """
    runs, space = campaign.runs, campaign.runs.space

    def shortfall(points: Tensor) -> Tensor:
        missing = (0.5 - campaign.chance_within_limits(space._cube.to_user(points))).clamp_min(0)
        return missing + ~campaign.likely_to_work(points) if campaign.likely_to_work else missing

    def ranked(settings: list[Setting]) -> tuple[Tensor, Tensor]:
        """The rank of each from the best, and its shortfall."""
        missing = shortfall(space._points(settings))
        order = campaign.expected_gain(space._features(settings)).argsort(descending=True, stable=True)
        return order[missing[order].argsort(stable=True)].argsort(), missing

    population = space._listed
    if population is None:
        search = CandidateSearch(space, preferred=lambda points: shortfall(points) == 0)
        starts = [campaign.choose(UCB(multiplier=0), search, 1, limited=False)[0]]
        starts += space._nearest(space._points(runs.settings + runs.pending))
        starts = list(dict.fromkeys(starts + space._sobol(_SOBOL_SAMPLES, derive(campaign.seed, "best"))))
        population = [starts[row] for row in ranked(starts)[0].argsort()[:_POPULATION].tolist()]
        generator, size, ranks = torch_stream(campaign.seed, "best"), len(population), torch.arange(len(population))
        for _ in range(_GENERATIONS):
            points, (one, other) = space._points(population), torch.randint(size, (2, size), generator=generator)
            elite = points[ranks.argsort()[torch.randint(min(_ELITE, size), (size,), generator=generator)]]
            steps = 0.4 + 0.6 * torch.rand(size, 1, generator=generator, dtype=torch.float64)
            trials = space._nearest((points + steps * (elite - points + points[one] - points[other])).clamp(0, 1))
            old, new = ranked(population + trials)[0].view(2, size)
            population = [pair[won] for *pair, won in zip(population, trials, (new < old).tolist(), strict=True)]
            ranks = old.minimum(new)
    ranks, missing = ranked(population)
    return None if missing[best := int(ranks.argmin())] % 1 else population[best]
