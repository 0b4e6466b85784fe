"""Planning on beliefs, for POMDPs."""

from dubio.agents.beliefs.environment import BeliefMDP
from dubio.agents.beliefs.exact import incremental_pruning
from dubio.agents.beliefs.solver import point_based

__all__ = ["BeliefMDP", "incremental_pruning", "point_based"]
