"""Step-size adaptation towards a target acceptance rate, by Robbins-Monro (Andrieu and Thoms, 2008).

It stands in for the dual averaging of Hoffman and Gelman (2014), and restarts from the present step.
"""

import math
from typing import Any

import numpy as np

from dubio.native.jit import inner

LOG_STEP, LOG_AVERAGE, COUNT, TARGET = range(4)


def initial_state(step: float, target: float) -> np.ndarray:
    """The state: the log step now, its running average, the iterations since the last restart, and the target."""
    return np.array([math.log(step), math.log(step), 0.0, target])


@inner
def adapt_step(state: Any, acceptance: float) -> None:
    """One Robbins-Monro step on the log step size. The average weighs later steps more."""
    state[COUNT] += 1
    state[LOG_STEP] += 2.0 * (state[COUNT] + 1) ** -0.6 * (acceptance - state[TARGET])
    state[LOG_AVERAGE] += 3 / (state[COUNT] + 2) * (state[LOG_STEP] - state[LOG_AVERAGE])
