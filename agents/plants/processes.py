"""Thermal and chemical plants."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dubio.agents.plants.plant import Input, Plant, Sensor


class HeatedRoom(Plant):
    """A valve, which acts 15 minutes late, feeds a radiator that heats a room. Units are °C and minutes.

    The state is the temperature of the room and that of the unmeasured radiator. The disturbance is the weather.
    """

    dt, rest, spread = 5.0, (20.0, 40.0), (3.0, 5.0)
    inputs = (Input(0.0, 1.0, 0.4, 0.2),)
    sensors = (Sensor(0, 0.05, targets=(18.0, 23.0)),)
    taps, drift_sd = ((0, 3),), 2.0

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        room, radiator = x[0], x[1]
        return (radiator - room) / 160 - (room - 5 - d) / 120, 2.5 * u[0] - (radiator - room) / 20


class Reactor(Plant):
    """An exothermic stirred tank, held at its unstable middle state by a coolant (Henson and Seborg, 1997).

    The state is the concentration in mol/L and the temperature in K. Time is in minutes. The disturbance is the
    temperature of the feed.
    """

    dt, rest, spread = 0.05, (0.5, 350.0), (0.03, 2.0)
    inputs = (Input(270.0, 330.0, 300.0, 0.001),)
    sensors = (Sensor(0, 0.002), Sensor(1, 0.05, targets=(345.0, 355.0), limits=(-math.inf, 357.0)))
    drift_sd = 1.0

    def _rate(self, temperature: Any) -> Any:
        return 7.2e10 * np.exp(-8750 / temperature)

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        reaction = self._rate(x[1]) * x[0]
        return 1 - x[0] - reaction, 350 + d - x[1] + (5e4 * reaction + 500 * (u[0] - x[1])) / 239

    def advance(self, x: Any, u: Any, d: Any) -> list[Any]:
        """Ignition is a thousand times faster than ordinary operation, so the steps shrink with the reaction's rate."""
        left = np.full(np.shape(x[0]), self.dt)
        while (left > 0).any():
            h = np.minimum(left, 0.5 / (self._rate(x[1]) * (1 + 15 * abs(x[0]))))
            x, left = self.runge_kutta(x, u, d, h), left - h
        return x


class Tanks(Plant):
    """Two pumps fill four tanks, of which the upper two drain into the lower (Johansson, 2000, minimum phase).

    The state is the levels in cm, lower tanks first. Actions are in volts, and time is in seconds.
    """

    dt, rest, spread = 3.0, (12.263, 12.783, 1.634, 1.409), (2.0, 2.0, 0.3, 0.3)
    inputs = (Input(0.0, 10.0, 3.0, 0.02),) * 2
    sensors = (
        *(Sensor(tank, 0.03, targets=(10.0, 16.0)) for tank in (0, 1)),
        *(Sensor(tank, 0.03, limits=(-math.inf, 3.5)) for tank in (2, 3)),
    )
    taps = ((0, 0), (1, 0))

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        holes = (0.071, 0.057, 0.071, 0.057)
        drains = [hole * np.sqrt(2 * 981 * np.fmax(x[tank], 1e-9)) for tank, hole in enumerate(holes)]
        first, second = 3.33 * u[0], 3.35 * u[1]
        return (
            (0.7 * first + drains[2] - drains[0]) / 28,
            (0.6 * second + drains[3] - drains[1]) / 32,
            (0.4 * second - drains[2]) / 28,
            (0.3 * first - drains[3]) / 32,
        )

    def advance(self, x: Any, u: Any, d: Any) -> list[Any]:
        return [np.fmax(level, 0.0) for level in self.smooth_step(x, u, d)]


class Column(Plant):
    """A distillation column, whose reflux and steam each act late on both products (Wood and Berry, 1973).

    The state is the purity at the top and at the bottom, and then the unmeasured shares of those that are due to the
    steam and to the feed, which is the disturbance. All are deviations, and time is in minutes.
    """

    dt, rest, spread = 1.0, (0.0,) * 6, (0.3, 0.3, 0.0, 0.0, 0.0, 0.0)
    inputs = (Input(-0.5, 0.5, 0.0, 1.0),) * 2
    sensors = tuple(Sensor(product, 0.02, targets=(-1.0, 1.0)) for product in (0, 1))
    taps, drift_sd = ((0, 1), (0, 7), (1, 3)), 0.1

    def slope(self, x: Any, u: Any, d: Any) -> Sequence[Any]:
        reflux = (12.8 * u[0] - (x[0] - x[2] - x[4])) / 16.7, (6.6 * u[1] - (x[1] - x[3] - x[5])) / 10.9
        steam = (-18.9 * u[2] - x[2]) / 21.0, (-19.4 * u[2] - x[3]) / 14.4
        feed = (3.8 * d - x[4]) / 14.9, (4.9 * d - x[5]) / 13.2
        return reflux[0] + steam[0] + feed[0], reflux[1] + steam[1] + feed[1], *steam, *feed
