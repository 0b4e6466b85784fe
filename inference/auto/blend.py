"""How a stack combines its members, chosen by the log score of their held-out predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.records import Record
from dubio.inference.auto.limits import log_cell_probability
from dubio.inference.auto.members import MemberMoments
from dubio.inference.lbfgs import minimise

_SCALES, _SHARES = (0.7, 1.0, 2.0), (0.4, 0.55, 0.05)  # of the noise's components, before the data
_LEAST_NOISE = 1e-10
_FACTOR_SD = 0.3  # of the prior on the log of the factor by which a label changes the noise variance
_NEGLIGIBLE = 0.005


def map_estimate(log_likelihood: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """The mode of `size` parameters with standard normal priors."""

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            parameters = torch.tensor(point, requires_grad=True)
            value = 0.5 * parameters.square().sum() - log_likelihood(parameters)
            return value.item(), torch.autograd.grad(value, parameters)[0].numpy()

    return torch.from_numpy(minimise(loss, np.zeros(size), tolerance=1e-7, description="stacking").point)


class HeldOut(NamedTuple):
    """What the members predicted for N rows that they had not seen, and what was observed."""

    members: MemberMoments
    excess: Tensor  # [members, N], variance that only these means have, and the final ones do not
    z: Tensor  # [N], or [2, N] for the edges of the cell that each was rounded from
    terms: Tensor  # [N, T], causes of further noise, such as a blank input or the distance into the future
    weight: float = 1.0  # of each row, below 1 where their errors are correlated


@dataclass(frozen=True, eq=False)
class Blend(Record, kind="blend"):
    """Weighted sums of the members' means, epistemic variances and noise variances, and a shape for the noise.

    Averaging means cancels the members' own errors, which mixing their densities would only add to the variance.
    """

    weights: Tensor  # [members], which sum to 1
    spreads: Tensor  # [members], each at least half of the weight
    noise_weights: Tensor  # [members]
    shares: Tensor  # [J], of the noise's components
    offsets: Tensor  # [J], their means in units of the noise's sd
    scales: Tensor  # [J], their sds in the same units
    floor: float  # added to each component's variance
    term_weights: Tensor | None = None  # of the terms that add to the noise
    log_factors: Tensor | None = None  # of those that multiply it, which come first

    @classmethod
    def fitted(cls, held_out: HeldOut, floor: float, log_prior: Tensor, factors: int = 0) -> "Blend":
        """`log_prior` is the log prior weights, and `factors` counts the terms that multiply the noise."""
        (members, excess, z, terms, weight), count, floor = held_out, len(log_prior), max(floor, _LEAST_NOISE)
        sizes = [*[count] * 3, 1, 3, 3, 3, factors, terms.shape[1] - factors]
        shapes = z.new_tensor([_SHARES, _SCALES]).log()
        least_error = (members.mean - z.reshape(-1, len(terms)).clamp(-1e3, 1e3).mean(0)).abs().median(1).values.min()

        def unpacked(parameters: Tensor) -> "Blend":
            logits, spreads, noises, level, shares, offsets, scales, logs, causes = parameters.split(sizes)
            weights, shares = (log_prior + 2 * logits).softmax(0), (shapes[0] + shares).softmax(0)
            offsets, scales = 0.3 * (offsets - shares @ offsets), (shapes[1] + 0.4 * scales).exp()
            size = (shares @ (offsets.square() + scales.square())).sqrt()
            spreads, noises = weights * (1 + spreads.exp()) / 2, weights * (noises + 0.5 * level).exp()
            causes = least_error.clamp_max(1).square() * (2 * causes).exp()
            return cls(
                weights, spreads, noises, shares, offsets / size, scales / size, floor, causes, _FACTOR_SD * logs
            )

        def score(parameters: Tensor) -> Tensor:
            blend = unpacked(parameters)
            means, latent, noises = blend.mixture(members, terms)
            variances = latent + blend.weights.square() @ excess + noises
            if z.ndim == 2:
                each = log_cell_probability(*(z.clamp(-1e3, 1e3)[:, None] - means) / variances.sqrt())
            else:
                each = -0.5 * ((z - means).square() / variances + variances.log())
            return weight * (each + blend.shares.log()[:, None]).logsumexp(0).sum()

        return unpacked(map_estimate(score, sum(sizes)))

    def matters(self, members: MemberMoments) -> Tensor:
        """Which members give enough of the mean or of the noise to be worth the cost of predicting with them."""
        noises = self.noise_weights * members.noise.mean(1)
        return (self.weights > _NEGLIGIBLE) | (noises > _NEGLIGIBLE * noises.sum())

    def widened(self, factor: float) -> "Blend":
        """With `factor` times the variance."""
        terms = None if self.term_weights is None else factor * self.term_weights
        return replace(
            self, spreads=factor * self.spreads, noise_weights=factor * self.noise_weights, term_weights=terms
        )

    def of_members(self, kept: Tensor) -> "Blend":
        weights, spreads = (part[kept] / self.weights[kept].sum() for part in (self.weights, self.spreads))
        return replace(self, weights=weights, spreads=spreads, noise_weights=self.noise_weights[kept])

    def mixture(self, members: MemberMoments, terms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The components' means `[J, N]`, the epistemic variance `[N]`, and the components' noise `[J, N]`."""
        means, noises = self.around(self.weights @ members.mean, self.noise_weights @ members.noise, terms)
        return means, self.spreads @ members.epistemic, noises

    def around(self, values: Tensor, noise: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """The components' means and variances, on a new first axis."""
        if self.term_weights is not None and self.log_factors is not None:
            factors, addends = terms.split([len(self.log_factors), len(self.term_weights)], -1)
            noise = noise * (factors @ self.log_factors).exp() + addends @ self.term_weights
        offsets, scales = (part.reshape(-1, *[1] * values.ndim) for part in (self.offsets, self.scales))
        return values + offsets * noise.sqrt(), (scales.square() * noise + self.floor).expand(-1, *values.shape)


def lattice_step(y: Tensor) -> float:
    """The resolution of a target that keeps taking the same values, such as whole-number scores; otherwise 0."""
    distinct = y.unique()
    return float(distinct.diff().min()) if 1 < len(distinct) <= len(y) / 2 else 0.0


def variance_floor(step: float) -> float:
    """The least variance at which no density exceeds 1 / step, and so none claims more than certainty."""
    return step**2 / (2 * math.pi)
