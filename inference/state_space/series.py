"""A Gaussian at each step of a series, and forecasts of that form."""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.gaussian import Gaussian
from dubio.core.errors import InputError, counted
from dubio.core.settings import Count, Fraction, Whole, checked
from dubio.inference.state_space.filter_loop import FilterOutputs
from dubio.inference.state_space.recursion import FilterState, allocate, run_filter
from dubio.models.state_space import LinearGaussian
from dubio.models.state_space.timeline import Timeline, forecast_controls

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """A vector at each of T steps: `mean` `[T, D]` and `covariance` `[T, D, D]`. `series[t]` is a `Gaussian`."""

    mean: Tensor
    covariance: Tensor
    _first_step: int
    _timeline: Timeline | None = field(default=None, kw_only=True)
    _columns: tuple[str, ...] | None = field(default=None, kw_only=True)  # of the controls

    def _future(self, controls: Any, steps: int) -> Any:
        return forecast_controls(controls, self._columns, self._timeline, len(self), steps)

    @property
    def index(self) -> Any:
        """The pandas index of these steps, or None if `y` had no evenly spaced one."""
        return self._timeline and self._timeline.labels(self._first_step, self._first_step + len(self))

    @property
    def variance(self) -> Tensor:
        """In the shape of `mean`."""
        return self.covariance.diagonal(dim1=1, dim2=2).reshape(self.mean.shape).clone()

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds each value with probability `level`."""
        half = -NormalDist().inv_cdf((1 - checked(level, Fraction, "the level")) / 2) * self.variance.sqrt()
        return self.mean - half, self.mean + half

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, step: int) -> Gaussian:
        step = checked(step, Whole, "the step")
        if self.covariance[step].isinf().any():
            raise InputError(
                f"the start is diffuse, and at step {step} the observations do not yet determine the state"
            )
        return Gaussian(self.mean[step], self.covariance[step])

    def plot(self, column: int = 0, level: float = 0.9, *, times: Any = None, axes: "Axes | None" = None) -> "Axes":
        """Draw one column's mean and interval against the index, or against `times` `[T]`. Returns the axes."""
        import matplotlib.pyplot as plt

        times = plotted_times(self._timeline, self._first_step, len(self)) if times is None else np.asarray(times)
        columns = [values.reshape(len(self), -1).numpy() for values in (self.mean, *self.interval(level))]
        if len(times) != len(self) or column not in range(columns[0].shape[1]):
            raise InputError(f"there are {len(self)} times to give, and the columns are 0 to {columns[0].shape[1] - 1}")
        mean, low, high = (np.where(np.isinf(columns[1]), np.nan, values)[:, column] for values in columns)
        axes = axes or plt.subplots()[1]
        (line,) = axes.plot(times, mean, label=f"{type(self).__name__.lower()}, with its {100 * level:g}% interval")
        axes.fill_between(times, low, high, color=line.get_color(), alpha=0.25, linewidth=0)
        return axes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({counted(len(self), 'step')}, last mean={self.mean[-1].tolist()})"


@dataclass(frozen=True, eq=False, repr=False)
class Forecast(Series):
    """Future observations, noise included: `mean` `[K, M]`, or `[K]` if `y` was flat. `states` lie behind them."""

    states: Series


def plotted_times(timeline: Timeline | None, start: int, steps: int) -> np.ndarray:
    if timeline is None:
        return start + np.arange(steps)
    labels = timeline.labels(start, start + steps)
    if timeline.holds == "dates":
        return labels.tz_localize(None).to_numpy()
    convert = {"periods": "to_timestamp", "durations": "total_seconds"}.get(timeline.holds)
    return (getattr(labels, convert)() if convert else labels).to_numpy()


def forecast(
    model: LinearGaussian,
    state: FilterState,
    steps: int,
    controls: Any,
    *,
    flat: bool,
    timeline: Timeline | None = None,
) -> Forecast:
    steps, size, start = checked(steps, Count, "steps"), model._states, state.steps
    state.require_determined("forecast")
    moves = model._controls(controls, steps - (start == 0))
    states = FilterOutputs(covariance=allocate(steps, size, size), mean=allocate(steps, size))
    covariance = allocate(steps, model._sensors, model._sensors)
    run_filter(model, allocate(steps, model._sensors, fill=np.nan), moves, states, state=state)
    matrix, noise, offset = (
        model._slots(name, start, start + steps) for name in ("observation", "observation_cov", "observation_offset")
    )
    mean, signal = (matrix @ states.mean[..., None])[..., 0] + offset, matrix @ states.covariance @ matrix.mT
    np.add((signal + signal.mT) / 2, noise, out=covariance)
    future = Series(torch.from_numpy(states.mean), torch.from_numpy(states.covariance), start, _timeline=timeline)
    moments = torch.from_numpy(mean[:, 0] if flat else mean), torch.from_numpy(covariance)
    return Forecast(*moments, start, future, _timeline=timeline)
