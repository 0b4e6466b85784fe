"""Agents that count what each action led to, and plan on those counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dubio.agents.control.protocols import Learner, Policy, Setup, Transition
from dubio.agents.tabular.counts import Counts
from dubio.agents.tabular.tables import (
    DiscountBelowOne,
    Probability,
    Schedule,
    TablePolicy,
    TabularAgent,
    exceeds,
    exploration_rate,
    highest_value,
    warn_of_reward,
)
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Finite


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedyModel(TabularAgent, kind="epsilon_greedy_model"):
    """Plans on the frequencies and mean rewards that it has seen, and acts at random with probability `epsilon`.

    An action that has not been tried is worth 0. `epsilon` is as for `QLearning`.
    """

    discount: DiscountBelowOne = 0.99
    epsilon: Probability | Schedule | None = None

    def learner(self, setup: Setup) -> Learner:
        return _GreedyLearner(self, setup, 0.0)


@dataclass(frozen=True, kw_only=True)
class RMax(TabularAgent, kind="rmax"):
    """R-max: until an action has had `visits` tries in a state, it plans as if that paid `reward_max` for ever.

    By default `visits` starts at 1 and doubles as the steps add up, so it need not be known how noisy the world is.
    """

    discount: DiscountBelowOne = 0.99
    reward_max: Finite = 1.0
    visits: Count | None = None

    def learner(self, setup: Setup) -> Learner:
        return _RMaxLearner(self, setup)


def has_grown(count: int, times_between_doublings: int) -> bool:
    """True at counts that lie ever further apart. `times_between_doublings` is a power of 2."""
    return count % max(1, (1 << count.bit_length() - 1) // times_between_doublings) == 0


class CountingLearner(Learner):
    """However it explores, its policy is the best one for the counts themselves."""

    def __init__(self, agent: Any, setup: Setup, first_value: float) -> None:
        self._agent, self._setup, self._rng = agent, setup, numpy_stream(setup.seed, "exploration")
        self.counts = Counts(setup.observations.size, setup.actions.size, agent.discount, first_value)
        self._notes: dict[str, Any] = {}  # whatever else a snapshot needs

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

    def snapshot(self) -> dict[str, Any]:
        return {"counts": self.counts.snapshot(), "random": self._rng.bit_generator.state, **self._notes}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.counts.restore(snapshot["counts"])
        self._rng.bit_generator.state, self._notes = snapshot["random"], {key: snapshot[key] for key in self._notes}


class _GreedyLearner(CountingLearner):
    def __init__(self, agent: EpsilonGreedyModel, setup: Setup, first_value: float) -> None:
        super().__init__(agent, setup, first_value)
        self._tries = self.counts.pairs["count"].reshape(-1, setup.actions.size)

    def act(self, state: int, env_index: int) -> int:
        epsilon = exploration_rate(self._agent.epsilon, sum(self._tries[state].tolist()) + 1)
        return self.counts.choose(state, epsilon, self._rng.random())

    def update(self, transition: Transition) -> None:
        pair, count = self._record(transition)
        if has_grown(count, 8):
            self.counts.trust(pair)


class _RMaxLearner(CountingLearner):
    def __init__(self, agent: RMax, setup: Setup) -> None:
        super().__init__(agent, setup, highest_value(agent.reward_max, agent.discount))
        self._notes = {"steps": 0, "tried": 0, "visits": agent.visits or 1, "reward_max": agent.reward_max}

    def update(self, transition: Transition) -> None:
        (pair, count), notes, growing = self._record(transition), self._notes, self._agent.visits is None
        notes["steps"], notes["tried"] = notes["steps"] + 1, notes["tried"] + (count == 1)
        if count == notes["visits"] or (growing and count > notes["visits"] and has_grown(count, 8)):
            self.counts.trust(pair)
        if exceeds(transition.reward, notes["reward_max"]):
            if notes["reward_max"] == self._agent.reward_max:
                warn_of_reward(transition.reward, notes["reward_max"])
            notes["reward_max"] = transition.reward
            self._renew_hope()
        # The tries that this asks for grow as the square root of the steps.
        if growing and notes["steps"] >= 2 * notes["visits"] ** 2 * notes["tried"]:
            notes["visits"] *= 2
            self._renew_hope()

    def _renew_hope(self) -> None:
        counts, highest = self.counts, highest_value(self._notes["reward_max"], self._agent.discount)
        unknown = counts.pairs["count"] < self._notes["visits"]
        counts.pairs["payoff"][unknown], counts.edges["weight"][unknown[counts.edges["pair"]]] = highest, 0
        counts.reconsider(np.flatnonzero(unknown.reshape(counts.end, -1).any(1)))
