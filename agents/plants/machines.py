"""Mechanical plants, in metres, radians and seconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dubio.agents.plants.plant import Input, Plant, Sensor

_GRAVITY = 9.8


class Servo(Plant):
    """A damped mass that a force moves to a target. The state is its position and its unmeasured speed."""

    dt, rest, spread = 0.05, (0.0, 0.0), (0.5, 0.0)
    inputs = (Input(-5.0, 5.0, 0.0, 0.001),)
    sensors = (Sensor(0, 0.002, targets=(-1.0, 1.0)),)

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        return x[1], u[0] - 0.3 * x[1]

    def smooth_step(self, x: Any, u: Any, d: Any) -> list[Any]:
        """The plant is defined by this semi-implicit Euler step."""
        speed = x[1] + self.dt * self.slope(x, u, d)[1]
        return [x[0] + self.dt * speed, speed]


class BallAndBeam(Plant):
    """A ball rolls on a beam that a servo tilts, and stops dead at its ends (after Hauser, Sastry and Kokotović, 1992).

    The state is the ball's place, its unmeasured speed and the beam's angle. The disturbance is an error of level.
    """

    dt, rest, spread = 0.08, (0.0, 0.0, 0.0), (0.4, 0.0, 0.0)
    inputs = (Input(-0.25, 0.25, 0.0, 0.2),)
    sensors = (Sensor(0, 0.002, targets=(-0.5, 0.5)), Sensor(2, 0.002, limits=(-0.1, 0.1)))
    drift_sd = 0.005
    _END = 1.0

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        turning = (u[0] - x[2]) / 0.2
        return x[1], 5 / 7 * (x[0] * turning**2 - _GRAVITY * np.sin(x[2] + d)), turning

    def advance(self, x: Any, u: Any, d: Any) -> list[Any]:
        place, speed, angle = self.smooth_step(x, u, d)
        return [np.clip(place, -self._END, self._END), speed * (abs(place) < self._END), angle]


class Cruise(Plant):
    """A car in fourth gear, whose throttle acts a second late (after Åström and Murray, 2008, section 3.1).

    The state is its speed. The disturbance is the road's slope.
    """

    dt, rest, spread = 0.5, (20.0,), (1.0,)
    inputs = (Input(0.0, 1.0, 0.16875, 0.2),)
    sensors = (Sensor(0, 0.05, targets=(19.0, 25.0)),)
    taps, drift_sd = ((0, 2),), 0.008

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        mass, gear = 1600.0, 12.0
        torque = 190 * (1 - 0.4 * (gear * x[0] / 420 - 1) ** 2)
        drag = 1.3 * 0.32 * 2.4 * x[0] ** 2 / 2
        return ((gear * torque * u[0] - drag) / mass - _GRAVITY * (0.01 + np.sin(d)),)


class Crane(Plant):
    """A force moves a trolley of 2 kg, from which 1 kg swings on a rope of 1 m.

    The state is the trolley's place and speed, and the rope's angle and its rate. The rates are unmeasured.
    """

    dt, rest, spread = 0.1, (0.0, 0.0, 0.0, 0.0), (0.5, 0.0, 0.02, 0.0)
    inputs = (Input(-5.0, 5.0, 0.0, 0.002),)
    sensors = (Sensor(0, 0.002, targets=(-1.5, 1.5)), Sensor(2, 0.002, limits=(-0.12, 0.12)))

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        sin, cos = np.sin(x[2]), np.cos(x[2])
        acceleration = (u[0] - x[1] + sin * (x[3] ** 2 + _GRAVITY * cos)) / (2 + sin**2)
        return x[1], acceleration, x[3], -acceleration * cos - _GRAVITY * sin
