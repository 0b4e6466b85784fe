"""Episodes of a policy in an MDP."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted, warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.models.mdp.policies import SpaceOffsets, action_probs, schedule_of
from dubio.models.mdp.table import Table
from dubio.native.jit import native

MAX_COUNT = 100_000_000  # episodes in a call, and steps in an episode
_MAX_DEFAULT_STEPS = 1_000_000  # steps, unless more are asked for
_STEPS_IN_A_CALL = 5_000_000


class Outcomes(NamedTuple):
    """All that can follow an action, endings included. An empty array says that the entries do not differ."""

    table: Table
    entry_rewards: np.ndarray  # each entry's reward
    terminates: np.ndarray  # whether each entry ends the episode
    terminal: np.ndarray  # [S]


@dataclass(frozen=True, eq=False)
class Rollout:
    """One episode of T steps: `states` `[T + 1]`, and `actions` and `rewards` `[T]`."""

    states: Tensor
    actions: Tensor
    rewards: Tensor


@native
def _run_episodes(
    outcomes: Any, policy: Any, discount: float, steps: int, rng: Any, first_states: Any, totals: Any, path: Any
) -> tuple[int, int, int]:
    """Fills some of `totals`. Gives how many, how many of those were truncated, and the length of the last."""
    (indptr, targets, probs, rewards), entry_rewards, terminates, terminal = outcomes
    policy_cdf, schedule, final_values = policy
    steps = min(steps, len(schedule)) if len(schedule) else steps
    episode = truncated = work = step = 0
    while episode < len(totals) and work < _STEPS_IN_A_CALL:
        state, step, weight, terminated = first_states[episode], 0, 1.0, terminal[first_states[episode]]
        while step < steps and not terminated:
            if len(schedule):
                action = schedule[step, state]
            else:
                action, draw = 0, rng.random()
                while policy_cdf[state, action] <= draw:
                    action += 1
            row = state * rewards.shape[1] + action
            entry, draw = 0, rng.random()
            for candidate in range(np.int64(indptr[row]), np.int64(indptr[row + 1])):
                if probs[candidate] > 0:
                    entry, draw = candidate, draw - probs[candidate]
                    if draw < 0:
                        break
            reward = entry_rewards[entry] if len(entry_rewards) else rewards[state, action]
            state = np.int64(targets[entry])
            if len(path):
                path[step, 0], path[step, 1], path[step, 2] = state, action, reward
            totals[episode] += weight * reward
            step, weight = step + 1, weight * discount
            terminated = terminal[state] or (len(terminates) > 0 and terminates[entry])
        if len(schedule) and step == len(schedule) and not terminated:
            totals[episode] += weight * final_values[state]
        episode, truncated, work = episode + 1, truncated + (not terminated), work + step + 1
    return episode, truncated, step


def _zero_value_states(outcomes: Outcomes, probs: np.ndarray) -> np.ndarray:
    """`[S]`: the states from which every further reward of the policy `probs` `[S, A]` is zero."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    (_, targets, move_probs, rewards), entry_rewards, terminates, _ = outcomes
    rows, (states, actions) = outcomes.table.rows(), rewards.shape
    taken = (probs.ravel()[rows] > 0) & (move_probs > 0)
    rewarding = np.unique(
        rows[taken & ((entry_rewards if len(entry_rewards) else rewards.ravel()[rows]) != 0)] // actions
    )
    onward = taken & ~terminates if len(terminates) else taken
    backwards = csr_array((move_probs[onward], (targets[onward], rows[onward] // actions)), (states, states))
    return np.isinf(dijkstra(backwards, indices=rewarding, unweighted=True, min_only=True))


def checked_count(value: Any, name: str) -> int:
    if (count := checked(value, Count, name)) > MAX_COUNT:
        raise InputError(f"{name} cannot be {count:,}: the limit is {MAX_COUNT:,}")
    return count


class Simulator:
    """Runs one policy from the first-state distribution `start`."""

    def __init__(
        self, outcomes: Outcomes, discount: float, offsets: SpaceOffsets, start: Any, policy: Any, seed: int
    ) -> None:
        if start is None:
            raise InputError("the first state is not known: pass start=, a state or a probability for each")
        self._outcomes, self._discount, self._start = outcomes, discount, start
        self._rng, self._probs = numpy_stream(seed, "simulation"), None
        if (schedule := schedule_of(policy, outcomes.table.rewards)) is None:
            self._probs = action_probs(policy, outcomes.table.rewards, offsets)
            cdf = self._probs.cumsum(1)
            self._policy = cdf / cdf[:, -1:], np.empty((0, 0), np.int64), np.empty(0)
        else:
            self._policy = np.empty((0, 0)), schedule, policy.values[-1].numpy()

    def returns(self, episodes: int, steps: int | None) -> Tensor:
        discount, outcomes = self._discount, self._outcomes
        horizon = math.inf if discount == 1 else 1 + math.log(1e-9) / math.log(max(discount, 1e-300))
        limit = int(min(horizon, _MAX_DEFAULT_STEPS)) if steps is None else checked_count(steps, "steps")
        if unbounded := steps is None and horizon > _MAX_DEFAULT_STEPS and self._probs is not None:
            outcomes = outcomes._replace(terminal=_zero_value_states(outcomes, self._probs))
        totals = np.zeros(checked_count(episodes, "episodes"))
        first_states, done, truncated = self._rng.choice(len(self._start), len(totals), p=self._start), 0, 0
        with progress("simulating", len(totals), "episode") as bar:
            while done < len(totals):
                finished, cut_off, _ = self._run(outcomes, limit, first_states[done:], totals[done:], np.empty((0, 3)))
                done, truncated = done + finished, truncated + cut_off
                bar.update(finished)
        if truncated and unbounded:
            warn(f"{counted(truncated, 'episode')} had not ended after {limit:,} steps, and got cut off", UserWarning)
        return torch.from_numpy(totals)

    def rollout(self, steps: int) -> Rollout:
        path, first = np.empty((checked_count(steps, "steps"), 3)), self._rng.choice(len(self._start), 1, p=self._start)
        length = self._run(self._outcomes, len(path), first, np.zeros(1), path)[2]
        states, actions, rewards = torch.tensor(path[:length]).T
        return Rollout(torch.cat([torch.from_numpy(first), states.long()]), actions.long(), rewards.contiguous())

    def _run(self, outcomes: Outcomes, steps: int, *arrays: np.ndarray) -> tuple[int, int, int]:
        return _run_episodes(outcomes, self._policy, self._discount, steps, self._rng, *arrays)
