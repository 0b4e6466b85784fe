"""Deep Q-networks."""

from dataclasses import dataclass

import numpy as np

from dubio.agents.control.protocols import Policy, Setup
from dubio.agents.control.spaces import DiscreteActions
from dubio.agents.model_free.off_policy import BatchSize, ReplayAgent, ReplayLearner, Share
from dubio.agents.model_free.replay import Batch
from dubio.agents.model_free.targets import greedy_values, td_target
from dubio.core.settings import Count, Discount


@dataclass(frozen=True, kw_only=True)
class DQN(ReplayAgent, kind="dqn"):
    """Deep Q-learning (Mnih et al., 2015) for Discrete actions, with n-step targets, Adam and a squared loss.

    Args:
        double: Whether the network picks the next action and the target network values it, as in Double DQN.
        target_every: The updates between copies to the target network.
        epsilon: The final chance of a random action.
        exploration_share: The share of the run over which that chance falls from 1.
    """

    double: bool = False
    batch_size: BatchSize = 64
    target_every: Count = 100
    epsilon: Discount = 0.05
    exploration_share: Share = 0.2

    _needs = DiscreteActions

    def learner(self, setup: Setup) -> "DQNLearner":
        return DQNLearner(self, setup)


@dataclass(frozen=True, kw_only=True)
class DoubleDQN(DQN, kind="double_dqn"):
    """Double DQN (van Hasselt et al., 2016), which avoids the upward bias of a maximum over noisy values."""

    double: bool = True


class DQNLearner(ReplayLearner):
    agent: DQN

    def __init__(self, agent: DQN, setup: Setup) -> None:
        super().__init__(agent, setup)
        self.critic = self.network("critic", setup.actions.size)

    def explore(self, x: np.ndarray) -> int:
        left = max(1 - self.step / (self.agent.exploration_share * self.setup.steps), 0.0)
        if self.rng.random() < self.agent.epsilon + (1 - self.agent.epsilon) * left:
            return int(self.rng.integers(self.setup.actions.size))
        return int(self.critic.forward_one(x).argmax())

    def learn(self, batch: Batch) -> None:
        next_values = self.critic.forward(batch.next_states, target=True)[0]
        chooser = self.critic.forward(batch.next_states)[0] if self.agent.double else next_values
        targets = td_target(batch.rewards, batch.discounts, greedy_values(next_values, chooser))
        errors = (self.critic.forward(batch.states) - targets[:, None]) / len(targets)
        self.critic.backward(errors * (batch.choices == np.arange(errors.shape[2], dtype=np.float32)))
        self.critic.step(self.rate)
        if self.critic.steps % self.agent.target_every == 0:
            self.critic.move_target(1.0)

    def policy(self) -> Policy:
        return self.frozen_policy(None, self.critic)
