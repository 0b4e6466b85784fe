"""What a planning policy means to do, and what it expects to come of it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubio.core.settings import Fraction, checked

_MOST_PANELS = 6  # of states, of actions, and of limits


@dataclass(frozen=True, eq=False, repr=False)
class ControlForecast:
    """A plan of H steps. Its bands hold the model's doubt and its noise, less what later feedback would correct.

    Args:
        actions: `[H, A]` in the environment's units, or `[H]` whole numbers. The first is what the policy would do now.
        states: `[H, D]`: the flat observation that is expected after each action.
        samples: `[S, H, D]`: what may be seen instead.
        margins: `[S, H, K]`: the `limits` at those samples, if there are any.
        safe: Whether each limit is kept at each step, but for the agent's `risk`.
    """

    actions: Tensor
    states: Tensor
    samples: Tensor
    margins: Tensor | None
    safe: bool
    _start: Tensor

    @property
    def mean(self) -> Tensor:
        """The same as `states`, under the name that other forecasts use."""
        return self.states

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The lower and upper ends `[H, D]` of the band that holds each state with the probability `level`."""
        return _band(self.samples, level)

    def plot(self, figure: Any = None, *, level: float = 0.9) -> Any:
        """Draw the states, margins and actions on a Matplotlib `figure` or a new one, and return it."""
        from matplotlib import pyplot
        from matplotlib.ticker import MaxNLocator

        paths = torch.cat([self._start.expand(len(self.samples), 1, -1), self.samples], 1)
        moving = (paths != self._start).any(0).any(0)
        curves = [(f"state {d}", paths[..., d]) for d in moving.nonzero()[:_MOST_PANELS, 0].tolist()]
        if self.margins is not None:
            curves += [(f"margin {k}", each) for k, each in enumerate(self.margins.unbind(2)[:_MOST_PANELS])]
        actions = self.actions.reshape(len(self.actions), -1).T[:_MOST_PANELS]
        figure = figure or pyplot.figure(layout="constrained")
        figure.set_size_inches(6.5, 0.8 + 1.5 * (len(curves) + len(actions)))
        panels = figure.subplots(len(curves) + len(actions), sharex=True, squeeze=False)[:, 0]
        for axes, (name, draws) in zip(panels, curves, strict=False):
            steps = range(paths.shape[1] - draws.shape[1], paths.shape[1])
            axes.fill_between(steps, *_band(draws, level), alpha=0.25, linewidth=0)
            axes.plot(steps, draws.mean(0))
            axes.set_ylabel(name)
            if name.startswith("margin"):
                axes.axhline(0, color="C3", linewidth=1)
        for number, (axes, values) in enumerate(zip(panels[len(curves) :], actions, strict=True)):
            axes.stairs(values, baseline=None, color="C1", linewidth=1.5)
            axes.set_ylabel(f"action {number}")
        panels[-1].set_xlabel("steps ahead")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.suptitle(f"The plan, with {100 * level:g}% bands" + "; no plan is safe" * (not self.safe))
        return figure

    def __repr__(self) -> str:
        return f"ControlForecast(steps={len(self.actions)}, states={self.states.shape[1]}, safe={self.safe})"


def _band(samples: Tensor, level: float) -> tuple[Tensor, Tensor]:
    tail = (1 - checked(level, Fraction, "the level")) / 2
    return samples.quantile(tail, 0), samples.quantile(1 - tail, 0)
