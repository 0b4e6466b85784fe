"""Reliability diagrams: what predictions claim, against how often it comes true."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dubio.core.arrays import as_rows, index_of, require_finite
from dubio.core.distributions.predictive import ClassPredictive, Predictive, RegressionPredictive
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.settings import Count, checked
from dubio.inference.program_models.likelihoods import BinaryPredictive

Bins = Annotated[Count, Field(le=1000)]


@dataclass(frozen=True, eq=False)
class Reliability:
    """For each confidence bin that is not empty, or each interval level: `claimed`, `observed` and `counts`, `[B]`."""

    claimed: Tensor
    observed: Tensor
    counts: Tensor
    of_classes: bool

    @property
    def error(self) -> Tensor:
        """The mean gap between the two, weighted by the counts. For classes this is the ECE."""
        return (self.counts * (self.observed - self.claimed).abs()).sum() / self.counts.sum()

    def plot(self, axes: Any = None) -> Any:
        """Draw the diagram on Matplotlib `axes`, or on new ones, and return them."""
        from scipy.stats import binom

        if axes is None:
            from matplotlib import pyplot

            axes = pyplot.subplots(figsize=(4.5, 4.2), layout="constrained")[1]
        claimed, counts = self.claimed.numpy(), self.counts.numpy()
        low, high = (100 * end / counts for end in binom.interval(0.95, counts, claimed))
        axes.plot([0, 100], [0, 100], color="0.6", linestyle="--", linewidth=1)
        axes.vlines(100 * claimed, low, high, color="0.85", linewidth=7, label="95% range if calibrated")
        axes.plot(100 * claimed, 100 * self.observed.numpy(), "o-", markersize=4, label="observed")
        labels = ("confidence", "accuracy") if self.of_classes else ("interval level", "targets inside")
        axes.set(xlabel=f"{labels[0]} (%)", ylabel=f"{labels[1]} (%)", xlim=(0, 102), ylim=(0, 102))
        axes.set_title(f"Reliability (mean gap {100 * self.error:.1f} points)")
        axes.legend(loc="upper left", fontsize="small")
        return axes


def reliability(predictive: Any, y: Any, bins: int = 10) -> Reliability:
    """The reliability diagram (DeGroot and Fienberg 1983) of predictions on held-out rows.

    Classes: the confidence in the likeliest class, against the accuracy in each bin. Regression: the central intervals
    at the middles of the bins, against their coverage over all targets.

    Args:
        predictive: What `posterior.predict` returned, or class probabilities `[N, C]`.
        y: The true targets or labels.
        bins: How many equal bins divide 0 to 1.
    """
    bins, predictive = checked(bins, Bins, "bins"), as_predictive(predictive)
    if isinstance(predictive, ClassPredictive):
        confidence, chosen = predictive.probs.max(1)
        right, which = (chosen == positions(predictive, y)).double(), bin_of(confidence, bins)
        counts = which.bincount().double()
        sums = [which.bincount(values)[counts > 0] / counts[counts > 0] for values in (confidence, right)]
        return Reliability(sums[0].clamp(0, 1), sums[1], counts[counts > 0], True)
    truth, levels = targets(predictive, y), (torch.arange(bins, dtype=torch.float64) + 0.5) / bins
    if predictive._has_atoms:
        # A value with probability of its own counts by the part of it that is central (Czado, Gneiting and Held, 2009).
        start, end = predictive._below(truth) - 1e-12, predictive._cdf(truth) + 1e-12
        ends = [(0.5 - level / 2, 0.5 + level / 2) for level in levels.tolist()]
        covered = [((end.clamp(*each) - start.clamp(*each)) / (end - start)).mean() for each in ends]
    else:
        covered = [inside(truth, *predictive.interval(level)).mean() for level in levels.tolist()]
    return Reliability(levels, torch.stack(covered), torch.full_like(levels, truth.numel()), False)


def bin_of(probabilities: Tensor, bins: int) -> Tensor:
    """Bins hold their upper edge, so that a confidence of exactly 1 is in the last."""
    return torch.bucketize(probabilities.contiguous(), torch.arange(1, bins, dtype=torch.float64) / bins)


def inside(y: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return ((low <= y) & (y <= high)).double()


def as_predictive(predictive: Any) -> Predictive:
    if isinstance(predictive, BinaryPredictive) and predictive.mean.numel() == len(predictive.mean):
        return replace(predictive._as_classes(), classes=predictive.classes, _index=predictive._index)
    if isinstance(predictive, RegressionPredictive | ClassPredictive):
        return predictive
    if isinstance(predictive, Posterior):
        raise InputError("this takes predictions, not a posterior; pass posterior.predict(x)")
    probs = as_rows(predictive, "the table of probabilities")
    if (probs < 0).any() or not np.allclose(probs.sum(1).numpy(), 1, atol=1e-4):
        raise InputError("pass posterior.predict(x), or class probabilities [N, C] whose rows sum to 1")
    return ClassPredictive(probs, torch.special.entr(probs).sum(1), tuple(range(probs.shape[1])), index_of(predictive))


def positions(predictive: ClassPredictive, y: Any) -> Tensor:
    if len(predictive.probs) == 0:
        raise InputError("there are no rows to score")
    return predictive._positions(y)


def targets(predictive: RegressionPredictive, y: Any) -> Tensor:
    truth = predictive._aligned(y)
    require_finite(truth, "y")
    if len(truth) == 0:
        raise InputError("there are no rows to score")
    return truth
