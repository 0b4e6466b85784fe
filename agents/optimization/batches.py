"""Chooses a batch greedily, one setting at a time (Wilson, Hutter and Deisenroth 2018)."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.agents.optimization import design
from dubio.agents.optimization.acquisitions import Acquisition
from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.costs import CostModel
from dubio.agents.optimization.gaps import Gap, wide_gaps
from dubio.agents.optimization.search import CandidateSearch
from dubio.agents.optimization.spaces import Setting, Space
from dubio.core.errors import InputError, SpaceExhausted, listing, nearest
from dubio.core.progress import progress
from dubio.core.randomness import derive

_SHARED_OPTIONS, _DESIGN_OPTIONS = 3, 16
_PROMISING = 0.1  # the share of the space that a campaign opens in, if an earlier one points the way
_SAMPLE = 2048


def shared_positions(space: Space, shared: str | Sequence[str] | None, n: int) -> list[int]:
    names = [shared] if isinstance(shared, str) else [] if shared is None else shared
    if not isinstance(names, list | tuple):
        raise InputError(f'shared takes the names of factors, such as ["temp"], not {shared!r}')
    for name in names:
        if not isinstance(name, str) or name not in space.factors:
            raise InputError(f"shared names the unknown factor {name!r}; {nearest(str(name), space.factors)}")
    if n > 1 and set(names) == set(space.factors):
        raise InputError("with every factor shared, a batch has one setting; ask for 1, with replicates")
    return [position for position, name in enumerate(space.factors) if name in names]


@dataclass(frozen=True, eq=False)
class BatchChooser:
    """Settings that are `tried` or pending are not on offer. While `starting`, they fill the space.

    A start keeps to what is `preferred`, and to where the earlier campaigns' `promise` at points of the cube is high.
    """

    campaign: CampaignModels
    acquisition: Acquisition
    cost: CostModel | None
    tried: list[Setting]
    random_every: int | None
    starting: bool
    preferred: Callable[[Tensor], Tensor] | None
    promise: Callable[[Tensor], Tensor] | None

    @property
    def _taken(self) -> list[Setting]:
        return self.tried + self.campaign.runs.pending

    @property
    def _done(self) -> int:
        return len(self.campaign.runs.settings) + len(self.campaign.runs.pending)

    def __call__(self, n: int, shared: list[int]) -> list[Setting]:
        """With factors `shared`, it builds a batch for each of a few promising values, and keeps the best."""
        space = self.campaign.runs.space
        if not shared or n == 1:
            return self._batch(space, n)[0]
        space, batches = self._with_room(space, shared, n), []
        names = [list(space.factors)[position] for position in shared]
        for leader in {tuple(s[i] for i in shared): s for s in self._leaders(space, shared)}.values():
            try:
                batches.append(self._batch(space._holding(shared, leader), n))
            except SpaceExhausted:  # the constraints may leave nothing else to vary at those values
                continue
            if self.starting or any(gap.factor in names for gap in self._gaps(space, [])):
                break
        if not batches:
            raise SpaceExhausted(
                f"no {n} untried settings that obey the constraints and share those factors were found"
            )
        logarithms = self.acquisition.log_scale or self.campaign.runs.goals.limits or self.cost
        totals = [(scores.logsumexp(0) if logarithms else scores.sum()) for _, scores in batches]
        return batches[int(torch.stack(totals).argmax())][0]

    def _with_room(self, space: Space, shared: list[int], n: int) -> Space:
        """Of a listed space, the settings whose shared values have `n` that are untried."""
        if space._listed is None:
            return space
        offered = [space._listed[row] for row in space._untried(self._taken).tolist()]
        counts = Counter(tuple(setting[i] for i in shared) for setting in offered)
        if (most := max(counts.values())) < n:
            names = listing([list(space.factors)[position] for position in shared])
            raise SpaceExhausted(f"at most {most} of the untried settings share one value of {names}; ask for fewer")
        return space._only([setting for setting in offered if counts[tuple(setting[i] for i in shared)] >= n])

    def _leaders(self, space: Space, shared: list[int]) -> list[Setting]:
        """Settings whose shared values are worth a batch. At the start, the farthest from those used come first."""
        most = len(space._listed) if space._listed else _DESIGN_OPTIONS
        leaders = self._batch(space, min(most, _DESIGN_OPTIONS if self.starting else _SHARED_OPTIONS))[0]
        if not self.starting or not self._taken:
            return leaders
        new, used = (space._points(settings)[:, space._features_of(shared)] for settings in (leaders, self._taken))
        return [leaders[row] for row in torch.cdist(new, used).amin(1).argsort(descending=True, stable=True).tolist()]

    def _batch(self, space: Space, n: int) -> tuple[list[Setting], Tensor]:
        """The settings, and the scores of those that a model chose."""
        campaign, chosen, scores = self.campaign, self._start(space, n) if self.starting else [], []
        with progress("choosing", n, "setting") as bar:
            for step in range(self._done + len(chosen) + 1, self._done + n + 1):
                if self.random_every and step % self.random_every == 0:
                    chosen.append(design.at_random(space, self._taken + chosen, derive(campaign.seed, step)))
                else:
                    pending = list(dict.fromkeys(campaign.runs.pending + chosen))
                    search = CandidateSearch(space, self.tried, pending, self._preferred(space, chosen))
                    setting, score = campaign.choose(self.acquisition, search, step, cost=self.cost)
                    chosen.append(setting)
                    scores.append(score)
                bar.update()
        return chosen, torch.tensor(scores, dtype=torch.float64)

    def _gaps(self, space: Space, chosen: list[Setting]) -> list[Gap]:
        campaign = self.campaign
        if not campaign.gaps or not campaign.is_default(self.acquisition):
            return []
        return wide_gaps(space, campaign.runs.settings + campaign.runs.pending + chosen)

    def _preferred(self, space: Space, chosen: list[Setting]) -> Callable[[Tensor], Tensor] | None:
        """Where runs are likely to work; and while there is a wide gap, in the middle of one."""
        safe, gaps = self.campaign.likely_to_work, self._gaps(space, chosen)
        if not gaps:
            return safe

        def preferred(points: Tensor) -> Tensor:
            allowed = safe(points) if safe else torch.ones(len(points), dtype=torch.bool)
            inside = allowed & torch.stack([gap.holds(points) for gap in gaps]).any(0)
            return inside if inside.any() else allowed

        return preferred

    def _start(self, space: Space, n: int) -> list[Setting]:
        seed, promise = derive(self.campaign.seed, "design"), self.promise
        if promise is None or self.preferred is not None:
            return design.space_filling(space, n, self._taken, self._done, self.preferred, seed)
        options = space._listed or space._sobol(_SAMPLE, seed)
        values, taken = promise(space._points(options)), set(self._taken)
        best = options[int(values.argmax())]
        chosen, bar = [] if taken else [best], values.quantile(1 - _PROMISING)
        return chosen + design.space_filling(
            space, n - len(chosen), self._taken + chosen, self._done, lambda points: promise(points) >= bar, seed
        )
