"""Learning to act from transitions that were logged, with no environment."""

from typing import Any

import numpy as np
from gymnasium import spaces

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, DiscreteActions, Observations
from dubio.agents.model_based.world import ModelBased
from dubio.core.arrays import as_rows, by_name, column_names, warn_if_shuffled
from dubio.core.errors import InputError, listing
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of

_ROUNDING = 1e-6  # of a Box's width


def learn_from_log(
    agent: ModelBased,
    observations: Any,
    actions: Any,
    rewards: Any,
    next_observations: Any,
    terminated: Any = None,
    *,
    action_space: spaces.Space,
    observation_space: spaces.Space | None = None,
    updates: int = 2000,
    seed: int = 0,
) -> Policy:
    """The policy that an agent learns from N logged transitions, in any order and with no environment.

    Args:
        agent: An `MPC` or a `ModelBasedActorCritic`.
        observations: `[N, D]`, or N members of `observation_space`.
        actions: `[N, A]` or `[N]`, in the units of `action_space`.
        rewards: `[N]`.
        next_observations: As `observations`.
        terminated: `[N]`: which steps ended an episode; a time limit is not such an end. None means that none did.
        action_space: A Discrete space, or a Box with finite bounds.
        observation_space: None takes rows of numbers.
        updates: How long an actor trains.
        seed: The source of all randomness.
    """
    if not isinstance(agent, ModelBased):
        raise not_one_of(ModelBased, agent, "the agent")
    others = {"actions": actions, "rewards": rewards, "next_observations": next_observations, "terminated": terminated}
    for name, values in others.items():
        warn_if_shuffled(observations, values, f"observations and {name}")
    if observation_space is None:
        names = column_names(observations)
        if names and set(names) == set(column_names(next_observations) or ()):
            next_observations = by_name(next_observations, names, "next_observations")
        observations = as_rows(observations, "observations").numpy()
        next_observations = as_rows(next_observations, "next_observations").numpy()
        observation_space = spaces.Box(-np.inf, np.inf, observations.shape[1:], np.float64)
    observed, taken = agent._spaces(observation_space, action_space)
    columns: dict[str, Any] = {
        "observations": _states(observed, observations, "observations"),
        "actions": _choices(taken, actions),
        "rewards": _flat(rewards, "rewards"),
        "next_observations": _states(observed, next_observations, "next_observations"),
    }
    columns["terminated"] = np.zeros(len(columns["rewards"])) if terminated is None else _flat(terminated, "terminated")
    if len({len(column) for column in columns.values()}) > 1 or not len(columns["rewards"]):
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"a log needs one row of each array for each transition, but {lengths}")
    _refuse(~np.isin(columns["terminated"], (0, 1)), "terminated is neither true nor false")
    # Each stands alone, as if a time limit followed it, so their order does not matter.
    rows = zip(*columns.values(), strict=True)
    transitions = (Transition(x, a, float(r), after, bool(end), True) for x, a, r, after, end in rows)
    setup = Setup(observed, taken, checked(updates, Count, "updates"), derive(seed, "agent"))
    return agent._from_log(setup, transitions)


def _refuse(wrong: np.ndarray, problem: str) -> None:
    if wrong.any():
        raise InputError(f"{problem} in rows {listing(np.flatnonzero(wrong).tolist())}; mend or drop them")


def _flat(values: Any, name: str) -> np.ndarray:
    rows = as_rows(values, name).numpy()
    if rows.shape[1] != 1:
        raise InputError(f"{name} should hold one number for each transition, but has shape {rows.shape}")
    return rows[:, 0]


def _states(observed: Observations, values: Any, name: str) -> list[np.ndarray]:
    states = []
    for row, value in enumerate(values.to_numpy() if hasattr(values, "to_numpy") else values):
        try:
            states.append(observed.encode(value))
        except InputError as error:
            raise InputError(f"row {row} of {name}: {error}") from None
    return states


def _choices(taken: Actions, actions: Any) -> np.ndarray:
    if isinstance(taken, DiscreteActions):
        indices = _flat(actions, "actions") - taken.start
        _refuse(~np.isin(indices, np.arange(taken.size)), "actions are not in action_space")
        return indices.astype(int)
    rows, (low, high) = as_rows(actions, "actions").numpy(), taken._edges
    if rows.shape[1] != taken.size:
        raise InputError(f"actions has shape {rows.shape}, but action_space holds {taken.size} numbers")
    choices = (2 * rows - low - high) / np.where(high > low, high - low, 1)
    _refuse((np.abs(choices) > 1 + _ROUNDING).any(1), "actions are outside action_space (clip them, if they were)")
    return choices.clip(-1, 1)
