"""Point-based policy iteration (Hansen, 1998; Ji et al., 2007): the alpha vectors become a finite-state controller.

A backup looks one step ahead, and its vector depends on older ones that must then be kept. A controller depends only on
itself, so it is far smaller, and its value has the benefit of all steps at once. Here it is evaluated by sweeps, not by
a linear solve, and is adopted only if it is better at the start belief.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dubio.agents.pomdp.backups import BeliefPoint, ConditionalPlan
from dubio.agents.pomdp.bounds import AlphaVector
from dubio.agents.pomdp.supports import Support


class FiniteStateController:
    """A node for each vector of these supports. `values` holds them end to end; those never added stay fixed."""

    def __init__(self, supports: list[Support]) -> None:
        parts = [support.lower.vectors for support in supports]
        self.values, self.links = np.concatenate([part.ravel() for part in parts]), 0
        self._starts = dict(zip(supports, np.cumsum([0, *(part.size for part in parts)]).tolist(), strict=False))
        self._nodes: dict[tuple[Support, int], tuple[int, list[tuple[Support, int]]]] = {}
        self._groups: dict[tuple[Support, int], list[tuple[int, int]]] = defaultdict(list)
        self._entries: list[tuple[np.ndarray, ...]] = []
        self._futures = 0

    def nodes(self) -> list[tuple[int, BeliefPoint]]:
        """The vectors that were made at some belief: their positions, and those beliefs."""
        return [
            (position, BeliefPoint(support, alpha.witness))
            for support in self._starts
            for position, alpha in enumerate(support.lower.alphas)
            if alpha.witness is not None
        ]

    def add_node(self, support: Support, position: int, plan: ConditionalPlan) -> None:
        part = support.by_action[plan.action][0]
        for target, arrivals, likelihoods, chosen in plan.links:
            if target not in self._starts:  # a support that was first met just now
                self._starts[target] = len(self.values)
                self.values = np.append(self.values, target.lower.vectors)
            rows, columns = likelihoods.nonzero()
            sources = self._starts[target] + chosen[rows] * len(target.states) + columns
            self._entries.append(
                (self._futures - part.start + arrivals[rows, columns], sources, likelihoods[rows, columns])
            )
            self.links += len(rows)
        self._nodes[support, position] = plan.action, plan.successors()
        self._groups[support, plan.action].append(
            (self._starts[support] + position * len(support.states), self._futures)
        )
        self._futures += part.stop - part.start

    def evaluate(self, discount: float, floor: float, precision: float, most: int) -> Iterator[None]:
        """Sweep `values` towards the controller's own, and then lower them until none promises more than it earns."""
        from scipy.sparse import coo_array

        rows, columns, weights = map(np.concatenate, zip(*self._entries, strict=True))
        observing, groups = coo_array((weights, (rows, columns)), (self._futures, len(self.values))).tocsr(), []
        for (support, action), members in self._groups.items():
            (part, transitions), (starts, futures) = support.by_action[action], np.array(members).T
            targets = starts + np.arange(len(support.states))[:, None]
            sources = futures + np.arange(part.stop - part.start)[:, None]
            groups.append((targets, sources, support.rewards[action][:, None], discount * transitions))
        for _ in range(most):
            futures, before = observing @ self.values, self.values.copy()
            for targets, sources, rewards, transitions in groups:
                self.values[targets] = rewards + transitions @ futures[sources]
            if np.abs(change := self.values - before).max() <= precision:
                break
            yield
        self.values = np.maximum(self.values + discount / (1 - discount) * min(change.min(), 0), floor)

    def at(self, point: BeliefPoint) -> float:
        return (self._vectors(point.support) @ point.belief).max()

    def adopt(self) -> None:
        """Make these nodes the supports' lower bounds."""
        alphas = {support: list(support.lower.alphas) for support in self._starts}
        for (support, position), (action, _) in self._nodes.items():
            vector, witness = self._vectors(support)[position].copy(), alphas[support][position].witness
            alphas[support][position] = AlphaVector(support.states, vector, action, [], witness)
        for (support, position), (_, successors) in self._nodes.items():
            alphas[support][position].successors = [alphas[target][at] for target, at in successors]
        for support, members in alphas.items():
            support.lower.replace(members)

    def _vectors(self, support: Support) -> np.ndarray:
        present = support.lower.vectors
        return self.values[self._starts[support] :][: present.size].reshape(present.shape)
