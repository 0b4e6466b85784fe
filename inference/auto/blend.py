"""How a stack combines its members, chosen by the log score of their held-out predictions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubio.core.distributions.predictive import GaussianMixture
from dubio.core.records import Record
from dubio.inference.auto.members import MemberMoments
from dubio.inference.lbfgs import minimise

_SCALES, _SHARES = (0.7, 1.0, 2.0), (0.4, 0.55, 0.05)  # of the noise's components, before the data
_LEAST_NOISE = 1e-10
_NEGLIGIBLE = 0.005  # a weight not worth the cost of predicting with its member


def map_estimate(log_likelihood: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """The mode of `size` parameters with standard normal priors."""

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            parameters = torch.tensor(point, requires_grad=True)
            value = 0.5 * parameters.square().sum() - log_likelihood(parameters)
            return value.item(), torch.autograd.grad(value, parameters)[0].numpy()

    return torch.from_numpy(minimise(loss, np.zeros(size), tolerance=1e-13, description="stacking").point)


def worth_keeping(weights: Tensor) -> list[int]:
    return (weights > _NEGLIGIBLE).nonzero()[:, 0].tolist()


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

    @classmethod
    def fitted(cls, held_out: MemberMoments, excess: Tensor, z: Tensor, floor: float, log_prior: Tensor) -> "Blend":
        """`log_prior` is the log prior weights. `excess` is variance that only the held-out means have."""
        count, floor = len(log_prior), max(floor, _LEAST_NOISE)

        def unpacked(parameters: Tensor) -> "Blend":
            logits, spreads, noises, level, shares, offsets, scales = parameters.split([*[count] * 3, 1, 3, 3, 3])
            weights = (log_prior + 2 * logits).softmax(0)
            shares = (z.new_tensor(_SHARES).log() + shares).softmax(0)
            offsets, scales = 0.3 * (offsets - shares @ offsets), z.new_tensor(_SCALES) * (0.4 * scales).exp()
            size = (shares @ (offsets.square() + scales.square())).sqrt()
            spreads, noises = weights * (1 + spreads.exp()) / 2, weights * (noises + 0.5 * level).exp()
            return cls(weights, spreads, noises, shares, offsets / size, scales / size, floor)

        def score(parameters: Tensor) -> Tensor:
            blend = unpacked(parameters)
            means, latent, noises = blend.mixture(held_out)
            each = GaussianMixture(means, latent + blend.weights.square() @ excess, noises)._log_probs(z)
            return (each + blend.shares.log()[:, None]).logsumexp(0).sum()

        return unpacked(map_estimate(score, 3 * count + 10))

    def mixture(self, members: MemberMoments) -> tuple[Tensor, Tensor, Tensor]:
        """The components' means `[J, N]`, the epistemic variance `[N]`, and the components' noise `[J, N]`."""
        means, noises = self.around(self.weights @ members.mean, self.noise_weights @ members.noise)
        return means, self.spreads @ members.epistemic, noises

    def around(self, values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The components' means and variances, on a new first axis."""
        offsets, scales = (part.reshape(-1, *[1] * values.ndim) for part in (self.offsets, self.scales))
        return values + offsets * noise.sqrt(), (scales.square() * noise + self.floor).expand(-1, *values.shape)


def lattice_step(y: Tensor) -> float:
    """The resolution of a target that keeps taking the same values, such as whole-number scores; otherwise 0."""
    distinct = y.unique()
    return float(distinct.diff().min()) if 1 < len(distinct) <= len(y) / 2 else 0.0


def variance_floor(step: float) -> float:
    """The least variance at which no density exceeds 1 / step, and so none claims more than certainty."""
    return step**2 / (2 * math.pi)
