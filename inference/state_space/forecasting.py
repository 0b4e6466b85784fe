"""Forecasts of a series that a Pyro program observes, averaged over the posterior of its parameters."""

from collections.abc import Iterable
from functools import singledispatch
from typing import Any

import numpy as np
import torch

from dubio.core.arrays import as_rows
from dubio.core.errors import InputError, counted
from dubio.core.randomness import numpy_stream
from dubio.inference.programs.workflow.forecasts import Observed, mixed_forecast
from dubio.inference.state_space.fits import future_draws
from dubio.inference.state_space.mixture import MixtureForecast, Moments
from dubio.inference.state_space.recursion import run_filter
from dubio.inference.state_space.series import forecast
from dubio.models.state_space import LinearGaussian, Structural
from dubio.models.state_space.marginal import SeriesDistribution
from dubio.models.state_space.timeline import forecast_controls, forecast_regressors

_PATHS = 20  # for each draw of the parameters, where a model's forecast is not Gaussian


@singledispatch
def future_moments(model: Any, y: Any, controls: Any, steps: int, future_controls: Any, seed: int) -> Moments:
    """The observations that follow `y`."""
    paths = future_draws(model, y, controls, steps, future_controls, _PATHS, seed).double()
    return Moments(paths, torch.zeros_like(paths))


@future_moments.register(LinearGaussian)
def _linear(model: LinearGaussian, y: Any, controls: Any, steps: int, future_controls: Any, seed: int) -> Moments:
    rows = model._observations(y)
    end = run_filter(model, rows, model._controls(controls, len(rows) - 1, spare=1))
    ahead = forecast(model, end, steps, future_controls, flat=np.ndim(y) == 1)
    return Moments(ahead.mean[None], ahead.variance[None])


@future_moments.register(Structural)
def _structural(model: Structural, y: Any, controls: Any, steps: int, future_controls: Any, seed: int) -> Moments:
    if (controls is None) != (future_controls is None):
        raise InputError(
            "the model has no regressors, so the forecast takes none"
            if controls is None
            else f"the model has regressors, so the forecast needs their next {counted(steps, 'row')}"
        )
    future = None if controls is None else as_rows(future_controls, "the future regressors").numpy()
    if future is not None and future.shape != (shape := (steps, np.size(controls) // len(y))):
        raise InputError(f"the future regressors have shape {future.shape}, but it should be {shape}")
    prepared = model._prepare(y, controls, future)
    ahead = _linear(model._linear(prepared), prepared.y, None, steps, None, seed)
    return ahead._replace(log=model.log is True)


@mixed_forecast.register(SeriesDistribution)
def _mixed(
    first: SeriesDistribution, each: Iterable[Observed], steps: int, controls: Any, seed: int
) -> MixtureForecast:
    future = forecast_regressors if isinstance(first.model, Structural) else forecast_controls
    controls = future(controls, first.columns, first.timeline, first.event_shape[0], steps)
    parts, seeds = [], numpy_stream(seed, "futures")
    for fn, value in each:
        batch, series = fn.series_in(value)
        if len(series) > 1:
            raise InputError(f"the site holds a batch of {tuple(batch)} series; observe each under a name of its own")
        parts.append(future_moments(fn.model, series[0], fn.controls, steps, controls, int(seeds.integers(2**31))))
    return MixtureForecast._of(parts, [1.0] * len(parts), series[0], first.timeline)
