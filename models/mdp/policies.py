"""The forms in which users give a policy for an MDP."""

from typing import Any, NamedTuple

import numpy as np

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError
from dubio.core.records import is_users
from dubio.models.mdp.table import describe_rows, whole_numbers

_SECOND_CALLS = 64  # that test whether a function is fixed


class SpaceOffsets(NamedTuple):
    """An environment's own numbers for state 0 and action 0."""

    state: int = 0
    action: int = 0


def schedule_of(policy: Any, rewards: np.ndarray) -> np.ndarray | None:
    """`[H, S]`: the actions at each step, if `policy` is a finite-horizon solution. `rewards` are the MDP's."""
    if is_users(type(policy)) or np.ndim(getattr(policy, "policy", 0)) != 2:
        return None
    states, actions = rewards.shape
    if policy.policy.shape[1] != states:
        raise InputError(f"the solution is for {policy.policy.shape[1]} states, but there are {states}")
    schedule = whole_numbers(policy.policy.numpy(), actions, "the policy", "actions")
    _require_allowed(rewards, np.unique(np.arange(states) * actions + schedule))
    return schedule


def action_probs(policy: Any, rewards: np.ndarray, offsets: SpaceOffsets) -> np.ndarray:
    """`[S, A]`: the probability of each action in each state."""
    if schedule_of(policy, rewards) is not None:
        raise InputError("this policy changes with the step; for that of the first step, pass solution.policy[0]")
    if not (is_users(type(policy)) and callable(policy)):  # whose attribute of that name may be anything
        policy = getattr(policy, "policy", policy)
    states, actions = rewards.shape
    if callable(policy):
        given = _tabulate(policy, range(offsets.state, offsets.state + states))
        given = given - offsets.action * (given.ndim == 1)
    else:
        given = as_tensor(policy, "the policy").numpy()
    probs = np.zeros((states, actions))
    if given.shape == probs.shape:
        if len(faulty := np.flatnonzero(~((given >= 0).all(1) & (abs(given.sum(1) - 1) <= 1e-6)))):
            raise InputError(
                f"the policy must be probabilities that sum to 1, but is {given[faulty[0]]} in state {faulty[0]}"
            )
        probs = given / given.sum(1, keepdims=True)
    elif given.shape == (states,):
        probs[np.arange(states), whole_numbers(given, actions, "the policy", "actions")] = 1
    else:
        raise InputError(
            f"the policy has shape {given.shape}, not that of actions {(states,)} or probabilities {probs.shape}"
        )
    _require_allowed(rewards, np.flatnonzero(probs))
    return probs


def _tabulate(policy: Any, states: range) -> np.ndarray:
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


def _require_allowed(rewards: np.ndarray, rows: np.ndarray) -> None:
    if len(forbidden := rows[np.isneginf(rewards.ravel()[rows])]):
        raise InputError(f"the policy chooses what is forbidden: {describe_rows(forbidden, rewards.shape[1])}")
