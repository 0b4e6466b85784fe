"""Agents that move a table of values towards each step's reward plus the value of what followed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import gymnasium
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dubio.agents.control.baselines import Controller, GivenPolicy
from dubio.agents.control.checkpoints import Resumable
from dubio.agents.control.protocols import Learner, Policy, Setup, Transition
from dubio.agents.control.raw import EncodedAndRaw
from dubio.agents.control.spaces import DiscreteActions
from dubio.agents.tabular.tables import (
    DiscountBelowOne,
    Probability,
    Schedule,
    StateIndex,
    TablePolicy,
    TabularAgent,
    epsilon_greedy,
    exceeds,
    exploration_rate,
    highest_value,
    scheduled,
)
from dubio.core.errors import InputError
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Discount, Finite, Fraction, Positive

Rate = Annotated[Positive, Field(le=1)]
_INITIAL_RATE = 0.5  # of optimistic Q-learning


def _default_rate(discount: float, updates: float) -> float:
    """Falls as 1 / updates, but late enough to forget the first targets, which were built on untrained values."""
    horizon = 1 / max(1 - discount, 0.01)
    return (horizon + 1) / (horizon + updates)


@dataclass(frozen=True, kw_only=True)
class QLearning(TabularAgent, kind="q_learning"):
    """Q-learning (Watkins, 1989) with epsilon-greedy exploration. By default its rates fall slowly enough to converge.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead.
        learning_rate: A number, or a function of how often the action has been taken in the state, counted from 1.
        epsilon: The chance of a random action: a number, or a function of the visits to the state.
        initial_value: What the table starts from.
    """

    discount: Discount = 0.99
    learning_rate: Rate | Schedule | None = None
    epsilon: Probability | Schedule | None = None
    initial_value: Finite = 0.0

    def learner(self, setup: Setup) -> Learner:
        return _TabularQLearner(self, setup, self.initial_value)


@dataclass(frozen=True, kw_only=True)
class OptimisticQLearning(TabularAgent, kind="optimistic_q_learning"):
    """Greedy Q-learning from optimistic initial values (Even-Dar and Mansour, 2001), with forced retries added.

    Args:
        discount: The factor by which a reward counts less for each step that it lies ahead; below 1.
        reward_max: The largest reward that is possible.
        optimistic_updates: Values start so high that none falls below the highest possible in this many updates.
        learning_rate: None keeps it high while errors keep their sign (Kesten, 1958).
        retry: Also take an action that has had under half of `visits**(2 / 3)` tries in its state, so that a run of
            bad luck cannot rule it out for ever.
    """

    discount: DiscountBelowOne = 0.99
    reward_max: Finite = 1.0
    optimistic_updates: Count = 1
    learning_rate: Fraction | None = None
    retry: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._retained < 1e-100:
            raise InputError("OptimisticQLearning: the first values would overflow; lower optimistic_updates")

    @property
    def _retained(self) -> float:
        """The share of the first value that is left after the optimistic updates."""
        return (1 - (self.learning_rate or _INITIAL_RATE)) ** self.optimistic_updates

    def _initial_value(self, reward_max: float) -> float:
        highest = highest_value(reward_max, self.discount)
        return max(highest, highest / self._retained)

    def learner(self, setup: Setup) -> Learner:
        return _OptimisticLearner(self, setup)


@dataclass(frozen=True, kw_only=True)
class TD0(TabularAgent, kind="td0"):
    """TD(0) (Sutton, 1988): learns the values of a policy, and does not improve it.

    Args:
        policy: A callable from observation to action, as for `Fixed`. None acts uniformly at random.
        discount: The factor by which a reward counts less for each step that it lies ahead.
        learning_rate: A number, or a function of the visits to the state. None falls slowly enough to converge.
    """

    policy: Callable[..., Any] | None = None
    discount: Discount = 0.99
    learning_rate: Rate | Schedule | None = None

    def _spaces(self, observations: gymnasium.Space, actions: gymnasium.Space) -> tuple[Any, DiscreteActions]:
        states, choices = super()._spaces(observations, actions)
        return EncodedAndRaw(states), choices

    def learner(self, setup: Setup) -> Learner:
        return _TD0Learner(self, setup)


class _TableLearner(Resumable, Learner):
    """`values` and `counts` have a row for each state, and a column for each action that is told apart."""

    def __init__(self, agent: Any, setup: Setup, columns: int, initial_value: float) -> None:
        self._agent, self._setup, self._rng = agent, setup, numpy_stream(setup.seed, "exploration")
        shape = setup.observations.size, columns
        self.values, self.counts = np.full(shape, initial_value, np.float64), np.zeros(shape, np.int64)
        self.keep("values", "counts", random="_rng")

    def _learn(self, state: int, column: int, following: int, transition: Transition) -> None:
        future = 0.0 if transition.terminated else max(self.values[following].tolist())
        error = transition.reward + self._agent.discount * future - self.values.item(state, column)
        self.counts[state, column] = count = self.counts.item(state, column) + 1
        self.values[state, column] += self._rate(state, column, count, error) * error

    def _rate(self, state: int, column: int, count: int, error: float) -> float:
        rate = self._agent.learning_rate
        return _default_rate(self._agent.discount, count) if rate is None else scheduled(rate, count, "learning_rate")

    def _estimates(self) -> Tensor:
        return torch.from_numpy(np.where(self.counts > 0, self.values, np.nan))


class _TabularQLearner(_TableLearner):
    def __init__(self, agent: QLearning | OptimisticQLearning, setup: Setup, initial_value: float) -> None:
        super().__init__(agent, setup, setup.actions.size, initial_value)

    def act(self, state: int, env_index: int) -> int:
        epsilon = exploration_rate(self._agent.epsilon, sum(self.counts[state].tolist()) + 1)
        return epsilon_greedy(self.values[state], epsilon, self._rng.random())

    def update(self, transition: Transition) -> None:
        self._learn(transition.state, transition.choice, transition.next_state, transition)

    def policy(self) -> Policy:
        return TablePolicy(self._estimates(), self._setup.observations, self._setup.actions)


class _OptimisticLearner(_TabularQLearner):
    def __init__(self, agent: OptimisticQLearning, setup: Setup) -> None:
        super().__init__(agent, setup, agent._initial_value(agent.reward_max))
        # How often each error has changed its sign (Kesten's rule). It is odd while the error is positive.
        self._sign_changes, self._reward_max = np.zeros_like(self.counts), agent.reward_max
        self.keep("_reward_max", turns="_sign_changes")

    def act(self, state: int, env_index: int) -> int:
        counts = self.counts[state].tolist()
        if self._agent.retry and 2 * (min(counts) + 1) < sum(counts) ** (2 / 3):
            return counts.index(min(counts))
        return epsilon_greedy(self.values[state], 0.0, self._rng.random())

    def update(self, transition: Transition) -> None:
        if exceeds(transition.reward, self._reward_max, self._agent.reward_max):
            self._reward_max = transition.reward
            self.values[self.counts == 0] = self._agent._initial_value(transition.reward)
        super().update(transition)

    def _rate(self, state: int, column: int, count: int, error: float) -> float:
        if self._agent.learning_rate or count <= self._agent.optimistic_updates:
            return self._agent.learning_rate or _INITIAL_RATE
        changes = self._sign_changes.item(state, column)
        self._sign_changes[state, column] = changes = changes + ((error > 0) != changes % 2)
        return _default_rate(self._agent.discount, 1 + 2 * changes + count / 32)


@dataclass(frozen=True, eq=False, repr=False)
class FollowedPolicy(GivenPolicy, kind="td0_policy"):
    """The policy that TD(0) followed, and its `values` `[S]`, which are NaN for a state that was never seen."""

    values: Tensor
    _states: StateIndex
    _actions: DiscreteActions
    _seed: int

    @cached_property
    def _rng(self) -> np.random.Generator:
        return numpy_stream(self._seed, "random policy")

    def __call__(self, observation: Any) -> Any:
        self._states.encode(observation)
        controller = None if self._agent.policy is None else self._controller
        return self._actions.action(_choice(controller, self._actions, observation, self._rng))

    def reset(self) -> None:
        if self._agent.policy is not None:
            super().reset()

    def value(self, observation: Any) -> float:
        """The estimated discounted return from here."""
        return float(self.values[self._states.encode(observation)])

    def __repr__(self) -> str:
        return f"FollowedPolicy({int((~self.values.isnan()).sum())} of {len(self.values)} states seen)"


def _choice(controller: Controller | None, actions: Any, observation: Any, rng: np.random.Generator) -> int:
    if controller is None:
        return int(rng.random() * actions.size)
    action, last = controller.act(observation), actions.start + actions.size - 1
    if np.ndim(action) or action not in range(actions.start, last + 1):
        raise InputError(f"the policy gave {action!r:.80} for {observation}; the actions are {actions.start} to {last}")
    return int(action) - actions.start


class _TD0Learner(_TableLearner):
    def __init__(self, agent: TD0, setup: Setup) -> None:
        super().__init__(agent, replace(setup, observations=setup.observations.encoded), 1, 0.0)
        self._controllers = [] if agent.policy is None else Controller.for_each_env(agent.policy, setup.num_envs)
        self._policy_is_a_copy = not any(controller.shared for controller in self._controllers)

    def reset(self, env_index: int) -> None:
        if self._controllers:
            self._controllers[env_index].reset()

    def act(self, state: tuple[int, Any], env_index: int) -> int:
        controller = self._controllers[env_index] if self._controllers else None
        return _choice(controller, self._setup.actions, state[1], self._rng)

    def update(self, transition: Transition) -> None:
        self._learn(transition.state[0], 0, transition.next_state[0], transition)

    def policy(self) -> Policy:
        setup = self._setup
        return FollowedPolicy(self._agent, self._estimates()[:, 0], setup.observations, setup.actions, setup.seed)
