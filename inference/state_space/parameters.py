"""The unknown parts of a state-space model as one unconstrained vector, whose entries are of size about 1."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from dubio.core.arrays import as_tensor
from dubio.core.errors import InputError, nearest
from dubio.core.settings import checked
from dubio.inference.state_space.native_objective import EXPONENTIAL, LOGISTIC
from dubio.models.state_space.linear_gaussian import AXES, LinearGaussian

_COVARIANCES = ("transition_cov", "observation_cov")


class _Parameter(NamedTuple):
    start: np.ndarray
    logarithmic: np.ndarray  # which entries are logarithms or logits
    value: Callable[[np.ndarray], Any]
    pullback: Any  # from the entries and the gradient in the value, to the gradient in the entries
    transform: int | None = EXPONENTIAL  # the value is affine in this of the logarithmic entries; None if in none


@dataclass(frozen=True)
class Parameterisation:
    build: Callable[..., LinearGaussian]
    blocks: dict[str, _Parameter]

    @cached_property
    def start(self) -> np.ndarray:
        return np.concatenate([block.start for block in self.blocks.values()])

    @cached_property
    def logarithmic(self) -> np.ndarray:
        return np.concatenate([block.logarithmic for block in self.blocks.values()])

    @cached_property
    def _places(self) -> list[tuple[str, _Parameter, slice]]:
        ends = accumulate(len(block.start) for block in self.blocks.values())
        return [(n, b, slice(end - len(b.start), end)) for (n, b), end in zip(self.blocks.items(), ends, strict=True)]

    @property
    def kinds(self) -> np.ndarray | None:
        """Of the transform of each coordinate, if the values are affine in those."""
        if any(block.transform is None for block in self.blocks.values()):
            return None
        return np.concatenate([block.logarithmic * (block.transform or 0) for block in self.blocks.values()])

    def values(self, point: np.ndarray) -> dict[str, Any]:
        return {name: block.value(point[place]) for name, block, place in self._places}

    def pullback(self, point: np.ndarray, gradients: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([block.pullback(point[place], gradients[name]) for name, block, place in self._places])

    def slopes(self, point: np.ndarray) -> np.ndarray:
        """Of each entry of the values in its own coordinate, where every block maps entry to entry."""
        return self.pullback(point, dict.fromkeys(self.blocks, np.ones(())))

    def with_logarithms(self, chosen: np.ndarray) -> "Parameterisation":
        """The same, with the `chosen` free entries replaced by the logarithms of their sizes."""

        def changed(block: _Parameter, logs: np.ndarray) -> _Parameter:
            start, signs = np.where(logs, 0.0, block.start), np.sign(block.start)

            def plain(z: np.ndarray) -> np.ndarray:
                return np.where(logs, signs * np.exp(z * logs), z)

            return _Parameter(
                start,
                logs,
                lambda z: block.value(plain(z)),
                lambda z, gradient: block.pullback(z, gradient) * np.where(logs, plain(z), 1.0),
            )

        new = {name: changed(block, chosen[place]) for name, block, place in self._places if chosen[place].any()}
        return replace(self, blocks=self.blocks | new)

    def model(self, point: np.ndarray) -> LinearGaussian:
        return self.build(**self.values(point))


class EitherLibrary:
    """A user's function, which gets NumPy values unless it turns out to be written in torch."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build = build
        self._takes_tensors: bool | None = None

    def __call__(self, **values: Any) -> Any:
        if self._takes_tensors is None:
            try:
                model, self._takes_tensors = self._build(**values), False
                return model
            except (TypeError, AttributeError):
                self._takes_tensors = True
        return self._build(**{n: torch.tensor(v) for n, v in values.items()} if self._takes_tensors else values)


def typical_variances(model: LinearGaussian, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The size of one step's noise in each state and each sensor, in the data's own units."""
    # Half the mean square of a sensor's changes is the right size for its noise, whatever its trend.
    changes = [np.diff(column[~np.isnan(column)]) for column in y.T]
    sensors = np.array([np.square(change).sum() / max(2 * len(change), 1) or 1.0 for change in changes])
    squares = np.square(model._slots("observation", 0, len(y))).mean(0)
    information = (squares / sensors[:, None]).sum(0)
    return 1 / np.where(information > 0, information, information.max() or 1.0), sensors


def array_parameters(
    model: LinearGaussian, typical: tuple[np.ndarray, np.ndarray], learn: Any, bounds: Any
) -> Parameterisation:
    """Some of a model's own arrays."""
    if bounds is not None or isinstance(learn, Mapping):
        raise InputError("starting values and bounds go with a function that builds the model; give learn= as names")
    absent = [name for name in _COVARIANCES if getattr(model, name) is None]
    names = (absent or _COVARIANCES) if learn is None else [*absent, *([learn] if isinstance(learn, str) else learn)]
    (states, sensors), blocks = typical, {}
    for name in names:
        if name not in (*AXES, "initial_mean"):
            raise InputError(f"{name!r} cannot be learned; {nearest(str(name), (*AXES, 'initial_mean'))}")
        if name in AXES and model._varies(name):
            raise InputError(f"{name} varies in time; to learn it, give a function that builds the model")
        sizes, given = sensors if name.startswith("observation") else states, getattr(model, name)
        if name in _COVARIANCES:
            blocks[name] = _covariance(np.diag(sizes / 2) if given is None else given.numpy(), name)
        elif given is None and name == "control":
            raise InputError("to learn control, give the model one of the right shape to start from")
        elif given is None or given.ndim == 1:
            blocks[name] = _free(np.zeros(len(sizes)) if given is None else given.numpy(), np.sqrt(sizes))
        else:
            across = np.ones(given.shape[1]) if name == "control" else states
            blocks[name] = _free(given.numpy(), np.sqrt(sizes[:, None] / across))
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
        np.ravel(start / scale),
        np.zeros(start.size, bool),
        lambda z: scale * z.reshape(start.shape),
        lambda z, gradient: np.ravel(scale * gradient),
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
        return edge + side * np.exp(z) if one_sided else low + (high - low) / (1 + np.exp(-z))

    point = np.log(side * (start - edge)) if one_sided else np.log((start - low) / (high - start))

    def pullback(z: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return np.ravel(gradient) * (side * np.exp(z) if one_sided else (high - low) / (2 + 2 * np.cosh(z)))

    transform = EXPONENTIAL if one_sided else LOGISTIC
    return _Parameter(np.ravel(point), np.ones(start.size, bool), value, pullback, transform)


def _covariance(start: np.ndarray, name: str) -> _Parameter:
    """Log variances; and unless it is diagonal, the rows of a root of the correlations, before they get length 1."""
    active = np.flatnonzero(start.diagonal())
    logs, size = np.log(start.diagonal()[active]), len(active)
    if np.count_nonzero(start) == size:
        places = active * (len(start) + 1)

        def diagonal(point: np.ndarray) -> np.ndarray:
            (result := np.zeros(start.shape)).put(places, np.exp(point))
            return result

        return _Parameter(logs, np.ones(size, bool), diagonal, lambda z, gradient: gradient.take(places) * np.exp(z))
    block, below, sd = np.ix_(active, active), np.tril_indices(size, -1), np.exp(logs / 2)
    try:
        root = np.linalg.cholesky(start[block] / np.outer(sd, sd))
    except np.linalg.LinAlgError:
        raise InputError(
            f"{name} has perfect correlations; to keep them, give a function that builds the model"
        ) from None

    def factor(point: np.ndarray) -> np.ndarray:
        rows = np.eye(size)
        rows[below] = point[size:]
        return rows * (np.exp(point[:size] / 2) / np.linalg.norm(rows, axis=1))[:, None]

    def value(point: np.ndarray) -> np.ndarray:
        rows, result = factor(point), np.zeros_like(start)
        result[block] = (product := rows @ rows.T) / 2 + product.T / 2
        return result

    def pullback(point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        rows = factor(point)
        slopes = 2 * gradient[block] @ rows
        along = (slopes * rows).sum(1)
        across = (slopes - rows * (along / np.exp(point[:size]))[:, None]) * rows.diagonal()[:, None]
        return np.concatenate([along / 2, across[below]])

    point = np.concatenate([logs, (root / root.diagonal()[:, None])[below]])
    return _Parameter(point, np.arange(len(point)) < size, value, pullback, None)
