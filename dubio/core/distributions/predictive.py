"""Predictive distributions: equally weighted mixtures over the posterior, with the components on the first axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, by_name, require_finite, warn_if_shuffled
from dubio.core.errors import InputError, listing
from dubio.core.settings import Fraction, checked

_BISECTIONS = 64


class RegressionPredictive(ABC):
    """The distribution of a new observation at each of N points. Results are `[N]` or `[N, M]`, as `y` was."""

    _target_names: tuple[str, ...] | None = None
    _index: Any = None  # of the table whose rows were predicted
    _has_atoms = False  # single values with probability; `_quantile` must then take one probability for each entry

    @property
    def _discrete(self) -> bool:
        """Whether only whole numbers can be observed."""
        return False

    @property
    @abstractmethod
    def mean(self) -> Tensor: ...

    @property
    @abstractmethod
    def epistemic_variance(self) -> Tensor:
        """Uncertainty about the noise-free function. More data reduces it."""

    @property
    @abstractmethod
    def aleatoric_variance(self) -> Tensor:
        """The variance of the noise. More data does not reduce it."""

    @property
    def variance(self) -> Tensor:
        """The variance of a new observation: epistemic plus aleatoric."""
        return self.epistemic_variance + self.aleatoric_variance

    def log_prob(self, y: Any) -> Tensor:
        """The log density of each value in `y`."""
        components = self._log_probs(self._aligned(y))
        return components.logsumexp(0) - math.log(len(components))

    def cdf(self, y: Any) -> Tensor:
        """The probability that a new observation is at most `y`."""
        return self._cdf(self._aligned(y))

    def quantile(self, probability: float) -> Tensor:
        """The value below which a new observation falls with this `probability`."""
        return self._quantile(checked(probability, Fraction, "the probability"))

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds a new observation with probability `level`.

        Where the lower end is a value with probability of its own, such as a count of zero, the tail that could not be
        left out below is left out above. The interval includes its ends.
        """
        return self._interval(checked(level, Fraction, "the level"))

    def _interval(self, level: float) -> tuple[Tensor, Tensor]:
        low = self._quantile(tail := (1 - level) / 2)
        return low, self._quantile(level + self._below(low) if self._has_atoms else 1 - tail)

    def _below(self, y: Tensor) -> Tensor:
        """The probability that a new observation is less than `y`."""
        return self._cdf(y)

    @abstractmethod
    def _log_probs(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _cdf(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _quantile(self, probability: Any) -> Tensor: ...

    @abstractmethod
    def _flattened(self) -> "RegressionPredictive":
        """The same without its output axis, which has length 1."""

    def _bisect(self, probability: Any, low: Tensor, high: Tensor, cdf: Any = None) -> Tensor:
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            below = (cdf or self._cdf)(middle) < probability
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high

    def _aligned(self, y: Any) -> Tensor:
        """`y` in the shape of the predictions. Broadcasting `[N, 1]` against `[N]` would be silently wrong."""
        values, shape = as_tensor(by_name(y, self._target_names, "y"), "y"), tuple(self.mean.shape)
        if bool(values.isnan().any()):
            require_finite(values, "y")
        if values.ndim == 0:
            return values.expand(shape)
        if tuple(values.shape) not in (shape, (*shape, 1)) and (*values.shape, 1) != shape:
            raise InputError(f"y has shape {tuple(values.shape)}, but the predictions have shape {shape}")
        warn_if_shuffled(self._index, y)
        return values.reshape(shape)

    def __repr__(self) -> str:
        return f"Predictive(mean={self.mean}, sd={self.variance.sqrt()})"


class GaussianMixture(RegressionPredictive):
    """An equal mixture, whose component k says `f ~ N(means[k], latent[k])` and `y ~ N(f, noise[k])`.

    Args:
        means: `[K, N, L]`, for K components, N points and L targets. An exact posterior has one component.
        latent: The variance of the noise-free function in each component. It broadcasts to `means`.
        noise: The variance of an observation around that function. It broadcasts to `means`.
    """

    def __init__(self, means: Tensor, latent: Tensor | float, noise: Tensor | float) -> None:
        self._means = means
        self._latent = torch.as_tensor(latent, dtype=means.dtype)
        self._noise = torch.as_tensor(noise, dtype=means.dtype)

    @classmethod
    def side_by_side(cls, parts: Sequence["GaussianMixture"]) -> "GaussianMixture":
        """One predictive whose outputs are those of the `parts`."""
        columns = [torch.broadcast_tensors(part._means, part._latent, part._noise) for part in parts]
        return cls(*(torch.cat(field, -1) for field in zip(*columns, strict=True)))

    def _rescaled(self, shift: Tensor, scale: Tensor) -> "GaussianMixture":
        return GaussianMixture(shift + scale * self._means, self._latent * scale**2, self._noise * scale**2)

    def _flattened(self) -> "GaussianMixture":
        return GaussianMixture(*(part[..., 0] for part in torch.broadcast_tensors(*self._fields())))

    def _fields(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._means, self._latent, self._noise

    @property
    def mean(self) -> Tensor:
        return self._means.mean(0)

    @property
    def epistemic_variance(self) -> Tensor:
        return ((self._means - self.mean).square() + self._latent).mean(0)

    @property
    def aleatoric_variance(self) -> Tensor:
        return self._noise.expand_as(self._means).mean(0)

    @property
    def _sds(self) -> Tensor:
        return (self._latent + self._noise).sqrt()

    def _log_probs(self, y: Tensor) -> Tensor:
        sds = self._sds
        return -0.5 * ((y - self._means) / sds).square() - sds.log() - 0.5 * math.log(2 * math.pi)

    def _cdf(self, y: Tensor) -> Tensor:
        return 0.5 * torch.erfc((self._means - y) / (self._sds * math.sqrt(2))).mean(0)

    def _quantile(self, probability: float) -> Tensor:
        each = self._means + self._sds * torch.special.ndtri(torch.tensor(probability, dtype=torch.float64))
        return each[0] if len(each) == 1 else self._bisect(probability, each.amin(0), each.amax(0))


@dataclass(frozen=True, eq=False, repr=False)
class ClassPredictive:
    """The distribution of the class at each of N points. A belief builds one with `from_members`.

    Args:
        probs: The class probabilities `[N, C]`.
        classes: The label of each column.
    """

    probs: Tensor
    _expected_entropy: Tensor
    classes: tuple[Any, ...] = ()
    _index: Any = None  # of the table whose rows were predicted

    @classmethod
    def from_members(cls, probs: Tensor, weights: Tensor | None = None) -> "ClassPredictive":
        """The mixture of `probs` `[K, N, C]`, with `weights` `[K]` that are equal by default."""
        weights = torch.full((len(probs),), 1 / len(probs), dtype=probs.dtype) if weights is None else weights
        return cls(torch.einsum("k,knc->nc", weights, probs), weights @ torch.special.entr(probs).sum(-1))

    @classmethod
    def _joined(cls, parts: Sequence["ClassPredictive"]) -> "ClassPredictive":
        return cls(torch.cat([part.probs for part in parts]), torch.cat([part._expected_entropy for part in parts]))

    @property
    def entropy(self) -> Tensor:
        """The total uncertainty about each label, in nats."""
        return torch.special.entr(self.probs).sum(-1)

    @property
    def mutual_information(self) -> Tensor:
        """The epistemic part of the entropy: what the label would tell about the model, in nats."""
        return (self.entropy - self._expected_entropy).clamp_min(0)

    def log_prob(self, y: Any) -> Tensor:
        """The log probability of each label in `y`."""
        return self.probs[torch.arange(len(self.probs)), self._positions(y)].log()

    def _positions(self, y: Any) -> Tensor:
        """The column of `probs` for each label."""
        labels = np.asarray(y).reshape(-1).tolist()
        if len(labels) != len(self.probs):
            raise InputError(f"y has {len(labels)} labels, but there are {len(self.probs)} predictions")
        warn_if_shuffled(self._index, y)
        positions = {label: position for position, label in enumerate(self.classes)}
        if unseen := [repr(label) for label in dict.fromkeys(labels) if label not in positions]:
            raise InputError(f"y has the labels {listing(unseen)}, but the classes are {listing(self.classes)}")
        return torch.tensor([positions[label] for label in labels], dtype=torch.int64)

    def __repr__(self) -> str:
        return f"Predictive(classes={self.classes}, probs={self.probs})"


Predictive = RegressionPredictive | ClassPredictive
