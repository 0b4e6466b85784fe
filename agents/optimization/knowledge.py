"""What the models make of the runs so far: predictions, and the choice of one more setting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import Acquisition, Situation
from dubio.agents.optimization.fronts import hypervolume_gain, undominated
from dubio.agents.optimization.goals import Goals
from dubio.agents.optimization.outcomes import Fit
from dubio.agents.optimization.runs import Runs
from dubio.agents.optimization.search import Search
from dubio.agents.optimization.spaces import Setting
from dubio.agents.optimization.threads import threads_for
from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.randomness import derive

if TYPE_CHECKING:
    from dubio.agents.optimization.scores import Limit

_LEADERS = 3
_SAMPLED_PENDING = 6  # earlier ones are taken to come out as predicted, which keeps a large batch cheap
_SAFE_SHARE = 0.8  # of the best chance of success; settings below it come last
_LEVELS = 100  # what a continuous factor counts for, where theory wants a finite space


def prediction_columns(goals: Goals) -> list[str]:
    each = [
        f"{name}_{suffix}"
        for name in goals.outcomes
        for suffix in ("mean", "lower", "upper", "p_improve")[: 3 + (name in goals.signs)]
    ]
    return each + ["p_feasible"] * bool(goals.limits)


@dataclass(frozen=True, eq=False)
class Knowledge:
    """`fits` has each outcome that has two measurements. `success` regresses whether runs succeed, if any failed."""

    runs: Runs
    fits: dict[str, Fit]
    success: Fit | None
    seed: int

    @property
    def complete(self) -> bool:
        return len(self.fits) == len(self.runs.goals.outcomes)

    def predictions(self, settings: Sequence[Setting]) -> dict[str, np.ndarray]:
        goals, features = self.runs.goals, self.runs.space._features(settings)
        columns = {name: torch.full([len(settings)], math.nan) for name in prediction_columns(goals)}
        gains = goals.gains(self.runs.values[self.runs.valid()])
        for name, fit in self.fits.items() if settings else ():
            ends = (f"{name}_{suffix}" for suffix in ("mean", "lower", "upper"))
            columns.update(zip(ends, fit.summary(features).T, strict=True))
            if name in goals.signs:
                position, sign = goals.outcomes.index(name), goals.signs[name]
                record = float(gains[:, position].max()) if len(gains) else -math.inf
                chance = fit.chance_between(features, *sorted((sign * record, sign * math.inf)), strictly=True)
                columns[f"{name}_p_improve"] = chance
        if goals.limits and self.complete and settings:
            columns["p_feasible"] = self.chance_within_limits(features)
        return {name: column.double().numpy().copy() for name, column in columns.items()}

    def chance_within_limits(self, features: Tensor) -> Tensor:
        chances = [self.fits[name].chance_between(features, *ends) for name, ends in self.runs.goals.limits.items()]
        return math.prod(chances, start=features.new_ones(len(features)))

    @cached_property
    def likely_to_work(self) -> Callable[[Tensor], Tensor] | None:
        """For points of the cube. Failures with no pattern end up in the regression's noise, and steer nothing."""
        if (success := self.success) is None:
            return None
        space = self.runs.space
        least = _SAFE_SHARE * success.mean(space._features(self.runs.settings)).max().clamp(max=1)
        return lambda points: success.mean(space._cube.to_user(points)) >= least

    def choose(
        self, acquisition: Acquisition, search: Search, step: int, *, limited: bool = True
    ) -> tuple[Setting, float]:
        """The best setting for run number `step`, and its score."""
        from dubio.agents.optimization.scores import score_of

        seed = derive(self.seed, "ask", step)
        with isolated(seed), exact_gpytorch(), threads_for(len(self.runs.settings)):
            at = self._situation(list(search.pending), step, seed)
            score = score_of(acquisition, at, self._limits(seed) if limited else (), self.runs.space)
            return search.best(score, at.leaders, seed)

    def _situation(self, pending: list[Setting], step: int, seed: int) -> Situation:
        from dubio.agents.optimization.surrogate import Scalarised

        space, fits = self.runs.space, [self.fits[name] for name in self.runs.goals.signs]
        (contenders, values, any_valid), several = self._contenders, len(fits) > 1
        if early := pending if several else pending[:-_SAMPLED_PENDING]:
            features = space._features(early)
            believed = [better for fit in fits if (better := fit.believing(features))]
            if believed or several:
                hopeful = space._cube.to_model(features[self.chance_within_limits(features) >= 0.5])
                contenders = torch.cat([contenders, hopeful])
                fits, pending = (believed, pending[len(early) :]) if believed else (fits, pending[-_SAMPLED_PENDING:])
        parts = [fit.surrogate(space, derive(seed, "objective", position)) for position, fit in enumerate(fits)]
        with torch.no_grad():
            means = torch.stack([part.moments(contenders)[0] for part in parts], 1)
        if not any_valid:  # then any run within the limits will be an improvement
            contenders, means = contenders[means.sum(1).argmin()][None], means.amin(0, keepdim=True)
        counts = [_LEVELS if factor._count() == math.inf else factor._count() for factor in space.factors.values()]
        options = len(space._listed) if space._listed else math.prod(counts)
        rest = space._points(pending) if pending else None, step, options, seed
        if several:
            front = undominated(means)
            model = Scalarised(parts, hypervolume_gain(means[front], seed), seed)
            return Situation(model, contenders[front], means.new_zeros(()), *rest)
        ranks = means[:, 0].argsort(descending=True, stable=True)[:_LEADERS]
        record = (
            fits[0].standardised(float(values[self.runs.goals.gains(values)[:, 0].argmax(), 0]))
            if any_valid
            else -math.inf
        )
        return Situation(parts[0], contenders[ranks], means.max(), *rest, record)

    @cached_property
    def _contenders(self) -> tuple[Tensor, Tensor, bool]:
        """The tried points that a new one has to beat, their outcomes, and whether they are valid."""
        runs, points = self.runs, self.runs.space._points(self.runs.settings)
        valid, inside = runs.valid(), ((points > -1e-9) & (points < 1 + 1e-9)).all(1)
        # A better run outside the ranges cannot be matched, so it must not set the bar.
        rows = next(rows for rows in (valid & inside, valid, ~runs.goals.failed(runs.values)) if rows.any())
        return points[rows].clamp(0, 1), runs.values[rows], bool(valid.any()) or not runs.goals.limits

    def _limits(self, seed: int) -> list["Limit"]:
        limits: list[Limit] = []
        for name, ends in self.runs.goals.limits.items():
            low, high = sorted(map(self.fits[name].standardised, ends))
            model = self.fits[name].surrogate(self.runs.space, derive(seed, "limit", len(limits)))
            limits.append((model, low if low > -math.inf else None, high if high < math.inf else None))
        return limits
