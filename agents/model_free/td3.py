"""Deterministic policy gradients. DDPG is TD3 with one critic, no target noise and no delay."""

from dataclasses import dataclass

import numpy as np

from dubio.agents.control.protocols import Policy, Setup
from dubio.agents.control.spaces import BoxActions
from dubio.agents.model_free.off_policy import ReplayAgent, ReplayLearner, Share
from dubio.agents.model_free.replay import Batch
from dubio.agents.model_free.targets import smoothed, td_target
from dubio.core.settings import Count, NonNegative

# Beyond the first, tanh is too flat to learn through, so its input is penalised.
SATURATION, SATURATION_PENALTY = 3.0, 0.01
_NOISE_LIMIT = 2.5  # standard deviations of the target noise


@dataclass(frozen=True, kw_only=True)
class TD3(ReplayAgent, kind="td3"):
    """Twin delayed DDPG (Fujimoto et al., 2018) for a Box of actions, with n-step targets and a penalty on saturation.

    Args:
        noise: The sd of the Gaussian noise that explores, in half-widths of the Box.
        target_rate: The share by which the target networks move at each of their updates.
        critics: The number of critics, of which the target takes the least.
        target_noise: The sd of the clipped noise on the target's action, in half-widths of the Box.
        delay: The critics' updates for each one of the actor and the target networks.
    """

    hidden: tuple[Count, ...] = (128, 128)
    noise: NonNegative = 0.2
    target_rate: Share = 0.01
    critics: Count = 2
    target_noise: NonNegative = 0.1
    delay: Count = 2

    _needs = BoxActions

    def learner(self, setup: Setup) -> "TD3Learner":
        return TD3Learner(self, setup)


@dataclass(frozen=True, kw_only=True)
class DDPG(TD3, kind="ddpg"):
    """Deep deterministic policy gradient (Lillicrap et al., 2016): `TD3` with one critic, no target noise and no delay.

    It explores with independent Gaussian noise, not an Ornstein-Uhlenbeck process.
    """

    critics: Count = 1
    target_noise: NonNegative = 0.0
    delay: Count = 1


class TD3Learner(ReplayLearner):
    """The actor's choice is the tanh of its outputs."""

    agent: TD3

    def __init__(self, agent: TD3, setup: Setup) -> None:
        super().__init__(agent, setup)
        self.actor = self.network("actor", setup.actions.size)
        self.critic = self.network("critic", 1, choices=setup.actions.size, members=agent.critics)

    def explore(self, x: np.ndarray) -> np.ndarray:
        choice = np.tanh(self.actor.forward_one(x))
        return (choice + self.agent.noise * self.rng.standard_normal(len(choice))).clip(-1, 1)

    def learn(self, batch: Batch) -> None:
        self.update_critic(batch)
        if self.critic.steps % self.agent.delay == 0:
            self.update_actor(batch)
            self.actor.move_target(self.agent.target_rate)
            self.critic.move_target(self.agent.target_rate)

    def update_critic(self, batch: Batch) -> None:
        choices = np.tanh(self.actor.forward(batch.next_states, target=True)[0])
        if sd := self.agent.target_noise:
            choices = smoothed(choices, sd * self.rng.standard_normal(choices.shape, np.float32), _NOISE_LIMIT * sd)
        next_values = self.critic.forward(batch.next_states, choices, target=True)[..., 0].min(0)
        targets = td_target(batch.rewards, batch.discounts, next_values)
        self.critic.regress(batch.states, batch.choices, targets, self.rate)

    def update_actor(self, batch: Batch) -> None:
        """Ascend the mean over the batch of the first critic's value of the actor's choice."""
        outputs = self.actor.forward(batch.states)[0]
        choices = np.tanh(outputs)
        values = self.critic.forward(batch.states, choices, members=1)
        gradients = self.critic.choice_gradient(np.ones_like(values), choices.shape[1])
        excess = outputs - outputs.clip(-SATURATION, SATURATION)
        output_gradient = SATURATION_PENALTY * excess - gradients * (1 - choices * choices)
        self.actor.backward(output_gradient[None] / len(choices))
        self.actor.step(self.rate)

    def policy(self) -> Policy:
        return self.frozen_policy(self.actor, self.critic, takes_choices=True)
