"""What all tabular agents share: states as row numbers, the greedy choice, and the policy that a table holds."""

import math
from abc import ABC
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import AfterValidator
from torch import Tensor

from dubio.agents.control.protocols import Agent, Policy
from dubio.agents.control.spaces import DiscreteActions
from dubio.core.errors import InputError, warn
from dubio.core.records import Record
from dubio.core.settings import Discount
from dubio.native.jit import native_in_place

MAX_PAIRS = 10_000_000
Probability = Discount
Schedule = Callable[..., Any]


def _below_one(discount: float) -> float:
    if discount == 1:
        raise ValueError("this agent needs a discount below 1, or what it has not yet tried could be worth any amount")
    return discount


DiscountBelowOne = Annotated[Discount, AfterValidator(_below_one)]


def _ranges(space: spaces.Space) -> list[tuple[int, int]]:
    if isinstance(space, spaces.Discrete):
        return [(int(space.start), int(space.n))]
    if isinstance(space, spaces.MultiDiscrete):
        return list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
    if isinstance(space, spaces.MultiBinary):
        return [(0, 2)] * math.prod(space.shape)
    if isinstance(space, spaces.Tuple):
        return [found for part in space for found in _ranges(part)]
    raise InputError(
        f"a tabular agent cannot use observations in {space}; use Discrete, MultiDiscrete, MultiBinary or a Tuple of "
        "those, or bin a Box with gymnasium.wrappers.DiscretizeObservation"
    )


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part) if isinstance(part, tuple | list | np.ndarray | Tensor) else (part,)
    else:
        yield from value.ravel().tolist() if isinstance(value, np.ndarray | Tensor) else (value,)


@dataclass(frozen=True, eq=False)
class StateIndex(Record, kind="table_states"):
    """Numbers the observations from 0. `ranges` has the start and size of each part, and the last varies fastest."""

    ranges: tuple[tuple[int, int], ...]

    @cached_property
    def size(self) -> int:
        return math.prod(size for _, size in self.ranges)

    def encode(self, observation: Any) -> int:
        parts, state = (observation,) if isinstance(observation, int | np.integer) else _leaves(observation), 0
        try:
            for part, (start, size) in zip(parts, self.ranges, strict=True):
                if not (start <= part < start + size and part == int(part)):
                    raise ValueError
                state = state * size + int(part) - start
        except (TypeError, ValueError):
            wanted = ", ".join(f"{start} to {start + size - 1}" for start, size in self.ranges)
            raise InputError(f"the observation {observation!r:.200} does not fit the space of {wanted}") from None
        return state


class TabularAgent(Agent, ABC):
    def _spaces(self, observations: spaces.Space, actions: spaces.Space) -> tuple[StateIndex, DiscreteActions]:
        states = StateIndex(tuple(_ranges(observations)))
        if not isinstance(actions, spaces.Discrete):
            raise InputError(f"a tabular agent needs Discrete actions, not {actions}")
        if states.size * int(actions.n) > MAX_PAIRS:
            raise InputError(f"a table for {observations} has more than the limit of {MAX_PAIRS:,} states and actions")
        return states, DiscreteActions(int(actions.n), int(actions.start))


@dataclass(frozen=True, eq=False, repr=False)
class TablePolicy(Policy, kind="table_policy"):
    """Takes the action with the highest of `action_values` `[S, A]`.

    Those are NaN for an action that was never tried. In a state that was never seen, it takes the first action.
    """

    action_values: Tensor
    _states: StateIndex
    _actions: DiscreteActions

    @cached_property
    def _choices(self) -> np.ndarray:
        return self.action_values.nan_to_num(nan=-math.inf).argmax(1).numpy()

    def __call__(self, observation: Any) -> Any:
        return self._actions.action(self._choices[self._states.encode(observation)])

    def value(self, observation: Any) -> float:
        """The estimated discounted return from here."""
        state = self._states.encode(observation)
        return float(self.action_values[state, self._choices[state]])

    def __repr__(self) -> str:
        seen = int((~self.action_values.isnan()).any(1).sum())
        return f"TablePolicy({seen} of {self._states.size} states seen, {self._actions.size} actions)"


@native_in_place
def epsilon_greedy(q_values: Any, epsilon: float, draw: float) -> int:
    """Any action with probability `epsilon`, and else any of the best. `draw` is uniform in [0, 1)."""
    if draw < epsilon:
        return min(int(draw / epsilon * len(q_values)), len(q_values) - 1)
    best, ties = -np.inf, 0
    for value in q_values:
        best, ties = max(best, value), 1 if value > best else ties + (value == best)
    skips = min(int((draw - epsilon) / (1 - epsilon) * ties), ties - 1)
    for action in range(len(q_values)):
        skips -= q_values[action] == best
        if skips < 0:
            return action
    return 0


def scheduled(setting: float | Schedule, count: int, name: str) -> float:
    """A constant, or what the user's function gives for `count`."""
    if not callable(setting):
        return setting
    value = setting(count)
    with suppress(TypeError, ValueError):
        if 0 <= (number := float(value)) <= 1:
            return number
    raise InputError(f"{name} gave {value!s:.80} for the count {count}, but it must be from 0 to 1")


def exploration_rate(epsilon: float | Schedule | None, visits: int) -> float:
    return 0.5 / math.sqrt(1 + visits / 400) if epsilon is None else scheduled(epsilon, visits, "epsilon")


def highest_value(reward_max: float, discount: float) -> float:
    """If rewards are negative, the best that can happen is that the episode ends at once."""
    return max(reward_max, reward_max / (1 - discount))


def exceeds(reward: float, highest: float, reward_max: float) -> bool:
    """Whether it is above the `highest` so far. The first that is above the user's `reward_max` is warned of."""
    above = reward > highest + 1e-6 * abs(highest)  # by more than an environment's float32 would explain
    if above and highest == reward_max:
        warn(
            f"a reward of {reward:g} is above reward_max={reward_max:g}, so the agent was not optimistic and may have "
            "missed better actions; set reward_max to the largest reward that is possible",
            UserWarning,
        )
    return above
