"""Agents that learn a posterior over the dynamics, and plan with it."""

from dubio.agents.model_based.mpc import MPC
from dubio.agents.model_based.planners import CrossEntropy

__all__ = ["MPC", "CrossEntropy"]
