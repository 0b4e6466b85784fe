"""Agents that learn a posterior over the dynamics, and plan with it."""

from dubio.agents.model_based import legacy  # noqa: F401  (it registers the kinds that old files hold)
from dubio.agents.model_based.actor_critic import ModelBasedActorCritic
from dubio.agents.model_based.logs import learn_from_log
from dubio.agents.model_based.mpc import MPC
from dubio.agents.model_based.planners import CrossEntropy, GradientAscent, RandomShooting

__all__ = ["MPC", "CrossEntropy", "GradientAscent", "ModelBasedActorCritic", "RandomShooting", "learn_from_log"]
