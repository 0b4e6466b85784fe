"""The transitions that an agent has seen, in the units that its model is given."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.protocols import Transition
from dubio.agents.control.spaces import Actions, DiscreteActions

WILD = 30.0  # times the range of nearly all readings: a sensor's fault, and no state
_RARE = 0.03


class Experience(NamedTuple):
    """N transitions. `actions` `[N, A]` are in the environment's units, or one-hot.

    `previous` `[N]` is the earlier row that each follows in its episode, or -1. None means that all stand alone.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor
    previous: np.ndarray | None = None


class TransitionLog:
    """Every transition so far, one to a row."""

    def __init__(self, size: int, actions: Actions) -> None:
        self._size, self._actions = size, actions
        self._rows: list[np.ndarray] = []
        self._running: dict[int, tuple[int, np.ndarray]] = {}  # each environment's last row, and where that led

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, transition: Transition) -> None:
        discrete = isinstance(self._actions, DiscreteActions)
        choice = np.arange(self._actions.size) == transition.choice if discrete else transition.choice
        last, reached = self._running.pop(transition.env_index, (-1, transition.state))
        outcome = [transition.reward, transition.terminated, last if np.array_equal(reached, transition.state) else -1]
        if not (transition.terminated or transition.truncated):
            self._running[transition.env_index] = len(self._rows), transition.next_state
        self._rows.append(np.concatenate([transition.state, choice, transition.next_state, outcome], dtype=np.float64))

    def snapshot(self) -> np.ndarray:
        return np.array(self._rows)

    def restore(self, snapshot: np.ndarray) -> None:
        if snapshot.ndim == 2 and snapshot.shape[1] == 2 * self._size + self._actions.size + 2:  # from before links
            snapshot = np.pad(snapshot, ((0, 0), (0, 1)), constant_values=-1)
        self._rows, self._running = list(snapshot), {}

    def experience(self) -> Experience:
        sizes = [self._size, self._actions.size, self._size, 1, 1, 1]
        states, choices, following, rewards, ended, previous = torch.from_numpy(self.snapshot()).split(sizes, 1)
        actions = self._actions.features(choices)
        states, following = _without_spikes(states, following, ended > 0)
        return Experience(states, actions, rewards[:, 0], following, ended[:, 0] > 0, previous[:, 0].long().numpy())


def _without_spikes(states: Tensor, following: Tensor, ended: Tensor) -> tuple[Tensor, Tensor]:
    """A reading that is very far from the rest, and from the other end of its step, is replaced by that other."""
    ordered, rare = states.sort(0).values, int(_RARE * len(states))
    middle, bulk = ordered[len(states) // 2], ordered[-1 - rare] - ordered[rare]
    before, after = (states - middle).abs(), (following - middle).abs()
    reach = (WILD * bulk).where(bulk > 0, torch.inf)
    wild_before, wild_after = before > reach.maximum(WILD * after), (after > reach.maximum(WILD * before)) & ~ended
    twice = ((states == following) & (before > reach)) & (wild_before | wild_after).any(0)
    return following.where(wild_before, middle.where(twice, states)), states.where(
        wild_after, middle.where(twice, following)
    )
