"""Lower and upper bounds on the value, over the beliefs on one set of W states.

Both are homogeneous: a belief that is scaled by its probability has its value scaled alike.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dubio.native.jit import native_in_place

_SCORES = 2**18  # at once


def _with_room(rows: np.ndarray, count: int, axis: int = 0) -> np.ndarray:
    return rows if count < rows.shape[axis] else np.concatenate([rows, np.zeros_like(rows)], axis)


@dataclass(eq=False, slots=True, repr=False)
class Alpha:
    """What is earned from each of `states` by taking `action`, and then following a successor by what is observed."""

    states: np.ndarray
    vector: np.ndarray
    action: int
    successors: list["Alpha"]
    witness: np.ndarray | None  # the belief at which it was made; None for a blind one, which is over all states
    heir: "Alpha | None" = None  # one that is as high in every state, and so stands in for this


def needed_by(roots: Iterable[Alpha]) -> list[Alpha]:
    """These and all that they promise to follow. A policy that is greedy over such a set earns what it promises."""
    found: dict[Alpha, None] = {}
    waiting = list(roots)
    while waiting:
        alpha = waiting.pop()
        while alpha.heir is not None:
            alpha = alpha.heir
        if alpha not in found:
            found[alpha] = None
            waiting += alpha.successors
    return list(found)


class LowerBound:
    """The maximum of alpha vectors. Pruning is given up once `late()`."""

    def __init__(self, states: np.ndarray, blind: list[Alpha], late: Callable[[], bool]) -> None:
        self.states, self._late = states, late
        self.replace(list(blind))

    def replace(self, alphas: list[Alpha]) -> None:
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

    def add(self, alpha: Alpha, anchors: np.ndarray) -> None:
        """Now and then this drops the vectors that are highest neither at `anchors` nor where any was made."""
        self._rows = _with_room(self._rows, len(self.alphas))
        self._rows[len(self.alphas)] = alpha.vector
        self.alphas.append(alpha)
        if len(self.alphas) >= self._due:
            self._prune(anchors)

    def _prune(self, anchors: np.ndarray) -> None:
        witnesses = {at: alpha.witness for at, alpha in enumerate(self.alphas) if alpha.witness is not None}
        made, beliefs = list(witnesses), np.concatenate([np.array(list(witnesses.values())), anchors])
        winners, batch = np.empty(len(beliefs), np.intp), max(32, _SCORES // len(self.alphas))
        for first in range(0, len(beliefs), batch):
            if self._late():
                return
            winners[first : first + batch] = self.best(beliefs[first : first + batch])[1]
        kept, heirs = np.unique(winners), winners[: len(made)]
        for at in np.flatnonzero((self._rows[heirs] >= self._rows[made]).all(1) & ~np.isin(made, kept)):
            alpha = self.alphas[made[at]]
            alpha.heir, alpha.successors = self.alphas[heirs[at]], []
        self.replace([self.alphas[position] for position in kept])


@native_in_place
def sawtooth(beliefs: Any, planes: Any, points: Any, facts: Any, count: int, scales: Any, values: Any) -> None:
    """Lower `values` `[N]` to the least c v + max_a planes_a . (b - c p), over the first `count` points p of value v.

    c is the most of p that fits under b. `planes` `[N, A]` holds the planes' heights at the beliefs, `points` is
    `[W, P]`, and a row of `facts` holds v, how far v is below the planes, and the planes' heights at p.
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
            if facts[p, 1] > (ceiling - values[n]) * scales[p]:
                share, rest = 1 / scales[p], -np.inf
                for a in range(planes.shape[1]):
                    height = planes[n, a] - share * facts[p, 2 + a]
                    rest = height if height > rest else rest
                if share * facts[p, 0] + rest < values[n]:
                    values[n] = share * facts[p, 0] + rest


class UpperBound:
    """The maximum of `planes` `[A, W]`, lowered by convexity around the beliefs whose value is known to be less."""

    def __init__(self, planes: np.ndarray) -> None:
        self.planes, self.count = planes.T.copy(), 0
        self._points, self._facts = np.zeros((planes.shape[1], 3)), np.zeros((3, 2 + len(planes)))

    @property
    def points(self) -> np.ndarray:
        return self._points[:, : self.count].T

    def at(self, beliefs: np.ndarray) -> np.ndarray:
        values = (heights := beliefs @ self.planes).max(1)
        if self.count:
            sawtooth(beliefs, heights, self._points, self._facts, self.count, np.empty(self.count), values)
        return values

    def add(self, belief: np.ndarray) -> int:
        """A new point, at the height of the planes. Its position is for `lower`."""
        self._points, self._facts = _with_room(self._points, self.count, 1), _with_room(self._facts, self.count)
        self._points[:, self.count], heights = belief, belief @ self.planes
        self._facts[self.count] = heights.max(), 0, *heights
        self.count += 1
        return self.count - 1

    def lower(self, position: int, value: float) -> None:
        if (drop := self._facts[position, 0] - value) > 0:
            self._facts[position, :2] = value, self._facts[position, 1] + drop
