"""Which model each of a campaign's outcomes gets."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch import Tensor

from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.fitting.fitters import DefaultFitter, Fitter, GivenFitter, default_model, event_fitter
from dubio.agents.optimization.fitting.inputs import ModelInputs
from dubio.agents.optimization.fitting.outcomes import UNBOUNDED, OutcomeModel
from dubio.agents.optimization.runs import Runs
from dubio.core.protocols import Method, Model
from dubio.inference import Exact

_BREACH = 5  # how much more a breach of a limit weighs than a gain of the same size


@dataclass(frozen=True, eq=False)
class Modeller:
    """Fits `runs` as they grow. `model` is for the objectives, and is `tuned` if it is the default.

    Each of the `earlier` campaigns gets a model of its own, whose prediction is a trend in this campaign's, with a
    slope that is learned (as in Kennedy and O'Hagan 2000). One that shows no signal is left out.
    """

    runs: Runs
    earlier: dict[str, Runs]
    model: Model
    method: Method
    tuned: bool
    averaged: bool  # false in older files, whose default had one set of hyperparameters and wider intervals
    seed: int

    def is_default(self, name: str) -> bool:
        return self.averaged and (name not in self.runs.goals.signs or (self.tuned and type(self.method) is Exact))

    def fitter(self, name: str) -> Fitter:
        """A new one, with no memory of other rows."""
        goals, sources = self.runs.goals, self._sources[name]
        inputs = ModelInputs(self.runs.space, [fit.trend for fit, _ in sources])
        arguments = inputs, goals.direction(name), self.seed, goals.bounds.get(name, UNBOUNDED)
        if self.is_default(name):
            return DefaultFitter(*arguments, spreads=[variance for _, variance in sources])
        if name not in goals.signs:
            return GivenFitter(inputs, 1.0, self.seed, model=default_model(inputs.space), method=Exact(), inflate=True)
        # The user's model gets no warp: it may hold values in the outcome's units.
        inflate = self.tuned and not self.averaged
        return GivenFitter(*arguments, model=self.model, method=self.method, warp=self.tuned, inflate=inflate)

    @cached_property
    def earlier_fits(self) -> dict[tuple[str, str], OutcomeModel | None]:
        """By campaign and outcome."""
        space, goals, found = self.runs.space, self.runs.goals, {}
        for (label, runs), (position, name) in product(self.earlier.items(), enumerate(goals.outcomes)):
            fitter = DefaultFitter(
                ModelInputs(space), goals.direction(name), self.seed, goals.bounds.get(name, UNBOUNDED)
            )
            found[label, name] = fitter(space._features(runs.settings), runs.values[:, position])
        return found

    @cached_property
    def _sources(self) -> dict[str, list[tuple[OutcomeModel, float]]]:
        """For each outcome, the earlier models that have a signal, and the variance of their results."""
        outcomes = self.runs.goals.outcomes
        sources: dict[str, list[tuple[OutcomeModel, float]]] = {name: [] for name in outcomes}
        for (label, name), fit in self.earlier_fits.items():
            if fit and not fit.lacks_signal:
                values = self.earlier[label].values[fit.ordinary, outcomes.index(name)]
                sources[name].append((fit, float(values[~values.isnan()].var())))
        return sources

    @property
    def informed(self) -> bool:
        """Whether earlier campaigns say something of every objective."""
        return all(self._sources[name] for name in self.runs.goals.signs)

    def promise(self, points: Tensor) -> Tensor:
        """What the earlier campaigns expect at points of the cube: the gains, less any breach of a limit, in sds."""
        goals, features, total = self.runs.goals, self.runs.space._cube.to_user(points), points.new_zeros(len(points))
        for name, sources in self._sources.items():
            for fit, variance in sources:
                values = fit.trend(features)[:, 0]
                breach = (values - values.clamp(*goals.limits.get(name, UNBOUNDED))).abs()
                gain = goals.gain(name, values) if name in goals.signs else 0.0
                total += (gain - _BREACH * breach) / (len(sources) * variance**0.5)
        return total

    def needed(self) -> Tensor:
        """The runs that are not wild however bad they are: the front's, or all while none is within the limits."""
        rows = torch.zeros(len(self.runs.settings), dtype=torch.bool)
        return rows.index_fill(0, front, True) if len(front := self.runs.front()) else ~rows

    @cached_property
    def _fitters(self) -> dict[str, Fitter]:
        return {name: self.fitter(name) for name in self.runs.goals.outcomes}

    @cached_property
    def _success(self) -> Fitter:
        return event_fitter(self.runs.space, self.seed)

    def fit(self) -> CampaignModels:
        runs, needed = self.runs, self.needed()
        features, failed = runs.space._features(runs.settings), runs.goals.failed(runs.values)
        columns = zip(self._fitters.items(), runs.values.T, strict=True)
        fits = {name: fit for (name, fitter), column in columns if (fit := fitter(features, column, needed))}
        success = self._success(features, (~failed).double()) if 0 < failed.sum() < len(failed) else None
        return CampaignModels(runs, fits, success, self.seed)
