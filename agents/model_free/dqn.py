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
    """Deep Q-learning, for Discrete actions. The target network is a copy, renewed every `target_every` updates.

    The chance of a random action falls from 1 to `epsilon` over the first `exploration_share` of the run.
    With `double` it is Double DQN: the network picks the next action, and the target network values it.
    """

    double: bool = False
    batch_size: BatchSize = 64
    target_every: Count = 100
    epsilon: Discount = 0.05
    exploration_share: Share = 0.2

    _needs = DiscreteActions

    def learner(self, setup: Setup) -> "QLearner":
        return QLearner(self, setup)


@dataclass(frozen=True, kw_only=True)
class DoubleDQN(DQN, kind="double_dqn"):
    """`DQN` with `double=True`, which avoids the upward bias of a maximum over noisy values."""

    double: bool = True


class QLearner(ReplayLearner):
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
        return self.frozen(None, self.critic)
