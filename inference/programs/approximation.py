"""The Gaussian that several methods end with."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Approximation(NamedTuple):
    """A Gaussian on the unconstrained coordinates, with covariance `diag(sd^2) + factor factor^T`."""

    mean: np.ndarray
    sd: np.ndarray
    factor: np.ndarray

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Where there are plenty of draws, their mean and covariance are made exact."""
        noise = rng.standard_normal((count, len(self.mean) + self.factor.shape[1]))
        if count >= 10 * noise.shape[1]:
            noise -= noise.mean(0)
            noise = np.linalg.solve(np.linalg.cholesky(noise.T @ noise / count), noise.T).T
        return self.mean + noise[:, : len(self.mean)] * self.sd + noise[:, len(self.mean) :] @ self.factor.T

    @property
    def marginal_sd(self) -> np.ndarray:
        return np.sqrt(self.sd**2 + np.square(self.factor).sum(1))

    def cholesky(self) -> np.ndarray:
        """The lower factor of the covariance, by QR, which does not square its condition number."""
        upper = np.asarray(np.linalg.qr(np.vstack([np.diag(self.sd), self.factor.T]), "r"))
        return upper.T * np.sign(upper.diagonal())

    def entropy(self) -> float:
        """Less its constant."""
        if not self.sd.any():
            return float(np.linalg.slogdet(self.factor)[1])
        relative = self.factor / self.sd[:, None]
        inner = np.eye(relative.shape[1]) + relative.T @ relative
        return float(np.log(self.sd).sum() + np.linalg.slogdet(inner)[1] / 2)

    def squared_distances(self, points: np.ndarray) -> np.ndarray:
        """From the mean, in the Gaussian's own metric."""
        if not self.sd.any():
            return np.square(np.linalg.solve(self.factor, (points - self.mean).T)).sum(0)
        offsets, relative = (points - self.mean) / self.sd, self.factor / self.sd[:, None]
        along = offsets @ relative
        inner = np.eye(relative.shape[1]) + relative.T @ relative
        return np.square(offsets).sum(1) - (along * np.linalg.solve(inner, along.T).T).sum(1)

    @classmethod
    def from_covariance(cls, mean: np.ndarray, covariance: np.ndarray) -> "Approximation":
        """`covariance` is a matrix, or a vector of variances."""
        if covariance.ndim == 1:
            return cls(mean, np.sqrt(covariance), np.zeros((len(mean), 0)))
        sd = np.sqrt(covariance.diagonal())
        values, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
        return cls(mean, np.zeros_like(mean), sd[:, None] * vectors * np.sqrt(values.clip(0)))


class RunningMoments:
    """The mean and the covariance, or just the variances, of points that arrive in batches and are not kept."""

    def __init__(self, size: int, full: bool) -> None:
        self._count, self.mean, self._scatter = 0, np.zeros(size), np.zeros((size, size) if full else size)

    def add(self, points: np.ndarray) -> None:
        self._absorb(len(points), points.mean(0), self._squares(points - points.mean(0)))

    @classmethod
    def merged(cls, parts: Sequence["RunningMoments"]) -> "RunningMoments":
        whole = cls(len(parts[0].mean), parts[0]._scatter.ndim == 2)
        for part in parts:
            whole._absorb(part._count, part.mean, part._scatter)
        return whole

    @property
    def covariance(self) -> np.ndarray:
        return self._scatter / self._count

    @property
    def variance(self) -> np.ndarray:
        return self.covariance.diagonal() if self._scatter.ndim == 2 else self.covariance

    def _squares(self, offsets: np.ndarray) -> np.ndarray:
        return offsets.T @ offsets if self._scatter.ndim == 2 else np.square(offsets).sum(0)

    def _absorb(self, count: int, mean: np.ndarray, scatter: np.ndarray) -> None:
        shift, share = mean - self.mean, count / (self._count + count)
        self._scatter = self._scatter + scatter + self._count * share * self._squares(shift[None])
        self._count, self.mean = self._count + count, self.mean + share * shift
