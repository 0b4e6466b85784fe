"""A likelihood that the search calls without Python, where each coordinate enters the model's arrays linearly."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import carray, types

from dubio.compiler.primitives.routine import link
from dubio.models.state_space.score import routine

IDENTITY, EXPONENTIAL, LOGISTIC = range(3)

_POINTER = types.CPointer(types.float64)
_score = types.ExternalFunction("dubio_kalman_score", types.void(*[_POINTER] * 3, *[types.int64] * 6))


def linear_objective(point: Any, outputs: Any, work: Any, data: Any) -> None:
    """The routine's arrays are `base + terms @ transformed(point)`. `NativeObjective` lays out `work` and `data`."""
    size, packed, terms, steps, sensors = int(data[0]), int(data[1]), int(data[2]), int(data[3]), int(data[5])
    table = carray(data, 9 + size + 3 * terms + packed + steps * sensors)
    scratch, first = carray(work, 2 * size + 2 * packed + 2 + steps * sensors), 9 + size
    arrays, result, base = scratch[2 * size :], scratch[2 * size + packed :], first + 3 * terms
    for i in range(size):
        value, slope = point[i], 1.0
        if table[9 + i] == EXPONENTIAL:
            value = slope = math.exp(value)
        elif table[9 + i] == LOGISTIC:
            value, slope = 1 / (1 + math.exp(-value)), 1 / (2 + 2 * math.cosh(value))
        scratch[i], scratch[size + i], outputs[1 + i] = value, slope, 0.0
    for k in range(packed):
        arrays[k] = table[base + k]
    for k in range(first, base, 3):
        arrays[int(table[k + 1])] += table[k + 2] * scratch[int(table[k])]
    y, varying, moving, sensing = table[base + packed :], int(data[6]), int(data[7]), int(data[8])
    _score(result.ctypes, arrays.ctypes, y.ctypes, steps, int(data[4]), sensors, varying, moving, sensing)
    outputs[0] = result[0]
    for k in range(first, base, 3):
        outputs[1 + int(table[k])] += table[k + 2] * scratch[size + int(table[k])] * result[1 + int(table[k + 1])]


@cache
def _address() -> int:
    routine()  # which this one calls
    return link(linear_objective, 4, 0).address


class NativeObjective:
    """`pack` gives the routine's arrays at a point, and must be affine in each coordinate's transform, by `kinds`."""

    def __init__(
        self,
        pack: Callable[[np.ndarray], np.ndarray],
        start: np.ndarray,
        kinds: np.ndarray,
        y: np.ndarray,
        sizes: Sequence[int],
    ) -> None:
        def transformed(z: np.ndarray) -> np.ndarray:
            return np.choose(kinds, [z, np.exp(z), 1 / (1 + np.exp(-z))])

        steps = np.where(kinds == IDENTITY, 1 + np.abs(start), -1.0)
        first, rises = pack(start).copy(), transformed(start + steps) - (values := transformed(start))
        jacobian = np.array([pack(point) - first for point in start + np.diag(steps)]) / rises[:, None]
        base, places = first - values @ jacobian, jacobian.nonzero()
        base[np.abs(base) < 1e-12 * np.abs(first)] = 0.0
        head, terms = [len(start), len(base), len(places[0]), *sizes], np.array([*places, jacobian[places]]).T
        self._data = np.concatenate([head, kinds, terms.ravel(), base, y.ravel()])
        self._work = np.empty(2 * len(start) + 2 * len(base) + 2 + y.size)
        self.handle = _address(), self._work.ctypes.data, self._data.ctypes.data
