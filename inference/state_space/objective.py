"""The log likelihood of one series as a function of a linear Gaussian model's arrays, with exact derivatives."""

import math
from typing import Any

import numpy as np

from dubio.core.distributions.covariances import lyapunov
from dubio.inference.state_space.native_objective import NativeObjective
from dubio.models.state_space import LinearGaussian
from dubio.models.state_space.linear_gaussian import AXES
from dubio.models.state_space.score import routine

Arrays = dict[str, np.ndarray]

_SHORT = 10**6
_SLOTTED = ("transition", "transition_cov", "drift", "observation", "observation_cov", "observation_offset")


def arrays_of(model: LinearGaussian) -> Arrays:
    """Those that the model has. A diffuse variance counts as 0."""
    values = {name: getattr(model, name) for name in (*AXES, "initial_mean", "initial_cov")}
    arrays = {name: value.numpy() for name, value in values.items() if not isinstance(value, str | None)}
    if "initial_cov" in arrays:
        arrays["initial_cov"] = np.where(arrays["initial_cov"] == math.inf, 0.0, arrays["initial_cov"])
    return arrays


class ArrayLikelihood:
    """It holds a model's arrays in the native routine's layout. Each call replaces some of them.

    The `stationary` states start from their stationary covariance. Those of a model that says so are all.
    """

    def __init__(
        self, model: LinearGaussian, y: np.ndarray, controls: np.ndarray | None, stationary: slice | None = None
    ) -> None:
        (steps, m), n, self._y = y.shape, model._states, np.ascontiguousarray(y)
        self._moves = moves = max(steps - 1, 1)
        self._controls = None if controls is None or steps == 1 else controls[:moves]
        varies = [model._varies(name) for name in _SLOTTED if name != "drift"]
        varies.insert(2, self._controls is not None or model._varies("transition_offset"))
        shapes: dict[str, Any] = {"initial_mean": (n,), "initial_cov": (n, n), "diffuse": (n,)}
        for name, shape, varying in zip(_SLOTTED, [(n, n), (n, n), (n,), (m, n), (m, m), (m,)], varies, strict=True):
            shapes[name] = (moves if name in _SLOTTED[:3] else steps, *shape) if varying else shape
        size = sum(map(math.prod, shapes.values()))
        self._packed, self._result = np.zeros(size), np.empty(2 + size + y.size)
        self._arrays, self._score = _views(self._packed, shapes), _views(self._result[1:], shapes)
        self._arrays["transition_offset"] = np.zeros((moves, n) if model._varies("transition_offset") else n)
        if model.control is not None:
            self._arrays["control"] = np.zeros(model.control.shape)[: moves if model._varies("control") else None]
        addresses = (array.ctypes.data for array in (self._result, self._packed, self._y))
        self._arguments = (*addresses, steps, n, m, sum(varying << bit for bit, varying in enumerate(varies)))
        self._routine, self._stationary, self._settles = routine(), stationary, False
        if isinstance(model.initial_cov, str):
            self._stationary, self._settles = slice(n), model.initial_mean is None
        else:
            self._arrays["diffuse"][:] = np.isinf(model.initial_cov.numpy().diagonal())
        self._replace(arrays_of(model))

    def __call__(self, arrays: Arrays, moving: int = 0, sensing: bool = False) -> tuple[float, Arrays]:
        """The value, and the derivatives in each array, which the next call overwrites. See `kalman_score`."""
        self._replace(arrays)
        held, score = self._arrays, self._score
        if self._stationary is not None:
            block = (self._stationary, self._stationary)
            transition, noise = (_first(held[name], 2)[block] for name in _SLOTTED[:2])
            if not _is_stable(transition):
                return math.nan, score
            held["initial_cov"][block] = covariance = lyapunov(transition, noise)
            self._settles &= "initial_mean" not in arrays
            if self._settles:
                pull = np.linalg.inv(np.eye(len(transition)) - transition)
                held["initial_mean"][:] = pull @ _first(held["transition_offset"], 1)
        self._routine(*self._arguments, moving, sensing)
        value, drift = float(self._result[0]), score["drift"]
        if moving < 0 or not math.isfinite(value):
            return value, score
        score["transition_offset"] = drift.sum(0) if drift.ndim > held["transition_offset"].ndim else drift
        if self._controls is not None:
            varying = held["control"].ndim == 3
            score["control"] = drift[..., None] * self._controls[:, None] if varying else drift.T @ self._controls
        if self._stationary is not None:
            adjoint = lyapunov(transition.T, score["initial_cov"][block])
            _first(score["transition_cov"], 2)[block] += adjoint
            _first(score["transition"], 2)[block] += 2 * adjoint @ transition @ covariance
            if self._settles:
                pulled = score["initial_mean"] @ pull
                _first(score["transition_offset"], 1)[:] += pulled
                _first(score["transition"], 2)[:] += pulled[:, None] * held["initial_mean"]
        return value, score

    def natively(self, arrays_at: Any, start: np.ndarray, kinds: np.ndarray, *options: int) -> NativeObjective | None:
        """The same for arrays that are affine in a point's transforms, with a call's `options`.

        None if a stationary start makes that untrue, or if the work is long enough to need progress and interrupts.
        """

        def pack(point: np.ndarray) -> np.ndarray:
            self._replace(arrays_at(point))
            return self._packed

        steps, states, sensors, _ = sizes = self._arguments[3:]
        if self._stationary is not None or steps * (states + sensors + 4) ** 2 * len(start) > _SHORT:
            return None
        return NativeObjective(pack, start, kinds, self._y, [*sizes, *options])

    @property
    def is_accurate(self) -> bool:
        """Whether the last call surely kept enough digits."""
        return self._result[-1] < 1e6

    def _replace(self, arrays: Arrays) -> None:
        held = self._arrays
        for name, values in arrays.items():
            place = held[name]
            place[...] = values if len(values) <= len(place) else values[: len(place)]
        if "transition_offset" in arrays or "control" in arrays:
            held["drift"][...] = held["transition_offset"]
            if self._controls is not None and held["control"].ndim == 2:
                held["drift"] += self._controls @ held["control"].T
            elif self._controls is not None:
                held["drift"] += (held["control"] @ self._controls[..., None])[..., 0]


def _views(flat: np.ndarray, shapes: dict[str, Any]) -> Arrays:
    views, start = {}, 0
    for name, shape in shapes.items():
        views[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
    return views


def _first(array: np.ndarray, rank: int) -> np.ndarray:
    return array[0] if array.ndim > rank else array


def _is_stable(transition: np.ndarray) -> bool:
    if (bound := np.abs(transition).sum(0).max()) < 1 - 1e-10 or not math.isfinite(bound):
        return math.isfinite(bound)
    return np.abs(np.linalg.eigvals(transition)).max() < 1 - 1e-10
