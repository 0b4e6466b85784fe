"""Forecasts that average over models, or over draws of a model's parameters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted
from dubio.core.settings import Fraction, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space.series import plotted_times
from dubio.models.state_space.timeline import Timeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BISECTIONS = 60


class Moments(NamedTuple):
    """Equally likely Gaussians `[K, steps, ...]`, of the observations or their logarithms. A draw has no variance."""

    means: Tensor
    variances: Tensor
    log: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class MixtureForecast(Saveable, kind="mixture_forecast"):
    """Future observations in the units of `y`, noise included. Each result is `[steps]`, or `[steps, M]` as `y` was."""

    _weights: Tensor  # these four have one shape but for broadcasting, with the components first
    _means: Tensor
    _sds: Tensor
    _logs: Tensor
    _history: Tensor
    _timeline: Timeline | None

    @classmethod
    def _of(cls, parts: Sequence[Moments], weights: Sequence[float], y: Any, timeline: Any) -> "MixtureForecast":
        means, variances = torch.cat([part.means for part in parts]), torch.cat([part.variances for part in parts])
        counts, shape = torch.tensor([len(part.means) for part in parts]), (-1, *[1] * (means.ndim - 1))
        shares = (torch.tensor(weights, dtype=torch.float64) / counts).repeat_interleave(counts).reshape(shape)
        logs = torch.tensor([part.log for part in parts]).repeat_interleave(counts).reshape(shape)
        return cls(shares / shares.sum(), means, variances.clamp_min(0).sqrt(), logs, torch.as_tensor(y), timeline)

    @property
    def index(self) -> Any:
        """The pandas index of these steps, or None if `y` had no evenly spaced one."""
        return self._timeline and self._timeline.labels(len(self._history), len(self._history) + len(self))

    @property
    def mean(self) -> Tensor:
        return (self._weights * self._each_mean()).sum(0)

    @property
    def variance(self) -> Tensor:
        means = self._each_mean()
        within = torch.where(self._logs, means.square() * self._sds.square().expm1(), self._sds.square())
        return (self._weights * (within + (means - self.mean).square())).sum(0)

    def quantile(self, probability: float) -> Tensor:
        """The value below which each observation falls with this `probability`."""
        chance = torch.tensor(checked(probability, Fraction, "the probability"), dtype=torch.float64)
        each = self._means + self._sds * torch.special.ndtri(chance)
        low, high = torch.where(self._logs, each.exp(), each).aminmax(dim=0)
        for _ in range(_BISECTIONS if len(each) > 1 else 0):
            middle = ((low.asinh() + high.asinh()) / 2).sinh()  # a log-normal's may be many orders of magnitude out
            gaps = torch.where(self._logs, middle.clamp_min(0).log(), middle) - self._means
            below = (self._weights * torch.special.ndtr(gaps / self._sds).nan_to_num(1.0)).sum(0) < chance
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds each observation with probability `level`."""
        tail = (1 - checked(level, Fraction, "the level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def plot(self, column: int = 0, level: float = 0.9, *, axes: "Axes | None" = None) -> "Axes":
        """Draw one column's recent past, and then its mean and interval. Returns matplotlib's axes."""
        import matplotlib.pyplot as plt

        curves = [values.reshape(len(values), -1) for values in (self._history, self.mean, *self.interval(level))]
        if column not in range(curves[0].shape[1]):
            raise InputError(f"column cannot be {column!r}: the columns are 0 to {curves[0].shape[1] - 1}")
        past, mean, low, high = (values[:, column].numpy() for values in curves)
        shown, axes = min(len(past), max(5 * len(self), 150)), axes or plt.subplots()[1]
        times = plotted_times(self._timeline, len(past) - shown, shown + len(self))
        axes.plot(times[:shown], past[-shown:], color="0.25", linewidth=1, label="observed")
        (line,) = axes.plot(times[shown:], mean, label=f"forecast, with its {100 * level:g}% interval")
        axes.fill_between(times[shown:], low, high, color=line.get_color(), alpha=0.25, linewidth=0)
        axes.legend()
        return axes

    def _each_mean(self) -> Tensor:
        return torch.where(self._logs, (self._means + self._sds.square() / 2).exp(), self._means)

    def __len__(self) -> int:
        return self._means.shape[1]

    def __repr__(self) -> str:
        return f"Forecast({counted(len(self), 'step')}, last mean={np.round(self.mean[-1].numpy(), 6).tolist()})"
