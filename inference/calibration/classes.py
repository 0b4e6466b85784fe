"""Recalibrated class probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive
from dubio.core.errors import warn
from dubio.core.protocols import Belief, Functions
from dubio.core.scaling import Scaling
from dubio.inference.calibration.diagrams import Bins, as_predictive, bin_of
from dubio.inference.calibration.protocols import ClassCorrection, ForClasses, at_points, best_factor

_TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class Temperature(ForClasses, kind="temperature"):
    """Temperature scaling (Guo et al. 2017): `softmax(log p / T)`, with the T of highest held-out likelihood.

    The logits are those of the averaged prediction. The likeliest class stays the same.
    """

    def _for_classes(self, probs: Tensor, labels: Tensor) -> ClassCorrection:
        if (probs.argmax(1) == labels).all():
            warn("every held-out row is classified rightly, so no temperature is best; it stays 1. Use more rows")
            return TemperatureMap(1.0)
        logits = probs.clamp_min(_TINY).log()
        return TemperatureMap(best_factor(lambda t: float(torch.nn.functional.cross_entropy(logits / t, labels))))


@dataclass(frozen=True)
class TemperatureMap(ClassCorrection, kind="tempered"):
    temperature: float

    def __call__(self, probs: Tensor) -> Tensor:
        return (probs.clamp_min(_TINY).log() / self.temperature).softmax(-1)

    def hyperparameters(self) -> dict[str, Tensor]:
        return {"temperature": torch.tensor(self.temperature, dtype=torch.float64)}


@dataclass(frozen=True, kw_only=True)
class Binning(ForClasses, kind="binning"):
    """Histogram binning (Zadrozny and Elkan 2001): each class's probability becomes its frequency in its bin.

    Unlike theirs, the bins have equal widths and one imagined row each. The classes are then scaled to sum to 1.

    Args:
        bins: How many, up to 1,000.
    """

    bins: Bins = 10

    def _for_classes(self, probs: Tensor, labels: Tensor) -> ClassCorrection:
        which, hits = bin_of(probs, self.bins), torch.nn.functional.one_hot(labels, probs.shape[1]).double()
        # One imagined row at each bin's middle fills empty bins, and keeps any class from becoming impossible.
        middles = ((torch.arange(self.bins, dtype=torch.float64) + 0.5) / self.bins)[:, None].repeat(1, probs.shape[1])
        counts = torch.ones_like(middles).scatter_add(0, which, torch.ones_like(hits))
        return HistogramMap(middles.scatter_add(0, which, hits) / counts)


@dataclass(frozen=True, eq=False)
class HistogramMap(ClassCorrection, kind="binned"):
    frequencies: Tensor  # [bins, C]

    def __call__(self, probs: Tensor) -> Tensor:
        found = self.frequencies.gather(0, bin_of(probs.detach(), len(self.frequencies)))
        return found / found.sum(-1, keepdim=True)


@dataclass(frozen=True, eq=False)
class CalibratedClassifier(Belief, kind="classes_calibrated"):
    base: Belief
    correction: ClassCorrection

    def _uncalibrated(self, x: Tensor) -> ClassPredictive:
        predictive = as_predictive(self.base.predict(x))
        assert isinstance(predictive, ClassPredictive)
        return predictive

    def predict(self, x: Tensor) -> ClassPredictive:
        before = self._uncalibrated(x)
        probs = self.correction(before.probs)
        # Labels say how large the entropy should be, but not how it divides: the epistemic share is kept.
        share = before.mutual_information / before.entropy.clamp_min(_TINY)
        return ClassPredictive(probs, (1 - share.clamp_max(1)) * torch.special.entr(probs).sum(-1))

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        functions = self.base.draw(count, generator)

        def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
            # Each draw moves mass between classes at the rates that take the old mean to the new.
            # The move is linear, so the draws average to the corrected probabilities.
            before, draws = at_points(lambda rows: self._uncalibrated(rows).probs, x), functions(x)[0]
            draws = torch.cat([1 - draws, draws], -1) if draws.shape[-1] == 1 else draws  # of a Bernoulli site
            gain = self.correction(before.flatten(0, 1)).reshape(before.shape) - before
            leaving, arriving = draws * (-gain).clamp_min(0) / before.clamp_min(_TINY), gain.clamp_min(0)
            shares = arriving / arriving.sum(-1, keepdim=True).clamp_min(1e-100)
            probs = draws - leaving + leaving.sum(-1, keepdim=True) * shares
            return probs, probs * (1 - probs)

        return evaluate

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        return self.base.hyperparameters(scaling) | self.correction.hyperparameters()
