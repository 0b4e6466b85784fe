"""A structural model that has been fitted to a series: its forecasts, its parts, and a check of its errors."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, column_names, is_series
from dubio.core.errors import InputError, listing, warn
from dubio.core.settings import Count, Fraction, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space.fits import fitter
from dubio.inference.state_space.forecasting import future_moments
from dubio.inference.state_space.kalman import States, kalman_smoother
from dubio.inference.state_space.mixture import MixtureForecast
from dubio.inference.state_space.residuals import ResidualCheck, check_residuals, spikes
from dubio.inference.state_space.series import Series, plotted_times
from dubio.inference.state_space.structural_choice import one_step_errors, weighed_models
from dubio.models.state_space.structural import Prepared, Structural, checked_regressors, series_values
from dubio.models.state_space.timeline import Timeline, forecast_regressors

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class StructuralFit(Saveable, kind="structural_fit"):
    """The best `model`, its learned `parameters` by name, and the `log_likelihood` of y in y's own units.

    `candidates` holds each model that the forecast averages, with its weight. `residuals` `[T]` are the best one's
    standardised one-step errors, which are NaN at gaps and until the first states are known.
    """

    model: Structural
    parameters: dict[str, Tensor]
    log_likelihood: Tensor
    candidates: tuple[tuple[Structural, float], ...]
    residuals: Tensor
    _y: np.ndarray
    _x: np.ndarray | None
    _columns: tuple[str, ...] | None
    _timeline: Timeline | None

    def forecast(self, steps: int, controls: Any = None) -> MixtureForecast:
        """The next `steps` observations. `controls` `[steps, K]` are the regressors at those steps, if any."""
        steps = checked(steps, Count, "steps")
        future = forecast_regressors(controls, self._columns, self._timeline, len(self._y), steps)
        parts = [future_moments(model, self._y, self._x, steps, future, 0) for model, _ in self.candidates]
        return MixtureForecast._of(parts, [weight for _, weight in self.candidates], self._y, self._timeline)

    @cached_property
    def states(self) -> States:
        """The smoothed states on the model's scale. `states.model` is the `models.LinearGaussian` behind this one."""
        return replace(kalman_smoother(self.model._linear(self._prepared), self._prepared.y), _timeline=self._timeline)

    @cached_property
    def components(self) -> dict[str, Series]:
        """Each part given all the readings, on the model's scale, with `mean` `[T]`, `interval`, `index` and `plot`.

        Regressors are measured from their values at the first reading.
        """
        layout, x = self._prepared.components, self._prepared.x
        sensing = torch.from_numpy(layout.sensing(x).reshape(-1, layout.size))
        names = {f"season {at}": f"season {period:g}" for at, period in enumerate(self.model.seasons)}
        found = {}
        for name, place in (layout.places | {"regression": layout.regressors}).items():
            if place.stop > place.start:
                weights = sensing[:, place] + (name == "slope")
                mean = (self.states.mean[:, place] * weights).sum(1)
                variance = weights[:, None] @ self.states.covariance[:, place, place] @ weights[..., None]
                found[names.get(name, name)] = Series(mean, variance.clamp_min(0), 0, _timeline=self._timeline)
        return found

    @property
    def coefficients(self) -> "pd.DataFrame":
        """Each regressor's effect on the model's scale: its `mean` and `sd`."""
        import pandas as pd

        place = self._prepared.components.regressors
        mean, variance = self.states.mean[-1, place], self.states.covariance[-1].diagonal()[place]
        return pd.DataFrame({"mean": mean.numpy(), "sd": variance.sqrt().numpy()}, index=self._columns)

    def check(self) -> ResidualCheck:
        """Whether the one-step errors look like white noise."""
        learned = sum(value.numel() for value in self.parameters.values())
        return check_residuals(self.residuals.numpy(), max(self.model.seasons, default=0), learned)

    def plot(self, level: float = 0.9) -> "Figure":
        """Draw the series with its level, each other part with its interval at `level`, and the one-step errors."""
        import matplotlib.pyplot as plt

        parts, times = self.components, plotted_times(self._timeline, 0, len(self._y))
        size = 8, 1.5 * len(parts) + 2.5
        figure, panels = plt.subplots(
            len(parts) + 1, sharex=True, figsize=size, height_ratios=[2, *[1] * len(parts)], layout="constrained"
        )
        panels[0].plot(times, self._y, color="0.45", linewidth=0.8)
        for panel, (name, part) in zip(panels, parts.items(), strict=False):
            mean, low, high = (
                values.exp() if self.model.log else values for values in (part.mean, *part.interval(level))
            )
            panel.plot(times, mean, color="C0", linewidth=1.2)
            panel.fill_between(times, low, high, color="C0", alpha=0.25, linewidth=0)
            panel.set_ylabel(f"{name}\n(factor)" if self.model.log and name != "level" else name)
            panel.ticklabel_format(axis="y", useOffset=False)
        edge = NormalDist().inv_cdf((1 + checked(level, Fraction, "the level")) / 2)
        panels[-1].axhspan(-edge, edge, color="C0", alpha=0.15, linewidth=0)
        panels[-1].plot(times, self.residuals, ".", color="0.25", markersize=3)
        panels[-1].set_ylabel("one-step\nerror, in sd")
        figure.align_ylabels()
        return figure

    @cached_property
    def _prepared(self) -> Prepared:
        return self.model._prepare(self._y, self._x)

    def __repr__(self) -> str:
        return f"StructuralFit({self.model!r}, log_likelihood={self.log_likelihood:.6g})"


@fitter.register(Structural)
def _fit(
    first: Structural, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: Any, seed: int
) -> StructuralFit:
    if build is not None or bounds is not None or learn is not None:
        raise InputError("a Structural model learns the parameters that are None; give it itself, without learn=")
    columns = (str(controls.name),) if is_series(controls) and controls.name is not None else column_names(controls)
    y, controls, timeline = first._on_grid(y, controls)
    values, x = series_values(y), None if controls is None else as_tensor(controls, "the regressors").numpy()
    if x is not None:
        checked_regressors(x, ~np.isnan(values))
    if len(wild := spikes(values, x, first.seasons, first.log is not False)):
        places = wild if timeline is None else timeline.labels(0, len(values))[wild].astype(str)
        warn(
            f"y is {listing([f'{value:g}' for value in values[wild]])} at {listing(list(places))}, far from its "
            "neighbours, so that counts as missing; if it has a cause, give it a regressor",
            UserWarning,
        )
        values[wild] = np.nan
    weighed, value, doubt = weighed_models(first, values, x, starts, seed)
    best = weighed[0][0]
    learned = {name: number for name, number in best._given().items() if getattr(first, name) is None}
    errors = torch.from_numpy(one_step_errors(best, best._prepare(values, x)))
    fit = StructuralFit(
        best, learned, torch.tensor(value, dtype=torch.float64), weighed, errors, values, x, columns, timeline
    )
    for problem in [doubt] if doubt else fit.check().problems:
        warn(problem)
    return fit
