"""A posterior over an environment: how its state changes, what it pays and when it ends."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from dubio.agents.control.protocols import Agent, Policy, Setup, Transition
from dubio.agents.control.spaces import Actions
from dubio.agents.model_based import physics
from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.history import Episodes
from dubio.agents.model_based.regression import Regression
from dubio.agents.model_based.structure import Structure
from dubio.core.errors import InputError
from dubio.core.protocols import Method, Model
from dubio.core.records import Record
from dubio.core.scaling import Units
from dubio.core.settings import Count, Discount
from dubio.inference.fitting import regression_method_for
from dubio.models import NeuralNetwork

_RARE = 0.05  # a classifier sees endings repeated until they are this share of its rows
_MAX_INPUTS = 2000
_REFIT_SHARE = 20  # of the data so far
NETWORK = NeuralNetwork(hidden=(48, 48))


@dataclass(frozen=True, eq=False)
class WorldModel(Record, kind="world"):
    """Each regression takes a row: `[state, action]`, and their past if there is a history. A step that ends the
    episode often pays quite unlike the others, so its reward is learned apart from theirs.
    """

    actions: Actions
    steps: Regression  # the change of state and then the reward, where they are not given, if the episode goes on
    ending: Regression | None  # None until an episode has ended
    repeats: int  # how often `ending` was shown each end
    last_reward: Regression | None
    seen: Tensor  # [2, D]: the range of the states
    reward_scale: float
    mean_reward: float  # of steps that go on
    last_rewards: Tensor  # all that endings have paid
    rows: int
    structure: Structure | None = None  # None: the agent's own model, with no history
    reward: Regression | None = None  # where it is neither given, nor the structure's costs, nor among the `steps`

    @property
    def history(self) -> int:
        return self.structure.history if self.structure else 0


@dataclass(frozen=True, kw_only=True)
class ModelBased(Agent):
    """An agent that learns a model. What you know need not be learned, and can be given as a function.

    Args:
        model: A regression model, from the state and action to the change of state and the reward.
        method: How it is fitted. None is the model's default.
        discount: The factor by which a reward counts less for each step that it lies ahead.
        particles: The functions drawn from the posterior, over which an imagined return is averaged.
        refit_every: The steps between fits, or a twentieth of the data so far if that is more.
        dynamics: `dynamics(states, actions)` gives the next states. None learns them.
        reward: `reward(states, actions, next_states)` gives `[N]`. None learns it.
        termination: `termination(states, actions, next_states)` gives `[N]`, true or a probability. None learns it.
    """

    model: Model = field(default_factory=lambda: NETWORK)
    method: Method | None = None
    discount: Discount = 0.99
    particles: Count = 5
    refit_every: Count = 30
    dynamics: Callable[..., Any] | None = None
    reward: Callable[..., Any] | None = None
    termination: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "method", regression_method_for(self.model, self.method))

    def _spaces(self, observations: Space, actions: Space) -> tuple[Any, Actions]:
        found = super()._spaces(observations, actions)
        if (size := found[0].size + found[1].size) > _MAX_INPUTS:
            raise InputError(
                f"{type(self).__name__} would model {size:,} numbers of state and action, but its limit is "
                f"{_MAX_INPUTS:,}; pass it a shorter observation, or use a model-free agent"
            )
        return found

    @abstractmethod
    def _from_log(self, setup: Setup, transitions: Iterable[Transition]) -> Policy: ...

    def _stale(self, world: WorldModel | None, rows: int) -> bool:
        """Refits thin out as data pile up, so that all of them together cost a fixed multiple of the last."""
        return world is None or rows - world.rows >= max(self.refit_every, world.rows // _REFIT_SHARE)

    def _world(
        self,
        data: Experience,
        actions: Actions,
        seed: int,
        start: WorldModel | None,
        structure: Structure | None = None,
    ) -> WorldModel:
        ended, episodes = data.terminated, Episodes.of(data)
        history, others = structure.history if structure else 0, data.rewards[~ended]
        x = torch.from_numpy(episodes.rows(history, structure.rest if structure else np.zeros(0)))
        others, start = others if len(others) else data.rewards, start if start and start.history == history else None
        model, method = self._outcome_model(x, data.states.shape[1])
        # An episode's last observation can be anything, so it is learned only for a given function that may read it.
        kept = ~ended | bool(self.reward or self.termination)
        steps, reward = self._steps(episodes, x, kept, others.median(), seed, start, structure)
        ending, repeats, last_reward = None, 1, start.last_reward if start else None
        if ended.any() and not self.termination:
            ending, repeats = _ending(model, method, x, ended, seed, start.ending if start else None)
        if not self.reward and ended.sum() > (len(start.last_rewards) if start else 0):
            last_reward = Regression.fitted(model, method, x[ended], data.rewards[ended, None], seed, last_reward)
        seen = torch.stack(torch.cat([data.states, data.next_states[kept]]).aminmax(dim=0))
        scale, mean = float(Units.of(others[:, None]).scale), float(others.mean())
        paid = data.rewards[ended]
        return WorldModel(
            actions, steps, ending, repeats, last_reward, seen, scale, mean, paid, len(x), structure, reward
        )

    def _steps(
        self,
        data: Episodes,
        x: Tensor,
        kept: Tensor,
        usual_reward: Tensor,
        seed: int,
        start: WorldModel | None,
        structure: Structure | None,
    ) -> tuple[Regression, Regression | None]:
        """The model of a step, and that of its reward if the two are learned apart."""
        assert self.method is not None
        changes, rewards, ended = map(torch.from_numpy, (data.changes, data.rewards[:, None], data.ended[:, None]))
        rewards, reward = rewards.where(~ended, usual_reward), None
        if structure and structure.tracks:  # nothing foretells a setpoint's jump
            kept = kept & ~changes[:, data.setpoints].any(1)
        joint = not self.reward and (structure.joint if structure else self._models_reward(x, changes.shape[1]))
        if not (joint or self.reward or (structure and structure.costs)) and kept.any():
            own = self.model._has_own_program
            model, method = (NETWORK, regression_method_for(NETWORK, None)) if own else (self.model, self.method)
            z = structure.reward_inputs(x[:, : changes.shape[1]] + changes, x) if structure else x
            reward = Regression.fitted(model, method, z[kept], rewards[kept], seed, start.reward if start else None)
        if structure and structure.shape and (simple := structure.autoregression(data, data.usable)):
            return simple, reward
        y = torch.cat([changes[:, :0] if self.dynamics else changes, rewards[:, : int(joint)]], 1)
        if not kept.any():
            return Regression.constant(y.new_zeros(y.shape[1])), reward
        residual = structure.residual if structure else True
        earlier = start.steps if start and not start.steps.autoregressive else None
        return Regression.fitted(self.model, self.method, x[kept], y[kept], seed, earlier, residual=residual), reward

    def _models_reward(self, x: Tensor, size: int) -> bool:
        """False for a program that holds only the physics."""
        return bool(self.dynamics) or physics.models_reward(self.model, x, size)

    def _outcome_model(self, x: Tensor, size: int) -> tuple[Model, Method]:
        """What learns endings and their rewards. A program of the physics knows nothing of those."""
        assert self.method is not None
        return (
            (self.model, self.method)
            if self._models_reward(x, size)
            else (NETWORK, regression_method_for(NETWORK, None))
        )


def _ending(
    model: Model, method: Method, x: Tensor, ended: Tensor, seed: int, start: Regression | None
) -> tuple[Regression, int]:
    """A network becomes a classifier, which unlike a regression can be sure that most steps are safe."""
    repeats, y = 1, ended.double()[:, None]
    if isinstance(model, NeuralNetwork) and model.module is None:
        model = NeuralNetwork(hidden=model.hidden[:1], task="classification")
        repeats = math.ceil(_RARE / float(y.mean()))
        x, y = (torch.cat([part, part[ended].repeat(repeats - 1, 1)]) for part in (x, y))
    return Regression.fitted(model, method, x, y, seed, start), repeats
