"""One step of a Gaussian filter, forwards or backwards, as torch functions that compile and can be differentiated.

A Gaussian is `mean + root @ z` with standard normal sources z. Conditioning is Gram-Schmidt on the rows of a joint root
(Thornton, 1976), so no covariance can lose its definiteness, and singular ones need no jitter.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.records import Record
from dubio.core.settings import Finite, NonNegative, Positive, checked
from dubio.inference.state_space.nonlinear.functions import StateFunction

_ROUNDING = 1e-27  # a variance that falls to this share of itself is taken to have fallen to zero


class Linearised(NamedTuple):
    """A function of the state as `mean + root @ z`. The state's own sources come first, and then those of the error."""

    mean: Tensor
    root: Tensor


@dataclass(frozen=True)
class Extended(Record, kind="extended_rule"):
    """The first-order Taylor expansion at the mean."""

    needs_triangle = False

    def __call__(self, function: StateFunction, mean: Tensor, root: Tensor, extra: Tensor) -> Linearised:
        value, jacobian = function.with_jacobian(mean, extra, root)
        return Linearised(value, jacobian @ root)


@dataclass(frozen=True)
class Unscented(Record, kind="unscented_rule"):
    """The scaled unscented transform (Julier, 2002), with its covariance rearranged into a sum of squares."""

    alpha: float = 1.0
    beta: float = 2.0
    kappa: float | None = None

    needs_triangle = True

    def __post_init__(self) -> None:
        for name, annotation in {"alpha": Positive, "beta": NonNegative, "kappa": Finite | None}.items():
            object.__setattr__(self, name, checked(getattr(self, name), annotation, name))

    def __call__(self, function: StateFunction, mean: Tensor, root: Tensor, extra: Tensor) -> Linearised:
        size = len(mean)
        kappa = max(3 - size, 0) if self.kappa is None else self.kappa
        if size + kappa <= 0 or (surplus := self.alpha**2 * kappa + self.beta * size) < 0:
            raise InputError(
                f"with {size} states, kappa={kappa:g} can give negative variances; it must be above {-size}, and at "
                "least -beta * states / alpha ** 2"
            )
        spread = self.alpha * math.sqrt(size + kappa)
        values = function.at_points(mean + spread * torch.cat([root.new_zeros(1, size), root.T, -root.T]), extra)
        changes = function.wrapped(values[1:] - values[0])
        slopes, bends = (changes[:size] - changes[size:]) / 2, (changes[:size] + changes[size:]) / 2
        total = bends.sum(0)
        errors = bends - (1 - math.sqrt(surplus) / spread) / size * total
        return Linearised(values[0] + total / spread**2, torch.cat([slopes, errors]).T / spread)


Rule = Extended | Unscented


def widened(root: Tensor, sources: int) -> Tensor:
    return torch.cat([root, root.new_zeros(len(root), sources - root.shape[1])], 1)


def _squares(rows: Tensor) -> Tensor:
    return (rows * rows).sum(-1)


def _eliminated(rows: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first row's variance, or 0 if under `floor`; the others' regression on it; and what they have left."""
    first, others = rows[0], rows[1:]
    variance = _squares(first)
    is_void = variance <= floor
    slopes = (others * first).sum(1) * (1 / variance.where(~is_void, math.inf))
    return variance.where(~is_void, 0.0), slopes, others - slopes[:, None] * first


def _root_of(variance: Tensor) -> Tensor:
    """Its derivative at 0 is 0."""
    return variance.where(variance != 0, 1.0).sqrt().where(variance != 0, 0.0)


def triangular(rows: Tensor) -> Tensor:
    """The lower triangular root of `rows @ rows.T`."""
    floors, columns, variances = _ROUNDING * _squares(rows), [], []
    for position in range(len(rows)):
        variance, slopes, rows = _eliminated(rows, floors[position])
        columns.append(torch.cat([rows.new_tensor([0.0] * position + [1.0]), slopes]))
        variances.append(variance)
    return torch.stack(columns, 1) * _root_of(torch.stack(variances))


def cholesky(covariances: Tensor) -> Tensor:
    """Lower triangular roots of `[..., D, D]`, which may be singular. They are NaN where a variance is negative."""
    floors, columns = 1e-14 * covariances.diagonal(0, -2, -1).abs(), []
    for position in range(covariances.shape[-1]):
        pivot = covariances[..., position, position, None]
        column = covariances[..., position] / pivot.where(~(pivot.abs() <= floors[..., position, None]), 1.0).sqrt()
        columns.append(column := column.where(~(pivot.abs() <= floors[..., position, None]), 0.0))
        covariances = covariances - column[..., None] * column[..., None, :]
    return torch.stack(columns, -1).tril()


class Filtered(NamedTuple):
    mean: Tensor
    root: Tensor
    residuals: Tensor  # each in standard deviations, given the readings before it; 0 where it has no variance
    variances: Tensor  # of those readings; 0 where one is missing or certain


@dataclass(frozen=True)
class GaussianSteps:
    rule: Rule
    transition: StateFunction
    observation: StateFunction

    @property
    def sources(self) -> int:
        """The columns of a filtered root."""
        return self.transition.size + (0 if self.rule.needs_triangle else self.observation.size)

    def predict(self, mean: Tensor, root: Tensor, control: Tensor, noise: Tensor) -> Linearised:
        moved = self.rule(self.transition, mean, root, control)
        return Linearised(moved.mean, torch.cat([moved.root, noise], 1))

    def read(self, mean: Tensor, root: Tensor, covariates: Tensor, noise: Tensor) -> Linearised:
        seen = self.rule(self.observation, mean, root, covariates)
        return Linearised(seen.mean, torch.cat([seen.root, noise], 1))

    def forward(
        self,
        mean: Tensor,
        root: Tensor,
        is_first: Tensor,
        control: Tensor,
        transition_root: Tensor,
        y: Tensor,
        covariates: Tensor,
        observation_root: Tensor,
    ) -> tuple[Filtered, Linearised]:
        """Move, unless it is the first step, and read `y`. The second result is the prediction of `y`."""
        # Zeros that the compiler can see cost nothing.
        root, observation_root = root.tril() if self.rule.needs_triangle else root, observation_root.tril()
        moved, stays = self.predict(mean, root, control, transition_root.tril()), is_first != 0
        mean, root = (
            mean.where(stays, moved.mean),
            triangular(widened(root, moved.root.shape[1]).where(stays, moved.root)),
        )
        seen = self.read(mean, root, covariates, observation_root)
        return self._update(mean, root, seen, y), seen

    def _update(self, mean: Tensor, root: Tensor, seen: Linearised, y: Tensor) -> Filtered:
        is_read = y == y
        y = y.where(is_read, 0.0)
        errors, readings = (
            self.observation.wrapped(y - seen.mean).where(is_read, 0.0),
            seen.root.where(is_read[:, None], 0.0),
        )
        floors = _ROUNDING * _squares(readings) + 1e-31 * y * y
        rows, shifts = torch.cat([readings, widened(root, readings.shape[1])]), torch.cat([-errors, mean])
        innovations, variances = [], []
        for floor in floors:
            variance, slopes, rows = _eliminated(rows, floor)
            innovations.append(-shifts[0])
            variances.append(variance)
            shifts = shifts[1:] - slopes * shifts[0]
        innovation, variance = torch.stack(innovations), torch.stack(variances)
        is_certain = variance == 0
        is_impossible = is_certain & (innovation * innovation > 1e13 * floors)
        residuals = (innovation / variance.where(~is_certain, 1.0).sqrt()).where(~is_certain, 0.0)
        root = triangular(rows) if self.rule.needs_triangle else rows
        return Filtered(shifts, root, residuals.where(~is_impossible, math.inf), variance)

    def backward(
        self, mean: Tensor, root: Tensor, control: Tensor, transition_root: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A filtered state given the next, `mean + gain @ (next - predicted) + rest @ z`: predicted, gain and rest."""
        moved, size = self.predict(mean, root, control, transition_root), len(mean)
        rows = torch.cat([moved.root, widened(root, moved.root.shape[1])])
        # What each row left has been reduced by, as weights on the next state.
        weights = torch.cat([torch.eye(size), torch.zeros(size, size)]).to(mean.dtype)
        for floor in _ROUNDING * _squares(moved.root):
            _, slopes, rows = _eliminated(rows, floor)
            weights = weights[1:] - slopes[:, None] * weights[0]
        return moved.mean, -weights, rows
