"""The unknown parts of a state-space model as one unconstrained vector, whose entries are of size about 1."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, nearest
from dubio.core.settings import checked
from dubio.models.state_space.linear_gaussian import AXES, LinearGaussian

_COVARIANCES = ("transition_cov", "observation_cov")


class _Parameter(NamedTuple):
    start: np.ndarray
    logarithmic: np.ndarray  # which entries are the logarithm of a positive number
    value: Callable[[np.ndarray], Any]


@dataclass(frozen=True)
class Parameterisation:
    build: Callable[..., LinearGaussian]
    blocks: dict[str, _Parameter]

    @property
    def start(self) -> np.ndarray:
        return np.concatenate([block.start for block in self.blocks.values()])

    @property
    def logarithmic(self) -> np.ndarray:
        return np.concatenate([block.logarithmic for block in self.blocks.values()])

    def values(self, point: np.ndarray) -> dict[str, Any]:
        pieces = np.split(point, np.cumsum([len(block.start) for block in self.blocks.values()]))
        return {name: block.value(piece) for (name, block), piece in zip(self.blocks.items(), pieces, strict=False)}

    def model(self, point: np.ndarray) -> LinearGaussian:
        return self.build(**self.values(point))


def array_parameters(model: LinearGaussian, y: Any, learn: Any, bounds: Any) -> Parameterisation:
    """Some of a model's own arrays."""
    if bounds is not None or isinstance(learn, Mapping):
        raise InputError("starting values and bounds go with a function that builds the model; give learn= as names")
    absent = [name for name in _COVARIANCES if getattr(model, name) is None]
    names = (absent or _COVARIANCES) if learn is None else [*absent, *([learn] if isinstance(learn, str) else learn)]
    # Half the mean square of a sensor's changes is the right size for its noise, whatever its trend.
    changes = [np.diff(column[~np.isnan(column)]) for column in model._observations(y).T]
    sensors = np.array([np.square(change).sum() / max(2 * len(change), 1) or 1.0 for change in changes])
    squares = np.square(model._slots("observation", 0, len(y))).mean(0)
    information = (squares / sensors[:, None]).sum(0)
    states = 1 / np.where(information > 0, information, information.max() or 1.0)
    blocks = {}
    for name in names:
        if name not in (*AXES, "initial_mean"):
            raise InputError(f"{name!r} cannot be learned; {nearest(str(name), (*AXES, 'initial_mean'))}")
        if name in AXES and model._varies(name):
            raise InputError(f"{name} varies in time; to learn it, give a function that builds the model")
        typical, given = sensors if name.startswith("observation") else states, getattr(model, name)
        if name in _COVARIANCES:
            blocks[name] = _covariance(np.diag(typical / 2) if given is None else given.numpy(), name)
        elif given is None and name == "control":
            raise InputError("to learn control, give the model one of the right shape to start from")
        elif given is None or given.ndim == 1:
            blocks[name] = _free(np.zeros(len(typical)) if given is None else given.numpy(), np.sqrt(typical))
        else:
            across = np.ones(given.shape[1]) if name == "control" else states
            blocks[name] = _free(given.numpy(), np.sqrt(typical[:, None] / across))
    if not any(len(block.start) for block in blocks.values()):
        raise InputError("there is nothing to learn: name an array in learn=, or start a variance above zero")
    return Parameterisation(model._with, blocks)


def named_parameters(build: Any, learn: Any, bounds: Mapping[str, tuple[float, float]] | None) -> Parameterisation:
    """The keyword parameters of a function that builds the model."""
    if not callable(build) or not isinstance(learn, Mapping) or not learn:
        raise InputError("give a models.LinearGaussian, or a function that builds one and learn={name: starting value}")
    bounds = bounds or {}
    for name in bounds.keys() - learn.keys():
        raise InputError(f"bounds has {name!r}, which is not in learn; {nearest(name, learn)}")
    starts = {name: as_tensor(value, name).numpy() for name, value in learn.items()}
    return Parameterisation(
        build, {n: _bounded(n, start, bounds.get(n, (-math.inf, math.inf))) for n, start in starts.items()}
    )


def _free(start: np.ndarray, scale: np.ndarray) -> _Parameter:
    return _Parameter(
        np.zeros(start.size), np.zeros(start.size, bool), lambda z: start + scale * z.reshape(start.shape)
    )


def _bounded(name: str, start: np.ndarray, limits: Any) -> _Parameter:
    low, high = checked(limits, tuple[float, float], f"the bounds of {name} (use math.inf for an open end)")
    if not ((low < start) & (start < high)).all():
        raise InputError(f"{name} starts at {start.tolist()}, which is not strictly between {low} and {high}")
    if math.isinf(low) and math.isinf(high):
        return _free(start, np.where(start == 0, 1.0, np.abs(start)))
    one_sided = math.isinf(low) or math.isinf(high)
    edge, side = (high, -1) if math.isinf(low) else (low, 1)

    def value(point: np.ndarray) -> Any:
        z = point.reshape(start.shape)
        return edge + side * np.exp(z) if one_sided else low + (high - low) * (1 + np.tanh(z)) / 2

    point = np.log(side * (start - edge)) if one_sided else np.arctanh(2 * (start - low) / (high - low) - 1)
    return _Parameter(np.ravel(point), np.full(start.size, one_sided), value)


def _covariance(start: np.ndarray, name: str) -> _Parameter:
    """Log variances; and unless it is diagonal, the rows of a root of the correlations, before they get length 1."""
    active = np.flatnonzero(start.diagonal())
    block, size = np.ix_(active, active), len(active)
    sd = np.sqrt(start.diagonal()[active])
    below = np.tril_indices(size if np.tril(start, -1).any() else 0, -1)
    try:
        root = np.linalg.cholesky(start[block] / np.outer(sd, sd))
    except np.linalg.LinAlgError:
        raise InputError(
            f"{name} has perfect correlations; to keep them, give a function that builds the model"
        ) from None

    def value(point: np.ndarray) -> np.ndarray:
        rows, result = np.eye(size), np.zeros_like(start)
        rows[below] = point[size:]
        rows *= (np.exp(point[:size] / 2) / np.linalg.norm(rows, axis=1))[:, None]
        result[block] = rows @ rows.T
        return result

    point = np.concatenate([2 * np.log(sd), (root / root.diagonal()[:, None])[below]])
    return _Parameter(point, np.arange(len(point)) < size, value)
