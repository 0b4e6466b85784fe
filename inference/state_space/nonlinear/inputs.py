"""What each step of a filter is given: a reading, the control and the noise that lead to it, and its own noise."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from dubio.core.arrays import as_rows, as_tensor, require_finite
from dubio.core.distributions.covariances import triangular_root
from dubio.core.errors import InputError, counted, nearest
from dubio.inference.state_space.nonlinear.system import System, prepared
from dubio.models.state_space import LinearGaussian, StateSpace
from dubio.models.state_space.linear_gaussian import AXES, TRANSITION_AXES
from dubio.models.state_space.timeline import Timeline


class Inputs(NamedTuple):
    """Each has a first axis of the steps, or of 1 if it is constant. Step 0 has no move, and borrows that of step 1."""

    is_first: np.ndarray
    controls: np.ndarray
    transition_root: np.ndarray
    y: np.ndarray
    covariates: np.ndarray
    observation_root: np.ndarray


def at_step(inputs: Inputs, time: int) -> Inputs:
    return Inputs(*(each[time % len(each)] for each in inputs))


def require_state_space(model: Any) -> StateSpace:
    if not isinstance(model, StateSpace):
        raise InputError(f"the model should be a models.StateSpace or a models.LinearGaussian, not {model!r:.80}")
    if model._fault:
        raise InputError(model._fault)
    return model


def on_grid_of(model: Any, y: Any, controls: Any) -> tuple[Any, Any, Timeline | None]:
    return (model if isinstance(model, LinearGaussian) else require_state_space(model))._on_grid(y, controls)


def one_step(model: Any, step: int, y: Any, controls: Any, arrays: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
    """A live filter's arguments as a model, and one row each of readings, controls and covariates."""
    names = AXES if isinstance(model, LinearGaussian) else ("transition_cov", "observation_cov", "covariates")
    for name in arrays.keys() - set(names):
        raise InputError(f"a step cannot replace {name!r}; {nearest(name, names)}")
    if step == 0 and (controls is not None or arrays.keys() & TRANSITION_AXES.keys()):
        raise InputError("the first observation is of the initial state, so no controls or transition precede it")
    given = {"controls": controls, "covariates": arrays.pop("covariates", None)}
    moves, covariates = (
        None if value is None else as_rows(as_tensor(value, name).view(1, -1), name).numpy()
        for name, value in given.items()
    )
    row = 1 if y is None else readings(y, is_one_step=True)
    return replace(model, **arrays) if arrays else model, row, moves, covariates


def readings(y: Any, *, is_one_step: bool = False) -> np.ndarray:
    """`[T, M]`, with NaN where a reading is missing."""
    is_plain = type(y) is np.ndarray and y.dtype == np.float64
    values = np.atleast_1d(y.copy() if is_plain else as_tensor(y, "y").numpy())
    rows = values.reshape(1, -1) if is_one_step else values[:, None] if values.ndim == 1 else values
    if rows.ndim != 2 or not rows.size:
        raise InputError(
            f"y has shape {tuple(values.shape)}, but it should be [steps, sensors], with at least one step"
        )
    if np.isinf(rows).any():
        require_finite(torch.from_numpy(rows), "y", blanks_allowed=True, advice=", or mark them as missing with NaN")
    return rows


def moves_of(controls: Any, moves: int, spare: int = 0) -> np.ndarray | None:
    """`[moves, U]`, from as many rows, or from up to `spare` more that are left out."""
    if controls is None:
        return None
    rows = as_rows(controls, "controls").numpy()
    if not moves <= len(rows) <= moves + spare:
        raise InputError(f"controls has {counted(len(rows), 'row')}, but it should have {moves}: one for each move")
    return rows[:moves]


def slots(values: Any, name: str, start: int, stop: int) -> Any:
    """The slots of an array that varies in time, for the steps from `start` up to `stop`."""
    lag = int(name == "transition_cov")
    if len(values) < stop - lag:
        raise InputError(f"{name} varies over {counted(len(values), 'slot')}, but {stop} steps need {stop - lag}")
    return values[np.maximum(np.arange(start, stop) - lag, 0)]


def covariates_of(model: StateSpace, start: int, stop: int) -> Any:
    return (
        torch.empty(1, 0).double() if model.covariates is None else slots(model.covariates, "covariates", start, stop)
    )


def covariances(model: StateSpace, name: str, size: int, start: int, stop: int) -> Any:
    """`[stop - start or 1, size, size]`, as a tensor. It is zero where the noise is of another kind."""
    if (values := getattr(model, name)) is None:
        return torch.zeros(1, size, size, dtype=torch.float64)
    if values.ndim == 0:
        values = values * torch.eye(size, dtype=torch.float64)
    if values.shape[-1] != size:
        raise InputError(f"{name} has shape {tuple(values.shape)}, but observation returns {counted(size, 'number')}")
    return values[None] if values.ndim == 2 else slots(values, name, start, stop)


def _roots(model: StateSpace, name: str, size: int, start: int, stop: int) -> np.ndarray:
    if (given := getattr(model, name)) is not None and given.shape == (size, size):
        return constant_root(given.numpy(force=True).tobytes(), size)
    values = covariances(model, name, size, start, stop).detach().numpy()
    return triangular_root(values) if len(values) > 1 else constant_root(values.tobytes(), size)


@lru_cache(maxsize=16)
def constant_root(contents: bytes, size: int) -> np.ndarray:
    """A live filter asks for the same one at every step."""
    return triangular_root(np.frombuffer(contents).reshape(1, size, size))


def require_sensors(y: Any, system: System) -> None:
    if y.shape[1] != (sensors := system.observation.size):
        raise InputError(f"y has {counted(y.shape[1], 'number')} at each step, but observation returns {sensors}")


def gathered(
    model: StateSpace,
    y: np.ndarray | int,
    controls: np.ndarray | None,
    start: int = 0,
    covariates: Any = None,
    *,
    shares: bool = True,
) -> tuple[System, Inputs]:
    """For the steps from `start` on, with the readings `y` or that many blanks. `controls` has a row for each move."""
    length = y if isinstance(y, int) else len(y)
    stop, is_first = start + length, np.zeros(1 if start else length)
    is_first[0] = start == 0
    if covariates is None:
        covariates = (
            np.empty((1, 0)) if model.covariates is None else covariates_of(model, start, stop).numpy(force=True)
        )
    if controls is None or stop == 1:
        controls = np.empty((1, 0))
    elif start == 0:
        controls = np.concatenate([controls[:1], controls])
    system = prepared(model, None if stop == 1 else controls[0], covariates[0], shares=shares)
    y = np.full((1, system.observation.size), np.nan) if isinstance(y, int) else y
    require_sensors(y, system)
    transition, observation = (
        _roots(model, f"{each.name}_cov", each.size, start, stop) for each in (system.transition, system.observation)
    )
    return system, Inputs(is_first, controls, transition, y, covariates, observation)


def require_gaussian(model: StateSpace, system: System) -> None:
    for part in ("transition", "observation"):
        if part in system.distributions or part in system.random or getattr(model, f"{part}_noise") is not None:
            raise InputError(
                f"the extended and unscented filters need {part} to return its mean, without drawing anything, "
                f"and need {part}_cov; inference.particle_filter takes other noise"
            )
    require_noise(model, system)


def require_noise(model: StateSpace, system: System) -> None:
    if "observation" in system.random:
        raise InputError("observation draws random numbers; it should return the reading's mean, or its distribution")
    for part in ("transition", "observation"):
        is_given = getattr(model, f"{part}_cov") is not None or getattr(model, f"{part}_noise") is not None
        if is_given and part in system.distributions:
            raise InputError(f"{part} returns a distribution, so the model cannot also have {part}_cov or {part}_noise")
        if not is_given and part not in system.distributions + system.random and system.uses(part):
            raise InputError(f"the model has no {part}_cov; give one, or learn it with inference.maximum_likelihood")
