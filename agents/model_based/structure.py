"""What kind of model a plant needs, and how well a model predicts steps that it was not fitted to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from dubio.agents.model_based.autoregression import fit_autoregression
from dubio.agents.model_based.costs import Costs
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.observer import Observer
from dubio.agents.model_based.regression import Regression
from dubio.core.records import Record

AHEAD = (1, 2, 4, 8)  # the steps ahead at which predictions are judged
_FEWEST_ROWS = 8
_AT_REST = 0.02  # of the usual change: the least error of "nothing changes", which is exact for a plant at rest
_UPSET = 0.1  # what an error counts outside ordinary operation
_NEGLIGIBLE = 2e-3  # of the error of "nothing changes": below this, all models count as exact


@dataclass(frozen=True, eq=False)
class HeldOut(Record, kind="held_out_errors"):
    """Typical errors `[T, M]` at the first T of `AHEAD`, in the M `columns` that move: of a model, and of the better of
    "nothing changes" and the column's mean. `noise` `[D]` is the model's root mean square error after one step.
    `overall` is the ratio of such errors over all steps, held out or not.
    """

    errors: np.ndarray
    unchanged: np.ndarray
    columns: np.ndarray
    noise: np.ndarray
    overall: float

    @property
    def ratios(self) -> np.ndarray:
        return self.errors / np.maximum(self.unchanged, 1e-300)

    @property
    def scores(self) -> np.ndarray:
        """`[M]`: mean log ratios. If the reach was cut short, feedback soon matters, so near steps count for more."""
        weights = None if len(self.errors) == len(AHEAD) else np.array(AHEAD[: len(self.errors)]) ** -2.0
        return np.average(np.log(self.ratios + _NEGLIGIBLE), 0, weights)


def _typical(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The power mean of order a half, which a few upsets do not decide."""
    return (weights @ np.sqrt(np.abs(errors)) / weights.sum()) ** 2


@dataclass(frozen=True, eq=False)
class Structure(Record, kind="model_structure"):
    """The choices that are made now and then, from all the data, and kept between the refits."""

    rest: np.ndarray  # [A]: the action before an episode's first
    setpoints: np.ndarray  # [D]: the columns that keep still
    history: int = 0
    drift: int | tuple[int, ...] = 0  # a position in `DRIFTS`, or one for each column
    shape: str | None = None  # one of `SHAPES`, or None for the agent's own model
    driven: bool = False  # whether the columns that keep still act on the plant
    local: bool = False  # whether it is fitted to ordinary operation alone
    tracks: bool = False  # whether they have jumped within an episode
    costs: Costs | None = None
    joint: bool = True  # whether the agent's model learns the reward beside the changes
    held_out: HeldOut | None = None
    rows: int = 0
    spread: np.ndarray = field(default_factory=lambda: np.ones(0))  # [D]: the states' scale
    reward_spread: float = 1.0
    good_reward: float = 0.0  # what one step in ten has paid or beaten
    margin_spread: np.ndarray = field(default_factory=lambda: np.ones(0))  # [K]
    residual: bool = True  # whether a program keeps the residual that it was given
    observer: Observer | None = None  # if so, a row holds its estimates and not the readings

    @property
    def drifts(self) -> np.ndarray:
        return np.full(len(self.setpoints), self.drift)

    def reward_inputs(self, following: Any, rows: Any) -> Any:
        """With hidden state, the next observation tells of the reward too."""
        now = rows[..., : len(self.setpoints) + len(self.rest)]
        if not self.history:
            return now
        return np.concatenate([following, now], -1) if isinstance(now, np.ndarray) else torch.cat([following, now], -1)

    def autoregression(self, data: Episodes, among: np.ndarray) -> Regression | None:
        """Fitted to those of the rows `among` whose whole history is real. An observer brings its own."""
        if self.observer:
            return self.observer.dynamics
        chosen = among & (data.ages >= self.history) & (data.ordinary | (not self.local))
        moves = torch.from_numpy(~data.setpoints)
        if self.shape is None or chosen.sum() < _FEWEST_ROWS or not moves.any():
            return None
        posterior = fit_autoregression(
            data, data.rows(self.history, self.rest), chosen, self.shape, self.drifts, self.driven
        )
        span = torch.stack(torch.from_numpy(data.changes).aminmax(dim=0))
        if posterior is None:
            return None
        return Regression(posterior, moves, span.new_zeros(len(moves)), span, autoregressive=True)

    def judged(
        self,
        predict: Callable[[np.ndarray], np.ndarray],
        data: Episodes,
        held: np.ndarray,
        reach: int,
        filtered: tuple[np.ndarray, ...] | None = None,
    ) -> HeldOut:
        """Simulates `reach` steps from each `held` row, under the recorded actions. `predict` maps rows to changes.

        With an observer, `filtered` begins with its rows and disturbances.
        """
        size, width, moves = len(self.setpoints), len(self.setpoints) + len(self.rest), ~data.setpoints
        rows, at = filtered[0] if filtered else data.rows(self.history, self.rest), np.flatnonzero(held)
        residuals = data.changes + (data.states - rows[:, :size]) - predict(rows)[:, :size]
        estimates = filtered[1] if filtered else data.disturbances(residuals, self.drifts, self.history)
        disturbances = estimates[at]
        noise = np.sqrt(np.square(residuals[at] - disturbances).mean(0))
        every, changes = (residuals - estimates)[data.usable][:, moves], data.changes[data.usable][:, moves]
        usual = np.minimum(np.sqrt(np.square(changes).mean(0)), data.states.std(0)[moves]) + 1e-300
        overall = float((np.sqrt(np.square(every).mean(0)) / usual).mean())
        rows, starts, errors, unchanged = rows[at], data.states[at], [], []
        low, high = data.states.min(0), data.states.max(0)
        for step in range(1, reach + 1):
            states = np.nan_to_num(rows[:, :size] + predict(rows)[:, :size] + disturbances)
            states, truth = states.clip(2 * low - high, 2 * high - low), data.states[at] + data.changes[at]
            if step in AHEAD:
                typical = partial(_typical, weights=np.where(data.ordinary[at], 1.0, _UPSET))
                errors.append(typical(truth - states)[moves])
                unchanged.append(np.minimum(typical(truth - starts), typical(truth - data.states.mean(0)))[moves])
            goes_on = (data.following[at] >= 0) & held[data.following[at]]
            if goes_on.sum() < _FEWEST_ROWS:
                break
            at, starts, disturbances = data.following[at][goes_on], starts[goes_on], disturbances[goes_on]
            rows = np.hstack([states[goes_on], data.actions[at], rows[goes_on, :-width]])
        return HeldOut(np.array(errors), np.maximum(unchanged, _AT_REST * usual), np.flatnonzero(moves), noise, overall)
