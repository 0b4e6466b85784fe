"""A linear Gaussian model's arrays, from the short forms that users give to full shapes with checked values."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor
from dubio.core.distributions.covariances import checked_covariance
from dubio.core.errors import InputError, counted

# The axes of each array that may vary in time, over states (N), sensors (M) and controls (U).
TRANSITION_AXES = {"transition": "NN", "transition_cov": "NN", "transition_offset": "N", "control": "NU"}
OBSERVATION_AXES = {"observation": "MN", "observation_cov": "MM", "observation_offset": "M"}
AXES = TRANSITION_AXES | OBSERVATION_AXES
_ALL_AXES = AXES | {"initial_mean": "N", "initial_cov": "NN"}


def as_array(value: Any, name: str) -> np.ndarray:
    """`as_tensor` is slow beside a short series' likelihood, and a fit may build thousands of models."""
    if isinstance(value, (float, int, list)) or type(value) is np.ndarray:
        with suppress(TypeError, ValueError):
            if (array := np.array(value, order="C")).dtype.kind in "iuf":
                return array.astype(np.float64, copy=False)
    return as_tensor(value, name).numpy()


def sizes_of(arrays: dict[str, Any]) -> dict[str, int]:
    """N, M and U, each from the first array that shows it."""
    shown = ("transition", "observation", "transition_cov", "initial_mean", "initial_cov")
    states = next((arrays[name].shape[-1] for name in shown if name in arrays and arrays[name].ndim), 1)
    observation, control = arrays["observation"], arrays.get("control", np.zeros(()))
    return {
        "N": states,
        "M": states if observation.ndim == 0 else (1, *observation.shape)[-2],
        "U": states if control.ndim == 0 else control.shape[-1] if control.ndim > 1 or states == 1 else 1,
    }


def shaped(name: str, values: Any, sizes: dict[str, int]) -> Any:
    """An array, or a tensor that keeps its gradients, in its full shape."""
    axes = _ALL_AXES[name]
    shape, given = tuple(map(sizes.__getitem__, axes)), tuple(values.shape)
    if given == shape and 0 not in shape:
        return values
    if not given and shape in ((1,), (1, 1)):
        return values.reshape(shape)
    library: Any = torch if isinstance(values, Tensor) else np
    if values.ndim == 0:
        values = values.expand(shape[0]) if library is torch else np.full(shape[0], values)
    if values.ndim == 1 and len(shape) == 2:
        column = name == "control" and shape[1] == 1
        diagonal = name.endswith("cov") or not given
        values = library.diag(values) if diagonal else values[:, None] if column else values[None]
    if values.shape[-len(shape) :] != shape or values.ndim > len(shape) + (name in AXES) or 0 in values.shape:
        varying = f", or {('steps', *shape)} to vary in time".replace("'", "") if name in AXES else ""
        raise InputError(
            f"{name} has shape {given}, but with {counted(sizes['N'], 'state')} and {counted(sizes['M'], 'sensor')} "
            f"it should be {shape}{varying}"
        )
    return values


def checked_values(name: str, values: np.ndarray) -> np.ndarray:
    if name.endswith("cov"):
        plain = values.ndim == 2 and np.count_nonzero(values) == np.count_nonzero(values.diagonal())
        if plain and values.min() >= 0 and (name == "initial_cov" or values.max() < math.inf):
            return values
    elif np.isfinite(values).all():
        return values
    diffuse = np.diag(values.diagonal() == math.inf) if name == "initial_cov" else np.False_
    finite = np.where(diffuse, 0.0, values)
    if not np.isfinite(finite).all():
        place = np.argwhere(~np.isfinite(finite))[0].tolist()
        raise InputError(f"{name} must be finite, but its entry {place} is {values[tuple(place)]}")
    if np.any(diffuse) and finite[diffuse.any(0)].any():
        raise InputError("in initial_cov, a state with infinite variance must have zeros in the rest of its row")
    return np.where(diffuse, math.inf, checked_covariance(finite, name)) if name.endswith("cov") else values
