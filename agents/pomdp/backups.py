"""One step of lookahead from a belief, and the point-based backups of both bounds that it gives."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dubio.agents.pomdp.bounds import Alpha
from dubio.agents.pomdp.regions import Branches, Region

_NEGLIGIBLE = 1e-200  # a probability below which beliefs would lose their digits


class Point(NamedTuple):
    region: Region
    belief: np.ndarray

    @property
    def key(self) -> bytes:
        """Equal for beliefs that differ only by rounding."""
        return ((self.belief.view(np.int64) + 2**11) >> 12).tobytes()

    def lower(self) -> float:
        return (self.region.lower.vectors @ self.belief).max()

    def upper(self) -> float:
        return self.region.upper.at(self.belief[None])[0]


class _Fan:
    """The successors of a belief that lie in one region and can happen, each scaled by its probability."""

    def __init__(self, branches: Branches, predicted: np.ndarray) -> None:
        joint = predicted[branches.arrivals] * branches.likelihoods
        chances = joint.sum(1)
        self.branches, self.live = branches, chances > _NEGLIGIBLE
        self.joint, self.chances, self.actions = joint[self.live], chances[self.live], branches.actions[self.live]

    @cached_property
    def lower(self) -> tuple[np.ndarray, np.ndarray]:
        return self.branches.target.lower.best(self.joint)


class Successors(NamedTuple):
    """Those after one action. Values are scaled by `chances`."""

    places: list[tuple[_Fan, int]]
    chances: np.ndarray

    def point(self, position: int) -> Point:
        fan, row = self.places[position]
        belief = fan.joint[row] / fan.chances[row]
        belief[belief < 1e-100] = 0  # products of these would be denormal, which is slow
        return Point(fan.branches.target, belief)


class Choice(NamedTuple):
    """A link is a region, this action's `arrivals` and `likelihoods` in it, and a vector's position for each."""

    action: int
    links: list[tuple[Region, np.ndarray, np.ndarray, np.ndarray]]

    def successors(self) -> list[tuple[Region, int]]:
        return [(target, position) for target, *_, chosen in self.links for position in set(chosen.tolist())]


class Lookahead:
    def __init__(self, point: Point, discount: float) -> None:
        self.point, self._discount = point, discount
        predicted = point.region.moves[0] @ point.belief
        self._fans = [_Fan(branches, predicted) for branches in point.region.branches]
        self._rewards = point.region.rewards @ point.belief

    def successors(self, action: int) -> Successors:
        places = [(fan, row) for fan in self._fans for row in (fan.actions == action).nonzero()[0].tolist()]
        return Successors(places, np.array([fan.chances[row] for fan, row in places]))

    def lower_after(self, action: int) -> np.ndarray:
        """For each of `successors(action)`."""
        return np.concatenate(
            [fan.branches.target.lower.best(fan.joint[fan.actions == action])[0] for fan in self._fans]
        )

    def lower_values(self) -> np.ndarray:
        """`[A]`: a lower bound on the value of each action."""
        count = len(self._rewards)
        return self._rewards + self._discount * sum(np.bincount(f.actions, f.lower[0], count) for f in self._fans)

    def choice(self, action: int) -> Choice:
        """This action, with the best vector to follow after each observation."""
        links = []
        for fan in self._fans:
            target, actions, arrivals, likelihoods = fan.branches
            if len(rows := (actions == action).nonzero()[0]):
                chosen, live = np.empty(len(rows), np.intp), fan.live[rows]
                chosen[live] = fan.lower[1][fan.actions == action]
                if not live.all():  # what cannot be observed from this belief still matters at others
                    chosen[~live] = target.lower.best(likelihoods[rows[~live]])[1]
                links.append((target, arrivals[rows], likelihoods[rows], chosen))
        return Choice(action, links)

    def raise_lower(self, margin: float) -> Alpha | None:
        """Add r_a + g sum_o P_a diag(O_ao) alpha_o for the best a and alpha_o, if it gains more than `margin` here."""
        (region, belief), values = self.point, self.lower_values()
        if values[action := int(values.argmax())] <= self.point.lower() + margin:
            return None
        future, choice = np.zeros(region.moves[0].shape[0]), self.choice(action)
        for target, arrivals, likelihoods, chosen in choice.links:
            future += np.bincount(arrivals.ravel(), (likelihoods * target.lower.vectors[chosen]).ravel(), len(future))
        part, moves = region.moves[1][action]
        successors = [target.lower.alphas[position] for target, position in choice.successors()]
        vector = region.rewards[action] + self._discount * (moves @ future[part])
        region.lower.add(alpha := Alpha(region.states, vector, action, successors, belief), region.upper.points)
        return alpha

    def lower_upper(self, position: int, ceilings: np.ndarray) -> tuple[int, np.ndarray]:
        """Back up the upper bound's point at `position`. It gives the most hopeful action, and its successors' bounds.

        `ceilings` `[A]` are earlier bounds on the actions' values. They only fall, so only the highest are renewed.
        """
        renewed: dict[int, np.ndarray] = {}
        while (action := int(ceilings.argmax())) not in renewed:
            parts = [(fan.branches.target.upper, fan.joint[fan.actions == action]) for fan in self._fans]
            renewed[action] = np.concatenate([upper.at(joint) for upper, joint in parts if len(joint)])
            ceilings[action] = min(ceilings[action], self._rewards[action] + self._discount * renewed[action].sum())
        self.point.region.upper.lower(position, ceilings[action])
        return action, renewed[action]
