"""Lower and upper bounds on the value, over the beliefs on one set of W states.

Both are homogeneous: a belief that is scaled by its probability has its value scaled alike.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dubio.native.jit import native_in_place

_SCORES = 2**18  # at once


def _grown(rows: np.ndarray, count: int, axis: int = 0) -> np.ndarray:
    return rows if count < rows.shape[axis] else np.concatenate([rows, np.zeros_like(rows)], axis)


@dataclass(eq=False, slots=True, repr=False)
class AlphaVector:
    """What is earned from each of `states` by taking `action`, and then following a successor by what is observed."""

    states: np.ndarray
    vector: np.ndarray
    action: int
    successors: list["AlphaVector"]
    witness: np.ndarray | None  # the belief at which it was made; None for a blind one, which is over all states
    dominator: "AlphaVector | None" = None  # one that is as high in every state, and so stands in for this


def policy_closure(roots: Iterable[AlphaVector]) -> list[AlphaVector]:
    """These vectors and all their descendants. A policy that is greedy over such a set earns at least its value."""
    found: dict[AlphaVector, None] = {}
    waiting = list(roots)
    while waiting:
        alpha = waiting.pop()
        while alpha.dominator is not None:
            alpha = alpha.dominator
        if alpha not in found:
            found[alpha] = None
            waiting += alpha.successors
    return list(found)


class LowerBound:
    """The maximum of alpha vectors. Pruning is given up once `timed_out()`.

    As in SARSOP (Kurniawati, Hsu and Lee, 2008), pruning is at sampled beliefs, but with no delta-neighbourhood.
    """

    def __init__(self, states: np.ndarray, blind: list[AlphaVector], timed_out: Callable[[], bool]) -> None:
        self.states, self._timed_out = states, timed_out
        self.replace(list(blind))

    def replace(self, alphas: list[AlphaVector]) -> None:
        self.alphas, self._due = alphas, int(1.3 * len(alphas)) + 8
        self._rows = np.array(
            [alpha.vector[self.states] if alpha.witness is None else alpha.vector for alpha in alphas]
        )

    @property
    def vectors(self) -> np.ndarray:
        """`[K, W]`."""
        return self._rows[: len(self.alphas)]

    def best(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of `[N, W]`, the value and the position of the highest vector."""
        scores = beliefs @ self.vectors.T
        positions = scores.argmax(1)
        return scores[np.arange(len(scores)), positions], positions

    def add(self, alpha: AlphaVector, anchors: np.ndarray) -> None:
        """Now and then this drops the vectors that are highest neither at `anchors` nor where any was made."""
        self._rows = _grown(self._rows, len(self.alphas))
        self._rows[len(self.alphas)] = alpha.vector
        self.alphas.append(alpha)
        if len(self.alphas) >= self._due:
            self._prune(anchors)

    def _prune(self, anchors: np.ndarray) -> None:
        witnesses = {at: alpha.witness for at, alpha in enumerate(self.alphas) if alpha.witness is not None}
        made, beliefs = list(witnesses), np.concatenate([np.array(list(witnesses.values())), anchors])
        winners, batch = np.empty(len(beliefs), np.intp), max(32, _SCORES // len(self.alphas))
        for first in range(0, len(beliefs), batch):
            if self._timed_out():
                return
            winners[first : first + batch] = self.best(beliefs[first : first + batch])[1]
        kept, dominators = np.unique(winners), winners[: len(made)]
        for at in np.flatnonzero((self._rows[dominators] >= self._rows[made]).all(1) & ~np.isin(made, kept)):
            alpha = self.alphas[made[at]]
            alpha.dominator, alpha.successors = self.alphas[dominators[at]], []
        self.replace([self.alphas[position] for position in kept])


@native_in_place
def sawtooth(beliefs: Any, planes: Any, points: Any, point_data: Any, count: int, scales: Any, values: Any) -> None:
    """Lower `values` `[N]` to the least c v + max_a planes_a . (b - c p), over the first `count` points p of value v.

    c is the most of p that fits under b. `planes` `[N, A]` holds the planes' heights at the beliefs, `points` is
    `[W, P]`, and a row of `point_data` holds v, how far v is below the planes, and the planes' heights at p.
    """
    for n in range(len(beliefs)):
        for p in range(count):
            scales[p] = 0.0
        for s in range(len(points)):
            inverse = 1 / (beliefs[n, s] + 1e-300)
            for p in range(count):
                scale = points[s, p] * inverse
                scales[p] = scale if scale > scales[p] else scales[p]
        ceiling = values[n]
        for p in range(count):
            if point_data[p, 1] > (ceiling - values[n]) * scales[p]:
                share, rest = 1 / scales[p], -np.inf
                for a in range(planes.shape[1]):
                    height = planes[n, a] - share * point_data[p, 2 + a]
                    rest = height if height > rest else rest
                if share * point_data[p, 0] + rest < values[n]:
                    values[n] = share * point_data[p, 0] + rest


class UpperBound:
    """The sawtooth bound (Hauskrecht, 2000), but cut into the maximum of `planes` `[A, W]`, not a corner plane."""

    def __init__(self, planes: np.ndarray) -> None:
        self.planes, self.count = planes.T.copy(), 0
        self._points, self._point_data = np.zeros((planes.shape[1], 3)), np.zeros((3, 2 + len(planes)))

    @property
    def points(self) -> np.ndarray:
        return self._points[:, : self.count].T

    def at(self, beliefs: np.ndarray) -> np.ndarray:
        values = (heights := beliefs @ self.planes).max(1)
        if self.count:
            sawtooth(beliefs, heights, self._points, self._point_data, self.count, np.empty(self.count), values)
        return values

    def add(self, belief: np.ndarray) -> int:
        """A new point, at the height of the planes. Its position is for `tighten`."""
        self._points, self._point_data = _grown(self._points, self.count, 1), _grown(self._point_data, self.count)
        self._points[:, self.count], heights = belief, belief @ self.planes
        self._point_data[self.count] = heights.max(), 0, *heights
        self.count += 1
        return self.count - 1

    def tighten(self, position: int, value: float) -> None:
        if (drop := self._point_data[position, 0] - value) > 0:
            self._point_data[position, :2] = value, self._point_data[position, 1] + drop
