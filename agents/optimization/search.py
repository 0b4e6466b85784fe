"""Maximises the acquisition function over untried candidates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubio.agents.optimization.factors import Real
from dubio.agents.optimization.spaces import Pool, Setting, Space
from dubio.core.errors import SpaceExhausted, warn
from dubio.core.randomness import derive, normal, torch_stream

if TYPE_CHECKING:
    from dubio.agents.optimization.local_search import LocalSearch

_SOBOL_SAMPLES, _LOCAL_SAMPLES = 512, 128
_FAR_STARTS, _NEAR_STARTS, _LAST_STARTS = 4, 2, 2
# As shares of each continuous range, settings closer than these are the same experiment.
_FROM_TRIED, _FROM_PENDING = 1e-4, 1.001e-2  # just over, so that rounding does not decide on a step of 1%


@dataclass(frozen=True, eq=False)
class CandidateSearch:
    """Settings that are `tried` or `pending` are not on offer. Those that `preferred` rejects come last."""

    space: Space
    tried: Sequence[Setting] = ()
    pending: Sequence[Setting] = ()
    preferred: Callable[[Tensor], Tensor] | None = None

    def best(self, score: "LocalSearch", incumbents: Tensor, seed: int) -> tuple[Setting, float]:
        """Scores every setting of a small space. In any other, scores a sample, and refines the best by L-BFGS-B."""
        space = self.space
        if space._listed is not None:
            offered = space._untried([*self.tried, *self.pending])
            order, values = self.order(score, space._listed_points[offered])
            if self.pending and not isinstance(space, Pool):
                order = order[(self._clearance(space._listed_points[offered])[order] <= 1).byte().argsort(stable=True)]
            return space._listed[offered[order[0]]], float(values[order[0]])
        far = self._ranked(score, space._sobol(_SOBOL_SAMPLES + len(self.pending), derive(seed, "spread")))
        near = self._ranked(score, space._nearest(around(incumbents, seed)))
        numeric = torch.tensor([isinstance(factor, Real) for factor in space._owners])
        found = self._refined(score, far[:_FAR_STARTS] + near[:_NEAR_STARTS], numeric)
        if not space._continuous.all() or (space._region and space._region.groups):
            # Rounding may have spoilt a maximum, and no gradient leads to another category.
            moves = [move for setting in found[:_LAST_STARTS] for move in space._neighbours(setting)]
            movable = space._continuous.index_fill(0, space._constrained_features, True)
            found += moves + self._refined(score, self._ranked(score, found + moves)[:_LAST_STARTS], movable)
        return self._best_new(score, found + far[:32] + near[:32], far)

    def order(self, score: "LocalSearch", points: Tensor) -> tuple[Tensor, Tensor]:
        values = score(points)
        if len(values) > _FAR_STARTS and values.isnan().all():
            warn("the acquisition is NaN at every candidate, so the suggestion is arbitrary", UserWarning)
        values = values.nan_to_num(-torch.inf)
        order = values.argsort(descending=True, stable=True)
        if self.preferred is not None:
            order = order[(~self.preferred(points))[order].byte().argsort(stable=True)]
        return order, values

    def _ranked(self, score: "LocalSearch", settings: list[Setting]) -> list[Setting]:
        settings = list(dict.fromkeys(settings))
        return [settings[position] for position in self.order(score, self.space._points(settings))[0].tolist()]

    def _refined(self, score: "LocalSearch", settings: list[Setting], free: Tensor) -> list[Setting]:
        if not free.any():
            return settings
        starts, masks = self.space._points(settings), torch.stack([free & self.space._movable(s) for s in settings])
        ends = starts.clone()
        for mask in masks.unique(dim=0):
            if mask.any():
                rows = (masks == mask).all(1)
                ends[rows] = score.maximise(starts[rows], mask)
        if self.preferred is not None:  # the local search ignores it, so the best may lie along the way
            ends = torch.cat([torch.lerp(starts, ends, share / 16) for share in range(1, 17)])
        return self._ranked(score, self.space._nearest(ends))

    def _best_new(self, score: "LocalSearch", settings: list[Setting], others: list[Setting]) -> tuple[Setting, float]:
        points = self.space._points(settings)
        order, values = self.order(score, points)
        if len(new := order[self._clearance(points)[order] > 1]):
            return settings[new[0]], float(values[new[0]])
        points = self.space._points(others)
        room, farthest = self._clearance(points).max(0)
        if room < 1e-6:
            raise SpaceExhausted("no untried setting that obeys the constraints was found")
        return others[farthest], float(score(points[farthest, None]))

    def _clearance(self, points: Tensor) -> Tensor:
        """The distance to the nearest setting that is taken, in units of the least that makes a new experiment."""
        clearance = points.new_full([len(points)], torch.inf)
        for taken, least in ((self.tried, _FROM_TRIED), (self.pending, _FROM_PENDING)):
            if taken:
                unit = torch.where(self.space._fine if least == _FROM_PENDING else self.space._continuous, least, 1e-13)
                distances = torch.cdist(points / unit, self.space._points(taken) / unit, p=torch.inf)
                clearance = clearance.minimum(distances.amin(1))
        return clearance


def around(incumbents: Tensor, seed: int) -> Tensor:
    """The incumbents, and points at many distances from them."""
    reach = torch.logspace(-2.5, -0.5, _LOCAL_SAMPLES, dtype=torch.float64)[:, None]
    offsets = reach * normal(torch_stream(seed, "nearby"), _LOCAL_SAMPLES, incumbents.shape[1])
    return torch.cat([incumbents, incumbents[torch.arange(_LOCAL_SAMPLES) % len(incumbents)] + offsets]).clamp(0, 1)
