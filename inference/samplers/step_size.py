"""Tunes a step size towards a target acceptance rate, inside native loops."""

import math
from typing import Any

import numpy as np

from dubio.native.jit import inner

STEP, AVERAGE, COUNT, TARGET = range(4)


def tuner(step: float, target: float) -> np.ndarray:
    """The state: the log step now, its running average, the draws since the last restart, and the target."""
    return np.array([math.log(step), math.log(step), 0.0, target])


@inner
def tune(state: Any, acceptance: float) -> None:
    """One Robbins-Monro step on the log step size. The average weighs later steps more."""
    state[COUNT] += 1
    state[STEP] += 2.0 * (state[COUNT] + 1) ** -0.6 * (acceptance - state[TARGET])
    state[AVERAGE] += 3 / (state[COUNT] + 2) * (state[STEP] - state[AVERAGE])
