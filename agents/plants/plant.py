"""What the plants share: sampling, sensors, targets, delays, a disturbance and limits."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.settings import NonNegative, checked


class Input(NamedTuple):
    low: float
    high: float
    rest: float  # it holds the plant at its operating point
    effort: float  # the cost of a step, for each squared unit away from `rest`


class Sensor(NamedTuple):
    """It reads one state. With `targets`, each episode draws a target for that state from their range."""

    state: int
    noise: float
    targets: tuple[float, float] | None = None
    limits: tuple[float, float] = (-math.inf, math.inf)


class Plant(gymnasium.Env, ABC):
    """`dx/dt = slope(x, u, d)`, where the action is held between samples and d drifts as an Ornstein-Uhlenbeck process.

    The observation is the sensors' readings and then the targets. The reward is minus the absolute errors of the true
    state and the effort. `info["broken"]` says whether the true state is beyond a limit, which ends nothing.

    The equations take numbers, arrays whose further axes are cases, or CasADi's symbols.

    Args:
        noise: A factor on the sensors' noise.
        drift: A factor on the disturbance.
    """

    dt: ClassVar[float]
    rest: ClassVar[tuple[float, ...]]  # the state at the operating point
    spread: ClassVar[tuple[float, ...]]  # an episode starts up to this far from it
    inputs: ClassVar[tuple[Input, ...]]
    sensors: ClassVar[tuple[Sensor, ...]]
    taps: ClassVar[tuple[tuple[int, int], ...]] = ((0, 0),)  # for each element of u: its input, and its delay in steps
    drift_sd: ClassVar[float] = 0.0
    drift_memory: ClassVar[float] = 0.99  # the disturbance's correlation over one step

    def __init__(self, noise: float = 1.0, drift: float = 1.0) -> None:
        self.noise_sds = checked(noise, NonNegative, "noise") * np.array([sensor.noise for sensor in self.sensors])
        self._drift_sd = checked(drift, NonNegative, "drift") * self.drift_sd
        self.low, self.high, self.rest_action, self.efforts = np.array(self.inputs).T
        self.measured = [sensor.state for sensor in self.sensors]
        self.controlled = [sensor.state for sensor in self.sensors if sensor.targets]
        self._bounds = [
            (column, sign, bound)
            for column, sensor in enumerate(self.sensors)
            for sign, bound in zip((1, -1), sensor.limits, strict=True)
            if math.isfinite(bound)
        ]
        size = len(self.measured) + len(self.controlled)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.action_space = gymnasium.spaces.Box(self.low, self.high, dtype=np.float64)

    @abstractmethod
    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        """The rate of change of each state."""

    def runge_kutta(self, x: Any, u: Any, d: Any, h: Any) -> list[Any]:
        """One classical fourth-order step of length `h`."""
        slopes = [self.slope(x, u, d)]
        for share in (0.5, 0.5, 1.0):
            slopes.append(self.slope([a + share * h * k for a, k in zip(x, slopes[-1], strict=True)], u, d))
        return [a + h / 6 * (k1 + 2 * (k2 + k3) + k4) for a, k1, k2, k3, k4 in zip(x, *slopes, strict=True)]

    def smooth_step(self, x: Any, u: Any, d: Any) -> list[Any]:
        """The next state in ordinary operation, with no branches, as an optimiser needs it."""
        return self.runge_kutta(x, u, d, self.dt)

    def advance(self, x: Any, u: Any, d: Any) -> list[Any]:
        """The next state from anywhere, end stops and runaways included."""
        return self.smooth_step(x, u, d)

    def delayed(self, actions: Sequence[Any]) -> list[Any]:
        """The equations' u, from the latest `actions`, newest first."""
        return [actions[delay][column] for column, delay in self.taps]

    def cost(self, x: Any, action: Any, targets: Any, size: Any = abs) -> Any:
        errors = sum(size(x[state] - targets[i]) for i, state in enumerate(self.controlled))
        return errors + sum(given.effort * (action[i] - given.rest) ** 2 for i, given in enumerate(self.inputs))

    def margins(self, readings: Any) -> list[Any]:
        return [sign * (readings[column] - bound) for column, sign, bound in self._bounds]

    @property
    def has_limits(self) -> bool:
        return bool(self._bounds)

    def limits(self, states: Tensor) -> Tensor:
        """The margins `[N, K]` of observations `[N, D]`, each safe while at least 0, as `MPC` takes them."""
        if not self.has_limits:
            raise InputError(f"the plant {type(self).__name__} has no limits")
        return torch.stack(self.margins(states.T), 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        random = self.np_random
        self.state = self.rest + random.uniform(-1, 1, len(self.rest)) * self.spread
        self.targets = np.array([random.uniform(*sensor.targets) for sensor in self.sensors if sensor.targets])
        self.disturbance = self._drift_sd * random.standard_normal()
        self.actions = [self.rest_action] * (1 + max(delay for _, delay in self.taps))
        return self._observed()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        taken = np.asarray(action, np.float64).ravel()
        if taken.shape != self.low.shape or np.isnan(taken).any():
            raise InputError(f"the action {action!r:.80} does not fit {self.action_space}")
        self.actions = [np.clip(taken, self.low, self.high), *self.actions[:-1]]
        self.state = np.array(self.advance(self.state, self.delayed(self.actions), self.disturbance))
        shock = self._drift_sd * math.sqrt(1 - self.drift_memory**2) * self.np_random.standard_normal()
        self.disturbance = self.drift_memory * self.disturbance + shock
        observation, info = self._observed()
        return observation, -float(self.cost(self.state, self.actions[0], self.targets)), False, False, info

    def _observed(self) -> tuple[np.ndarray, dict]:
        true = self.state[self.measured]
        readings = true + self.noise_sds * self.np_random.standard_normal(len(true))
        return np.concatenate([readings, self.targets]), {"broken": any(margin < 0 for margin in self.margins(true))}
