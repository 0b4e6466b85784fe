"""What the agents that learn from a replay buffer share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dubio.agents.control.protocols import Setup, Transition
from dubio.agents.control.spaces import BoxActions
from dubio.agents.model_free.base import NetworkAgent, NetworkLearner
from dubio.agents.model_free.replay import Batch, ReplayBuffer
from dubio.core.settings import Count, Natural, Positive

Share = Annotated[Positive, Field(le=1)]
BatchSize = Annotated[Count, Field(le=2**16)]
_MAX_FRAMES, _MAX_NUMBERS = 10**6, 2**30  # in a buffer of the default size


@dataclass(frozen=True, kw_only=True)
class ReplayAgent(NetworkAgent, ABC):
    """An agent that learns from a replay buffer.

    Args:
        batch_size: The transitions in an update.
        updates_per_step: Updates for each step in the environment. It may be a fraction.
        n_step: The rewards that a target adds up before it bootstraps, with no off-policy correction.
        warmup: The first steps, which are random, with no learning. None is a tenth of the run, and at most 500.
        buffer_size: The observations kept. None is a million, or fewer if they hold over 2**30 numbers.
    """

    batch_size: BatchSize = 128
    updates_per_step: Positive = 1.0
    n_step: Count = 3
    warmup: Natural | None = None
    buffer_size: Annotated[Count, Field(ge=2)] | None = None


class ReplayLearner(NetworkLearner, ABC):
    agent: ReplayAgent

    def __init__(self, agent: ReplayAgent, setup: Setup) -> None:
        super().__init__(agent, setup)
        size, self._continuous = setup.observations.size, isinstance(setup.actions, BoxActions)
        capacity = agent.buffer_size or min(_MAX_FRAMES, _MAX_NUMBERS // size)
        choice_size = setup.actions.size if self._continuous else 1
        self.replay = ReplayBuffer(capacity, size, choice_size, agent.discount, agent.n_step, self.memory)
        self.keep("replay")
        self.warmup = min(setup.steps // 10, 500) if agent.warmup is None else agent.warmup

    def act(self, state: np.ndarray, env_index: int) -> Any:
        x, size = self.inputs(state, env_index), self.setup.actions.size
        if self.step >= self.warmup:
            return self.explore(x)
        return self.rng.uniform(-1, 1, size) if self._continuous else int(self.rng.integers(size))

    def update(self, transition: Transition) -> None:
        self.count(transition)
        self.replay.add(transition)
        if (since := self.step - self.warmup) > 0:
            each = self.agent.updates_per_step
            for _ in range(math.floor(since * each) - math.floor((since - 1) * each)):
                self.learn(self.sample())

    def sample(self) -> Batch:
        return self.replay.sample(self.agent.batch_size, self.rng, self.normaliser.tamed_units, self.scale)

    @abstractmethod
    def explore(self, x: np.ndarray) -> Any:
        """The choice for normalised inputs `[D]`, during training."""

    @abstractmethod
    def learn(self, batch: Batch) -> None: ...
