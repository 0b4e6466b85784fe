"""Learning to act from transitions that were logged, with no environment."""

import re
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from dubio.agents.control.protocols import Policy, Setup, Transition
from dubio.agents.control.spaces import Actions, DiscreteActions, Observations
from dubio.agents.model_based.world import ModelBased
from dubio.core.arrays import as_rows, by_name, column_names, warn_if_shuffled
from dubio.core.errors import InputError, listing
from dubio.core.randomness import derive
from dubio.core.settings import Count, checked, not_one_of, plain

_ROUNDING = 1e-6  # of a Box's width
_SLACK, _SINGLE = 0.02, 1e-7  # how far two records of one observation may differ: of the usual step, and of itself
_NAMES = {
    "observations": "observation|obs|state",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next[_ ]?(?:observation|obs|state)",
    "terminated": "terminated",
    "truncated": "truncated",
    "episode": "episode",
}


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
    setup = Setup(observed, taken, checked(updates, Count, "updates"), derive(seed, "agent"))
    return agent._from_log(setup, _transitions(setup, observations, actions, rewards, next_observations, terminated))


def logged_transitions(log: Any, setup: Setup) -> list[Transition]:
    """The steps in a table or a dict, as `train` describes it."""
    if not hasattr(log, "keys"):
        raise InputError(f"the log should be a DataFrame or a dict of columns, not {log!r:.80}")
    found = {name: _column(log, name) for name in _NAMES}
    if missing := [name for name in ("observations", "actions", "rewards") if found[name] is None]:
        raise InputError(
            f"the log has no {listing(missing)} among its columns ({listing(list(log.keys()))}); name a column so, or "
            "name several as in observation_0 and observation_1"
        )
    if len({len(column) for column in found.values() if column is not None}) > 1:
        _require_one_length({name: column for name, column in found.items() if column is not None})
    episode, count = found.pop("episode"), len(found["rewards"])
    cut = np.zeros(count, bool) if (truncated := found.pop("truncated")) is None else _flags(truncated, "truncated")
    if episode is not None:
        cut[:-1] |= (episode[1:] != episode[:-1]).reshape(count - 1, -1).any(1)
    if found["next_observations"] is None:
        ended = np.zeros(count, bool) if found["terminated"] is None else _flags(found["terminated"], "terminated")
        kept = np.flatnonzero(ended | ~(cut | (np.arange(count) == count - 1)))
        following = found["observations"][kept + ~ended[kept]]  # what follows an end is never read
        found = {name: None if column is None else column[kept] for name, column in found.items()}
        found["next_observations"], cut = following, np.diff(kept, append=-1) != 1
    return _transitions(setup, **found, cut=cut)


def _column(log: Any, name: str) -> Any:
    """The array under one of the names for `name`, or the columns that begin with one, side by side."""
    pattern = re.compile(rf"(?:{_NAMES[name]})s?(?:[_ .\[].*|\d+)?", re.IGNORECASE)
    words = {key: "_".join(map(str, key)).rstrip("_") if isinstance(key, tuple) else str(key) for key in log.keys()}  # noqa: SIM118
    keys = [key for key, word in words.items() if pattern.fullmatch(word)]
    exact = [key for key in keys if re.fullmatch(rf"(?:{_NAMES[name]})s?", words[key], re.IGNORECASE)]
    if not (keys := exact[:1] or keys):
        return None
    if all(numbers := [re.search(r"(\d+)]?$", words[key]) for key in keys]):
        keys = [
            key for _, key in sorted((int(number[1]), key) for number, key in zip(numbers, keys, strict=True) if number)
        ]
    try:
        columns = [np.array([plain(cell) for cell in plain(log[key])]) for key in keys]
        return columns[0] if len(columns) == 1 else np.column_stack(columns)
    except (TypeError, ValueError) as error:
        raise InputError(f"the log's {name} should have one row of one shape for each step: {error}") from None


def _transitions(
    setup: Setup,
    observations: Any,
    actions: Any,
    rewards: Any,
    next_observations: Any,
    terminated: Any,
    cut: Any = None,
) -> list[Transition]:
    """In episodes, where one row's next observation is another's observation and no `cut` comes between."""
    columns: dict[str, Any] = {
        "observations": _states(setup.observations, observations, "observations"),
        "actions": _choices(setup.actions, actions),
        "rewards": _flat(rewards, "rewards"),
        "next_observations": _states(setup.observations, next_observations, "next_observations"),
    }
    count = len(columns["rewards"])
    columns["terminated"] = np.zeros(count, bool) if terminated is None else _flags(terminated, "terminated")
    _require_one_length(columns)
    rows = zip(*columns.values(), np.zeros(count, bool) if cut is None else cut, strict=True)
    found = _in_order([Transition(x, a, float(r), after, bool(end), bool(last)) for x, a, r, after, end, last in rows])
    return [*found[:-1], found[-1]._replace(truncated=True)]


def _joined(steps: list[Transition]) -> list[Transition] | None:
    """If most steps begin where the one before them ended, but for rounding: the steps, which then do so exactly."""
    states, following = np.array([step.state for step in steps]), np.array([step.next_state for step in steps])
    slack = _SLACK * (np.abs(following - states).mean(0) + 0.05 * states.std(0)) + _SINGLE * np.abs(states[1:])
    joins = (np.abs(following[:-1] - states[1:]) <= slack).all(1)
    if 2 * joins.sum() < len(steps):
        return None
    pairs = zip(pairwise(steps), joins, strict=True)
    return [*(one._replace(next_state=two.state) if join else one for (one, two), join in pairs), steps[-1]]


def _in_order(steps: list[Transition]) -> list[Transition]:
    """A reversed log is turned round. A shuffled one is put back into episodes, where observations occur only once."""
    forwards, backwards = _joined(steps), _joined(steps[::-1])
    if found := max(forwards or [], backwards or [], key=_links):
        return found
    # Single precision finds a column that was kept in it, unless it would merge states that differ.
    kind = np.float32 if len({_key(step.state, np.float32) for step in steps}) > 0.99 * len(steps) else np.float64
    counts = Counter(keys := [_key(step.state, kind) for step in steps])
    places = {key: row for row, key in enumerate(keys) if counts[key] == 1}
    following = [
        None if step.terminated or step.truncated else places.get(_key(step.next_state, kind)) for step in steps
    ]
    steps = [
        step if row is None else step._replace(next_state=steps[row].state)
        for step, row in zip(steps, following, strict=True)
    ]
    followers, order = set(following), {}
    for first in sorted(range(len(steps)), key=followers.__contains__):
        row: int | None = first
        while row is not None and row not in order:
            order[row], row = steps[row], following[row]
    return list(order.values())


def _links(steps: list[Transition]) -> int:
    return sum(np.array_equal(one.next_state, two.state) for one, two in pairwise(steps))


def _key(state: np.ndarray, kind: type) -> bytes:
    return state.astype(kind).tobytes()


def _require_one_length(columns: dict[str, Any]) -> None:
    if len({len(column) for column in columns.values()}) > 1 or not len(columns["rewards"]):
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"a log needs one row of each array for each transition, but {lengths}")


def _flags(values: Any, name: str) -> np.ndarray:
    _refuse(~np.isin(flags := _flat(values, name), (0, 1)), f"{name} is neither true nor false")
    return flags > 0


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
    rows = as_rows(actions, "actions").numpy()
    if rows.shape[1] != taken.size:
        raise InputError(f"actions has shape {rows.shape}, but action_space holds {taken.size} numbers")
    choices = taken.choices(rows)
    _refuse((np.abs(choices) > 1 + _ROUNDING).any(1), "actions are outside action_space (clip them, if they were)")
    return choices.clip(-1, 1)
