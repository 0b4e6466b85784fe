"""Emissions that are themselves mixtures: each state's component is one more hidden variable."""

import copy
from typing import Any, Self

import numpy as np
import torch

from dubio.inference.state_space.markov.clusters import k_means
from dubio.inference.state_space.markov.families import Family, as_rows, probability_roots, valid_roots
from dubio.models.state_space.emissions import rebuilt


class Mixture(Family):
    """The values are the square roots of K weights, and then the components'. Those are a family of S K states."""

    def __init__(self, given: Any, components: Family) -> None:
        self._given, self._components, self.y = given, components, components.y
        roots = np.sqrt(as_rows(given.mixture_distribution.probs))
        self._shape, self.start = roots.shape, self._joined(roots, components.start)
        self._shares = np.empty(0)

    def _joined(self, roots: np.ndarray, parts: np.ndarray) -> np.ndarray:
        return np.concatenate([roots, parts.reshape(len(roots), -1)], 1)

    def _split(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        states, count = self._shape
        return values[:, :count], values[:, count:].reshape(states * count, -1)

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        (roots, parts), joint = self._split(values), np.empty((*self._shape, scores.shape[1]))
        self._components.score(parts, joint.reshape(len(parts), -1))
        joint += 2 * np.log(roots)[..., None]
        peaks = joint.max(1, keepdims=True)
        joint -= np.maximum(peaks, -1e300)
        totals = np.exp(np.maximum(joint, -300, out=joint), out=joint).sum(1, keepdims=True)
        np.add(np.log(totals[:, 0]), peaks[:, 0], out=scores)
        self._shares = np.divide(joint, totals, out=joint)

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        (roots, parts), weights = self._split(values), self._shares * probs[:, None]
        parts = self._components.maximise(parts, weights.reshape(len(parts), -1))
        return self._joined(probability_roots(weights.sum(2), roots), parts)

    def restarted(self, probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        features, roots = self.features(rng), self._split(self.start)[0]
        weights = np.repeat(probs[:, None] * self._components.doubt, self._shape[1], 1)
        for state in np.unique(labels := probs.argmax(0)):
            steps = np.flatnonzero(labels == state)
            weights[state, k_means(features[:, steps], self._shape[1], rng), steps] = 1
        parts = self._components.restarted(weights.reshape(-1, len(labels)), rng)
        return self._joined(probability_roots(weights.sum(2), roots), parts)

    def valid(self, values: np.ndarray, near: np.ndarray) -> np.ndarray:
        roots, parts = zip(self._split(values), self._split(near), strict=True)
        return self._joined(valid_roots(*roots), self._components.valid(*parts))

    def positions(self, values: np.ndarray) -> np.ndarray:
        return self._components.positions(self._split(values)[1]).reshape(*self._shape, -1).mean(1)

    def structure(self) -> np.ndarray:
        return self._joined(self._split(self.start)[0] == 0, self._components.structure())

    def constant(self) -> float:
        return self._components.constant()

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        return self._components.collapsed(self._split(values)[1]).reshape(self._shape).max(1)

    def features(self, rng: np.random.Generator) -> np.ndarray:
        return self._components.features(rng)

    def at(self, steps: np.ndarray) -> Self:
        other = copy.copy(self)
        other._components = self._components.at(steps)
        other.y = other._components.y
        return other

    def emissions(self, values: np.ndarray) -> Any:
        roots, parts = self._split(values)
        components = rebuilt(self._components.emissions(parts), lambda _, __, value: value.unflatten(0, self._shape))
        return type(self._given)(type(self._given.mixture_distribution)(torch.from_numpy(roots**2)), components)
