"""A step of policy iteration: the current vectors are wired to one another, and that controller is evaluated.

A backup looks one step ahead, and its vector leans on older ones that must then be kept. A finite-state controller
leans only on itself, so it is far smaller, and its value has the benefit of all steps at once.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from dubio.agents.pomdp.backups import Choice, Point
from dubio.agents.pomdp.bounds import Alpha
from dubio.agents.pomdp.regions import Region


class Controller:
    """A node for each vector of these regions. `values` holds them end to end; those not wired stay as they are."""

    def __init__(self, regions: list[Region]) -> None:
        parts = [region.lower.vectors for region in regions]
        self.values, self.links = np.concatenate([part.ravel() for part in parts]), 0
        self._starts = dict(zip(regions, np.cumsum([0, *(part.size for part in parts)]).tolist(), strict=False))
        self._nodes: dict[tuple[Region, int], tuple[int, list[tuple[Region, int]]]] = {}
        self._groups: dict[tuple[Region, int], list[tuple[int, int]]] = defaultdict(list)
        self._entries: list[tuple[np.ndarray, ...]] = []
        self._futures = 0

    def nodes(self) -> list[tuple[int, Point]]:
        """The vectors that were made at some belief: their positions, and those beliefs."""
        return [
            (position, Point(region, alpha.witness))
            for region in self._starts
            for position, alpha in enumerate(region.lower.alphas)
            if alpha.witness is not None
        ]

    def wire(self, region: Region, position: int, choice: Choice) -> None:
        part = region.moves[1][choice.action][0]
        for target, arrivals, likelihoods, chosen in choice.links:
            if target not in self._starts:  # a region that was first met just now
                self._starts[target] = len(self.values)
                self.values = np.append(self.values, target.lower.vectors)
            rows, columns = likelihoods.nonzero()
            sources = self._starts[target] + chosen[rows] * len(target.states) + columns
            self._entries.append(
                (self._futures - part.start + arrivals[rows, columns], sources, likelihoods[rows, columns])
            )
            self.links += len(rows)
        self._nodes[region, position] = choice.action, choice.successors()
        self._groups[region, choice.action].append(
            (self._starts[region] + position * len(region.states), self._futures)
        )
        self._futures += part.stop - part.start

    def evaluate(self, discount: float, floor: float, precision: float, most: int) -> Iterator[None]:
        """Sweep `values` towards the controller's own, and then lower them until none promises more than it earns."""
        from scipy.sparse import coo_array

        rows, columns, weights = map(np.concatenate, zip(*self._entries, strict=True))
        observing, groups = coo_array((weights, (rows, columns)), (self._futures, len(self.values))).tocsr(), []
        for (region, action), members in self._groups.items():
            (part, moves), (starts, futures) = region.moves[1][action], np.array(members).T
            places = (
                starts + np.arange(len(region.states))[:, None],
                futures + np.arange(part.stop - part.start)[:, None],
            )
            groups.append((*places, region.rewards[action][:, None], discount * moves))
        for _ in range(most):
            futures, before = observing @ self.values, self.values.copy()
            for targets, sources, rewards, moves in groups:
                self.values[targets] = rewards + moves @ futures[sources]
            if np.abs(change := self.values - before).max() <= precision:
                break
            yield
        self.values = np.maximum(self.values + discount / (1 - discount) * min(change.min(), 0), floor)

    def at(self, point: Point) -> float:
        return (self._vectors(point.region) @ point.belief).max()

    def adopt(self) -> None:
        """Make these nodes the regions' lower bounds."""
        alphas = {region: list(region.lower.alphas) for region in self._starts}
        for (region, position), (action, _) in self._nodes.items():
            vector, witness = self._vectors(region)[position].copy(), alphas[region][position].witness
            alphas[region][position] = Alpha(region.states, vector, action, [], witness)
        for (region, position), (_, successors) in self._nodes.items():
            alphas[region][position].successors = [alphas[target][at] for target, at in successors]
        for region, members in alphas.items():
            region.lower.replace(members)

    def _vectors(self, region: Region) -> np.ndarray:
        present = region.lower.vectors
        return self.values[self._starts[region] :][: present.size].reshape(present.shape)
