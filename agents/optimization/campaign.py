"""The models of a campaign's outcomes: their predictions, and the choice of one more setting."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
import torch
from torch import Tensor

from dubio.agents.optimization.acquisitions import Acquisition, AcquisitionContext, ExpectedImprovement
from dubio.agents.optimization.fitting import wild
from dubio.agents.optimization.fitting.outcomes import OutcomeModel
from dubio.agents.optimization.gaps import Gap, wide_gaps
from dubio.agents.optimization.goals import Goals
from dubio.agents.optimization.pareto import hypervolume_gain, undominated
from dubio.agents.optimization.runs import Runs
from dubio.agents.optimization.search import CandidateSearch
from dubio.agents.optimization.spaces import Setting
from dubio.agents.optimization.threads import threads_for
from dubio.core.isolation import exact_gpytorch, isolated
from dubio.core.randomness import derive

if TYPE_CHECKING:
    from dubio.agents.optimization.closed_forms import Limit
    from dubio.agents.optimization.local_search import LocalSearch, LogCost
    from dubio.agents.optimization.surrogates.base import Surrogate

LONE_BEST = "is far better than all the others, and the model rests on it; check it, or run it again"
_INCUMBENTS = 3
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


def _complement(chance: Callable[[Tensor], Tensor], features: Tensor) -> Tensor:
    return 1 - chance(features)


@dataclass(frozen=True, eq=False)
class CampaignModels:
    """`fits` has each outcome that has two measurements. `success` regresses whether runs succeed, if any failed."""

    runs: Runs
    fits: dict[str, OutcomeModel]
    success: OutcomeModel | None
    seed: int

    @property
    def complete(self) -> bool:
        return len(self.fits) == len(self.runs.goals.outcomes)

    def predictions(self, settings: Sequence[Setting]) -> dict[str, np.ndarray]:
        goals, features = self.runs.goals, self.runs.space._features(settings)
        columns = {name: torch.full([len(settings)], math.nan) for name in prediction_columns(goals)}
        gains = goals.gains(self.runs.values[self.runs.valid() & self.ordinary])
        for name, fit in self.fits.items() if settings else ():
            ends = (f"{name}_{suffix}" for suffix in ("mean", "lower", "upper"))
            columns.update(zip(ends, fit.summary(predictive := fit.predict(features)).T, strict=True))
            if name in goals.signs:
                best = float(gains[:, goals.outcomes.index(name)].max()) if len(gains) else -math.inf
                chance = fit.chance_between(predictive, *goals.beating(name, best), strictly=True)
                columns[f"{name}_p_improve"] = chance
        if goals.limits and self.complete and settings:
            columns["p_feasible"] = self.chance_within_limits(features)
        return {name: column.double().numpy().copy() for name, column in columns.items()}

    def expected_gain(self, features: Tensor) -> Tensor:
        """The predicted mean of the one objective, turned so that more is better; or minus its squared miss."""
        ((name, sign),) = self.runs.goals.signs.items()
        fit, target = self.fits[name], self.runs.goals.targets.get(name, 0.0)
        return (
            sign * fit.mean(features) if sign else -fit.expectation(fit.predict(features), lambda y: (y - target) ** 2)
        )

    def lacking_signal(self) -> list[str]:
        """A sentence on each outcome that noise alone may well explain."""
        signals = {name: fit.average.signal for name, fit in self.fits.items() if fit.average and fit.lacks_signal}
        return [
            f"there is no signal yet in {name}: the chance that it is noise alone is {min(1 - signal, 0.99):.0%}"
            for name, signal in signals.items()
        ]

    @cached_property
    def gaps(self) -> list[Gap]:
        return wide_gaps(self.runs.space, self.runs.settings)

    def is_default(self, acquisition: Acquisition) -> TypeGuard[ExpectedImprovement]:
        """Whether neither the models nor the acquisition are the user's choice."""
        return type(acquisition) is ExpectedImprovement and all(fit.average for fit in self.fits.values())

    def lone_bests(self) -> dict[str, int]:
        """For each objective that has one, the row of a result that the model believes, though far beyond the rest."""
        found, goals = {}, self.runs.goals
        for name, sign in goals.signs.items():
            rows, values = self.measured(name)
            if sign and (row := wild.lone_maximum(goals.gain(name, values))) is not None:
                found[name] = int(rows[row])
        return found

    def cautions(self) -> list[str]:
        """What whoever reads a finding off these models should be told."""
        lone = [f"{name} in row {row} of the results {LONE_BEST}" for name, row in self.lone_bests().items()]
        return self.lacking_signal() + lone

    def measured(self, name: str) -> tuple[Tensor, Tensor]:
        """The ordinary runs that have a result for this outcome, and those results."""
        values = self.runs.values[:, self.runs.goals.outcomes.index(name)]
        return (rows := (self.ordinary & ~values.isnan()).nonzero()[:, 0]), values[rows]

    def chance_within_limits(self, features: Tensor) -> Tensor:
        limited = ((self.fits[name], ends) for name, ends in self.runs.goals.limits.items())
        chances = [fit.chance_between(fit.predict(features), *ends) for fit, ends in limited]
        return math.prod(chances, start=features.new_ones(len(features)))

    @cached_property
    def likely_to_work(self) -> Callable[[Tensor], Tensor] | None:
        """For points of the cube. A wild result counts as a failure. Those with no pattern steer nothing."""
        space, goals = self.runs.space, self.runs.goals
        chances = [self.success.mean] if self.success else []
        for name, fit in self.fits.items():
            low, high = goals.limits.get(name, (0.0, 0.0))
            if fit.wild and (name in goals.signs or not ((low <= fit.wild.values) & (fit.wild.values <= high)).any()):
                chances.append(partial(_complement, fit.wild.regression.mean))
        if not chances:
            return None
        tried = space._features(self.runs.settings)
        bars = [(chance, _SAFE_SHARE * chance(tried).max().clamp(max=1)) for chance in chances]
        return lambda points: torch.stack([chance(space._cube.to_user(points)) >= bar for chance, bar in bars]).all(0)

    @cached_property
    def ordinary(self) -> Tensor:
        """Which runs have no result that a model left out."""
        masks = [fit.ordinary for fit in self.fits.values() if fit.ordinary is not None]
        return torch.stack([torch.ones(len(self.runs.settings), dtype=torch.bool), *masks]).all(0)

    def choose(
        self,
        acquisition: Acquisition,
        search: CandidateSearch,
        step: int,
        *,
        limited: bool = True,
        cost: "LogCost" = None,
    ) -> tuple[Setting, float]:
        """The best setting for run number `step`, and its score."""
        with self.scoring(acquisition, list(search.pending), step, limited=limited, cost=cost) as found:
            return search.best(*found)

    @contextmanager
    def scoring(
        self,
        acquisition: Acquisition,
        pending: list[Setting],
        step: int,
        *,
        limited: bool = True,
        cost: "LogCost" = None,
    ) -> Iterator[tuple["LocalSearch", Tensor, int]]:
        """The acquisition, the incumbents and a seed, for a search."""
        from dubio.agents.optimization import improvement
        from dubio.agents.optimization.local_search import GradientSearch, local_search

        seed, goals, space = derive(self.seed, "ask", step), self.runs.goals, self.runs.space
        with threads_for(len(self.runs.settings)):
            if self.is_default(acquisition) and len(goals.signs) <= improvement.MOST_OBJECTIVES:
                aims = {name: self.fits[name].standardised(value) for name, value in goals.targets.items()}
                objectives = [improvement.Objective(self.fits[name], aims.get(name)) for name in goals.signs]
                ranges = [improvement.Limit(self.fits[name], *ends) for name, ends in self._ends.items() if limited]
                known, front = self._unassisted
                front = front if len(objectives) > 1 else acquisition._best(known).reshape(1, 1)
                gain = improvement.IntegratedImprovement(
                    objectives, ranges, front.numpy(), space._points(pending).numpy(), seed, space._listed is not None
                )
                yield GradientSearch(gain, space, cost), known.incumbents, seed
                return
            with isolated(seed), exact_gpytorch():
                context = self._context(pending, acquisition.uses_pending, step, seed)[0]
                limits = self._limits(seed) if limited else ()
                yield local_search(acquisition, context, limits, space, cost), context.incumbents, seed

    @cached_property
    def _unassisted(self) -> tuple[AcquisitionContext, Tensor]:
        """With nothing pending."""
        return self._context([], True, len(self.runs.settings) + 1, self.seed)

    @torch.no_grad()
    def _context(
        self, pending: list[Setting], uses_pending: bool, step: int, seed: int
    ) -> tuple[AcquisitionContext, Tensor]:
        """Also the predictions `[K, M]` at its incumbents, standardised and turned so that more is better."""
        from dubio.agents.optimization.surrogates.sampled import ScalarisedSurrogate

        runs, space = self.runs, self.runs.space
        fits, (baseline, values, any_valid) = [self.fits[name] for name in runs.goals.signs], self._baseline
        scalarised, tried_rows, unbelieved = len(fits) > 1 or bool(runs.goals.targets), len(baseline), []
        if early := pending if scalarised or not uses_pending else pending[:-_SAMPLED_PENDING]:
            features = space._features(early)
            believers = [believer for fit in fits if (believer := fit.believing(features))]
            if believers or scalarised or not uses_pending:
                feasible = space._cube.to_model(features[self.chance_within_limits(features) >= 0.5])
                baseline = torch.cat([baseline, feasible])
                fits, pending = (believers, pending[len(early) :]) if believers else (fits, pending[-_SAMPLED_PENDING:])
            if not believers and not uses_pending:
                unbelieved, pending = early, []
        parts = [fit.surrogate(derive(seed, "objective", position)) for position, fit in enumerate(fits)]
        means, variances = (
            torch.cat(each, 1) for each in zip(*(p.source.marginals(baseline) for p in parts), strict=True)
        )
        aims = means.new_tensor(
            [self.fits[n].standardised(runs.goals.targets.get(n, math.nan)) for n in runs.goals.signs]
        )
        matched, aims = ~aims.isnan(), aims.nan_to_num()

        def turned(values: Tensor) -> Tensor:
            """Standardised objectives `[..., M]`, with minus the miss for those that are to be matched."""
            return torch.where(matched, -(values - aims).abs(), values)

        means = torch.where(matched, -((means - aims).square() + variances).sqrt(), means)
        if unbelieved:  # the posterior has no exact update, but its surrogate has one
            parts = [part.believing(space._points(unbelieved)) for part in parts]
        if not any_valid:  # then any run within the limits will be an improvement
            baseline, means = baseline[means.sum(1).argmin()][None], means.amin(0, keepdim=True)
        if len(fits) > 1:
            gain = hypervolume_gain(means[rows := undominated(means)], seed)
            model: Surrogate = ScalarisedSurrogate(parts, lambda values: gain(turned(values)), seed)
            predicted = observed = means.new_zeros(())
        else:
            model, rows = parts[0], means[:, 0].argsort(descending=True, stable=True)[:_INCUMBENTS]
            predicted = observed = means.max()
            if matched.any():
                model = ScalarisedSurrogate(parts, lambda values: turned(values)[..., 0], seed)
            elif any_valid:
                best = fits[0].standardised(float(values[runs.goals.gains(values)[:, 0].argmax(), 0]))
                observed = means.new_tensor(max([best, *means[tried_rows:, 0].tolist()]))
        model.train_inputs = (tried := self._tried_points[~runs.goals.failed(runs.values)],)
        counts = [_LEVELS if factor._count() == math.inf else factor._count() for factor in space.factors.values()]
        context = AcquisitionContext(
            model=model,
            incumbents=baseline[rows],
            best_predicted=predicted,
            best_observed=observed,
            tried=tried,
            pending=space._points(pending) if pending else None,
            step=step,
            space_size=len(space._listed) if space._listed else math.prod(counts),
            seed=seed,
            _candidates=cache(lambda count: space._sample(count, derive(seed, "candidates"))),
        )
        return context, means[rows]

    @cached_property
    def _tried_points(self) -> Tensor:
        return self.runs.space._points(self.runs.settings)

    @cached_property
    def _baseline(self) -> tuple[Tensor, Tensor, bool]:
        """The tried points that a new one has to beat, their outcomes, and whether they are valid."""
        runs, points = self.runs, self._tried_points
        valid, inside = runs.valid() & self.ordinary, ((points > -1e-9) & (points < 1 + 1e-9)).all(1)
        # A better run outside the ranges cannot be matched, so it must not be the one to beat.
        measured = ~runs.goals.failed(runs.values)
        rows = next(rows for rows in (valid & inside, valid, measured & self.ordinary, measured) if rows.any())
        return points[rows].clamp(0, 1), runs.values[rows], bool(valid.any()) or not runs.goals.limits

    @cached_property
    def _ends(self) -> dict[str, list[float]]:
        """The limits, standardised."""
        return {name: sorted(map(self.fits[name].standardised, ends)) for name, ends in self.runs.goals.limits.items()}

    def _limits(self, seed: int) -> list["Limit"]:
        limits: list[Limit] = []
        for name, (low, high) in self._ends.items():
            model = self.fits[name].surrogate(derive(seed, "limit", len(limits)))
            limits.append((model, low if low > -math.inf else None, high if high < math.inf else None))
        return limits
