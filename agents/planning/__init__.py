"""Solvers for known MDPs."""

from dubio.agents.planning.classic import backward_induction, policy_evaluation, policy_iteration, value_iteration
from dubio.agents.planning.fastest import solve

__all__ = ["backward_induction", "policy_evaluation", "policy_iteration", "solve", "value_iteration"]
