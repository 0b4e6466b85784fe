"""What an agent remembers of an episode: its last observations and actions, and an estimate of the disturbance.

A row is `[state, action]` and then the same for each earlier step, the latest first. Before its first step, a plant is
taken to have been at its first observation, under a resting action.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from dubio.agents.model_based.experience import Experience
from dubio.native.jit import native_in_place

# A disturbance's variance when an episode begins, and what each step adds to it, where the noise's variance is 1.
DRIFTS = ((0.0, 0.0), (0.03, 0.015**2), (0.5, 0.05**2), (5.0, 0.2**2), (50.0, 0.7**2))
_SETTLED = 300  # steps after which the filter's gain is constant
_RARE, _LARGE = 0.1, 0.3  # a setpoint changes on fewer than this share of steps, and by more than this many sds


@cache
def kalman_gains(drift: int, history: int) -> np.ndarray:
    """For a random walk that is seen through noise, by the episode's age. It waits until the history is real."""
    (variance, growth), gains = DRIFTS[drift], np.zeros(history + _SETTLED)
    for age in range(history, len(gains)):
        gains[age] = variance / (variance + 1)
        variance = gains[age] + growth
    return gains


@native_in_place
def _filter(values: Any, previous: Any, gains: Any, estimates: Any) -> None:
    for row in range(len(values)):
        last = previous[row]
        if last >= 0:
            for j in range(values.shape[1]):
                estimates[row, j] = estimates[last, j] + gains[last, j] * (values[last, j] - estimates[last, j])


@dataclass(frozen=True, eq=False)
class Episodes:
    """N transitions as arrays, each with the row that came before it in its episode, or -1."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    changes: np.ndarray
    ended: np.ndarray
    previous: np.ndarray

    @classmethod
    def of(cls, data: Experience) -> "Episodes":
        states, actions, rewards, following, ended = (part.numpy() for part in data[:5])
        previous = np.full(len(states), -1) if data.previous is None else data.previous
        return cls(states, actions, rewards, following - states, ended, previous)

    @cached_property
    def ages(self) -> np.ndarray:
        ages = [0] * len(self.previous)
        for row, last in enumerate(self.previous.tolist()):
            ages[row] = 0 if last < 0 else ages[last] + 1
        return np.array(ages)

    @cached_property
    def firsts(self) -> np.ndarray:
        """The row with which each row's episode began."""
        firsts = list(range(len(self.previous)))
        for row, last in enumerate(self.previous.tolist()):
            firsts[row] = row if last < 0 else firsts[last]
        return np.array(firsts)

    @cached_property
    def in_order(self) -> np.ndarray:
        """The rows, episode by episode."""
        return np.argsort(self.firsts, kind="stable")

    @cached_property
    def following(self) -> np.ndarray:
        following, linked = np.full(len(self.previous), -1), self.previous >= 0
        following[self.previous[linked]] = np.flatnonzero(linked)
        return following

    @cached_property
    def setpoints(self) -> np.ndarray:
        """`[D]`: the columns that keep still but for rare jumps. Flags and coarse sensors are not among them."""
        changes = np.abs(self.changes[~self.ended])
        jumps, flags = (changes > 0).sum(0), np.isin(self.states, (0, 1)).all(0)
        large = changes.sum(0) > _LARGE * self.states.std(0) * jumps
        return (jumps == 0) | ((jumps < _RARE * len(changes)) & large & ~flags)

    @cached_property
    def usable(self) -> np.ndarray:
        """The steps that show the plant alone: no setpoint jumped, and the episode went on."""
        return ~self.ended & ~self.changes[:, self.setpoints].any(1)

    @cached_property
    def ordinary(self) -> np.ndarray:
        """All steps but upsets, which follow a reward that is below the usual and below that of any episode's start."""
        rewards = self.rewards[np.where(self.previous >= 0, self.previous, np.arange(len(self.previous)))]
        return rewards >= min(rewards.mean(), np.median(rewards), rewards[self.previous < 0].min())

    def rows(self, history: int, rest: np.ndarray) -> np.ndarray:
        now, at = np.hstack([self.states, self.actions]), np.arange(len(self.states))
        blocks = [now]
        for _ in range(history):
            known = self.previous[at] >= 0
            at = np.where(known, self.previous[at], at)
            blocks.append(now[at])
            blocks[-1][~known, self.states.shape[1] :] = rest
        return np.hstack(blocks)

    def gains(self, drift: int, history: int) -> np.ndarray:
        return kalman_gains(drift, history).take(self.ages, mode="clip") * self.usable

    def disturbances(self, residuals: np.ndarray, drifts: Any, history: int) -> np.ndarray:
        """What the filter has made of the `residuals` `[N, L]` of each row's earlier steps, for one drift or for L."""
        estimates = np.zeros(residuals.shape)
        gains = np.stack([self.gains(drift, history) for drift in np.ravel(drifts).tolist()], 1) + estimates
        _filter(np.ascontiguousarray(residuals), self.previous, gains, estimates)
        return estimates


class Memory(NamedTuple):
    """A running episode: the latest `row`, whose action may be yet to come, and the disturbance `[D]`."""

    row: np.ndarray
    disturbance: np.ndarray
    age: int = 0
    covariance: np.ndarray | None = None  # of an observer's state
    withheld: Any = 0.0  # [D]: what the latest reading was off by, where a prediction stands in for it
    surprise: Any = 0.0  # [D]: the size of recent misses that were believed
    biases: Any = 0.0  # [2, D]: moving averages that show a new load
    doubt: Any = 0.0  # [D]: the variance that a new load has added to the disturbance, where the noise's is 1
    innovation: Any = 0.0  # [D]: what the latest reading was off by
    scatter: Any = 0.0  # [D]: the sensors' variance of late
    misses: Any = 0.0  # [D]: the share of recent readings that were further off than training's
    run: int = 0  # steps in a row that were passed over; with no history, those that the model has missed alike

    @classmethod
    def at(cls, state: np.ndarray, history: int, rest: np.ndarray) -> "Memory":
        """It holds at least the last action, which a limit on the rate needs."""
        return cls(np.tile(np.concatenate([state, rest]), max(history, 1) + 1), np.zeros(len(state)))

    def acted(self, action: np.ndarray) -> "Memory":
        row, size = self.row.copy(), len(self.disturbance)
        row[size : size + len(action)] = action
        return self._replace(row=row)

    def observed(self, state: np.ndarray, width: int) -> "Memory":
        row = np.concatenate([state, self.row[len(state) : width], self.row[:-width]])
        return self._replace(row=row, age=self.age + 1)
