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
from dubio.experiments.user_code.files import UserFile
from dubio.models import POMDP


class PomdpProblem(Settings, ABC):
    @abstractmethod
    def _build(self) -> POMDP: ...

    @cached_property
    def pomdp(self) -> POMDP:
        return self._build()


@dataclass(frozen=True, kw_only=True)
class PomdpFile(PomdpProblem, kind="pomdp_file"):
    """A POMDP in Cassandra's file format.

    Args:
        path: The file, from the config's folder.
        discount: Replaces the file's own.
    """

    path: UserFile
    discount: Discount | None = None

    def _build(self) -> POMDP:
        return POMDP.read(self.path.path, discount=self.discount)


@dataclass(frozen=True, kw_only=True)
class Tiger(PomdpProblem, kind="tiger"):
    """The tiger problem of Kaelbling, Littman and Cassandra (1998).

    Args:
        accuracy: The probability that listening tells the right door.
        discount: The discount of each step.
    """

    accuracy: Discount = 0.85
    discount: Discount = 0.95

    def _build(self) -> POMDP:
        return POMDP.tiger(accuracy=self.accuracy, discount=self.discount)


@dataclass(frozen=True, kw_only=True)
class RockSample(PomdpProblem, kind="rock_sample"):
    """RockSample (Smith and Simmons, 2004): a rover crosses a square, past rocks, to leave by the east for 10.

    Sampling a good rock pays 10 and spoils it; sampling anything else costs 10. The rocks are placed at random.

    Args:
        size: The side of the square.
        rocks: How many rocks.
        reach: The distance at which a check's accuracy above one half is halved.
        layout: The seed that places the rocks.
        discount: The discount of each step.
    """

    size: Annotated[Whole, Field(ge=3, le=12)] = 4
    rocks: Annotated[Whole, Field(ge=1, le=8)] = 4
    reach: Positive = 2.0
    layout: Natural = 0
    discount: Discount = 0.95

    def _build(self) -> POMDP:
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
