"""Five-fold cross-validation, stratified for classes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.holdout import FOLDS, Holdout
from dubio.core.posterior import Posterior
from dubio.core.progress import progress
from dubio.core.randomness import derive, torch_stream
from dubio.inference.calibration import reliability, score
from dubio.inference.calibration.diagrams import Reliability

_ENOUGH_ROWS = 200  # coverage is then known to about 2 points
_MAX_ROWS = 10_000

FitFunction = Callable[[Tensor], Posterior]  # from the positions of the rows to fit


def assign_folds(y: Tensor, classifies: bool, seed: int, name: str) -> Tensor:
    """Each row's fold. Classes are spread evenly, and the only row of a class is in none, as -1."""
    order = torch.randperm(len(y), generator=torch_stream(seed, name))
    if classifies:
        order = order[y[order, 0].argsort(stable=True)]
    folds = order.argsort() % FOLDS
    return folds.where(y[:, 0].long().bincount()[y[:, 0].long()] > 1, -1) if classifies else folds


@dataclass(frozen=True, eq=False)
class ValidationFold:
    posterior: Posterior
    x: Tensor
    y: Any  # values, or labels
    baseline: Tensor  # made without the inputs: the training mean, or the training shares of the classes
    predictive: Any
    positions: Tensor  # of its rows among all


@dataclass(frozen=True, eq=False)
class CrossValidation:
    folds: list[ValidationFold]

    @property
    def rows(self) -> int:
        return sum(len(fold.x) for fold in self.folds)

    @property
    def classifies(self) -> bool:
        return isinstance(self.folds[0].predictive, ClassPredictive)

    @property
    def has_atoms(self) -> bool:
        return any(getattr(fold.predictive, "_has_atoms", False) for fold in self.folds)

    def pooled(self, read: Callable[[ValidationFold], Tensor]) -> Tensor:
        return torch.cat([read(fold) for fold in self.folds])

    def mean(self, read: Callable[[ValidationFold], Tensor]) -> Tensor:
        """The mean over rows of something that `read` gives as a mean over each fold's rows."""
        return torch.stack([len(fold.x) * read(fold) for fold in self.folds]).sum(0) / self.rows

    def labels(self) -> tuple[Tensor, Tensor]:
        """A classifier's probabilities, and the column of the true class."""
        return self.pooled(lambda f: f.predictive.probs), self.pooled(lambda f: f.predictive._positions(f.y))

    def metrics(self) -> dict[str, float]:
        if self.classifies:
            probs, truth = self.labels()
            baselines = self.pooled(lambda fold: fold.baseline.expand(len(fold.x), -1))
            baseline = score(baselines, truth)
            found = vars(score(probs, truth)) | {
                "baseline_accuracy": baseline.accuracy,
                "baseline_log_likelihood": baseline.log_likelihood,
            }
        else:
            each = {fold: vars(score(fold.predictive, fold.y)) for fold in self.folds}
            found = {name: self.mean(lambda f, name=name: each[f][name]) for name in each[self.folds[0]]}  # type: ignore[misc]
            found["rmse"] = self.mean(lambda fold: each[fold]["rmse"] ** 2).sqrt()
            found["baseline_rmse"] = self.pooled(lambda fold: fold.y - fold.baseline).square().mean().sqrt()
        return {name: float(value) for name, value in found.items()}

    def diagram(self) -> Reliability:
        if self.classifies:
            return reliability(*self.labels())
        each = {fold: reliability(fold.predictive, fold.y) for fold in self.folds}
        first, observed = each[self.folds[0]], self.mean(lambda fold: each[fold].observed)
        return replace(first, observed=observed, counts=torch.full_like(first.counts, self.rows))


def splits_for(
    y: Tensor, classifies: bool, holdout: Holdout, count: int | None, seed: int, name: str = "held out"
) -> list[tuple[Tensor, Tensor]]:
    """The rows to fit and to test, for `count` fifths or origins; by default, as many as hold enough rows."""
    count = min(FOLDS, math.ceil(FOLDS * _ENOUGH_ROWS / len(y))) if count is None else count
    if holdout.times is not None:
        splits = holdout.origins(count, seed) if count else []
    else:
        grouped = holdout.groups is not None
        which = holdout.folds(len(y), derive(seed, name)) if grouped else assign_folds(y, classifies, seed, name)
        splits = [((which != fold).nonzero()[:, 0], (which == fold).nonzero()[:, 0]) for fold in range(count)]
    # A classifier that has not seen some class cannot be scored on it.
    return [
        (fit, test) for fit, test in splits if len(test) and (not classifies or len(y[fit].unique()) == y.max() + 1)
    ]


def cross_validate(
    fit: FitFunction, x: Tensor, y: Tensor, classes: tuple[Any, ...] | None, splits: list[tuple[Tensor, Tensor]]
) -> CrossValidation:
    folds = []
    with progress("checking on held-out rows", len(splits), "fit") as bar:
        for train, test in splits:
            posterior, seen, test = fit(train), y[train, 0], test[:: len(test) // _MAX_ROWS + 1]
            truth = y[test, 0] if classes is None else [classes[int(label)] for label in y[test, 0]]
            baseline = seen.mean() if classes is None else seen.long().bincount().double() / len(seen)
            folds.append(ValidationFold(posterior, x[test], truth, baseline, posterior.predict(x[test]), test))
            bar.update()
    return CrossValidation(folds)
