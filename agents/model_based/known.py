"""Calling the functions that a user gives for what need not be learned."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.agents.control.spaces import Actions, BoxActions, DiscreteActions
from dubio.core.errors import InputError


def as_taken(actions: Actions, features: Tensor) -> Tensor:
    """Rows of actions as the environment has them: `[N, A]` in its units, or `[N]` whole numbers."""
    return features.argmax(1) + actions.start if isinstance(actions, DiscreteActions) else features


def _result(function: Callable[..., Any], name: str, rows: tuple[Tensor, ...]) -> Tensor:
    try:
        # Copies, because code that was written for an environment often changes its state in place.
        return torch.as_tensor(function(*(part.clone() for part in rows))).to(torch.float64)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        problem = f"as torch tensors with a row for each case, and failed: {error}"
        raise InputError(f"{_given(name, rows)}, {problem}") from error


def _given(name: str, rows: tuple[Tensor, ...]) -> str:
    return f"{name} is given batches of shapes {', '.join(str(list(part.shape)) for part in rows)}"


def called(function: Callable[..., Any], name: str, width: int | None, *rows: Tensor) -> Tensor:
    """What the function gives for N rows: `[N, width]`, or `[N]` where there is no width."""
    shape, result = (len(rows[0]),) if width is None else (len(rows[0]), width), _result(function, name, rows)
    if result.shape != shape and result.squeeze().shape != tuple(length for length in shape if length != 1):
        raise InputError(f"{_given(name, rows)}, and should give {list(shape)}, not {list(result.shape)}")
    return result.reshape(shape)


def margins_of(limits: Callable[..., Any], states: Tensor) -> Tensor:
    """`[..., D]` to `[..., K]`. A single margin may come as `[N]`."""
    rows = (states.reshape(-1, states.shape[-1]),)
    result = _result(lambda x: _columns(limits(x)), "limits(states)", rows)
    if result.ndim not in (1, 2) or len(result) != len(rows[0]) or not result.numel():
        raise InputError(f"{_given('limits(states)', rows)}, and should give [N, K] margins, not {list(result.shape)}")
    return result.reshape(*states.shape[:-1], -1)


def _columns(margins: Any) -> Any:
    if getattr(margins, "dtype", None) in (torch.bool, np.dtype(bool)):
        raise TypeError("it gave true or false, and not how far each state is from its limit")
    return margins


@dataclass(frozen=True)
class KnownDynamics:
    """A given function, behind the methods of `ParticleFunctions`."""

    dynamics: Callable[..., Any]
    actions: Actions
    size: int
    particles = 1

    def step(self, rows: Tensor) -> Tensor:
        taken = as_taken(self.actions, rows[:, self.size : self.size + self.actions.size])
        return called(self.dynamics, "dynamics(states, actions)", self.size, rows[:, : self.size], taken)

    def path(self, starts: Tensor, actions: Tensor, disturbance: Tensor | float = 0.0) -> Tensor:
        """The states `[H + 1, N, D]` from `starts` `[N or 1, D]`, under `actions` `[H, N, A]`."""
        states = [starts.expand(actions.shape[1], -1)]
        for action in actions:
            states.append(self.step(torch.cat([states[-1], action], 1)) + disturbance)
        return torch.stack(states)

    def mean(self, x: np.ndarray) -> np.ndarray:
        """The changes `[N, D]`. A rollout calls this at every step, so the usual case skips `called` and its checks."""
        states = x[:, : self.size]
        if isinstance(self.actions, BoxActions):
            actions = x[:, self.size : self.size + self.actions.size]
            with suppress(TypeError, ValueError, IndexError, RuntimeError, AttributeError):
                found = self.dynamics(torch.from_numpy(states.copy()), torch.from_numpy(actions.copy())).numpy()
                if found.shape == states.shape:
                    return found - states
        return self.step(torch.from_numpy(x)).detach().numpy() - states
