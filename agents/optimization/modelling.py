"""Which model each of a campaign's outcomes gets."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dubio.agents.optimization.campaign import CampaignModels
from dubio.agents.optimization.fitting.fitters import DefaultFitter, Fitter, GivenFitter, event_fitter
from dubio.agents.optimization.fitting.inputs import ModelInputs
from dubio.agents.optimization.runs import Runs
from dubio.core.protocols import Method, Model
from dubio.inference import Exact


@dataclass(frozen=True, eq=False)
class Modeller:
    """Fits `runs` as they grow. `model` is for the objectives, and is `tuned` if it is the default."""

    runs: Runs
    model: Model
    method: Method
    tuned: bool
    seed: int

    def is_default(self, name: str) -> bool:
        return name not in self.runs.goals.signs or (self.tuned and type(self.method) is Exact)

    def fitter(self, name: str) -> Fitter:
        """A new one, with no memory of other rows."""
        inputs, sign = ModelInputs(self.runs.space), self.runs.goals.direction(name)
        if self.is_default(name):
            return DefaultFitter(inputs, sign, self.seed)
        # The user's model gets no warp: it may hold values in the outcome's units.
        return GivenFitter(inputs, sign, self.seed, model=self.model, method=self.method, warp=self.tuned)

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
