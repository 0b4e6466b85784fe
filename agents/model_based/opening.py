"""The steps before there is a model: at random, or by a user's policy with some dither."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from dubio.agents.control.baselines import Controller
from dubio.agents.control.protocols import Setup
from dubio.agents.control.raw import member_of
from dubio.agents.control.spaces import Actions, DiscreteActions
from dubio.agents.model_based.experience import Experience
from dubio.agents.model_based.known import KnownDynamics, margins_of
from dubio.core.errors import InputError
from dubio.core.settings import plain

_DITHER, _SWAPS = 0.15, 0.1  # the most that is added to a choice in [-1, 1]; how often a discrete action is another
_HOLD = 0.5  # the chance that a random number is kept for another step, since slow plants average out white noise
_TRIES, _STEPS = 64, 10  # of imagined plans


def imagined(agent: Any, actions: Actions, states: torch.Tensor, generator: torch.Generator) -> Experience:
    """A few random steps from `states` `[N, D]` through the given dynamics, which show the scales of things."""
    states = states[torch.randint(len(states), (_TRIES,), generator=generator)]
    taken = actions.features(2 * torch.rand(_TRIES, actions.size, generator=generator, dtype=torch.float64) - 1)
    path = KnownDynamics(agent.dynamics, actions, states.shape[1]).path(states, taken.expand(_STEPS, -1, -1))
    path = path.where(path.isfinite(), states)
    states, taken, following = path[:-1].flatten(0, 1), taken.repeat(_STEPS, 1), path[1:].flatten(0, 1)
    return Experience(
        states, taken, states.new_zeros(len(states)), following, torch.zeros(len(states), dtype=torch.bool)
    )


class Opening:
    """The choices of one episode."""

    def __init__(self, agent: Any, setup: Setup, controller: Controller | None) -> None:
        self._agent, self._setup, self._controller = agent, setup, controller
        self._draw: np.ndarray | None = None
        self._margins: np.ndarray | None = None
        self._widest_move: Any = 0.0

    def choice(self, state: np.ndarray, generator: torch.Generator) -> Any:
        actions, agent = self._setup.actions, self._agent
        draw = 2 * torch.rand(actions.size + 1, generator=generator, dtype=torch.float64).numpy() - 1
        draw, chance, discrete = draw[:-1], (draw[-1] + 1) / 2, isinstance(actions, DiscreteActions)
        if self._draw is not None and chance < _HOLD and not discrete:
            draw = self._draw
        self._draw = draw
        if self._controller:
            proposed, room = self._proposed(state), self._room(state)
            if discrete:
                return int(draw.argmax()) if chance < _SWAPS * room else proposed
            return (proposed + _DITHER * room * draw).clip(-1, 1)
        if agent.dynamics and agent.limits:
            draw = self._safest(state, draw, generator)
        return int(draw.argmax()) if discrete else draw

    def _proposed(self, state: np.ndarray) -> Any:
        assert self._controller is not None
        actions = self._setup.actions
        action = self._controller.act(spaces.unflatten(self._setup.observations.space, state.copy()))
        try:
            if isinstance(actions, DiscreteActions):
                return member_of(actions.space, action) - actions.start
            numbers = np.array(plain(action), np.float64).reshape(actions.size)
            if np.isnan(numbers).any():
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(f"initial_policy gave {action!r:.80}, which is no action in {actions.space}") from None
        return actions.choices(numbers).clip(-1, 1)

    def _room(self, state: np.ndarray) -> float:
        """From 0 to 1. Dither fades where a few more steps like those so far would reach a limit."""
        if not self._agent.limits:
            return 1.0
        margins, last = margins_of(self._agent.limits, torch.from_numpy(state)).numpy(), self._margins
        if last is not None:
            self._widest_move = np.maximum(0.9 * self._widest_move, np.abs(margins - last))
        self._margins = margins
        return float((margins / (4 * self._widest_move + 1e-300)).clip(0, 1).min())

    def _safest(self, state: np.ndarray, draw: np.ndarray, generator: torch.Generator) -> np.ndarray:
        """The first of some random plans that keeps within the limits, or else the one that breaks them least."""
        actions = self._setup.actions
        plans = 2 * torch.rand(2, _TRIES, actions.size, generator=generator, dtype=torch.float64) - 1
        plans[0, : _TRIES // 4] = torch.from_numpy(draw)
        steps = torch.arange(self._agent.planner.horizon)
        known = KnownDynamics(self._agent.dynamics, actions, len(state))
        path = known.path(torch.from_numpy(state)[None], actions.features(plans[steps.clamp_max(1)]))
        breaches = (-margins_of(self._agent.limits, path[1:])).relu().nan_to_num(torch.inf).sum(2)
        return plans[0, (breaches / (steps[:, None] + 1) ** 2).sum(0).argmin()].numpy()
