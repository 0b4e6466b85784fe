"""Gaussian emissions, with diagonal or full covariances. Missing readings are summed out exactly."""

import math
from typing import Any

import numpy as np

from dubio.inference.state_space.markov import moments
from dubio.inference.state_space.markov.families import NO_WEIGHT, Family, as_rows, with_values

_LOG_ROOT_TAU = math.log(math.tau) / 2
_LEAST_SD = 1e-4  # of the typical change from one step to the next
_SAMPLE = 1024


def _origin_and_unit(row: np.ndarray) -> tuple[float, float]:
    """The unit is a typical change between steps, which neither an outlier nor far-apart states inflate."""
    seen = row[~np.isnan(row)]
    if not len(seen):
        return 0.0, 1.0
    changes = np.abs(np.diff(seen))
    changes = changes[changes > 0]
    origin, unit = (np.sort(each[:: 1 + len(each) // _SAMPLE]) for each in (seen, changes))
    origin = origin[len(origin) // 2]
    return origin, unit[len(unit) // 2] if len(unit) else abs(origin) or 1.0


class _Standardised(Family):
    """The values are the means, and then the standard deviations or the Cholesky factors."""

    def __init__(self, given: Any, y: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> None:
        self._given, self._size = given, len(y)
        self._origin, self._unit = np.array([_origin_and_unit(row) for row in y]).T
        self._units = np.repeat(self._unit, spreads.shape[1] // len(y))
        self.start = np.hstack([(means - self._origin) / self._unit, spreads / self._units])
        self._read((y - self._origin[:, None]) / self._unit[:, None])

    def constant(self) -> float:
        return -(~np.isnan(self.y)).sum(1) @ np.log(self._unit)

    def positions(self, values: np.ndarray) -> np.ndarray:
        """The means, and the spreads too if the user's means are all equal."""
        return values[:, : self._size] if np.ptp(self.start[:, : self._size], axis=0).any() else values

    def _in_users_units(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[:, : self._size] * self._unit + self._origin, values[:, self._size :] * self._units


class Diagonal(_Standardised):
    def __init__(self, given: Any, base: Any, y: np.ndarray) -> None:
        super().__init__(given, y, as_rows(base.loc), as_rows(base.scale))

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        means, sds = values[:, : self._size].copy(), values[:, self._size :]
        moments.quadratic_scores(self.y, means, -np.log(sds) - _LOG_ROOT_TAU, 0 * means, -0.5 / sds**2, scores)

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        weights, means, variances = moments.weighted_moments(self.y, probs)
        found = np.concatenate([means, np.maximum(np.sqrt(variances), _LEAST_SD)], 1)
        return found if weights.min() > NO_WEIGHT else np.where(np.tile(weights, 2) > NO_WEIGHT, found, values)

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        sds = np.maximum(values[:, self._size :], np.maximum(near[:, self._size :] / 2, _LEAST_SD))
        return np.concatenate([values[:, : self._size], sds], 1)

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        return values[:, self._size :].min(1) <= _LEAST_SD

    def emissions(self, values: np.ndarray) -> Any:
        means, sds = self._in_users_units(values)
        return with_values(self._given, loc=means, scale=sds)


class Full(_Standardised):
    """A partly missing reading counts by its conditional moments (Ghahramani and Jordan, 1994)."""

    def __init__(self, given: Any, y: np.ndarray) -> None:
        super().__init__(given, y, as_rows(given.loc), as_rows(given.scale_tril))

    def _read(self, y: np.ndarray) -> None:
        """Groups the steps by which of their readings are present."""
        self.y, present = y, ~np.isnan(y)
        self._groups: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._is_whole = present.all()
        if not self._is_whole:
            order = np.lexsort(present)
            for steps in np.split(order, 1 + np.flatnonzero(np.diff(present[:, order]).any(0))):
                if len(seen := np.flatnonzero(present[:, steps[0]])):
                    self._groups.append((steps, seen, y[np.ix_(seen, steps)]))

    def _split(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[:, : self._size].copy(), values[:, self._size :].reshape(-1, self._size, self._size)

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        means, factors = self._split(values)
        if self._is_whole:
            return _score(self.y, means, factors, scores)
        scores[:] = 0
        for steps, seen, y in self._groups:
            part, marginal = np.empty((len(values), len(steps))), factors[:, seen] @ factors[:, seen].mT
            _score(y, means.take(seen, 1), np.linalg.cholesky(marginal), part)
            scores[:, steps] = part

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        weights, means, scatter = _moments(self.y, probs) if self._is_whole else self._expected(values, probs)
        found = np.concatenate([means, _factors(scatter / weights[..., None]).reshape(len(means), -1)], 1)
        return np.where(weights > NO_WEIGHT, found, values)

    def _expected(self, values: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (before, factors), parts = self._split(values), []
        covariances = factors @ factors.mT
        for steps, seen, y in self._groups:
            weight, mean, scatter = _moments(y, probs.take(steps, 1))
            gains = np.linalg.solve(covariances[:, seen][..., seen], covariances[:, seen]).mT
            unexplained = weight[..., None] * (covariances - gains @ covariances[:, seen])
            whole = before + (gains @ (mean - before[:, seen])[..., None])[..., 0]
            parts.append((weight, whole, gains @ scatter @ gains.mT + unexplained))
        weights, means, scatters = map(np.array, zip(*parts, strict=True))
        offsets = means - (mean := (weights * means).sum(0) / weights.sum(0))
        return weights.sum(0), mean, scatters.sum(0) + np.einsum("gsd,gse->sde", weights * offsets, offsets)

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        (means, factors), former = self._split(values), self._split(near)[1]
        if not (factors.diagonal(0, 1, 2) > former.diagonal(0, 1, 2) / 2).all():
            return near
        return np.concatenate([means, _factors(factors @ factors.mT).reshape(len(means), -1)], 1)

    def restarted(self, probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Gaps are filled from the readings' own moments, since the user's start may be in other units."""
        _, means, variances = moments.weighted_moments(self.y, probs)
        factors = _factors(variances[..., None] * np.eye(self._size))
        return self.maximise(np.concatenate([means, factors.reshape(len(means), -1)], 1), probs)

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        spreads = np.linalg.svd(self._split(values)[1], compute_uv=False) ** 2
        return spreads[:, -1] <= 1.01 * _least_variance(spreads[:, 0])

    def emissions(self, values: np.ndarray) -> Any:
        means, factors = self._in_users_units(values)
        return with_values(self._given, loc=means, scale_tril=factors)


def _score(y: np.ndarray, means: np.ndarray, factors: np.ndarray, scores: np.ndarray) -> None:
    constants = -np.log(factors.diagonal(0, 1, 2)).sum(1) - len(y) * _LOG_ROOT_TAU
    moments.gaussian_scores(y, means, np.linalg.inv(factors), constants, scores)


def _moments(y: np.ndarray, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    weights = probs.sum(1, keepdims=True) + 1e-300
    means = probs @ y.T / weights
    return weights, means, moments.scatter(y, probs, means)


def _least_variance(largest: np.ndarray) -> np.ndarray:
    return np.maximum(_LEAST_SD**2, 1e-13 * largest)


def _factors(covariances: np.ndarray) -> np.ndarray:
    """Cholesky factors, after raising each eigenvalue to a floor, which is the M step under that constraint."""
    variances, axes = np.linalg.eigh(covariances)
    if (variances[:, :1] < (least := _least_variance(variances[:, -1:]))).any():
        covariances = covariances + (axes * np.maximum(least - variances, 0)[:, None]) @ axes.mT
    return np.linalg.cholesky(covariances)
