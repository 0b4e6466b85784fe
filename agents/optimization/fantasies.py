"""The default model given imagined values at the pending runs (Snoek, Larochelle and Adams 2012), with gradients.

A scenario is one of K draws of the hyperparameters with one of S fantasies. In each the outcome is exactly Gaussian.
"""

from collections.abc import Callable

import numpy as np
import torch

from dubio.agents.optimization.fitting.mixture import ProcessMixture
from dubio.agents.optimization.fitting.outcomes import OutcomeModel

_JITTER, _LEAST_VARIANCE = 1e-7, 1e-9  # shares of the prior variance, and of the outcome's
_DIFFERENCE = 1e-6

Pullback = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Fantasies:
    """The standardised noise-free outcome, if it is `shocks` `[K, P, S]` whitened sds off at the `pending` points.

    Points are `[N, F]`, in the cube. `at_pending` `[P, K, S]` has the values that are imagined.
    """

    def __init__(self, fit: OutcomeModel, pending: np.ndarray, shocks: np.ndarray) -> None:
        assert fit.average is not None
        self._inputs, self._scaling, self._mixture = fit.inputs, fit.average.scaling.x, fit.average.for_choosing
        mixture, count = self._mixture, len(shocks)
        chosen = np.arange(count) % len(mixture.draws.noise)  # an outcome with more results has fewer draws
        draws, (roots, residuals) = mixture.draws.at(chosen), (part[chosen] for part in mixture._solved)
        self._precisions, self._variances = 5 * np.exp(-2 * draws.kernel[:, :-1]), np.exp(draws.kernel[:, -1:])
        rows, known = self._rows(pending), len(mixture.x)
        self._prior = ProcessMixture(draws, np.concatenate([mixture.x, rows]), mixture.y)
        # The inverse Cholesky factor grows by a block, in whose whitened residuals the shocks stand as they are.
        covariances = self._prior._covariances(rows)
        whitened, jitter = covariances[..., :known] @ roots, _JITTER * self._variances[..., None] * np.eye(len(rows))
        lower = np.linalg.cholesky(covariances[..., known:] - whitened @ whitened.mT + jitter)
        corner = np.linalg.inv(lower).mT
        self._roots = np.block([[roots, -roots @ (whitened.mT @ corner)], [np.zeros_like(whitened), corner]])
        self._weights = self._roots @ np.concatenate([residuals.repeat(shocks.shape[2], 2), shocks], 1)
        values = self._prior._prior_means(rows)[..., None] + whitened @ residuals + lower @ shocks
        self.at_pending = values.swapaxes(0, 1)

    def _trends(self, points: np.ndarray) -> np.ndarray:
        rows = self._inputs(self._inputs.space._cube.to_user(torch.from_numpy(points)))
        return self._scaling.to_model(rows)[:, len(self._inputs.groups) :].numpy()

    def _rows(self, points: np.ndarray) -> np.ndarray:
        own = points if self._inputs.plain else points @ self._inputs.embedding
        if not self._inputs.trends:
            return own
        return np.hstack([own, self._trends(points) if len(points) else np.empty((0, len(self._inputs.trends)))])

    def _moments(self, rows: np.ndarray, covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        whitened = covariances @ self._roots
        means = self._prior._prior_means(rows)[..., None] + covariances @ self._weights
        variances = self._variances - np.einsum("kmn,kmn->km", whitened, whitened)
        return means.swapaxes(0, 1), np.sqrt(np.maximum(variances, 0) + _LEAST_VARIANCE).T[..., None], whitened

    def moments(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means `[N, K, S]` and the sds `[N, K, 1]`."""
        rows = self._rows(points)
        return self._moments(rows, self._prior._covariances(rows))[:2]

    def differentiated(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        """`moments`, and a map from derivatives by them, both `[N, K, S]`, to those by the points."""
        rows, width = self._rows(points), self._precisions.shape[1]
        offsets = rows[:, None, :width] - self._prior.x[:, :width]
        z = np.sqrt((offsets * offsets) @ self._precisions.T).transpose(2, 0, 1)
        decay = self._variances[..., None] * np.exp(-z)
        means, sds, whitened = self._moments(rows, (1 + z * (1 + z / 3)) * decay)

        def pullback(by_mean: np.ndarray, by_sd: np.ndarray) -> np.ndarray:
            by_whitened = -(by_sd.sum(2) / sds[..., 0]).T[..., None] * whitened
            by_covariance = by_mean.swapaxes(0, 1) @ self._weights.mT + by_whitened @ self._roots.mT
            by_row = (((by_covariance * (1 + z) * decay).swapaxes(0, 1) @ offsets) * self._precisions).sum(1) / -3
            gradient = by_row if self._inputs.plain else by_row @ self._inputs.embedding.T
            if self._inputs.trends:
                moved = (points[:, None] + _DIFFERENCE * np.eye(points.shape[1])).reshape(-1, points.shape[1])
                slopes = (self._trends(moved).reshape(*points.shape, -1) - rows[:, None, width:]) / _DIFFERENCE
                gradient += np.einsum("nfj,nj->nf", slopes, by_mean.sum(2) @ self._prior.draws.coefficients[:, 1:])
            return gradient

        return means, sds, pullback


class Believer(Fantasies):
    """One scenario, with the average mean and sd of the draws, in which pending runs come out as predicted."""

    def __init__(self, fit: OutcomeModel, pending: np.ndarray) -> None:
        assert fit.average is not None
        super().__init__(fit, pending, np.zeros((len(fit.average.for_choosing.draws.noise), len(pending), 1)))
        self.at_pending = self.at_pending.mean(1, keepdims=True)

    def moments(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, sds = super().moments(points)
        return means.mean(1, keepdims=True), sds.mean(1, keepdims=True)

    def differentiated(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, Pullback]:
        means, sds, each = super().differentiated(points)

        def pullback(by_mean: np.ndarray, by_sd: np.ndarray) -> np.ndarray:
            return each(by_mean.repeat(count := means.shape[1], 1), by_sd.repeat(count, 1)) / count

        return means.mean(1, keepdims=True), sds.mean(1, keepdims=True), pullback
