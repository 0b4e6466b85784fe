"""Reads the table `P[state][action] = [(probability, next state, reward, terminated), ...]` of an environment."""

import copy
import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from dubio.core.errors import InputError, listing, warn
from dubio.core.isolation import seeded
from dubio.models.mdp.policies import SpaceOffsets
from dubio.models.mdp.simulation import Outcomes
from dubio.models.mdp.table import Table, describe_rows, normalised

# Gymnasium's wrappers that pass every step on as it is. A time limit is no part of an MDP.
_TRANSPARENT = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "Autoreset"}
_TRANSPARENT |= {"RecordVideo", "RenderCollection", "HumanRendering"}
_TRIAL_STEPS = 2000


class ToyText(NamedTuple):
    table: Table
    outcomes: Outcomes
    start: Any
    numbering: SpaceOffsets
    shape: tuple[int, ...] | None


def read(env: Any) -> ToyText:
    import gymnasium

    if isinstance(env, str):
        try:
            made = gymnasium.make(env)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"cannot make the environment {env!r}: {error}") from error
        with made:
            return read(made)
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"the environment cannot be {env!r:.80}: it should be an id or a Gymnasium environment")
    inner: Any = env.unwrapped
    spaces = inner.observation_space, inner.action_space
    if not hasattr(inner, "P") or not all(isinstance(space, gymnasium.spaces.Discrete) for space in spaces):
        raise InputError(
            f"{type(inner).__name__} has no toy-text table: that needs Discrete spaces and env.unwrapped.P. "
            "An agent can learn without one: agents.train(agents.QLearning(), env, steps=...)"
        )
    numbering, states = SpaceOffsets(*(int(space.start) for space in spaces)), int(spaces[0].n)
    table, outcomes = _tables(inner.P, states, int(spaces[1].n), numbering)
    _warn_of_changes(env)
    shapes = (getattr(inner, "shape", None), np.shape(getattr(inner, "desc", 0)))
    grids = [shape for shape in shapes if isinstance(shape, tuple) and len(shape) == 2 and math.prod(shape) == states]
    start = getattr(inner, "initial_state_distrib", None)
    return ToyText(table, outcomes, start, numbering, grids[0] if grids else None)


def _author(env: Any, method: str) -> type:
    """The class whose code runs for this method."""
    return next(cls for cls in type(env).__mro__ if method in vars(cls))


def _warn_of_changes(env: Any) -> None:
    """Any wrapper that has a `step` or a `reset` of its own may change something, if only at one state or late on."""
    import gymnasium

    changes = ["fickle_passenger"] * bool(getattr(env.unwrapped, "fickle_passenger", False))
    while isinstance(env, gymnasium.Wrapper):
        authors = {_author(env, "step"), _author(env, "reset")} - {gymnasium.Wrapper}
        if any(not (cls.__module__.startswith("gymnasium.") and cls.__name__ in _TRANSPARENT) for cls in authors):
            changes.append(type(env).__name__)
        env = env.env
    if changes:
        warn(
            f"the MDP is that of the environment's own table, which leaves out {listing(changes)}; put any change to "
            "rewards or moves into env.unwrapped.P, and pass env.unwrapped",
            UserWarning,
        )
    if not _author(env, "step").__module__.startswith(("gymnasium.", "dubio.")) and (fault := _disagreement(env)):
        warn(f"the MDP is that of the table P, but {type(env).__name__}.step does not follow it: {fault}", UserWarning)


def _disagreement(env: Any) -> str | None:
    """What a copy of a user's environment does, under random actions, that its table does not."""
    errors, first, count = [], env.action_space.start, env.action_space.n
    with suppress(Exception), seeded(0):  # it may have a table alone, or refuse to be copied
        trial, state = copy.deepcopy(env, {id(env.P): env.P}), None
        trial.render_mode = None
        for step, action in enumerate((first + np.random.randint(count, size=_TRIAL_STEPS)).tolist()):
            state = trial.reset(seed=step)[0] if state is None else state
            following, reward, ended, truncated, _ = trial.step(action)
            listed = [paid for p, to, paid, end in env.P[state][action] if p and (to, end) == (following, ended)]
            if not listed:
                return f"action {action} led from state {state} to {following}, with terminated={bool(ended)}"
            nearest = min(listed, key=lambda paid: abs(paid - reward))
            errors.append(0.0 if math.isclose(nearest, reward, rel_tol=1e-6) else float(reward - nearest))
            state = None if ended or truncated else following
    # A table may hold the mean of a noisy reward.
    differing = np.array([error for error in errors if error])
    if len(differing) < 2:
        return None
    noise = differing.std() / math.sqrt(len(differing))
    if abs(differing.mean()) > (5 if len(differing) > 30 else 1e6) * noise:
        return f"{len(differing)} of {len(errors)} steps paid {differing.mean():+.3g} beyond it on average"
    return None


def _tables(source: Any, states: int, actions: int, first: SpaceOffsets) -> tuple[Table, Outcomes]:
    from scipy.sparse import csr_array

    entries: list[tuple[float, float, float, bool]] = []
    indptr = np.zeros(states * actions + 1, np.int64)
    for row in range(states * actions):
        state, action = first.state + row // actions, first.action + row % actions
        try:
            entries += [(float(p), float(to), float(paid), bool(end)) for p, to, paid, end in source[state][action]]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"P[{state}][{action}] should list (probability, next state, reward, terminated): {error!r}"
            ) from None
        if len(entries) == indptr[row]:
            raise InputError(f"P[{state}][{action}] is empty; if the episode is over, list (1.0, {state}, 0.0, True)")
        indptr[row + 1] = len(entries)
    probs, targets, entry_rewards, terminates = np.array(entries, np.float64).reshape(-1, 4).T.copy()
    rows, targets = np.repeat(np.arange(states * actions), np.diff(indptr)), targets - first.state
    if (strange := ~np.isin(targets, np.arange(states))).any():
        target = targets[strange][0] + first.state
        raise InputError(
            f"{describe_rows(np.unique(rows[strange]), actions)} leads to {target:g}, which is not a state"
        )
    shape = states * actions, states
    whole = normalised(csr_array((probs, targets.astype(np.int32), indptr), shape), np.ones((states, actions), bool))
    weighted = np.where(whole.data > 0, entry_rewards, 0) * whole.data
    rewards = np.bincount(rows, weighted, shape[0]).reshape(states, actions)
    on = (terminates == 0) & (whole.data > 0)
    continuing = csr_array((whole.data[on], (rows[on], whole.indices[on])), shape)  # which sums repeated entries
    outcomes = Outcomes(Table.of(whole, rewards), entry_rewards, terminates != 0, np.zeros(states, bool))
    return Table.of(continuing, rewards), outcomes
