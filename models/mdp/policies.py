"""The forms in which users give a policy for an MDP."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError
from dubio.models.mdp.table import place, whole_numbers

if TYPE_CHECKING:
    from dubio.models.mdp.process import MDP

_SECOND_CALLS = 64  # that test whether a function is fixed


class Numbering(NamedTuple):
    """An environment's own numbers for state 0 and action 0."""

    state: int = 0
    action: int = 0


def schedule_of(mdp: "MDP", policy: Any) -> np.ndarray | None:
    """`[H, S]`: the actions at each step, if `policy` is the solution for a finite horizon."""
    if np.ndim(getattr(policy, "policy", 0)) != 2:
        return None
    if policy.policy.shape[1] != mdp.states:
        raise InputError(f"the solution is for {policy.policy.shape[1]} states, but there are {mdp.states}")
    actions = whole_numbers(policy.policy.numpy(), mdp.actions, "the policy", "actions")
    _require_allowed(mdp, np.unique(np.arange(mdp.states) * mdp.actions + actions))
    return actions


def chances_of(mdp: "MDP", policy: Any) -> np.ndarray:
    """`[S, A]`: the probability of each action in each state."""
    if schedule_of(mdp, policy) is not None:
        raise InputError("this policy changes with the step; for that of the first step, pass solution.policy[0]")
    policy, first = getattr(policy, "policy", policy), mdp._numbering
    if callable(policy):
        given = _answers(policy, range(first.state, first.state + mdp.states))
        given = given - first.action * (given.ndim == 1)
    else:
        given = as_tensor(policy, "the policy").numpy()
    chances = np.zeros((mdp.states, mdp.actions))
    if given.shape == chances.shape:
        if len(faulty := np.flatnonzero(~((given >= 0).all(1) & (abs(given.sum(1) - 1) <= 1e-6)))):
            raise InputError(
                f"the policy must be probabilities that sum to 1, but is {given[faulty[0]]} in state {faulty[0]}"
            )
        chances = given / given.sum(1, keepdims=True)
    elif given.shape == (mdp.states,):
        chances[np.arange(mdp.states), whole_numbers(given, mdp.actions, "the policy", "actions")] = 1
    else:
        raise InputError(
            f"the policy has shape {given.shape}, not that of actions {(mdp.states,)} or probabilities {chances.shape}"
        )
    _require_allowed(mdp, np.flatnonzero(chances))
    return chances


def _answers(policy: Any, states: range) -> np.ndarray:
    """What a function gives in each state. A random one would pass for whichever fixed policy it happened to draw."""
    again = np.linspace(0, len(states), _SECOND_CALLS, endpoint=False).astype(np.int64)
    asked = [*states, *(states[at] for at in again)]
    given, repeats = np.split(
        as_tensor([policy(state) for state in asked], "the policy's actions").numpy(), [len(states)]
    )
    if len(differing := np.argwhere(~np.isclose(given[again], repeats, rtol=0, atol=1e-6, equal_nan=True))):
        raise InputError(
            f"the policy gave two different answers in state {states[again[differing[0, 0]]]}; "
            "for a random policy, pass its probabilities [states, actions]"
        )
    return given


def _require_allowed(mdp: "MDP", rows: np.ndarray) -> None:
    if len(forbidden := rows[np.isneginf(mdp._table.rewards.ravel()[rows])]):
        raise InputError(f"the policy chooses what is forbidden: {place(forbidden, mdp.actions)}")
