"""Solvers for known MDPs."""

from dubio.agents.mdp.classic import backward_induction, policy_evaluation, policy_iteration, value_iteration
from dubio.agents.mdp.fastest import solve

__all__ = ["backward_induction", "policy_evaluation", "policy_iteration", "solve", "value_iteration"]
