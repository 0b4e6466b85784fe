"""One model for each measured outcome, fitted again as results arrive."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dubio.agents.optimization.spaces import Space
from dubio.core.posterior import Posterior
from dubio.core.protocols import Conjugate, Method, Model
from dubio.core.randomness import derive
from dubio.core.scaling import Units
from dubio.inference.fitting import refit
from dubio.models import GaussianProcess, PyroProgram

if TYPE_CHECKING:
    from dubio.agents.optimization.surrogate import Surrogate

LEVEL = 0.9
_FIRST_MILESTONE = 8


def default_model(space: Space) -> Model:
    return GaussianProcess()


@dataclass(frozen=True, eq=False)
class Fit:
    """A posterior over `turn` times an outcome, at a space's features. `standard` takes it to what BoTorch sees."""

    posterior: Posterior
    turn: float
    standard: Units

    def summary(self, features: Tensor) -> Tensor:
        """The mean, and the ends of the interval for a measurement: `[N, 3]`."""
        predictive = self.posterior.predict(features)
        ends = torch.cat(predictive.interval(LEVEL), 1) * self.turn
        return torch.cat([predictive.mean * self.turn, ends.sort(1).values], 1)

    def mean(self, features: Tensor) -> Tensor:
        return self.turn * self.posterior.predict(features).mean[:, 0]

    def chance_between(self, features: Tensor, low: float, high: float, *, strictly: bool = False) -> Tensor:
        """That a measurement falls from `low` to `high`. Whether the ends count matters for counts."""
        predictive, (low, high) = self.posterior.predict(features), sorted((self.turn * low, self.turn * high))
        if strictly:
            high = high if high == math.inf else math.nextafter(high, -math.inf)
        else:
            low = math.nextafter(low, -math.inf)
        below = [predictive.cdf(end)[:, 0] if math.isfinite(end) else float(end > 0) for end in (low, high)]
        return below[1] - below[0]

    def standardised(self, value: float) -> float:
        return float(self.standard.to_model(torch.tensor(self.turn * value, dtype=torch.float64)))

    def believing(self, features: Tensor) -> "Fit | None":
        """As if runs at these settings had come out as predicted, if there is an exact update."""
        if not isinstance(self.posterior._parts[0].belief, Conjugate):
            return None
        return Fit(self.posterior.condition(features, self.posterior.predict(features).mean), self.turn, self.standard)

    def surrogate(self, space: Space, seed: int) -> "Surrogate":
        from dubio.agents.optimization.surrogate import Surrogate

        return Surrogate(self.posterior, space._cube, self.standard, seed)


class Fitter:
    """Fits one outcome, whose rows only ever grow. `sign` is 1 to maximise it and -1 to minimise it.

    A fit starts from the fit to the rows up to the last milestone (8, 12, 18, ... rows), not from whichever came
    before. So it depends on the rows alone, and a campaign resumes exactly from its table.
    """

    def __init__(self, space: Space, model: Model, method: Method, sign: float, seed: int) -> None:
        self._model, self._method, self._sign, self._seed = model, method, sign, seed
        # Built-in models fit the negated outcome when minimising, so that both directions give the same picks.
        self._turn = 1.0 if isinstance(model, PyroProgram) else sign
        # Two points with the mean and the spread of a uniform design fix the scaling, wherever the runs cluster.
        self._extent = space._cube.to_user(0.5 + torch.tensor([[-1.0], [1.0]], dtype=torch.float64) / math.sqrt(12))
        self._milestone: tuple[int, Posterior] | None = None

    def __call__(self, features: Tensor, values: Tensor) -> Fit | None:
        """None until two of the `values` `[N]` are not blank."""
        x, y = features[~values.isnan()], self._turn * values[~values.isnan(), None]
        if len(y) < 2:
            return None
        posterior = self._at_milestone(x, y)
        if posterior is None or self._milestone is None or self._milestone[0] < len(y):
            posterior = self._fit(x, y, posterior)
        units = Units.of(y)
        return Fit(posterior, self._turn, Units(units.shift, units.scale * self._sign * self._turn))

    def _at_milestone(self, x: Tensor, y: Tensor) -> Posterior | None:
        if len(y) < _FIRST_MILESTONE or isinstance(self._model, PyroProgram):  # a program's methods start afresh
            return None
        rows = _FIRST_MILESTONE
        while rows + rows // 2 <= len(y):
            rows += rows // 2
        if self._milestone is None or self._milestone[0] != rows:
            self._milestone = rows, self._fit(x[:rows], y[:rows], None)
        return self._milestone[1]

    def _fit(self, x: Tensor, y: Tensor, start: Posterior | None) -> Posterior:
        return refit(self._model, self._method, x, y, derive(self._seed, len(y)), start, self._extent)
