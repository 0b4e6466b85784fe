"""Posterior sampling: act as if one MDP, drawn from the posterior, were the truth."""

import math
from dataclasses import dataclass

import numpy as np

from dubio.agents.control.protocols import Learner, Setup, Transition
from dubio.agents.tabular.model_learning import CountingLearner, has_grown
from dubio.agents.tabular.tables import DiscountBelowOne, TabularAgent
from dubio.core.settings import Count, Finite, Positive

_GUESSES = 2  # the random next states that stand for all those that a pair has not led to
_PATIENCE = 2000  # steps
_WIDEST = 1000  # all that is untried shares one unknown level, of from 1 to this many times the usual scale


@dataclass(frozen=True, kw_only=True)
class PosteriorSampling(TabularAgent, kind="posterior_sampling"):
    """Follows the best plan for an MDP that it draws from its posterior, and draws again after `period` steps.

    Next states have a Dirichlet prior that weighs as much as `concentration` transitions. Mean rewards have a normal
    prior whose scale is `reward_max`, or that of the rewards seen if those are larger. By default `period` is long
    enough to carry a plan out, and grows.
    """

    discount: DiscountBelowOne = 0.99
    reward_max: Finite = 1.0
    concentration: Positive = 1.0
    period: Count | None = None

    def learner(self, setup: Setup) -> Learner:
        return _Sampler(self, setup)


class _Sampler(CountingLearner):
    """A row of the Dirichlet is drawn exactly over the next states seen, and its prior mass goes to a few others.

    That keeps the posterior's mean, at a cost that does not grow with the square of the number of states.
    """

    def __init__(self, agent: PosteriorSampling, setup: Setup) -> None:
        super().__init__(agent, setup, 0.0)
        self._notes = {
            "steps": 0,
            "due": 0,
            "discovered": 0,
            "total": 0.0,
            "level": 0.0,
            "reward_max": agent.reward_max,
        }
        self._notes["seen"] = np.zeros(self.counts.end, bool)

    def act(self, state: int, env_index: int) -> int:
        self._meet(state)
        if self._notes["steps"] >= self._notes["due"]:
            self._draw_all()
        return super().act(state, env_index)

    def update(self, transition: Transition) -> None:
        (pair, count), notes = self._record(transition, _GUESSES), self._notes
        notes["steps"], notes["total"] = notes["steps"] + 1, notes["total"] + transition.reward
        notes["reward_max"] = max(notes["reward_max"], transition.reward)
        if not transition.terminated:
            self._meet(transition.next_state)
        if has_grown(count, 1):  # the old draw is no longer plausible, and could hold the agent in a loop
            edges = np.array(self.counts.edges_of(pair))
            self._draw(np.array([pair]), edges, np.zeros(len(edges), np.intp))
            self.counts.reconsider(np.array([transition.state]))

    def _prior(self) -> tuple[float, float]:
        """The centre and the scale of the prior on a mean reward."""
        centre, top = self._notes["total"] / max(self._notes["steps"], 1), self._notes["reward_max"]
        return centre, max(top - centre, abs(top)) or 1.0

    def _untried_values(self, *shape: int) -> np.ndarray:
        centre, scale = self._prior()
        return self._rng.normal(centre + scale * self._notes["level"], scale, shape) / (1 - self._agent.discount)

    def _meet(self, state: int) -> None:
        if not self._notes["seen"][state]:
            self._notes["seen"][state], actions = True, self.counts.actions
            self._notes["discovered"] = self._notes["steps"]
            self.counts.pairs["payoff"][state * actions : (state + 1) * actions] = self._untried_values(actions)
            self.counts.reconsider(np.array([state]))

    def _draw_all(self) -> None:
        counts, seen, steps = self.counts, np.flatnonzero(self._notes["seen"]), self._notes["steps"]
        pairs, edges = (seen[:, None] * counts.actions + np.arange(counts.actions)).ravel(), counts.edges
        tried = counts.pairs["count"][pairs] > 0
        self._notes["level"] = self._rng.normal(0, _WIDEST ** self._rng.random())
        counts.pairs["payoff"][pairs[~tried]] = self._untried_values(len(pairs) - int(tried.sum()))
        guesses = np.flatnonzero(edges["count"] == 0)
        counts.retarget(guesses, self._rng.choice(np.append(seen, counts.end), len(guesses)))
        rows = np.searchsorted(pairs[tried], edges["pair"])
        self._draw(pairs[tried], slice(None), rows)
        # Some states may never turn up, so fewer draws hope for them the longer it is since one last did.
        hopeful = self._rng.random() * steps < self._notes["discovered"] + _PATIENCE
        odds = hopeful * (1 - len(seen) / counts.end) / np.sqrt(counts.pairs["count"][edges["pair"][guesses]])
        new = guesses[self._rng.random(len(guesses)) < odds]
        hopes = self._untried_values(len(new), counts.actions).max(1)
        np.add.at(counts.pairs["payoff"], edges["pair"][new], counts.discount * edges["weight"][new] * hopes)
        edges["weight"][new] = 0
        counts.replan(seen)
        # Long enough to carry a plan out, and to pay for drawing and solving it.
        period = max(10, 2 * min(1 / (1 - counts.discount), len(seen)), math.sqrt(steps), len(edges) / 20)
        self._notes["due"] = steps + (self._agent.period or math.ceil(period))

    def _draw(self, pairs: np.ndarray, at: np.ndarray | slice, rows: np.ndarray) -> None:
        """Draws tried `pairs` anew. `rows` says to which of them each of the edges `at` belongs."""
        edges, found, (centre, scale) = self.counts.edges, self.counts.pairs[pairs], self._prior()
        counts = edges["count"][at]
        weights = self._rng.standard_gamma(np.where(counts, counts, self._agent.concentration / _GUESSES))
        edges["weight"][at] = weights / np.bincount(rows, weights, len(pairs))[rows]
        # The prior counts as one more reward, and the noise is estimated from the same rewards.
        weight = found["count"] + 1
        mean, sd = found["mean"] + (centre - found["mean"]) / weight, np.sqrt(scale**2 + found["squares"]) / weight
        self.counts.pairs["payoff"][pairs] = mean + sd * self._rng.standard_normal(len(pairs))
