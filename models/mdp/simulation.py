"""Episodes of a policy in an MDP."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, counted, warn
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked
from dubio.models.mdp.policies import chances_of, schedule_of
from dubio.models.mdp.table import Table, start_law
from dubio.native.jit import native

if TYPE_CHECKING:
    from dubio.models.mdp.process import MDP

MAX_COUNT = 100_000_000  # episodes in a call, and steps in an episode
_LONGEST = 1_000_000  # steps, unless more are asked for
_STEPS_IN_A_CALL = 5_000_000


class Outcomes(NamedTuple):
    """All that can follow an action, endings included. An empty array says that the entries do not differ."""

    table: Table
    payoffs: np.ndarray  # each entry's reward
    last: np.ndarray  # whether each entry ends the episode
    terminal: np.ndarray  # [S]


@dataclass(frozen=True, eq=False)
class Rollout:
    """One episode of T steps: `states` `[T + 1]`, and `actions` and `rewards` `[T]`."""

    states: Tensor
    actions: Tensor
    rewards: Tensor


@native
def _play(
    outcomes: Any,
    ladder: Any,
    schedule: Any,
    finals: Any,
    discount: float,
    steps: int,
    firsts: Any,
    rng: Any,
    totals: Any,
    path: Any,
) -> tuple[int, int, int]:
    """Fills some of `totals`. Gives how many, how many of those were cut off, and the length of the last."""
    (starts, targets, chances, rewards), payoffs, last, terminal = outcomes
    episode = cut = work = step = 0
    while episode < len(totals) and work < _STEPS_IN_A_CALL:
        state, step, weight, over = firsts[episode], 0, 1.0, terminal[firsts[episode]]
        while step < steps and not over:
            if len(schedule):
                action = schedule[step, state]
            else:
                action, draw = 0, rng.random()
                while ladder[state, action] <= draw:
                    action += 1
            row = state * rewards.shape[1] + action
            entry, draw = 0, rng.random()
            for candidate in range(np.int64(starts[row]), np.int64(starts[row + 1])):
                if chances[candidate] > 0:
                    entry, draw = candidate, draw - chances[candidate]
                    if draw < 0:
                        break
            reward = payoffs[entry] if len(payoffs) else rewards[state, action]
            state = np.int64(targets[entry])
            if len(path):
                path[step, 0], path[step, 1], path[step, 2] = state, action, reward
            totals[episode] += weight * reward
            step, weight = step + 1, weight * discount
            over = terminal[state] or (len(last) > 0 and last[entry])
        if len(schedule) and step == len(schedule) and not over:
            totals[episode] += weight * finals[state]
        episode, cut, work = episode + 1, cut + (not over), work + step + 1
    return episode, cut, step


def _unpaid(outcomes: Outcomes, chances: np.ndarray) -> np.ndarray:
    """`[S]`: the states from which the policy `chances` `[S, A]` is never paid anything again."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra

    (starts, targets, odds, rewards), payoffs, last, _ = outcomes
    rows, (states, actions) = np.repeat(np.arange(rewards.size), np.diff(starts)), rewards.shape
    taken = (chances.ravel()[rows] > 0) & (odds > 0)
    paying = np.unique(rows[taken & ((payoffs if len(payoffs) else rewards.ravel()[rows]) != 0)] // actions)
    onward = taken & ~last if len(last) else taken
    backwards = csr_array((odds[onward], (targets[onward], rows[onward] // actions)), (states, states))
    return np.isinf(dijkstra(backwards, indices=paying, unweighted=True, min_only=True))


class _Player:
    """With `resting`, an episode is also over once nothing more can be paid."""

    def __init__(self, mdp: "MDP", policy: Any, steps: int, start: Any, seed: int, resting: bool = False) -> None:
        self._law = mdp._start if start is None else start_law(start, mdp.states)
        if self._law is None:
            raise InputError("the first state is not known: pass start=, a state or a probability for each")
        schedule, self._rng = schedule_of(mdp, policy), numpy_stream(seed, "simulation")
        self.planned, outcomes = schedule is not None, mdp._outcomes
        if schedule is None:
            chances, schedule, finals = chances_of(mdp, policy), np.empty((0, 0), np.int64), np.empty(0)
            ladder = chances.cumsum(1)
            ladder /= ladder[:, -1:].copy()
            if resting:
                outcomes = outcomes._replace(terminal=_unpaid(outcomes, chances))
        else:
            ladder, steps, finals = np.empty((0, 0)), min(steps, len(schedule)), policy.values[-1].numpy()
        self._fixed = outcomes, ladder, schedule, finals, mdp.discount, steps

    def firsts(self, episodes: int) -> np.ndarray:
        assert self._law is not None
        return self._rng.choice(len(self._law), episodes, p=self._law)

    def play(self, firsts: np.ndarray, totals: np.ndarray, path: np.ndarray) -> tuple[int, int, int]:
        return _play(*self._fixed, firsts, self._rng, totals, path)


def checked_count(value: Any, name: str) -> int:
    if (count := checked(value, Count, name)) > MAX_COUNT:
        raise InputError(f"{name} cannot be {count:,}: the limit is {MAX_COUNT:,}")
    return count


def returns(mdp: "MDP", policy: Any, episodes: int, steps: int | None, start: Any, seed: int) -> Tensor:
    faded = math.inf if mdp.discount == 1 else 1 + math.log(1e-9) / math.log(max(mdp.discount, 1e-300))
    limit = int(min(faded, _LONGEST)) if steps is None else checked_count(steps, "steps")
    totals = np.zeros(checked_count(episodes, "episodes"))
    player = _Player(mdp, policy, limit, start, seed, resting=steps is None and faded > _LONGEST)
    firsts, done, cut = player.firsts(len(totals)), 0, 0
    with progress("simulating", len(totals), "episode") as bar:
        while done < len(totals):
            played, unfinished, _ = player.play(firsts[done:], totals[done:], np.empty((0, 3)))
            done, cut = done + played, cut + unfinished
            bar.update(played)
    if cut and steps is None and faded > _LONGEST and not player.planned:
        warn(f"{counted(cut, 'episode')} had not ended after {_LONGEST:,} steps, and got cut off", UserWarning)
    return torch.from_numpy(totals)


def rollout(mdp: "MDP", policy: Any, steps: int, start: Any, seed: int) -> Rollout:
    steps = checked_count(steps, "steps")
    player, path = _Player(mdp, policy, steps, start, seed), np.empty((steps, 3))
    first = player.firsts(1)
    states, actions, rewards = torch.tensor(path[: player.play(first, np.zeros(1), path)[2]]).T
    return Rollout(torch.cat([torch.from_numpy(first), states.long()]), actions.long(), rewards.contiguous())
