"""REINFORCE and A2C. Both follow the score function, weighted by a return less a baseline.

They differ in where the return is cut: REINFORCE waits for the episode's end, and A2C bootstraps after a few steps.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.model_free.base import NetworkAgent, NetworkLearner
from dubio.agents.model_free.distributions import distribution_for
from dubio.agents.model_free.scales import RunningRMS
from dubio.agents.model_free.targets import advantages
from dubio.core.settings import Count, Discount, NonNegative, Positive

_HORIZONS, _SHORTEST, _LONGEST = 5, 50, 5000  # REINFORCE's default cut, in units of 1 / (1 - discount) and in steps
_CRITIC_STEPS = 4  # on each batch: a baseline that lags adds much more noise than these steps cost
_RECENT = 0.05  # the newest batch's share of the mean baseline


@dataclass(frozen=True, kw_only=True)
class StochasticAgent(NetworkAgent):
    """An agent that acts by a draw from its actor.

    Args:
        critic_speed: The critic's learning rate, as a multiple of `learning_rate`, which is the actor's.
        exploration_bonus: The weight of a term that keeps the policy random: the entropy for a Box, and the mean log
            probability for Discrete actions. It has no units, and anneals with the rate.
    """

    learning_rate: Positive = 2e-3
    critic_speed: Positive = 1.0
    exploration_bonus: NonNegative = 0.02


@dataclass(frozen=True, kw_only=True)
class REINFORCE(StochasticAgent, kind="reinforce"):
    """Monte Carlo policy gradient (Williams, 1992) for Discrete actions or a Box, with advantages scaled to unit size.

    Args:
        baseline: A learned "value" of each state, the "mean" return of earlier batches, or "none". It also stands for
            what would follow a time limit or a cut.
        batch_size: The least steps in an update, which takes whole episodes.
        horizon: The steps after which a return is cut. None is 5 / (1 - discount), from 50 to 5,000.
        exact_gradient: Weigh step t by discount**t, as the gradient of the start's value does. That is slower to learn.
    """

    baseline: Literal["value", "mean", "none"] = "value"
    batch_size: Count = 64
    horizon: Count | None = None
    exact_gradient: bool = False

    def learner(self, setup: Setup) -> "PolicyGradientLearner":
        usual = max(math.ceil(_HORIZONS / max(1 - self.discount, _HORIZONS / _LONGEST)), _SHORTEST)
        estimator = ReturnEstimator(self.horizon or usual, self.batch_size, 1.0, self.baseline, self.exact_gradient)
        return PolicyGradientLearner(self, setup, estimator)


@dataclass(frozen=True, kw_only=True)
class A2C(StochasticAgent, kind="a2c"):
    """Synchronous advantage actor-critic (Mnih et al., 2016) for Discrete actions or a Box.

    Advantages are scaled to unit size, and the critic is a separate network that takes four steps on each batch.

    Args:
        n_step: The steps of each environment in an update. After the last, the critic takes over.
        trace_decay: The lambda of generalised advantage estimation (Schulman et al., 2016). 1 gives plain returns.
    """

    n_step: Count = 32
    trace_decay: Discount = 0.9

    def learner(self, setup: Setup) -> "PolicyGradientLearner":
        estimator = ReturnEstimator(self.n_step, self.n_step * setup.num_envs, self.trace_decay)
        return PolicyGradientLearner(self, setup, estimator)


class ReturnEstimator(NamedTuple):
    max_steps: int  # steps in a segment
    batch_size: int
    trace_decay: float
    baseline: str = "value"
    weighs_by_time: bool = False


class Segment(NamedTuple):
    """T consecutive steps of an episode."""

    states: np.ndarray  # [T, D], normalised as they were when the actor saw them
    draws: np.ndarray
    rewards: np.ndarray
    times: np.ndarray  # since the episode began
    next_state: np.ndarray
    terminated: bool


class StochasticLearner(NetworkLearner):
    """It acts by a draw from its actor, and keeps each environment's last inputs and draw in `acted`."""

    agent: StochasticAgent

    def __init__(self, agent: StochasticAgent, setup: Setup) -> None:
        super().__init__(agent, setup)
        self.distribution = distribution_for(setup.actions)
        self.actor = self.network("actor", self.distribution.outputs)
        self.acted: dict[int, tuple] = {}

    def act(self, state: np.ndarray, env_index: int) -> Any:
        x = self.inputs(state, env_index)
        choice, draw = self.distribution.draw(self.actor.forward_one(x), self.rng)
        self.acted[env_index] = (x, draw)
        return choice


class PolicyGradientLearner(StochasticLearner):
    def __init__(self, agent: StochasticAgent, setup: Setup, estimator: ReturnEstimator) -> None:
        super().__init__(agent, setup)
        self._estimator = estimator
        self.critic = self.network("critic", 1) if estimator.baseline == "value" else None
        self.spread = RunningRMS()
        self._open: list[list[tuple]] = [[] for _ in range(setup.num_envs)]
        self._times, self._mean_return = [0] * setup.num_envs, 0.0
        self._closed: list[Segment] = []
        self.keep("spread", "_mean_return", stretches="_closed")

    def reset(self, env_index: int) -> None:
        super().reset(env_index)
        self._times[env_index] = 0

    def update(self, transition: Transition) -> None:
        self.count(transition)
        env_index, steps = transition.env_index, self._open[transition.env_index]
        steps.append((*self.acted[env_index], transition.reward, self._times[env_index]))
        self._times[env_index] += 1
        if transition.terminated or transition.truncated or len(steps) == self._estimator.max_steps:
            states, draws, rewards, times = map(np.array, zip(*steps, strict=True))
            following = self.next_inputs(transition)
            self._closed.append(Segment(states, draws, rewards, times, following, transition.terminated))
            steps.clear()
            if sum(len(segment.rewards) for segment in self._closed) >= self._estimator.batch_size:
                self.learn(self._closed)
                self._closed = []

    def learn(self, segments: list[Segment]) -> None:
        states, draws, rewards, times = (np.concatenate([segment[part] for segment in segments]) for part in range(4))
        ends = np.cumsum([len(segment.rewards) for segment in segments]) - 1
        discounts, traces = np.full(len(states), self.agent.discount), np.full(len(states), self._estimator.trace_decay)
        discounts[ends], traces[ends] = [0 if segment.terminated else discounts[0] for segment in segments], 0

        last_values = self._baseline(np.array([segment.next_state for segment in segments]))
        values = self._baseline(states)
        next_values = np.roll(values, -1)
        next_values[ends] = last_values.clip(*self.scale.possible()) if self.critic else last_values
        advantage = advantages(self.scale.rewards(rewards, discounts), discounts, values, next_values, traces)
        if self.critic:
            returns = values + advantage
            for _ in range(_CRITIC_STEPS):
                self.critic.regress(states, None, returns, self.agent.critic_speed * self.rate)
        elif self._estimator.baseline == "mean":
            self._mean_return += max(_RECENT, 1 / (self.actor.steps + 1)) * self.scale.unit * advantage.mean()

        score, bonus_gradient = self.distribution.derivatives(self.actor.forward(states)[0], draws)
        spread = self.spread.after(float(advantage @ advantage) / len(advantage), len(advantage))
        ascent = advantage[:, None] / spread * score + self.agent.exploration_bonus * self.annealing * bonus_gradient
        if self._estimator.weighs_by_time:
            ascent *= self.agent.discount ** times[:, None]
        # Dividing by the number of steps would favour short episodes.
        self.actor.backward(-ascent[None] / self._estimator.batch_size)
        self.actor.step(self.rate)

    def _baseline(self, states: np.ndarray) -> np.ndarray:
        """In the networks' units."""
        if self.critic:
            return self.critic.forward(states)[0, :, 0]
        return np.full(len(states), (self._mean_return - self.scale.level) / self.scale.unit)

    def policy(self) -> Policy:
        return self.frozen_policy(self.actor, self.critic)

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self._closed = [Segment(*parts) for parts in self._closed]  # a file holds plain tuples
