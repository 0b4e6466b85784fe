"""Planning on beliefs, for POMDPs."""

from dubio.agents.pomdp.environment import BeliefMDP
from dubio.agents.pomdp.exact import incremental_pruning
from dubio.agents.pomdp.solver import point_based

__all__ = ["BeliefMDP", "incremental_pruning", "point_based"]
