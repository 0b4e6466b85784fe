"""Agents that learn values and policies with networks."""

from dubio.agents.model_free.actor_critic import ActorCritic
from dubio.agents.model_free.dqn import DQN, DoubleDQN
from dubio.agents.model_free.policy_gradient import A2C, REINFORCE
from dubio.agents.model_free.sac import SAC
from dubio.agents.model_free.td import SemiGradientTD
from dubio.agents.model_free.td3 import DDPG, TD3

__all__ = ["A2C", "DDPG", "DQN", "REINFORCE", "SAC", "TD3", "ActorCritic", "DoubleDQN", "SemiGradientTD"]
