"""Where a config's POMDPs come from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Annotated

import numpy as np
from pydantic import Field

from dubio.core.randomness import numpy_stream
from dubio.core.settings import Discount, Natural, Positive, Settings, Whole
from dubio.experiments.own_files import OwnFile
from dubio.models import POMDP


class Problem(Settings, ABC):
    @abstractmethod
    def _made(self) -> POMDP: ...

    @cached_property
    def pomdp(self) -> POMDP:
        return self._made()


@dataclass(frozen=True, kw_only=True)
class ProblemFile(Problem, kind="pomdp_file"):
    """A file in Cassandra's format. `discount` replaces its own."""

    path: OwnFile
    discount: Discount | None = None

    def _made(self) -> POMDP:
        return POMDP.read(self.path.path, discount=self.discount)


@dataclass(frozen=True, kw_only=True)
class Tiger(Problem, kind="tiger"):
    accuracy: Discount = 0.85
    discount: Discount = 0.95

    def _made(self) -> POMDP:
        return POMDP.tiger(accuracy=self.accuracy, discount=self.discount)


@dataclass(frozen=True, kw_only=True)
class RockSample(Problem, kind="rock_sample"):
    """After Smith and Simmons: a rover crosses a square to leave by the east for 10, past rocks placed by `layout`.

    Sampling a good rock pays 10 and spoils it; sampling anything else costs 10. A check of a rock is right with a
    probability whose excess over a half is halved with every `reach` of distance.
    """

    size: Annotated[Whole, Field(ge=3, le=12)] = 4
    rocks: Annotated[Whole, Field(ge=1, le=8)] = 4
    reach: Positive = 2.0
    layout: Natural = 0
    discount: Discount = 0.95

    def _made(self) -> POMDP:
        from scipy.sparse import csr_array

        size, kinds, steps = self.size, 2**self.rocks, [(0, 1), (0, -1), (1, 0), (-1, 0)]
        places = [divmod(cell, size) for cell in numpy_stream(self.layout, "rocks").permutation(size**2)[: self.rocks]]
        gone = size**2 * kinds
        shape = (gone + 1, 5 + self.rocks)
        following, rewards, good = np.full(shape, gone), np.zeros(shape), np.zeros(shape)
        for state, (x, y, worth) in enumerate(product(range(size), range(size), range(kinds))):
            following[state], rewards[state, 4] = state, -10
            for action, (east, north) in enumerate(steps):
                if x + east == size:
                    following[state, action], rewards[state, action] = gone, 10
                elif x + east >= 0 and 0 <= y + north < size:
                    following[state, action] += (east * size + north) * kinds
            for rock, place in enumerate(places):
                is_good, edge = worth >> rock & 1, 0.5 ** (1 + np.hypot(x - place[0], y - place[1]) / self.reach)
                good[state, 5 + rock] = 0.5 + edge if is_good else 0.5 - edge
                if is_good and place == (x, y):
                    following[state, 4], rewards[state, 4] = state - 2**rock, 10
        start = np.zeros(gone + 1)
        start[size // 2 * kinds :][:kinds] = 1 / kinds
        return POMDP(
            csr_array((np.ones(following.size), following.ravel(), np.arange(following.size + 1))),
            np.stack([1 - good, good], -1),
            rewards,
            discount=self.discount,
            start=start,
            actions=["north", "south", "east", "west", "sample", *(f"check-{rock}" for rock in range(self.rocks))],
            observations=["nothing", "good"],
        )
