"""The posterior over the default Gaussian process's hyperparameters, and its evidence against noise alone.

The hyperpriors are tighter than regression needs: a campaign has few runs, and chooses them by the fit itself.
Inputs are on the unit cube, and the target is standardised.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dubio.agents.optimization.descriptors import CATEGORY_STRETCH
from dubio.core.devices import CPU
from dubio.inference.gp.hyperparameters.evidence import FusedEvidence
from dubio.inference.gp.kernels.priors import KernelPrior
from dubio.inference.lbfgs import minimise
from dubio.models.kernels import Matern
from dubio.models.kernels.expression import KernelExpression

LENGTHSCALE_PRIOR, VARIANCE_PRIOR, NOISE_PRIOR = (0.7, 0.8), (1.0, 1.0), (0.01, 2.5)  # medians, and sds of the logs
_SLOPE_PRIOR = (0.7, 0.6)  # the mean and sd of the share of an earlier campaign's effects that carries over
_TIED = 0.7  # the correlation between the log lengthscales of one category's indicators or descriptors
# Among many numbers, most are likely to be idle (Eriksson and Jankowiak 2021). So their log lengthscales get a higher
# median, a wider spread that lets a few be short, and a common term that lets all be. This sets in between two counts.
_SPARSE_SHIFT, _SPARSE_SD, _FEW_AND_MANY = 1.0, 0.6, (8, 30)
_NOISE_FLOOR = 1e-6
_DEGREES = 5  # of freedom of the sampler's reference distribution, whose tails reach a second mode
_MOST_SHRINKS = 12


def matern(values: np.ndarray) -> KernelPrior:
    """The kernel at `values`: the log lengthscales, then the log variance."""
    lengths, variance = torch.tensor(values).split([len(values) - 1, 1])
    return KernelPrior(Matern(), len(lengths), {"lengthscale": lengths, "signal_variance": variance}, 0.0)


@cache
def expression(inputs: int) -> KernelExpression:
    found = matern(np.zeros(inputs + 1)).on(CPU).expression
    assert found is not None
    return found


class Hyperparameters(NamedTuple):
    """K draws of `y = [1, trends] @ coefficients + f(x) + noise`."""

    kernel: np.ndarray  # [K, D + 1], as `matern` takes them
    noise: np.ndarray  # [K] variances
    coefficients: np.ndarray  # [K, 1 + J]

    def at(self, rows: slice | np.ndarray) -> "Hyperparameters":
        return Hyperparameters(*(part[rows] for part in self))


class Hyperposterior:
    """Its points are whitened, so that their prior is standard normal.

    `x` is `[N, D + J]`. Its first D columns belong to the kernel, and those with the same one of `groups` `[D]` have
    correlated lengthscales. The other J are trends. Those marked in `indicators` `[D]` expect longer lengthscales.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, groups: Sequence[int], indicators: Sequence[bool] = ()) -> None:
        inputs, trends = len(groups), x.shape[1] - len(groups)
        self._inputs, self._y, self._basis = inputs, y, np.column_stack([np.ones(len(y)), x[:, inputs:]])
        self._evidence = FusedEvidence(expression(inputs), x[:, :inputs])
        length = math.log(LENGTHSCALE_PRIOR[0] * math.sqrt(inputs / 12))  # a uniform column has a variance of 1 / 12
        rest = [math.log(VARIANCE_PRIOR[0] / (2 if trends else 1)), math.log(NOISE_PRIOR[0]), 0.0]
        self._centre = np.array([length] * inputs + rest + [_SLOPE_PRIOR[0] / max(trends, 1)] * trends)
        self._centre[np.flatnonzero(indicators)] += math.log(CATEGORY_STRETCH)
        self._root = np.diag([0.0] * inputs + [VARIANCE_PRIOR[1], NOISE_PRIOR[1], 1.0] + [_SLOPE_PRIOR[1]] * trends)
        correlation = _TIED * np.equal.outer(groups, groups) + (1 - _TIED) * np.eye(inputs)
        numbers = np.equal.outer(groups, groups).sum(0) == 1
        numbers[np.flatnonzero(indicators)] = False
        sparsity = numbers * np.interp(math.log(max(numbers.sum(), 1)), np.log(_FEW_AND_MANY), [0, 1])
        self._centre[:inputs] += _SPARSE_SHIFT * sparsity
        own, common = LENGTHSCALE_PRIOR[1] + _SPARSE_SD * sparsity, _SPARSE_SD * sparsity
        self._root[:inputs, :inputs] = np.linalg.cholesky(np.outer(own, own) * correlation + np.outer(common, common))
        self.size = len(self._centre)

    def __call__(self, point: np.ndarray, gradient: bool = True) -> tuple[float, np.ndarray]:
        """The log evidence plus the log prior without its constant; and the gradient of that, if it is asked for."""
        values, noise_at = self._centre + self._root @ point, self._inputs + 1
        excess, residual = math.exp(min(values[noise_at], 50)), self._y - self._basis @ values[noise_at + 1 :]
        found = self._evidence(values[:noise_at], _NOISE_FLOOR + excess, residual, gradient)
        value = found.evidence - 0.5 * point @ point
        if not gradient:
            return value if value == value else -math.inf, point
        by_value = np.concatenate([found.values, [excess * found.noise], found.mean @ self._basis])
        return value, by_value @ self._root - point

    def hyperparameters(self, points: np.ndarray) -> Hyperparameters:
        kernel, noise, rest = np.split(self._centre + points @ self._root.T, [self._inputs + 1, self._inputs + 2], 1)
        return Hyperparameters(kernel, _NOISE_FLOOR + np.exp(noise[:, 0]), rest)

    def mode(self) -> np.ndarray:
        """By L-BFGS, from the best of a grid over the noise and a common lengthscale."""
        lengths = np.linalg.solve(self._root, LENGTHSCALE_PRIOR[1] * (np.arange(self.size) < self._inputs))
        noise = np.arange(self.size) == self._inputs + 1
        starts = [length * lengths + level * noise for length in (0.6, -0.2, -1.2) for level in (1.4, 0.3, -1)]

        def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self(point)
            return -value, -gradient

        start = max(starts, key=lambda point: self(point, False)[0])
        return minimise(loss, start, [(-8, 8)] * self.size, tolerance=1e-4, description="fitting the results").point

    def laplace(self, mode: np.ndarray) -> tuple[np.ndarray, float]:
        """A root of the covariance, and the log evidence, by Laplace's approximation."""
        (value, gradient), step = self(mode), 1e-3
        hessian = np.nan_to_num([(gradient - self(mode + step * move)[1]) / step for move in np.eye(self.size)])
        precisions, directions = np.linalg.eigh((hessian + hessian.T) / 2)
        precisions = precisions.clip(0.7)  # however flat the mode is, the prior holds the tails in
        return (directions / np.sqrt(precisions)) @ directions.T, value - 0.5 * np.log(precisions).sum()

    def sample(self, mode: np.ndarray, root: np.ndarray, steps: int, rng: np.random.Generator) -> np.ndarray:
        """Generalised elliptical slice sampling (Nishihara, Murray and Adams 2014) around Laplace's approximation.

        A draw takes two or three evidences, with no gradient and no warm-up. NUTS would take longer than a suggestion.
        """
        size, chain = self.size, []

        def excess(offset: np.ndarray) -> float:
            reference = -(_DEGREES + size) / 2 * math.log1p(offset @ offset / _DEGREES)
            return self(mode + root @ offset, False)[0] - reference

        # A Gaussian's mass is far from its mode, so the chain starts from a draw, unless the approximation is poor.
        offset, at_mode = rng.standard_normal(size), excess(np.zeros(size))
        while (current := excess(offset)) < at_mode - 3:
            offset = offset / 2
        randoms = rng.standard_normal((steps, size)), rng.chisquare(_DEGREES + size, steps)
        for shock, chi2, (height, first, *shares) in zip(*randoms, rng.random((steps, 2 + _MOST_SHRINKS)), strict=True):
            other, level = shock * math.sqrt((_DEGREES + offset @ offset) / chi2), current + math.log1p(-height)
            angle = 2 * math.pi * first
            low, high = angle - 2 * math.pi, angle
            for share in shares:
                if (value := excess(proposal := offset * math.cos(angle) + other * math.sin(angle))) > level:
                    offset, current = proposal, value
                    break
                low, high = (angle, high) if angle < 0 else (low, angle)
                angle = low + share * (high - low)
            chain.append(offset)
        return mode + np.array(chain) @ root.T


class NoiseAlone(NamedTuple):
    """The model in which no factor matters. Its posterior is an equal mixture, with fields `[C]`."""

    log_evidence: float
    means: np.ndarray
    latent: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, components: int = 8) -> "NoiseAlone":
        """The mean and the log variance have standard normal priors. The second is integrated on a grid."""
        count, logs = len(y), np.linspace(-8, 5, 1301)
        noise, level = np.exp(logs), y.mean()
        fit = np.square(y - level).sum() / noise + count * level**2 / (noise + count)
        log_determinant = (count - 1) * logs + np.log(noise + count)
        joint = -0.5 * (fit + log_determinant + logs**2 + (count + 1) * math.log(2 * math.pi))
        mass = np.exp(joint - joint.max()).cumsum()
        noise = noise[np.searchsorted(mass, mass[-1] * (np.arange(components) + 0.5) / components)]
        evidence = joint.max() + math.log(mass[-1] * (logs[1] - logs[0]))
        return cls(evidence, count * level / (noise + count), noise / (noise + count), noise)
