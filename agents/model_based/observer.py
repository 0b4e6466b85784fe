"""The Kalman filter of a plant whose sensors are noisy: a running one, and a native one for many models at once.

Its state is the true value of the M columns that move, their last `order` values, and a disturbance for each:

    x[t+1] = x[t] + f(x[t], u[t], x[t-1], u[t-1], ...) + d[t] + shock,   d[t+1] = d[t] + drift,   y[t] = x[t] + noise
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dubio.agents.model_based.regression import Regression
from dubio.core.records import Record
from dubio.native.jit import inner, native_in_place

# The rows of a table of variances. The last two are of an episode's start: its last change, and its disturbance.
SENSOR, SHOCK, DRIFT, MOTION, LOAD = range(5)
GATE = 5.0  # in sds: a reading further than this from its prediction is a spike or an upset


@dataclass(frozen=True, eq=False)
class Observer(Record, kind="observer"):
    """`dynamics` is f, and `variances` `[5, M]` are in the columns' units."""

    dynamics: Regression
    order: int
    variances: np.ndarray

    @cached_property
    def columns(self) -> np.ndarray:
        return np.flatnonzero(self.dynamics.varies.numpy())

    def places(self, width: int) -> np.ndarray:
        """Where in a row the filter's values stand."""
        return (width * np.arange(self.order + 1)[:, None] + self.columns).ravel()

    def louder(self, variances: np.ndarray) -> "Observer":
        """With sensors that have at least these `variances` `[D]`."""
        if not variances.any():
            return self
        table = self.variances.copy()
        table[SENSOR] = np.maximum(table[SENSOR], variances[self.columns])
        return replace(self, variances=table)

    def initial_covariance(self) -> np.ndarray:
        lags, count = np.arange(self.order + 1), len(self.columns)
        covariance = np.diag(np.tile(self.variances[LOAD], self.order + 2))
        covariance[:-count, :-count] = np.kron(np.minimum.outer(lags, lags), np.diag(self.variances[MOTION]))
        covariance[:-count, :-count] += np.kron(np.ones((len(lags),) * 2), np.diag(self.variances[SENSOR]))
        return covariance

    def transition(self, slopes: np.ndarray) -> np.ndarray:
        """Of the filter's state, from the `slopes` `[M, M (order + 1)]` of f."""
        count, past = slopes.shape
        matrix = np.eye(past + count, k=-count)
        matrix[past:] = np.eye(count, past + count, past)
        matrix[:count] = np.hstack([slopes + np.eye(count, past), np.eye(count)])
        return matrix

    def predicted(self, covariance: np.ndarray, transition: np.ndarray) -> np.ndarray:
        added = np.r_[self.variances[SHOCK], np.zeros(self.order * len(self.columns)), self.variances[DRIFT]]
        return transition @ covariance @ transition.T + np.diag(added)

    def innovations(self, covariance: np.ndarray) -> np.ndarray:
        """The covariance `[M, M]` of the readings around their prediction."""
        return covariance[: len(self.columns), : len(self.columns)] + np.diag(self.variances[SENSOR])

    def corrected(self, covariance: np.ndarray, read: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gain, and the covariance once the sensors that are `read` `[M]` have been."""
        gain, places = np.zeros((len(covariance), len(read))), np.flatnonzero(read)
        gain[:, places] = np.linalg.solve(self.innovations(covariance)[np.ix_(places, places)], covariance[places]).T
        left = np.eye(len(gain)) - gain @ np.eye(len(read), len(gain))  # Joseph's form, which rounding cannot spoil
        covariance = left @ covariance @ left.T + gain * self.variances[SENSOR] @ gain.T
        return gain, (covariance + covariance.T) / 2


def filtered(
    slopes: np.ndarray, forcing: np.ndarray, variances: np.ndarray, steps: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run B linear models over N steps. The first C have gains of their own, and the rest use those of the first.

    Args:
        slopes: `[M, M (order + 1), B]`, of the change in the filter's values.
        forcing: `[N, M, B]`: the rest of the change.
        variances: `[5, M, C]`.
        steps: The readings `[N, M]` before and after each, and whether it begins an episode.

    Returns:
        The innovations `[N, M, B]` and their variances `[N, M, C]`, each given those of the columns before it; and the
        first model's state `[N, 2, M (order + 2)]` before and after each step.
    """
    (count, past, models), own = slopes.shape, variances.shape[2]
    size, rows = past + count, len(forcing)
    results = np.empty(forcing.shape), np.empty((rows, count, own)), np.empty((rows, 2, size))
    work = *np.zeros((2, size, models)), *np.zeros((2, size, size, own)), np.zeros((count, own))
    transition = slopes + np.eye(count, past)[..., None]
    _filter(*map(np.ascontiguousarray, (transition, forcing, variances)), steps, results, work)
    return results


@native_in_place
def _filter(transition: Any, forcing: Any, variances: Any, steps: Any, results: Any, work: Any) -> None:
    (before, after, first), (errors, spreads, states) = steps, results
    mean, gain, covariance, spare, surprises = work
    (count, past, models), size, own = transition.shape, len(mean), variances.shape[2]
    for t in range(len(forcing)):
        for i in range(size if first[t] else 0):
            for b in range(models):
                mean[i, b] = before[t, i % count] if i < past else 0.0
            for j in range(size):
                both = 1.0 * (i < past and j < past and i % count == j % count)
                lag, load = both * (min(i, j) // count), 1.0 * (i == j >= past)
                for b in range(own):
                    kinds = variances[:, i % count, b]
                    covariance[i, j, b] = both * kinds[SENSOR] + lag * kinds[MOTION] + load * kinds[LOAD]
        for i in range(size):
            states[t, 0, i] = mean[i, 0]
        _advance(transition, mean, gain)
        for i in range(size):  # F P F' is F applied to the rows of P, and then to those of the transpose
            _advance(transition, covariance[i], spare[i])
        for i in range(size):
            for j in range(i):
                for b in range(own):
                    covariance[i, j, b], covariance[j, i, b] = covariance[j, i, b], covariance[i, j, b]
        for i in range(size):
            _advance(transition, covariance[i], spare[i])
        for m in range(count):
            for b in range(models):
                mean[m, b] += forcing[t, m, b]
            for b in range(own):
                covariance[m, m, b] += variances[SHOCK, m, b]
                covariance[past + m, past + m, b] += variances[DRIFT, m, b]
        for m in range(count):
            error, spread, column, weight = errors[t, m], spreads[t, m], spare[0], spare[1, 0]
            for b in range(models):
                error[b] = after[t, m] - mean[m, b]
            for b in range(own):
                spread[b] = covariance[m, m, b] + variances[SENSOR, m, b]
                surprise = error[b] ** 2 - GATE**2 * spread[b]
                # One surprise may be a spike. After two in a row, it starts again from the readings.
                doubted = surprise > 0 and (first[t] or surprises[m, b] <= 0)
                for i in range(m, size if surprise > 0 and not doubted else 0, count):
                    covariance[i, i, b] += surprise
                weight[b] = 0.0 if doubted else 1 / (covariance[m, m, b] + variances[SENSOR, m, b])
                surprises[m, b] = surprise
            for i in range(size):
                for b in range(own):
                    column[i, b] = covariance[m, i, b]
                    gain[i, b] = covariance[m, i, b] * weight[b]
                for b in range(own, models):
                    gain[i, b] = gain[i, 0]
                for b in range(models):
                    mean[i, b] += gain[i, b] * error[b]
            for i in range(size):
                for j in range(i + 1):
                    for b in range(own):
                        covariance[i, j, b] -= gain[i, b] * column[j, b]
                    for b in range(own):
                        covariance[j, i, b] = covariance[i, j, b]
        for i in range(size):
            states[t, 1, i] = mean[i, 0]


@inner
def _advance(transition: Any, x: Any, room: Any) -> None:
    """One step of the filter's state `x` `[M (order + 2), B]`, in place."""
    (count, past, _), models = transition.shape, x.shape[1]
    for m in range(count):
        for b in range(models):
            room[m, b] = x[past + m, b]
        for i in range(past):
            for b in range(models):
                room[m, b] += transition[m, i, b] * x[i, b]
    for i in range(past - 1, -1, -1):
        source = room[i] if i < count else x[i - count]
        for b in range(models):
            x[i, b] = source[b]
