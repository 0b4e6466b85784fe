"""Permutation importance (Breiman, 2001) by the ranked probability score (Epstein, 1969), or Brier's for classes.

Both are sums of (probability - outcome)^2 over events: that the target is below one of its quantiles, or is a class.
So they are proper, have no units, and are bounded, whereas one shuffled row could decide a log score or an RMSE.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from scipy.special import stdtrit
from torch import Tensor

from dubio.core.arrays import as_targets, by_name, require_paired
from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import InputError, counted
from dubio.core.progress import progress
from dubio.core.randomness import torch_stream

if TYPE_CHECKING:
    from dubio.core.posterior import Posterior

_THRESHOLDS, _MOST_SHUFFLES = 20, 10


@dataclass(frozen=True, eq=False)
class Events:
    """Whether each of K events `happened` `[N, L, K]`, for N rows and L targets. It is NaN where a target is blank."""

    happened: Tensor
    thresholds: Tensor | None  # [L, K], or None where the events are classes

    @classmethod
    def of(cls, posterior: "Posterior", table: pd.DataFrame, y: Any) -> "Events":
        example = posterior.predict(table.iloc[:1])
        if isinstance(example, ClassPredictive):
            classes = example.classes
            labels = pd.DataFrame(y.tolist() if isinstance(y, Tensor) else y)
            if labels.shape[1] != 1:
                raise InputError(f"y has {counted(labels.shape[1], 'column')}, but a classifier has one label a row")
            given = torch.tensor(labels.iloc[:, 0].notna().to_numpy())
            blank = torch.full((len(labels), len(classes)), torch.nan, dtype=torch.float64)
            positions = ClassPredictive(blank[given], blank[given, 0], classes)._positions(labels.dropna())
            _require_variety(positions)
            happened = blank.index_put((given,), torch.nn.functional.one_hot(positions, len(classes)).double())
            return cls(happened[:, None], None)
        targets = as_targets(by_name(y, posterior._layout.target_names, "y"), blanks_allowed=True)
        targets = targets[:, None] if targets.ndim == 1 else targets
        if targets.shape[1] != example.mean.numel():
            raise InputError(f"y has {counted(targets.shape[1], 'column')}, but the model has {example.mean.numel()}")
        thresholds = torch.stack([_thresholds(values[~values.isnan()]) for values in targets.T])
        below = (targets[..., None] <= thresholds).double()
        return cls(below.where(~targets.isnan()[..., None], torch.nan), thresholds)

    def probabilities(self, predictive: Any) -> Tensor:
        if self.thresholds is None:
            return predictive.probs[:, None]
        rows = len(predictive.mean)
        return torch.stack([predictive.cdf(at.expand(rows, -1)).reshape(rows, -1) for at in self.thresholds.T], -1)

    def losses(self, probabilities: Tensor, rows: Tensor) -> Tensor:
        """`[rows, L]`, and 0 where a target is blank."""
        happened = self.happened[rows]
        return (probabilities - happened).square().sum(-1).where(~happened[..., 0].isnan(), 0)


def _require_variety(values: Tensor) -> None:
    if len(values.unique()) < 2:
        raise InputError("a target has fewer than two different values in y, so no column can help to predict it")


def _thresholds(values: Tensor) -> Tensor:
    """Evenly spaced quantiles, each moved half way to the next value, so that ties are clearly on one side."""
    _require_variety(values)
    distinct, counts = values.unique(return_counts=True)
    ranks = (torch.arange(_THRESHOLDS, dtype=torch.float64) + 0.5) / _THRESHOLDS * len(values)
    at = torch.searchsorted(counts.cumsum(0).double(), ranks).clamp_max(len(distinct) - 2)
    return (distinct[at] + distinct[at + 1]) / 2


def permutation_importance(
    folds: Sequence[tuple["Posterior", pd.DataFrame]], y: Any, level: float, seed: int, predictions: int = 10_000
) -> pd.DataFrame:
    """Each posterior predicts its own rows, and `y` is for all in turn. A column costs up to so many `predictions`."""
    table = pd.concat([rows for _, rows in folds], ignore_index=True)
    owners = torch.arange(len(folds)).repeat_interleave(torch.tensor([len(rows) for _, rows in folds]))
    events, generator = Events.of(folds[0][0], table, y), torch_stream(seed, "importance")
    require_paired(owners, events.happened)
    rows = torch.randperm(len(table), generator=generator)[:predictions]
    count, shuffles = len(rows), min(predictions // len(rows), len(rows) - 1, _MOST_SHUFFLES)
    # The rows are in random order, so each rotation of them is a shuffle in which no row keeps its own value.
    donors = (torch.arange(count) + torch.arange(1, shuffles + 1)[:, None]) % count

    def losses(of: Tensor, cells: pd.DataFrame) -> Tensor:
        found = torch.empty(len(of), events.happened.shape[1], dtype=torch.float64)
        for fold in owners[of].unique().tolist():
            own = owners[of] == fold
            forecast = events.probabilities(folds[fold][0].predict(cells[own.numpy()]))
            found[own] = events.losses(forecast, of[own])
        return found

    before, repeated = losses(rows, table.iloc[rows.numpy()]), rows.repeat(shuffles)
    without_inputs = events.losses(events.happened.nanmean(0), rows)
    scale, found = without_inputs.mean(0), []
    with progress("shuffling inputs", table.shape[1], "column") as bar:
        for at in range(table.shape[1]):
            shuffled = table.iloc[repeated.numpy()].reset_index(drop=True)
            shuffled.isetitem(at, table.iloc[rows[donors].flatten().numpy(), at].array)
            rises = (losses(repeated, shuffled).unflatten(0, donors.shape) - before) / scale
            found.append(_mean_and_error(rises, donors, without_inputs / scale))
            bar.update()
    mean, error = torch.stack(found, 1).numpy()
    margin = error * stdtrit(count - 1, (1 + level) / 2)
    bounds = {"importance": mean, "lower": mean - margin, "upper": mean + margin}
    return pd.DataFrame(bounds, index=table.columns.rename("column"))


def _mean_and_error(rises: Tensor, donors: Tensor, shares: Tensor) -> Tensor:
    """The mean of `rises` `[shuffles, N, L]`, and its standard error as a U-statistic's (Hoeffding, 1948).

    A row counts three ways: it is predicted, it lends its value to others, and it has its `shares` `[N, L]` of the
    score without inputs, by which the rises were divided. The luck of the shuffles is in the first two.
    """
    lent = rises.gather(1, donors.argsort(1)[..., None].expand_as(rises))
    influence = ((rises + lent).mean(0) - rises.mean((0, 1)) * shares).mean(1)
    return torch.stack([rises.mean(), influence.std() / len(influence) ** 0.5])
