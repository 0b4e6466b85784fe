"""Agents that count what each action led to, and plan on those counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Learner, Policy, Setup, Transition
from dubio.agents.tabular.counts import CountModel
from dubio.agents.tabular.tables import (
    DiscountBelowOne,
    Probability,
    Schedule,
    TablePolicy,
    TabularAgent,
    exceeds,
    exploration_rate,
    highest_value,
)
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Finite


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedyModel(TabularAgent, kind="epsilon_greedy_model"):
    """Certainty-equivalent control: plans on the frequencies and mean rewards seen. An untried action is worth 0.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead; below 1.
        epsilon: The chance of a random action: a number, or a function of the visits to the state. None falls slowly.
    """

    discount: DiscountBelowOne = 0.99
    epsilon: Probability | Schedule | None = None

    def learner(self, setup: Setup) -> Learner:
        return _EpsilonGreedyModelLearner(self, setup)


@dataclass(frozen=True, kw_only=True)
class RMax(TabularAgent, kind="rmax"):
    """R-max (Brafman and Tennenholtz, 2002), discounted, and with a bounded amount of planning at each step.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead; below 1.
        reward_max: An action that is not yet known is taken to pay this for ever.
        visits: The tries in a state after which an action is known. None starts at 1 and doubles as the steps add up,
            so the noise need not be known.
    """

    discount: DiscountBelowOne = 0.99
    reward_max: Finite = 1.0
    visits: Count | None = None

    def learner(self, setup: Setup) -> Learner:
        return _RMaxLearner(self, setup)


def is_update_due(count: int, times_between_doublings: int) -> bool:
    """True at counts that lie ever further apart. `times_between_doublings` is a power of 2."""
    return count % max(1, (1 << count.bit_length() - 1) // times_between_doublings) == 0


class CountingLearner(Resumable, Learner):
    """However it explores, its policy is the best one for the counts themselves."""

    def __init__(self, agent: Any, setup: Setup, initial_value: float = 0.0) -> None:
        self._agent, self._setup, self._rng = agent, setup, numpy_stream(setup.seed, "exploration")
        self.counts = CountModel(setup.observations.size, setup.actions.size, agent.discount, initial_value)
        self.keep("counts", random="_rng")

    def act(self, state: int, env_index: int) -> int:
        return self.counts.choose(state, 0.0, self._rng.random())

    def _record(self, transition: Transition, spare_edges: int = 0) -> tuple[int, int]:
        """The pair, and its new count."""
        pair = transition.state * self.counts.actions + transition.choice
        target = self.counts.end if transition.terminated else transition.next_state
        return pair, self.counts.record(pair, transition.reward, target, spare_edges)

    def policy(self) -> Policy:
        values = torch.from_numpy(self.counts.estimated_values())
        return TablePolicy(values, self._setup.observations, self._setup.actions)


class _EpsilonGreedyModelLearner(CountingLearner):
    def __init__(self, agent: EpsilonGreedyModel, setup: Setup) -> None:
        super().__init__(agent, setup)
        self._tries = self.counts.pairs["count"].reshape(-1, setup.actions.size)

    def act(self, state: int, env_index: int) -> int:
        epsilon = exploration_rate(self._agent.epsilon, sum(self._tries[state].tolist()) + 1)
        return self.counts.choose(state, epsilon, self._rng.random())

    def update(self, transition: Transition) -> None:
        pair, count = self._record(transition)
        if is_update_due(count, 8):
            self.counts.use_estimates(pair)


class _RMaxLearner(CountingLearner):
    def __init__(self, agent: RMax, setup: Setup) -> None:
        super().__init__(agent, setup, highest_value(agent.reward_max, agent.discount))
        self._steps, self._tried, self._visits, self._reward_max = 0, 0, agent.visits or 1, agent.reward_max
        self.keep("_steps", "_tried", "_visits", "_reward_max")

    def update(self, transition: Transition) -> None:
        (pair, count), growing = self._record(transition), self._agent.visits is None
        self._steps += 1
        self._tried += count == 1
        if count == self._visits or (growing and count > self._visits and is_update_due(count, 8)):
            self.counts.use_estimates(pair)
        if exceeds(transition.reward, self._reward_max, self._agent.reward_max):
            self._reward_max = transition.reward
            self._reset_optimism()
        # The tries that this asks for grow as the square root of the steps.
        if growing and self._steps >= 2 * self._visits**2 * self._tried:
            self._visits *= 2
            self._reset_optimism()

    def _reset_optimism(self) -> None:
        counts, highest = self.counts, highest_value(self._reward_max, self._agent.discount)
        unknown = counts.pairs["count"] < self._visits
        counts.pairs["payoff"][unknown], counts.edges["weight"][unknown[counts.edges["pair"]]] = highest, 0
        counts.enqueue(np.flatnonzero(unknown.reshape(counts.end, -1).any(1)))
