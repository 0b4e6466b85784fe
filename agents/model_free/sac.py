"""Soft actor-critic."""

import math
from dataclasses import dataclass

import numpy as np

from dubio.agents.control.protocols import Policy, Setup
from dubio.agents.control.spaces import BoxActions
from dubio.agents.model_free.distributions import SquashedGaussian
from dubio.agents.model_free.off_policy import ReplayAgent, ReplayLearner, Share
from dubio.agents.model_free.replay import Batch
from dubio.agents.model_free.targets import soft_values, td_target
from dubio.core.settings import Count, Finite, Positive

INITIAL_TEMPERATURE = 0.1  # times the spread of one step's reward
TEMPERATURE_RATE = 5e-3  # the change in its logarithm at an update, for each nat an action of missing entropy
_LOG_RANGE = (-15.0, 5.0)


@dataclass(frozen=True, kw_only=True)
class SAC(ReplayAgent, kind="sac"):
    """Soft actor-critic (Haarnoja et al., 2018) for a Box: maximises rewards plus `temperature` times entropy.

    A learned temperature moves by clipped steps in its logarithm, not by Adam. With `n_step` above 1, the entropy of
    the steps in between is left out.

    Args:
        target_rate: The share by which the target networks move at each of their updates.
        temperature: In the rewards' units. None learns it.
        target_entropy: What a learned temperature aims at, for actions rescaled to [-1, 1]. None is minus their number.
    """

    hidden: tuple[Count, ...] = (128, 128)
    n_step: Count = 1
    target_rate: Share = 0.01
    temperature: Positive | None = None
    target_entropy: Finite | None = None

    _needs = BoxActions

    def learner(self, setup: Setup) -> "SACLearner":
        return SACLearner(self, setup)


class SACLearner(ReplayLearner):
    agent: SAC

    def __init__(self, agent: SAC, setup: Setup) -> None:
        super().__init__(agent, setup)
        self.distribution = SquashedGaussian(setup.actions.size)
        self.actor = self.network("actor", self.distribution.outputs)
        self.critic = self.network("critic", 1, choices=setup.actions.size, members=2)
        self._log_temperature = math.log(INITIAL_TEMPERATURE)
        self.scale.bonus = agent.temperature or 0.0
        self.keep("_log_temperature")

    @property
    def temperature(self) -> float:
        """In the critics' units."""
        return (self.agent.temperature or math.exp(self._log_temperature) * self.scale.step_unit) / self.scale.unit

    def explore(self, x: np.ndarray) -> np.ndarray:
        return self.distribution.draw(self.actor.forward_one(x), self.rng)[0]

    def learn(self, batch: Batch) -> None:
        (rows, size), temperature = batch.choices.shape, self.temperature
        next_noise, noise = self.rng.standard_normal((2, rows, size), np.float32)

        choices, log_probs = self.distribution.choices(self.actor.forward(batch.next_states)[0], next_noise)
        values = self.critic.forward(batch.next_states, choices, target=True)[..., 0]
        targets = td_target(batch.rewards, batch.discounts, soft_values(values, log_probs, temperature))
        self.critic.regress(batch.states, batch.choices, targets, self.rate)
        self.critic.move_target(self.agent.target_rate)

        # The actor descends the mean of temperature * log_probs - the lesser critic.
        outputs = self.actor.forward(batch.states)[0]
        choices, log_probs = self.distribution.choices(outputs, noise)
        first, second = self.critic.forward(batch.states, choices)
        gradients = self.critic.choice_gradient(np.array([first <= second, first > second], np.float32), size)
        self.actor.backward(self.distribution.reparameterised(outputs, noise, -gradients, temperature)[None] / rows)
        self.actor.step(self.rate)

        wanted = -size if self.agent.target_entropy is None else self.agent.target_entropy
        missing = min(max((wanted + float(log_probs.mean())) / size, -1.0), 1.0)
        moved = self._log_temperature + TEMPERATURE_RATE * self.annealing * missing
        self._log_temperature = min(max(moved, _LOG_RANGE[0]), _LOG_RANGE[1])

    def policy(self) -> Policy:
        return self.frozen_policy(self.actor, self.critic, takes_choices=True)
