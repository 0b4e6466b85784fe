"""What the solvers return: policies made of alpha vectors, and plans that add bounds on the best value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.protocols import Policy
from dubio.agents.pomdp.simulation import simulate, steps_until
from dubio.core.settings import Count, checked
from dubio.core.storage import Saveable
from dubio.models import POMDP
from dubio.models.pomdp.arrays import as_beliefs

Block = tuple[np.ndarray, np.ndarray, np.ndarray]  # W states, vectors `[K, W]` over them, and K actions
_SCORES = 2**19  # at once


@dataclass(frozen=True, eq=False, repr=False)
class BeliefPolicy(Policy, kind="belief_policy"):
    """Takes the action of the alpha vector that is highest at the belief.

    Vectors are kept in blocks, each over the states that matter to it. Elsewhere they stand at `_floor`.
    """

    _blocks: tuple[Block, ...]
    _floor: float
    _size: int

    def __call__(self, observation: Any) -> Any:
        """The position of the action for the belief `observation` `[S]`, or a tensor of them for `[N, S]`."""
        return self._answer(observation, 1)

    def value(self, belief: Any) -> Any:
        """What the policy earns at least, on average, from a `belief` `[S]` or from each of `[N, S]`."""
        return self._answer(belief, 0)

    @property
    def vectors(self) -> Tensor:
        """`[K, S]`: the alpha vectors."""
        parts = [np.full((len(vectors), self._size), self._floor) for _, vectors, _ in self._blocks]
        for part, (states, vectors, _) in zip(parts, self._blocks, strict=True):
            part[:, states] = vectors
        return torch.from_numpy(np.concatenate(parts))

    @property
    def actions(self) -> Tensor:
        """`[K]`: each vector's action."""
        return torch.from_numpy(np.concatenate([actions for *_, actions in self._blocks]))

    def _answer(self, belief: Any, part: int) -> Any:
        beliefs = as_beliefs(belief, self._size)
        found = self._best(np.atleast_2d(beliefs))[part]
        return found.item() if beliefs.ndim == 1 else torch.from_numpy(found)

    @cached_property
    def _members(self) -> Any:
        """`[blocks, S]`, true where a block has a state."""
        from scipy.sparse import csr_array

        states = [states for states, *_ in self._blocks]
        bounds = np.cumsum([0, *map(len, states)])
        return csr_array((np.ones(bounds[-1]), np.concatenate(states), bounds), (len(states), self._size))

    def _best(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, chosen = np.full(len(beliefs), -np.inf), np.zeros(len(beliefs), np.int64)
        masses = self._members @ beliefs.T
        for block in np.flatnonzero(masses.any(1)):
            (states, vectors, actions), touching = self._blocks[block], np.flatnonzero(masses[block])
            batch = max(32, _SCORES // len(vectors))
            for first in range(0, len(touching), batch):
                rows = touching[first : first + batch]
                scores = beliefs[rows[:, None], states] @ vectors.T
                best = scores.argmax(1)
                tops = scores[np.arange(len(rows)), best]
                if len(states) < self._size:
                    tops += self._floor * (1 - masses[block, rows])
                better = tops > values[rows]
                values[rows[better]], chosen[rows[better]] = tops[better], actions[best[better]]
        return values, chosen

    def _state(self) -> dict[str, Any]:
        return {name.removeprefix("_"): value for name, value in super()._state().items()}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> "BeliefPolicy":
        return cls(state["blocks"], state["floor"], state["size"])

    def __repr__(self) -> str:
        return f"BeliefPolicy(vectors={len(self.actions)}, states={self._size})"


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Saveable, kind="pomdp_plan"):
    """From the start belief of `pomdp`, `policy` earns at least `lower` on average, and none earns more than `upper`.

    `history` is `[N, 3]`: a count of backups, and the two bounds at that time. `converged` says whether they met.
    """

    pomdp: POMDP
    policy: BeliefPolicy
    lower: float
    upper: float
    converged: bool
    history: Tensor

    @property
    def backups(self) -> int:
        """The work done, in the units of `backups=`."""
        return int(self.history[-1, 0])

    def simulate(self, episodes: int = 1000, *, steps: int | None = None, seed: int = 0) -> Tensor:
        """`[episodes]` discounted returns for a `seed`. With no `steps`, each runs until the discount is 1e-5."""
        steps = steps_until(1e-5, self.pomdp, "steps") if steps is None else checked(steps, Count, "steps")
        return simulate(self.pomdp, lambda beliefs, _: self.policy._best(beliefs)[1], episodes, steps, seed)

    def __repr__(self) -> str:
        return f"Plan(lower={self.lower:.7g}, upper={self.upper:.7g}, backups={self.backups}, policy={self.policy})"


@dataclass(frozen=True, eq=False, repr=False)
class FinitePlan(Saveable, kind="pomdp_finite_plan"):
    """The best way to act for `len(policies)` steps: `policies[t]` is for step t, counted from 0."""

    pomdp: POMDP
    policies: tuple[BeliefPolicy, ...]

    @property
    def value(self) -> float:
        """The mean discounted return from the start belief."""
        return self.policies[0].value(self.pomdp._start)

    def simulate(self, episodes: int = 1000, *, seed: int = 0) -> Tensor:
        """`[episodes]` discounted returns for a `seed`."""
        policies = self.policies
        return simulate(self.pomdp, lambda beliefs, t: policies[t]._best(beliefs)[1], episodes, len(policies), seed)

    def __repr__(self) -> str:
        return f"FinitePlan(value={self.value:.7g}, horizon={len(self.policies)})"
