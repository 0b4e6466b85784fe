"""Emissions of any other distribution. Their M step is one of Newton's, as in gradient EM (Lange, 1995)."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints, transform_to

from dubio.core.errors import InputError
from dubio.inference.state_space.markov.families import NO_WEIGHT, Family, as_rows
from dubio.inference.state_space.markov.moments import weighted_moments
from dubio.models.state_space.emissions import ANYWHERE, log_densities, rebuilt, support_of

_HALVINGS = 40
_RESTART_STEPS = 60
_FRESH_FOR = 4  # M steps for which one Hessian serves
_ON_A_POINT = 9.0  # nats by which a collapsed state's readings are denser than any of a smooth one's would be


def _bijection(owner: Distribution, name: str, value: Tensor) -> Transform | None:
    """None for what cannot be learned, such as a number of trials or the end of a support."""
    if name in ("low", "high"):
        return None
    with suppress(NotImplementedError):
        if any(getattr(owner.support, end, None) is value for end in ("lower_bound", "upper_bound")):
            return None
    with suppress(KeyError, NotImplementedError):
        constraint = owner.arg_constraints[name]
        if constraint is constraints.lower_cholesky:
            return transform_to(constraint)
        return None if constraint.is_discrete else biject_to(constraint)
    return None


def learnable(fn: Distribution) -> dict[str, Tensor]:
    """The parameters by name."""
    found: dict[str, Tensor] = {}

    def note(owner: Distribution, name: str, value: Tensor) -> Tensor:
        if _bijection(owner, name, value):
            found[f"component_{name}" if name in found else name] = value
        return value

    rebuilt(fn, note)
    return found


class General(Family):
    """The values are the unconstrained parameters that have one of the `names`. One that starts on a bound stays."""

    doubt = 1e-3

    def __init__(self, given: Distribution, y: np.ndarray, names: Collection[str]) -> None:
        self._given, self._names, self._states = given, names, given.batch_shape[0]
        self._shapes: list[torch.Size] = []
        self._placing: dict[str, slice] = {}  # the columns of a location and of a log scale, in the readings' units
        columns = [torch.zeros(self._states, 0, dtype=torch.float64)]

        def note(owner: Distribution, name: str, value: Tensor) -> Tensor:
            if name in names and (transform := _bijection(owner, name, value)):
                shared = value.ndim == transform.codomain.event_dim
                free = transform.inv(value.detach().double().expand(*[self._states] * shared, *value.shape))
                self._shapes.append(free.shape)
                if name in ("loc", "scale") and free[0].numel() == len(y) and support_of(owner) in ANYWHERE:
                    self._placing[name] = slice(at := sum(part.shape[1] for part in columns), at + len(y))
                columns.append(free.reshape(self._states, -1))
            return value

        self._read(y)
        if names:
            rebuilt(given, note)
        self._first = torch.cat(columns, 1)
        self._fixed, self.start = ~self._first.isfinite(), self._first.nan_to_num(0, 0, 0).numpy()
        self._require_same()

    def _require_same(self) -> None:
        given, again = (log_densities(fn, self._readings[:50]) for fn in (self._given, self.emissions(self.start)))
        if not again.allclose(given.double(), 1e-3, 1e-3):
            raise InputError(
                f"{type(self._given).__name__} is another distribution when it is built from its own attributes, so "
                'it cannot be learned; keep each argument under its name, or pass learn=["initial", "transitions"]'
            )

    def _read(self, y: np.ndarray) -> None:
        """Equal readings, as counts often are, are scored once."""
        self.y, self._age, self._inverse = y, _FRESH_FOR, torch.zeros(0)
        distinct, self._position = np.unique(y[0], return_inverse=True) if len(y) == 1 else (y.T, np.arange(y.shape[1]))
        self._readings = torch.tensor(distinct).reshape(-1, 1, *self._given.event_shape)

    def _distribution(self, values: Tensor) -> Distribution:
        values = self._first.where(self._fixed, values)
        parts = zip(values.split([shape[1:].numel() for shape in self._shapes], 1), self._shapes, strict=True)

        def replaced(owner: Distribution, name: str, value: Tensor) -> Tensor:
            if name in self._names and (transform := _bijection(owner, name, value)):
                part, shape = next(parts)
                return transform(part.reshape(shape))
            return value

        with pyro.validation_enabled(False):  # a trial step may overflow, and inner distributions would raise
            return rebuilt(self._given, replaced) if self._names else self._given

    def _scores(self, values: Tensor) -> Tensor:
        return log_densities(self._distribution(values), self._readings).T

    def score(self, values: np.ndarray, scores: np.ndarray) -> None:
        scores[:] = self._scores(torch.from_numpy(values)).detach().numpy()[:, self._position]

    def maximise(self, values: np.ndarray, probs: np.ndarray) -> np.ndarray:
        return self._improved(torch.tensor(values), self._weights(probs))[0].numpy() if self._names else values

    def restarted(self, probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        values, weights = torch.tensor(self.start), self._weights(probs)
        _, means, variances = weighted_moments(self.y, probs)
        for name, columns in self._placing.items():  # Newton's method does not come back from other units
            guess = torch.from_numpy(means if name == "loc" else np.log(variances) / 2)
            values[:, columns] = guess.where(guess.isfinite(), values[:, columns])
        for _ in range(_RESTART_STEPS if self._names else 0):
            self._age = _FRESH_FOR
            values, gain = self._improved(values, weights)
            if gain < 0.5:
                break
        return values.numpy()

    def _weights(self, probs: np.ndarray) -> Tensor:
        return torch.tensor(np.array([np.bincount(self._position, row) for row in probs]))

    def _improved(self, values: Tensor, weights: Tensor) -> tuple[Tensor, float]:
        """No state's parameters concern another's, so all take their steps, and find their lengths, at once."""

        def expected(point: Tensor, weights: Tensor) -> Tensor:
            return (self._scores(point).where(weights > 0, 0.0) * weights).sum(1)

        with torch.enable_grad():
            point, is_stale = values.clone().requires_grad_(), self._age >= _FRESH_FOR
            before = expected(point, weights := weights.clone().requires_grad_(is_stale))
            (slope,) = torch.autograd.grad(before.sum(), point, create_graph=is_stale)
            if is_stale:
                self._age, self._inverse = 0, _inverse_curvature(slope, point, weights)
        slope, before, weights = slope.detach().nan_to_num(0, 0, 0), before.detach(), weights.detach()
        step = (self._inverse @ slope[..., None])[..., 0]
        promise = (step * slope).sum(1)
        waiting, best, gain = (weights.sum(1) > NO_WEIGHT) & (promise > 1e-10), values, 0.0
        self._age += 1
        for halvings in range(_HALVINGS):
            gains = expected(trial := values + step / 2**halvings, weights).detach() - before
            accepted = waiting & gains.isfinite() & (gains > 0.1 * promise / 2**halvings)
            best, waiting, gain = (
                trial.where(accepted[:, None], best),
                waiting & ~accepted,
                gain + float(gains[accepted].sum()),
            )
            if not (waiting := waiting & (promise / 2**halvings > 1e-9)).any():
                break
            self._age = _FRESH_FOR
        return best, gain

    def collapsed(self, values: np.ndarray) -> np.ndarray:
        """A density times the gap to the next distinct reading is near 1 at most, unless it is a spike."""
        fn = self._distribution(torch.from_numpy(values))
        with suppress(NotImplementedError):
            if fn.support is not None and not fn.support.is_discrete and self._names:
                gaps = [np.diff(np.unique(row[~np.isnan(row)])) for row in self.y]
                width = sum(np.log(np.quantile(each, 0.1)) for each in gaps if len(each))
                return self._scores(torch.from_numpy(values)).detach().amax(1).numpy() + width > _ON_A_POINT
        return super().collapsed(values)

    def positions(self, values: np.ndarray) -> np.ndarray:
        with suppress(NotImplementedError):
            if (
                np.isfinite(means := as_rows(self.emissions(values).mean)).all()
                and np.ptp(self.emissions(self.start).mean.numpy()) > 0
            ):
                return means
        return values

    def structure(self) -> np.ndarray:
        held = [self._first.where(self._fixed, 0.0).nan_to_num().numpy()]

        def note(owner: Distribution, name: str, value: Tensor) -> Tensor:
            if value.shape[:1] == (self._states,) and not (name in self._names and _bijection(owner, name, value)):
                held.append(as_rows(value))
            return value

        rebuilt(self._given, note)
        return np.hstack(held)

    def emissions(self, values: np.ndarray) -> Any:
        return self._distribution(torch.tensor(values))


def _inverse_curvature(slope: Tensor, point: Tensor, weights: Tensor) -> Tensor:
    """`[S, P, P]`. The Hessian is scaled to a unit diagonal, which frees it of units, and then made definite."""
    found = [
        torch.autograd.grad(part.sum(), [point, weights], retain_graph=True, materialize_grads=True) for part in slope.T
    ]
    hessian = torch.stack([row for row, _ in found], 1).nan_to_num(0, 0, 0)
    # Where there is no curvature, as in a Laplace's location, the squares of the readings' own slopes stand in for it.
    squares = torch.stack([(weights.detach() * slopes.nan_to_num(0, 0, 0) ** 2).sum(1) for _, slopes in found], 1)
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal.copy_(diagonal.where(diagonal != 0, -squares))
    scales = diagonal.abs().rsqrt().where(diagonal.abs() > 1e-200, 0.0)
    scaled = hessian * scales[:, None] * scales[..., None]
    curvatures, axes = torch.linalg.eigh(scaled)
    axes = axes * scales[..., None]
    return (axes / curvatures.abs().clamp(min=1e-4)[:, None]) @ axes.mT
