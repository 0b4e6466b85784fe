"""The proportional-integral-derivative controller."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dubio.agents.control.protocols import Policy
from dubio.core.errors import InputError
from dubio.core.settings import Finite, Natural, NonNegative, Positive, checked


class Memory(NamedTuple):
    first: np.ndarray  # [..., E]: the readings when the episode began
    filtered: np.ndarray  # [..., E]
    integral: np.ndarray  # [..., A], in the action's units


class Law(NamedTuple):
    """A PID from E errors to A actions. Leading axes broadcast, so that a search can try many gains at once."""

    gains: np.ndarray  # [..., 3, A, E]
    bias: np.ndarray  # [..., A]
    low: np.ndarray
    high: np.ndarray
    dt: float
    derivative_filter: Any
    setpoint_weight: Any

    def step(self, memory: Memory | None, readings: np.ndarray, setpoints: np.ndarray) -> tuple[np.ndarray, Memory]:
        first, filtered, integral = memory or Memory(readings, readings, np.zeros_like(self.bias))
        rate, errors = (readings - filtered) / (self.derivative_filter + self.dt), setpoints - readings
        weighted = errors + (self.setpoint_weight - 1) * (setpoints - first)
        terms = np.stack(np.broadcast_arrays(weighted, errors * self.dt, -rate), -2)
        proportional, growth, derivative = np.moveaxis((self.gains @ terms[..., None])[..., 0], -2, 0)
        wanted = self.bias + proportional + integral + derivative
        # The integral may bring the action to a bound, and grows no further there.
        growth = np.clip(growth, np.minimum(self.low - wanted, 0), np.maximum(self.high - wanted, 0))
        action = np.clip(wanted + growth, self.low, self.high)
        return action, Memory(first, filtered + rate * self.dt, integral + growth)


@dataclass(frozen=True, eq=False, kw_only=True)
class PID(Policy, kind="pid"):
    """A PID controller with a filtered derivative and conditional integration (Åström and Hägglund, 2006).

    The action is `bias + kp e + ki ∫e dt - kd dy/dt`, within its bounds, for readings y and errors `e = setpoint - y`.
    A gain is a number, a list with one for each loop, or a matrix `[A, E]` from E errors to A actions.

    Args:
        kp: The proportional gain.
        ki: The integral gain. The integral stops growing while it would push the action beyond a bound.
        kd: The derivative gain. It acts on the readings, so a step of the setpoint gives no kick.
        dt: The time between two calls, in the unit of the gains.
        measured: Where each reading stands in the flat observation.
        target: Where each reading's setpoint stands in it. None, for all or for one, takes `setpoint`.
        setpoint: The setpoints that are not observed.
        low: The least action.
        high: The greatest action.
        bias: The action at no error.
        derivative_filter: The time constant of the low-pass filter on the derivative. None is `dt`.
        setpoint_weight: The share of the setpoint's distance from an episode's first reading that `kp` acts on.
    """

    kp: Any
    ki: Any = 0.0
    kd: Any = 0.0
    dt: float = 1.0
    measured: int | Sequence[int] = 0
    target: int | Sequence[int | None] | None = None
    setpoint: Any = 0.0
    low: Any = -np.inf
    high: Any = np.inf
    bias: Any = 0.0
    derivative_filter: float | None = None
    setpoint_weight: float = 1.0

    def __post_init__(self) -> None:
        _ = self._law, self._setpoints  # bad settings are refused now, and not at the first action

    @cached_property
    def _places(self) -> tuple[list[int], list[int | None]]:
        measured = checked(np.ravel(self.measured).tolist(), list[Natural], "PID: measured")
        given = [None] * len(measured) if self.target is None else np.ravel(np.array(self.target, object)).tolist()
        targets = checked(given, list[Natural | None], "PID: target")
        if not measured or len(targets) != len(measured):
            raise InputError(f"PID: measured={self.measured} and target={self.target} need one place for each reading")
        return measured, targets

    @cached_property
    def _setpoints(self) -> np.ndarray:
        return self._numbers("setpoint", len(self._places[0]))

    @cached_property
    def _law(self) -> Law:
        errors, names = len(self._places[0]), ("kp", "ki", "kd")
        given = [self._numbers(name) for name in names]
        actions = next((len(gain) for gain in given if gain.ndim == 2), errors)
        gains = np.zeros((3, actions, errors))
        for matrix, gain, name in zip(gains, given, names, strict=True):
            if gain.shape == matrix.shape:
                matrix[:] = gain
            elif actions == errors and gain.shape in ((), (errors,)):
                np.fill_diagonal(matrix, gain)
            elif gain.any():
                raise InputError(f"PID: {name} has shape {list(gain.shape)}, but [A, E] is {[actions, errors]}")
        bias, low, high = (self._numbers(name, actions) for name in ("bias", "low", "high"))
        if not (low < high).all():
            raise InputError(f"PID: low={self.low} must be below high={self.high}")
        dt = checked(self.dt, Positive, "PID: dt")
        lag = checked(self.derivative_filter, NonNegative | None, "PID: derivative_filter")
        weight = checked(self.setpoint_weight, Finite, "PID: setpoint_weight")
        return Law(gains, bias, low, high, dt, dt if lag is None else lag, weight)

    def _numbers(self, name: str, size: int | None = None) -> np.ndarray:
        value = getattr(self, name)
        try:
            array = np.asarray(value, np.float64)
            if (np.isnan(array) if name in ("low", "high") else ~np.isfinite(array)).any():
                raise ValueError
            return array if size is None else np.broadcast_to(array, size).copy()
        except (TypeError, ValueError):
            wanted = "finite numbers" if size is None else f"a number, or a list of {size}"
            raise InputError(f"PID: {name} cannot be {value!r:.80}: it should be {wanted}") from None

    def __call__(self, observation: Any) -> np.ndarray:
        """The action `[A]` for an `observation`. It is float32, which a Box of either precision accepts."""
        (measured, targets), law = self._places, self._law
        try:
            flat = np.asarray(observation, np.float64).ravel()
            readings = flat[measured]
            setpoints = np.array([self._setpoints[i] if at is None else flat[at] for i, at in enumerate(targets)])
        except (TypeError, ValueError, IndexError):
            places = f"measured={self.measured} and target={self.target}"
            raise InputError(f"PID: the observation {observation!r:.80} has no numbers at {places}") from None
        if not np.isfinite(readings + setpoints).all():
            raise InputError(f"PID: the observation {observation!r:.80} is not finite")
        action, vars(self)["_memory"] = law.step(vars(self).get("_memory"), readings, setpoints)
        rounded = action.astype(np.float32)
        inwards = np.nextafter(rounded, np.where(rounded < action, np.float32(np.inf), np.float32(-np.inf)))
        return np.where((rounded < law.low) | (rounded > law.high), inwards, rounded)

    def reset(self) -> None:
        """Forget the integral and the past readings."""
        vars(self).pop("_memory", None)
