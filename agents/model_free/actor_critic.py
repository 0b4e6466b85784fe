"""The online actor-critic, which learns from each step as it happens and keeps none."""

from dataclasses import dataclass

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.model_free.policy_gradient import StochasticAgent, StochasticLearner
from dubio.core.settings import Positive


@dataclass(frozen=True, kw_only=True)
class ActorCritic(StochasticAgent, kind="actor_critic"):
    """Online actor-critic (Sutton et al., 2000) for Discrete actions or a Box, with a network as its critic.

    At each step the critic moves Q(x, a) towards the reward plus the discounted mean of Q over the next action, and the
    actor follows the score of a, weighted by Q less its mean.
    """

    learning_rate: Positive = 1e-4
    critic_speed: Positive = 10.0

    def learner(self, setup: Setup) -> "ActorCriticLearner":
        return ActorCriticLearner(self, setup)


class ActorCriticLearner(StochasticLearner):
    """The critic gives V(x) and w(x), and Q(x, a) = V(x) + w(x) . f(a), for features of the draw whose mean is 0."""

    def __init__(self, agent: ActorCritic, setup: Setup) -> None:
        super().__init__(agent, setup)
        self.critic = self.network("critic", 1 + self.distribution.outputs)

    def update(self, transition: Transition) -> None:
        self.count(transition)
        (x, draw), rate = self.acted[transition.env_index], self.rate
        target = self.one_step_target(self.critic, transition)

        outputs = self.actor.forward_one(x)
        score, bonus_gradient = self.distribution.derivatives(outputs, draw)
        features, estimates = self.distribution.features(outputs, score), self.critic.forward_one(x)
        advantage = float(estimates[1:] @ features)
        error = float(estimates[0]) + advantage - target
        estimates[0], estimates[1:] = error, error * features
        self.critic.backward_one(estimates)
        self.critic.step(self.agent.critic_speed * rate)

        self.actor.backward_one(-advantage * score - self.agent.exploration_bonus * self.annealing * bonus_gradient)
        self.actor.step(rate)

    def policy(self) -> Policy:
        return self.frozen_policy(self.actor, self.critic)
