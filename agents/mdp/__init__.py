"""Solvers for known MDPs."""

from dubio.agents.mdp.dynamic_programming import (
    backward_induction,
    policy_evaluation,
    policy_iteration,
    value_iteration,
)
from dubio.agents.mdp.modified_policy_iteration import solve

__all__ = ["backward_induction", "policy_evaluation", "policy_iteration", "solve", "value_iteration"]
