"""Kalman gains and covariances, which are known before any observation is."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubio.core.errors import InputError, listing
from dubio.core.settings import Count, checked
from dubio.inference.state_space.filter_loop import FilterOutputs
from dubio.inference.state_space.recursion import FilterState, allocate, run_filter
from dubio.models.state_space import LinearGaussian

_RICCATI_ARRAYS = ("transition", "transition_cov", "observation", "observation_cov")


@dataclass(frozen=True, eq=False)
class Gains:
    """`gain` `[N, M]` turns the error of the predicted reading into a change of the mean; `covariance` `[N, N]` is then
    that of the filtered state. `kalman_gains` gives each a first axis of steps.
    """

    gain: Tensor
    covariance: Tensor


def kalman_gains(model: LinearGaussian, steps: int) -> Gains:
    """The gains and covariances of the first `steps` steps, if no reading is missing.

    Args:
        model: The `models.LinearGaussian`.
        steps: How many.
    """
    FilterState.first(model)
    steps, size = checked(steps, Count, "steps"), model._states
    outputs = FilterOutputs(
        covariance=allocate(steps, size, size), gain=allocate(steps, size, model._sensors, fill=0.0)
    )
    centred = replace(model, initial_mean=0.0, control=None, transition_offset=None, observation_offset=None)
    run_filter(centred, np.zeros((steps, model._sensors)), None, outputs)
    return Gains(torch.from_numpy(outputs.gain), torch.from_numpy(outputs.covariance))


def steady_state(model: LinearGaussian) -> Gains:
    """The gain and covariance that the filter converges to, from the algebraic Riccati equation.

    Args:
        model: The `models.LinearGaussian`, whose matrices and covariances are constant in time.
    """
    from scipy.linalg import solve_discrete_are

    FilterState.first(model)
    if varying := [name for name in _RICCATI_ARRAYS if model._varies(name)]:
        raise InputError(f"there is no steady state, because {listing(varying)} varies in time; use kalman_gains")
    transition, noise, observation, sensor_noise = (getattr(model, name).numpy() for name in _RICCATI_ARRAYS)
    # The solver's tolerances are absolute, so it gets readings and states whose noise is of size 1.
    states, sensors = (np.sqrt(np.where(v > 0, v, v.max() or 1.0)) for v in (noise.diagonal(), sensor_noise.diagonal()))
    try:
        predicted = np.outer(states, states) * solve_discrete_are(
            (transition * states / states[:, None]).T,
            (observation * states / sensors[:, None]).T,
            noise / np.outer(states, states),
            sensor_noise / np.outer(sensors, sensors),
        )
        found = kalman_gains(replace(model, initial_cov=predicted), 2)
    except (np.linalg.LinAlgError, ValueError):
        found = None
    sd = np.sqrt(predicted.diagonal()) if found else np.nan
    if found is None or (found.covariance.diff(dim=0).abs().numpy() > 1e-7 * np.outer(sd, sd)).any():
        raise InputError(
            "the filter settles to no steady state: a state that does not decay is never observed, or has no noise; "
            "kalman_gains follows it step by step"
        )
    return Gains(found.gain[1], found.covariance[1])
