"""Finite Markov chains."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_rows, as_tensor, by_label, is_table
from dubio.core.errors import InputError, listing
from dubio.core.settings import Natural, checked


def require_distributions(rows: Tensor, name: str) -> None:
    if faulty := (~((rows >= 0).all(1) & ((rows.sum(1) - 1).abs() <= 1e-6))).nonzero()[:, 0].tolist():
        place = f" in row {listing(faulty)}" if len(rows) > 1 else ""
        raise InputError(f"{name} must be probabilities that sum to 1, but are {rows[faulty[0]].tolist()}{place}")


class MarkovChain:
    """A Markov chain on S states.

    Args:
        transitions: `[S, S]`, where `[i, j]` is the probability of moving from state i to state j. If it is a table,
            its rows set the order of the states.
    """

    def __init__(self, transitions: Any) -> None:
        self._labels = transitions.index if is_table(transitions) else None
        matrix = as_rows(by_label(transitions, self._labels), "transitions")
        if matrix.shape[0] != matrix.shape[1] or not len(matrix):
            raise InputError(f"transitions must be a square matrix, but its shape is {tuple(matrix.shape)}")
        require_distributions(matrix, "transitions")
        self._matrix = matrix / matrix.sum(1, keepdim=True)

    def distribution(self, start: Any, steps: int = 1) -> Tensor:
        """The probability of each state `steps` steps after the distribution `start`."""
        return self._distribution(start, "start") @ self._matrix.matrix_power(checked(steps, Natural, "steps"))

    def stationary(self) -> Tensor:
        """The distribution that a step leaves unchanged. It is an error if there is more than one."""
        closed = self._closed_classes()
        if len(closed) > 1:
            states = listing([int(members[0]) for members in closed])
            raise InputError(f"there are many stationary distributions: the states {states} never reach one another")
        # GTH state reduction (Grassmann, Taksar and Heyman, 1985) never subtracts, so rare states stay accurate.
        matrix = self._matrix.numpy()[np.ix_(closed[0], closed[0])]
        for last in range(len(matrix) - 1, 0, -1):
            matrix[:last, last] /= matrix[last, :last].sum()
            matrix[:last, :last] += np.outer(matrix[:last, last], matrix[last, :last])
        weights, result = np.ones(len(matrix)), np.zeros(len(self._matrix))
        for state in range(1, len(matrix)):
            weights[state] = weights[:state] @ matrix[:state, state]
            weights[: state + 1] /= weights[: state + 1].sum()
        result[closed[0]] = weights
        return torch.from_numpy(result)

    def is_ergodic(self) -> bool:
        """Whether every state reaches every other and there is no period, so that any start is forgotten."""
        from scipy.sparse.csgraph import shortest_path

        if len(self._closed_classes()[0]) < len(self._matrix):
            return False
        edges = self._matrix.numpy() > 0
        depths, (sources, targets) = shortest_path(edges, unweighted=True, indices=0).astype(int), edges.nonzero()
        return bool(np.gcd.reduce(depths[sources] + 1 - depths[targets]) == 1)

    def has_detailed_balance(self, distribution: Any = None) -> bool:
        """Whether equal probability flows each way between any two states under `distribution`, or when stationary."""
        probs = self.stationary() if distribution is None else self._distribution(distribution, "distribution")
        flows = probs[:, None] * self._matrix
        return torch.allclose(flows, flows.T, rtol=1e-6, atol=0)

    def _distribution(self, values: Any, name: str) -> Tensor:
        probs = as_tensor(by_label(values, self._labels), name)
        if probs.shape != self._matrix.shape[:1]:
            raise InputError(f"{name} has shape {tuple(probs.shape)}, but there are {len(self._matrix)} states")
        require_distributions(probs[None], f"the entries of {name}")
        return probs

    def _closed_classes(self) -> list[np.ndarray]:
        from scipy.sparse.csgraph import connected_components

        edges = self._matrix.numpy() > 0
        count, labels = connected_components(edges, connection="strong")
        leaky = set(labels[(edges & (labels[:, None] != labels)).any(1)])
        return [np.flatnonzero(labels == label) for label in range(count) if label not in leaky]

    def __repr__(self) -> str:
        return f"MarkovChain({len(self._matrix)} states)"
