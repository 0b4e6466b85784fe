"""The fitted models that a stack is made of. Each has a mean, an epistemic variance and a noise variance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from dubio.core.posterior import Posterior
from dubio.core.randomness import normal
from dubio.core.records import Record
from dubio.inference.auto.boosting import BoostedTrees, with_first_class
from dubio.inference.networks.belief import NetworkBelief

_SHARPNESS = 2.5  # a step makes 85% of its rise between its two quantiles

Values = Callable[[Tensor], Tensor]  # [S or 1, N, D] to [S, N]


class MemberMoments(NamedTuple):
    """Each is `[N]`, or `[members, N]` for all members of a stack."""

    mean: Tensor
    epistemic: Tensor
    noise: Tensor

    @classmethod
    def stacked(cls, each: list["MemberMoments"]) -> Self:
        return cls(*map(torch.stack, zip(*each, strict=True)))

    def at(self, rows: Tensor) -> "MemberMoments":
        return MemberMoments(*(field[..., rows] for field in self))


@dataclass(frozen=True, eq=False)
class GaussianMember(Record, kind="gaussian_member"):
    """A linear model or a Gaussian process."""

    posterior: Posterior
    inputs: int | None = None  # it sees this many of the features, or all

    def moments(self, x: Tensor) -> MemberMoments:
        predictive = self.posterior.predict(x[:, : self.inputs])
        return MemberMoments(
            predictive.mean[:, 0], predictive.epistemic_variance[:, 0], predictive.aleatoric_variance[:, 0]
        )

    def draw(self, count: int, generator: torch.Generator, weight: float, spread: float) -> tuple[Values, Values]:
        """Functions with `weight` times the mean and `spread` times the epistemic variance; and the noise."""
        seeds = torch.randint(2**62, (2,), generator=generator).tolist()
        first, second = (self.posterior.draw(count, seed)._evaluate for seed in seeds)
        # a f + b g has the mean (a + b) m and the variance (a^2 + b^2) v, so no mean need be computed.
        gap = math.sqrt(max(2 * spread - weight**2, 0))
        _, scaling = self.posterior._beliefs()[0]
        noise = self.moments(scaling.x.shift[None]).noise

        def values(x: Tensor) -> Tensor:
            own = x[..., : self.inputs]
            return ((weight + gap) / 2 * first(own)[0] + (weight - gap) / 2 * second(own)[0])[..., 0]

        return values, lambda x: noise


@dataclass(frozen=True, eq=False)
class SoftSteps(Record, kind="steps"):
    """Adds soft steps between each column's quantiles, with which a network can learn thresholds as trees do.

    It is a smooth form of the piecewise linear encoding of Gorishniy, Rubachev and Babenko (2022).
    """

    columns: Tensor
    centres: Tensor
    widths: Tensor

    @classmethod
    def of(cls, x: Tensor, count: int) -> Self:
        """At most `count` for each column. One with two values is a step already."""
        knots = x.sort(0).values[torch.linspace(0, len(x) - 1, count + 1, dtype=torch.float64).round().long()].T
        gaps = knots.diff()
        kept = gaps > 1e-6
        kept &= kept.sum(1, keepdim=True) > 1
        return cls(kept.nonzero()[:, 0].clone(), (knots[:, 1:] - gaps / 2)[kept], gaps[kept])

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([x, (_SHARPNESS * (x[..., self.columns] - self.centres) / self.widths).tanh()], -1)


class EnsembleMember(Record, ABC):
    """For regression it is read as the Gaussian process with the mean and covariance of its K functions."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def each(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every function's values and noise variances, `[K, N, L]`. A classifier's values are probabilities."""

    def moments(self, x: Tensor, used: Tensor | None = None) -> MemberMoments:
        """From the functions that `used` `[K, N]` marks for each row, or from all."""
        values, noise = (part[..., 0] for part in self.each(x))
        used = torch.ones_like(values) if used is None else used
        mean = (used * values).sum(0) / used.sum(0)
        epistemic = (used * (values - mean).square()).sum(0) / (used.sum(0) - 1)
        return MemberMoments(mean, epistemic, (used * noise).sum(0) / used.sum(0))

    def draw(self, count: int, generator: torch.Generator, weight: float, spread: float) -> tuple[Values, Values]:
        size = self.size
        shocks = normal(generator, count, size) * math.sqrt(spread / (size - 1))
        mixes = weight / size + shocks - shocks.mean(1, keepdim=True)

        def each(x: Tensor, part: int) -> Tensor:
            return self.each(x.flatten(0, 1))[part].reshape(size, *x.shape[:2]).transpose(0, 1)

        def values(x: Tensor) -> Tensor:
            return mixes @ each(x, 0)[0] if len(x) == 1 else (mixes[:, None] @ each(x, 0))[:, 0]

        return values, lambda x: each(x, 1).mean(1)


@dataclass(frozen=True, eq=False)
class NetworkMember(EnsembleMember, kind="network_member"):
    belief: NetworkBelief
    steps: SoftSteps
    inputs: int | None = None

    @property
    def size(self) -> int:
        return len(self.belief.members)

    def each(self, x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x[:, : self.inputs].split(2**15)
        parts = [torch.broadcast_tensors(*self.belief.each(self.steps(rows))) for rows in blocks]
        return torch.cat([values for values, _ in parts], 1), torch.cat([noise for _, noise in parts], 1)


@dataclass(frozen=True, eq=False)
class TreeMember(EnsembleMember, kind="tree_member"):
    """Its functions are flat between their steps, so they add nothing to a gradient."""

    trees: BoostedTrees
    noise: float | None  # None for a classifier

    @property
    def size(self) -> int:
        return len(self.trees.splits)

    def each(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.trees(x[:, : len(self.trees.edges)])
        if self.noise is None:
            return (probs := with_first_class(scores).softmax(-1)), probs * (1 - probs)
        return scores, torch.full_like(scores, self.noise)


class ValidatedMember(NamedTuple):
    member: GaussianMember | EnsembleMember
    held_out: MemberMoments
    excess: float = 0.0  # the share of the epistemic variance by which held-out means are noisier than the final one
