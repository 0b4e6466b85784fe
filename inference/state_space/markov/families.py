"""What EM needs of a family of emissions, and the families of symbols, counts and waiting times."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor, distributions

from dubio.inference.state_space.markov import moments
from dubio.models.state_space.emissions import rebuilt
from dubio.native.jit import native

NO_WEIGHT = 1e-12  # a state that is expected at fewer steps keeps its parameters
_LEAST_PROBABILITY = 1e-60  # EM could never raise one that had reached zero
_PROJECTIONS = 12


def probability_roots(counts: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The square roots of the rows of `counts`, normalised. They are zero just where `before` is."""
    return _roots(np.ascontiguousarray(counts), np.ascontiguousarray(before))


@native
def _roots(counts: Any, before: Any) -> Any:
    roots = np.empty(counts.shape)
    for i in range(len(counts)):
        total = 0.0
        for j in range(counts.shape[1]):
            total += counts[i, j] if before[i, j] > 0 else 0.0
        for j in range(counts.shape[1]):
            is_free = total > NO_WEIGHT and before[i, j] > 0
            roots[i, j] = math.sqrt(max(counts[i, j] / total, _LEAST_PROBABILITY)) if is_free else before[i, j]
    return roots


def valid_roots(roots: np.ndarray, near: np.ndarray) -> np.ndarray:
    """A leap may cut a probability only so far, since EM would take long to restore it."""
    return probability_roots(np.maximum(roots, near / 10) ** 2, near)


class Family(ABC):
    """Emissions on the readings `y` `[D, T]`. Their `values` `[S, P]` are free of the readings' units."""

    y: np.ndarray
    start: np.ndarray
    doubt = 1e-30  # the weight of a reading in the states that a guess does not put it in

    @abstractmethod
    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        """Fill `scores` `[S, T]` with the log emission densities, up to `constant`."""

    @abstractmethod
    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        """The M step, from the probabilities `[S, T]` of the states under the `values` that were last scored."""

    @abstractmethod
    def emissions(self, values: np.ndarray) -> Any:
        """In the form that the user gave."""

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        """Extrapolated `values`, brought back to where they are allowed. The values `near` are."""
        return values

    def constant(self) -> float:
        """What the log likelihood has beyond the scores."""
        return 0.0

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        """Which states have shrunk onto a point or a plane, where the likelihood has no bound."""
        return np.zeros(len(values), bool)

    def positions(self, values: np.ndarray) -> np.ndarray:
        """`[S, F]`, by which states are told apart."""
        return values

    def structure(self) -> np.ndarray:
        """`[S, F]`: what the user fixed in each state. States may swap their numbers only if it is equal."""
        return np.zeros((len(self.start), 0))

    def restarted(self, probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Values for a guess at the states."""
        return self.maximise(self.start, probs)

    def features(self, rng: np.random.Generator) -> np.ndarray:
        """`[F, T]`, in which readings that are alike are close. None is far from the rest."""
        present = ~np.isnan(self.y)
        features = np.zeros_like(self.y)
        for row, seen, result in zip(self.y, present, features, strict=True):
            if seen.any():
                clipped = row[seen].clip(*np.sort(row[seen])[[seen.sum() // 200, -1 - seen.sum() // 200]])
                result[seen] = (clipped - clipped.mean()) / (clipped.std() or 1.0)
        return features

    def at(self, steps: np.ndarray) -> Self:
        """The same family, in the same units, on some of the steps."""
        other = copy.copy(self)
        other._read(np.ascontiguousarray(self.y[:, steps]))
        return other

    def _read(self, y: np.ndarray) -> None:
        self.y = y


def with_values(fn: Any, **arrays: np.ndarray) -> distributions.Distribution:
    """`fn` with other parameters, by name."""
    return rebuilt(fn, lambda _, name, old: torch.tensor(arrays[name]).reshape(old.shape))


def as_rows(parameter: Tensor) -> np.ndarray:
    return np.array(parameter.detach().double().numpy().reshape(len(parameter), -1))


class Symbols(Family):
    """A table, or a `Categorical`. The values are the square roots of the probabilities."""

    doubt = 0.05

    def __init__(self, given: Any, y: np.ndarray, *, learns: bool = True) -> None:
        self._given, self._learns = given, learns
        self.start = np.sqrt(as_rows(given if isinstance(given, Tensor) else given.probs))
        self._read(y)

    def _read(self, y: np.ndarray) -> None:
        self.y, self._symbols = y, np.nan_to_num(y[0], nan=self.start.shape[1]).astype(np.uint32)  # one more is a blank

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        logs = np.zeros((len(values), values.shape[1] + 1))
        logs[:, :-1] = 2 * np.log(values)
        moments.symbol_scores(self._symbols, logs, scores)

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        moments.symbol_counts(self._symbols, probs, counts := np.zeros((len(values), values.shape[1] + 1)))
        return probability_roots(counts[:, :-1] * self._learns, values)

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        return valid_roots(values, near)

    def structure(self) -> np.ndarray:
        return self.start == 0

    def features(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=(_PROJECTIONS, self.start.shape[1] + 1))[:, self._symbols]

    def emissions(self, values: np.ndarray) -> Any:
        table = values**2
        return torch.from_numpy(table) if isinstance(self._given, Tensor) else with_values(self._given, probs=table)


class _Form(NamedTuple):
    parameter: str
    of_mean: Callable[[np.ndarray], np.ndarray]
    terms: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # of the log density, which is linear in the reading
    most: float = np.inf


def _log(values: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(values, 1e-300))


BY_MEAN = {
    distributions.Poisson: _Form("rate", np.array, lambda mean: (-mean, _log(mean))),
    distributions.Bernoulli: _Form("probs", np.array, lambda mean: (_log(1 - mean), _log(mean) - _log(1 - mean)), 1),
    distributions.Exponential: _Form("rate", np.reciprocal, lambda mean: (-_log(mean), -1 / mean)),
}


class ByMean(Family):
    """Independent readings whose distribution is fixed by its mean. The values are the square roots of the means."""

    doubt = 0.01

    def __init__(self, given: Any, base: Any, y: np.ndarray) -> None:
        self._given, self._form = given, next(form for cls, form in BY_MEAN.items() if isinstance(base, cls))
        self._is_poisson, self._is_continuous = isinstance(base, distributions.Poisson), not base.support.is_discrete
        self.y, self._unit = y, np.ones(len(y))
        if self._is_continuous:
            self._unit = np.array([np.median(row[row > 0]) if (row > 0).any() else 1.0 for row in y])
        self.start = np.sqrt(as_rows(base.mean) / self._unit)
        self._fixed = (self.start == 0) | (self.start == self._form.most)
        self._limits = 1e-4 if self._is_continuous else _LEAST_PROBABILITY, self._form.most - 1e-15

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        zeros = np.zeros_like(values)
        moments.quadratic_scores(self.y, zeros, *self._form.terms(values**2 * self._unit), zeros, scores)

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        weights, means, _ = moments.weighted_moments(self.y, probs)
        return np.where(self._fixed | (weights < NO_WEIGHT), values, np.sqrt(means / self._unit).clip(*self._limits))

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        inside = values.clip(near / 10, 0.99 * self._form.most + 0.01 * near)
        return np.where(self._fixed, near, inside.clip(*self._limits))

    def structure(self) -> np.ndarray:
        return np.where(self._fixed, self.start, -1)

    def constant(self) -> float:
        return -gammaln(self.y[self.y > 1] + 1).sum() if self._is_poisson else 0.0

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        return (values.min(1) <= self._limits[0]) & self._is_continuous

    def features(self, rng: np.random.Generator) -> np.ndarray:
        """A root makes the spread more alike at all means."""
        other = copy.copy(self)
        other.y = np.sqrt(self.y)
        return Family.features(other, rng)

    def emissions(self, values: np.ndarray) -> Any:
        return with_values(self._given, **{self._form.parameter: self._form.of_mean(values**2 * self._unit)})
