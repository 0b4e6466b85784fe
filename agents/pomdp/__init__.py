"""Planning on beliefs, for POMDPs."""

from dubio.agents.pomdp.belief_mdp import BeliefMDP
from dubio.agents.pomdp.pruning import incremental_pruning
from dubio.agents.pomdp.solver import point_based

__all__ = ["BeliefMDP", "incremental_pruning", "point_based"]
