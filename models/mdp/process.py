"""The Markov decision process."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, require_finite
from dubio.core.errors import InputError, counted, listing
from dubio.core.settings import Discount, checked
from dubio.models.mdp import plotting, simulation, toy_text
from dubio.models.mdp.policies import SpaceOffsets, action_probs
from dubio.models.mdp.table import (
    Table,
    describe_rows,
    normalised,
    reward_rows,
    start_distribution,
    state_mask,
    transition_rows,
)


class MDP:
    """A finite Markov decision process, whose aim is the largest expected sum of `discount**step * reward`.

    Its S states and A actions are counted from 0. The transitions and rewards of terminal states and of forbidden
    actions are not read.

    Args:
        transitions: `[S, A, S]`, where `[s, a, t]` is the probability that action a leads from state s to state t; or
            `[S * A, S]`, dense or sparse, whose row `s * A + a` holds the same.
        rewards: `[S, A]`, or in the shape of `transitions` if they depend on the next state. Minus infinity forbids.
        discount: From 0 to 1.
        start: The first state, or a probability for each. With None, each simulation must be given one.
        terminal: The states at which an episode is over, as a list or a mask. Their value is 0.
        allowed: `[S, A]`, False for a forbidden action. None allows all.
    """

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        discount: float,
        *,
        start: Any = None,
        terminal: Any = (),
        allowed: Any = None,
    ) -> None:
        discount, matrix = checked(discount, Discount, "discount"), transition_rows(transitions)
        states, actions = matrix.shape[1], matrix.shape[0] // matrix.shape[1]
        means, by_target = reward_rows(rewards, states, actions)
        over = state_mask(() if terminal is None else terminal, states, "terminal")
        used = _allowed(allowed, states, actions) & ~np.isneginf(means) & ~over[:, None]
        matrix, entry_rewards = normalised(matrix, used), np.empty(0)
        if by_target is not None and matrix.nnz:
            rows = np.repeat(np.arange(states * actions, dtype=np.int32), np.diff(matrix.indptr))
            entry_rewards = np.where(matrix.data > 0, by_target[rows, matrix.indices], 0)
            means = np.bincount(rows, entry_rewards * matrix.data, states * actions).reshape(states, actions)
        means[~used] = -np.inf
        means[over] = 0
        table = Table.of(matrix, means)
        self._set(table, simulation.Outcomes(table, entry_rewards, np.empty(0, bool), over), discount, start)

    def _set(self, table: Table, outcomes: simulation.Outcomes, discount: float, start: Any) -> None:
        rewards = table.rewards
        if len(rows := np.flatnonzero(~(rewards < np.inf))):
            raise InputError(f"the reward of {describe_rows(rows, rewards.shape[1])} is {rewards.flat[rows[0]]}")
        if stuck := np.flatnonzero(np.isneginf(rewards).all(1)).tolist():
            raise InputError(f"no action is allowed in state {listing(stuck)}; allow one, or list it in terminal=")
        self._table, self._outcomes, self._discount = table, outcomes, discount
        self._start = None if start is None else start_distribution(start, len(rewards))
        self._can_end = bool(outcomes.terminal.any() or outcomes.terminates.any())
        largest = float(abs(rewards[np.isfinite(rewards)]).max())
        if largest > 1e100:
            raise InputError("rewards are limited to 1e100 either way; to forbid an action, use allowed= or -math.inf")
        # Each state's best reward comes first, so that one large penalty cannot hide that the others are tiny.
        self._reward_scale = float(abs(rewards.max(1)).max()) or largest or 1.0
        self._numbering = SpaceOffsets()
        self._shape: tuple[int, ...] | None = None

    @classmethod
    def from_env(cls, env: Any, discount: float, *, start: Any = None) -> "MDP":
        """The MDP of a Gymnasium environment `env`, or of its id, that has a toy-text table `env.unwrapped.P`.

        Nothing is earned after a transition that is marked as terminated. A time limit is no part of the MDP.
        `discount` is from 0 to 1, and `start` replaces the environment's own distribution of first states.
        """
        discount, found = checked(discount, Discount, "discount"), toy_text.read(env)
        mdp = cls.__new__(cls)
        mdp._set(found.table, found.outcomes, discount, found.start if start is None else start)
        mdp._numbering, mdp._shape = found.numbering, found.shape
        return mdp

    @classmethod
    def _unchecked(cls, table: Table, discount: float) -> "MDP":
        """For solving only: a table that dubio made, whose rows may sum to less than 1."""
        mdp = cls.__new__(cls)
        mdp._table, mdp._discount, mdp._can_end = table, discount, True
        mdp._reward_scale = float(abs(table.rewards.max(1)).max()) or 1.0
        return mdp

    @property
    def states(self) -> int:
        return self._table.rewards.shape[0]

    @property
    def actions(self) -> int:
        return self._table.rewards.shape[1]

    @property
    def discount(self) -> float:
        return self._discount

    @property
    def start(self) -> Tensor | None:
        """`[S]`: the probability of each first state, if that is known."""
        return None if self._start is None else torch.tensor(self._start)

    @property
    def rewards(self) -> Tensor:
        """`[S, A]`: the mean rewards, with minus infinity for a forbidden action."""
        return torch.tensor(self._table.rewards)

    @property
    def transitions(self) -> Any:
        """A sparse `[S * A, S]` copy. What a row lacks of 1 is the probability that the episode ends."""
        return self._table.matrix().copy()

    def action_values(self, values: Any) -> Tensor:
        """`[S, A]`: the reward plus the discounted mean of `values` `[S]` at the next state. Greedy is `argmax(1)`."""
        following = self._table.matrix() @ self._values(values, "values")
        return torch.from_numpy(self._table.rewards + self.discount * following.reshape(self.states, -1))

    def simulate(
        self, policy: Any, episodes: int = 1000, seed: int = 0, *, steps: int | None = None, start: Any = None
    ) -> Tensor:
        """`[episodes]`: the discounted return of each episode. A finite-horizon solution also earns its final value.

        Args:
            policy: A solution, actions `[S]`, probabilities `[S, A]`, or a fixed function from state to action.
            episodes: How many to simulate.
            seed: Fixes the episodes.
            steps: The most in an episode. With None it runs until it ends, or the discount has fallen below 1e-9.
            start: The first state, or a probability for each. None is the MDP's own.
        """
        return self._simulator(policy, start, seed).returns(episodes, steps)

    def rollout(self, policy: Any, steps: int = 100, seed: int = 0, *, start: Any = None) -> simulation.Rollout:
        """One episode of `policy`, of at most `steps` steps. `seed` and `start` are as in `simulate`."""
        return self._simulator(policy, start, seed).rollout(steps)

    def plot(self, values: Any, policy: Any = None, *, shape: tuple[int, int] | None = None, axes: Any = None) -> Any:
        """Draw `values` `[S]` as colours and `policy` as arrows, or both from a solution. Returns the `axes`.

        The states fill a grid of `shape` (rows, columns) row by row. A toy-text grid knows its own shape.
        """
        if hasattr(values, "policy"):
            values, policy = values.values, values if policy is None else policy
        probs = None if policy is None else action_probs(policy, self._table.rewards, self._numbering)
        grid = self._shape if shape is None else shape
        return plotting.draw(self._outcomes.table, self._start, self._values(values, "values"), probs, grid, axes)

    def _simulator(self, policy: Any, start: Any, seed: int) -> simulation.Simulator:
        start = self._start if start is None else start_distribution(start, self.states)
        return simulation.Simulator(self._outcomes, self.discount, self._numbering, start, policy, seed)

    def _values(self, values: Any, name: str) -> np.ndarray:
        vector = as_tensor(values, name)
        if vector.shape != (self.states,):
            raise InputError(f"{name} has shape {tuple(vector.shape)}, but there are {self.states} states")
        require_finite(vector, name)
        return vector.numpy()

    def __repr__(self) -> str:
        return f"MDP({counted(self.states, 'state')}, {counted(self.actions, 'action')}, discount={self.discount})"


def _allowed(allowed: Any, states: int, actions: int) -> np.ndarray:
    if allowed is None:
        return np.ones((states, actions), bool)
    mask = as_tensor(allowed, "allowed").numpy()
    if mask.shape != (states, actions) or not np.isin(mask, (0, 1)).all():
        raise InputError(f"allowed must be True or False in the shape {(states, actions)}; its shape is {mask.shape}")
    return mask != 0
