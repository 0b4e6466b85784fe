"""The transitions that an agent has seen, in the units that its model is given."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.protocols import Transition
from dubio.agents.control.spaces import Actions, DiscreteActions


class Experience(NamedTuple):
    """N transitions. `actions` `[N, A]` are in the environment's units, or one-hot."""

    states: Tensor
    actions: Tensor
    rewards: Tensor
    next_states: Tensor
    terminated: Tensor


class TransitionLog:
    """Every transition so far, one to a row."""

    def __init__(self, size: int, actions: Actions) -> None:
        self._size, self._actions = size, actions
        self._rows: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, transition: Transition) -> None:
        discrete = isinstance(self._actions, DiscreteActions)
        choice = np.arange(self._actions.size) == transition.choice if discrete else transition.choice
        outcome = [transition.reward, transition.terminated]
        self._rows.append(np.concatenate([transition.state, choice, transition.next_state, outcome], dtype=np.float64))

    def snapshot(self) -> np.ndarray:
        return np.array(self._rows)

    def restore(self, snapshot: np.ndarray) -> None:
        self._rows = list(snapshot)

    def experience(self) -> Experience:
        sizes = [self._size, self._actions.size, self._size, 1, 1]
        states, choices, following, rewards, ended = torch.from_numpy(self.snapshot()).split(sizes, 1)
        return Experience(states, self._actions.features(choices), rewards[:, 0], following, ended[:, 0] > 0)
