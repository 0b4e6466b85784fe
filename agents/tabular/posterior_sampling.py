"""Posterior sampling: act as if one MDP, drawn from the posterior, were the truth."""

import math
from dataclasses import dataclass

import numpy as np

from dubio.agents.control.protocols import Learner, Setup, Transition
from dubio.agents.tabular.model_learning import CountingLearner, is_update_due
from dubio.agents.tabular.tables import DiscountBelowOne, TabularAgent
from dubio.core.settings import Count, Finite, Positive

_PRIOR_SUCCESSORS = 2  # the random next states that stand for all those that a pair has not led to
_PATIENCE = 2000  # steps
_MAX_LEVEL_SCALE = 1000  # all that is untried shares one unknown level, of from 1 to this many times the usual scale


@dataclass(frozen=True, kw_only=True)
class PosteriorSampling(TabularAgent, kind="posterior_sampling"):
    """Posterior sampling (Strens, 2000; Osband et al., 2013): follows the best plan for one drawn MDP.

    Unlike theirs, a draw gives the prior's mass to two random next states and not to all, and a state and action are
    drawn again whenever their count doubles.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead; below 1.
        reward_max: The scale of the normal prior on mean rewards, unless the rewards seen are larger.
        concentration: The weight, in transitions, of the Dirichlet prior on next states.
        period: The steps between draws. None is long enough to carry a plan out, and grows.
    """

    discount: DiscountBelowOne = 0.99
    reward_max: Finite = 1.0
    concentration: Positive = 1.0
    period: Count | None = None

    def learner(self, setup: Setup) -> Learner:
        return _PosteriorSamplingLearner(self, setup)


class _PosteriorSamplingLearner(CountingLearner):
    """A row of the Dirichlet is drawn exactly over the next states seen, and its prior mass goes to a few others.

    That keeps the posterior's mean, at a cost that does not grow with the square of the number of states.
    """

    def __init__(self, agent: PosteriorSampling, setup: Setup) -> None:
        super().__init__(agent, setup)
        self._steps = self._next_draw = self._last_discovery = 0
        self._total, self._reward_max = 0.0, agent.reward_max  # of the rewards
        self._level, self._seen = 0.0, np.zeros(self.counts.end, bool)
        self.keep("_steps", "_total", "_reward_max", "_level", "_seen", due="_next_draw", discovered="_last_discovery")

    def act(self, state: int, env_index: int) -> int:
        self._discover(state)
        if self._steps >= self._next_draw:
            self._draw_all()
        return super().act(state, env_index)

    def update(self, transition: Transition) -> None:
        pair, count = self._record(transition, _PRIOR_SUCCESSORS)
        self._steps += 1
        self._total += transition.reward
        self._reward_max = max(self._reward_max, transition.reward)
        if not transition.terminated:
            self._discover(transition.next_state)
        if is_update_due(count, 1):  # the old draw is no longer plausible, and could hold the agent in a loop
            edges = np.array(self.counts.edges_of(pair))
            self._draw(np.array([pair]), edges, np.zeros(len(edges), np.intp))
            self.counts.enqueue(np.array([transition.state]))

    def _prior(self) -> tuple[float, float]:
        """The centre and the scale of the prior on a mean reward."""
        centre, top = self._total / max(self._steps, 1), self._reward_max
        return centre, max(top - centre, abs(top)) or 1.0

    def _untried_values(self, *shape: int) -> np.ndarray:
        centre, scale = self._prior()
        return self._rng.normal(centre + scale * self._level, scale, shape) / (1 - self._agent.discount)

    def _discover(self, state: int) -> None:
        if not self._seen[state]:
            self._seen[state], actions = True, self.counts.actions
            self._last_discovery = self._steps
            self.counts.pairs["payoff"][state * actions : (state + 1) * actions] = self._untried_values(actions)
            self.counts.enqueue(np.array([state]))

    def _draw_all(self) -> None:
        counts, seen, steps = self.counts, np.flatnonzero(self._seen), self._steps
        pairs, edges = (seen[:, None] * counts.actions + np.arange(counts.actions)).ravel(), counts.edges
        tried = counts.pairs["count"][pairs] > 0
        self._level = self._rng.normal(0, _MAX_LEVEL_SCALE ** self._rng.random())
        counts.pairs["payoff"][pairs[~tried]] = self._untried_values(len(pairs) - int(tried.sum()))
        prior_edges = np.flatnonzero(edges["count"] == 0)
        counts.retarget(prior_edges, self._rng.choice(np.append(seen, counts.end), len(prior_edges)))
        rows = np.searchsorted(pairs[tried], edges["pair"])
        self._draw(pairs[tried], slice(None), rows)
        # Some states may never turn up, so fewer draws include them the longer it is since one last did.
        expects_new = self._rng.random() * steps < self._last_discovery + _PATIENCE
        odds = expects_new * (1 - len(seen) / counts.end) / np.sqrt(counts.pairs["count"][edges["pair"][prior_edges]])
        new = prior_edges[self._rng.random(len(prior_edges)) < odds]
        new_values = self._untried_values(len(new), counts.actions).max(1)
        np.add.at(counts.pairs["payoff"], edges["pair"][new], counts.discount * edges["weight"][new] * new_values)
        edges["weight"][new] = 0
        counts.replan(seen)
        # Long enough to carry a plan out, and to pay for drawing and solving it.
        period = max(10, 2 * min(1 / (1 - counts.discount), len(seen)), math.sqrt(steps), len(edges) / 20)
        self._next_draw = steps + (self._agent.period or math.ceil(period))

    def _draw(self, pairs: np.ndarray, at: np.ndarray | slice, rows: np.ndarray) -> None:
        """Draws tried `pairs` anew. `rows` says to which of them each of the edges `at` belongs."""
        edges, found, (centre, scale) = self.counts.edges, self.counts.pairs[pairs], self._prior()
        counts = edges["count"][at]
        weights = self._rng.standard_gamma(np.where(counts, counts, self._agent.concentration / _PRIOR_SUCCESSORS))
        edges["weight"][at] = weights / np.bincount(rows, weights, len(pairs))[rows]
        # The prior counts as one more reward, and the noise is estimated from the same rewards.
        weight = found["count"] + 1
        mean, sd = found["mean"] + (centre - found["mean"]) / weight, np.sqrt(scale**2 + found["squares"]) / weight
        self.counts.pairs["payoff"][pairs] = mean + sd * self._rng.standard_normal(len(pairs))
