"""One step of lookahead from a belief, and the point-based backups of both bounds that it gives."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from dubio.agents.pomdp.bounds import AlphaVector
from dubio.agents.pomdp.supports import Branches, Support

_NEGLIGIBLE = 1e-200  # a probability below which beliefs would lose their digits


class BeliefPoint(NamedTuple):
    support: Support
    belief: np.ndarray

    @property
    def key(self) -> bytes:
        """Equal for beliefs that differ only by rounding."""
        return ((self.belief.view(np.int64) + 2**11) >> 12).tobytes()

    def lower(self) -> float:
        return (self.support.lower.vectors @ self.belief).max()

    def upper(self) -> float:
        return self.support.upper.at(self.belief[None])[0]


class _SuccessorBlock:
    """The successors of a belief that lie in one support and can happen, each scaled by its probability."""

    def __init__(self, branches: Branches, predicted: np.ndarray) -> None:
        joint = predicted[branches.arrivals] * branches.likelihoods
        probs = joint.sum(1)
        self.branches, self.possible = branches, probs > _NEGLIGIBLE
        self.joint, self.probs = joint[self.possible], probs[self.possible]
        self.actions = branches.actions[self.possible]

    @cached_property
    def lower(self) -> tuple[np.ndarray, np.ndarray]:
        return self.branches.target.lower.best(self.joint)


class Successors(NamedTuple):
    """Those after one action. Values are scaled by `probs`."""

    places: list[tuple[_SuccessorBlock, int]]
    probs: np.ndarray

    def point(self, position: int) -> BeliefPoint:
        block, row = self.places[position]
        belief = block.joint[row] / block.probs[row]
        belief[belief < 1e-100] = 0  # products of these would be denormal, which is slow
        return BeliefPoint(block.branches.target, belief)


class ConditionalPlan(NamedTuple):
    """A link is a support, this action's `arrivals` and `likelihoods` in it, and a vector's position for each."""

    action: int
    links: list[tuple[Support, np.ndarray, np.ndarray, np.ndarray]]

    def successors(self) -> list[tuple[Support, int]]:
        return [(target, position) for target, *_, chosen in self.links for position in set(chosen.tolist())]


class Lookahead:
    def __init__(self, point: BeliefPoint, discount: float) -> None:
        self.point, self._discount = point, discount
        predicted = point.support.transitions @ point.belief
        self._blocks = [_SuccessorBlock(branches, predicted) for branches in point.support.branches]
        self._rewards = point.support.rewards @ point.belief

    def successors(self, action: int) -> Successors:
        places = [(block, row) for block in self._blocks for row in (block.actions == action).nonzero()[0].tolist()]
        return Successors(places, np.array([block.probs[row] for block, row in places]))

    def lower_after(self, action: int) -> np.ndarray:
        """For each of `successors(action)`."""
        return np.concatenate(
            [block.branches.target.lower.best(block.joint[block.actions == action])[0] for block in self._blocks]
        )

    def lower_values(self) -> np.ndarray:
        """`[A]`: a lower bound on the value of each action."""
        count = len(self._rewards)
        return self._rewards + self._discount * sum(np.bincount(f.actions, f.lower[0], count) for f in self._blocks)

    def plan(self, action: int) -> ConditionalPlan:
        """This action, with the best vector to follow after each observation."""
        links = []
        for block in self._blocks:
            target, actions, arrivals, likelihoods = block.branches
            if len(rows := (actions == action).nonzero()[0]):
                chosen, possible = np.empty(len(rows), np.intp), block.possible[rows]
                chosen[possible] = block.lower[1][block.actions == action]
                if not possible.all():  # what cannot be observed from this belief still matters at others
                    chosen[~possible] = target.lower.best(likelihoods[rows[~possible]])[1]
                links.append((target, arrivals[rows], likelihoods[rows], chosen))
        return ConditionalPlan(action, links)

    def backup_lower(self, margin: float) -> AlphaVector | None:
        """Add r_a + g sum_o P_a diag(O_ao) alpha_o for the best a and alpha_o, if it gains more than `margin` here."""
        (support, belief), values = self.point, self.lower_values()
        if values[action := int(values.argmax())] <= self.point.lower() + margin:
            return None
        future, plan = np.zeros(support.transitions.shape[0]), self.plan(action)
        for target, arrivals, likelihoods, chosen in plan.links:
            future += np.bincount(arrivals.ravel(), (likelihoods * target.lower.vectors[chosen]).ravel(), len(future))
        part, transitions = support.by_action[action]
        successors = [target.lower.alphas[position] for target, position in plan.successors()]
        vector = support.rewards[action] + self._discount * (transitions @ future[part])
        alpha = AlphaVector(support.states, vector, action, successors, belief)
        support.lower.add(alpha, support.upper.points)
        return alpha

    def backup_upper(self, position: int, q_bounds: np.ndarray) -> tuple[int, np.ndarray]:
        """Back up the upper bound's point at `position`. It gives the optimistic action, and its successors' bounds.

        `q_bounds` `[A]` are earlier bounds on the actions' values. They only fall, so only the highest are renewed.
        """
        renewed: dict[int, np.ndarray] = {}
        while (action := int(q_bounds.argmax())) not in renewed:
            parts = [(block.branches.target.upper, block.joint[block.actions == action]) for block in self._blocks]
            renewed[action] = np.concatenate([upper.at(joint) for upper, joint in parts if len(joint)])
            q_bounds[action] = min(q_bounds[action], self._rewards[action] + self._discount * renewed[action].sum())
        self.point.support.upper.tighten(position, q_bounds[action])
        return action, renewed[action]
