"""Agents that keep tables."""

from dubio.agents.tabular import environments
from dubio.agents.tabular.model_learning import EpsilonGreedyModel, RMax
from dubio.agents.tabular.posterior_sampling import PosteriorSampling
from dubio.agents.tabular.temporal_difference import TD0, OptimisticQLearning, QLearning

__all__ = ["TD0", "EpsilonGreedyModel", "OptimisticQLearning", "PosteriorSampling", "QLearning", "RMax"]

environments.register()
