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


def _orthogonalised(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Every row's weights on `count` new sources, triangular for the first rows; and what the others have left."""
    floors, columns, variances = _ROUNDING * _squares(rows[:count]), [], []
    for position in range(count):
        variance, slopes, rows = _eliminated(rows, floors[position])
        columns.append(torch.cat([rows.new_tensor([0.0] * position + [1.0]), slopes]))
        variances.append(variance)
    return torch.stack(columns, 1) * _root_of(torch.stack(variances)), rows


def triangular(rows: Tensor) -> Tensor:
    """The lower triangular root of `rows @ rows.T`."""
    return _orthogonalised(rows, len(rows))[0]


def cholesky(covariances: Tensor) -> Tensor:
    """Lower triangular roots of `[..., D, D]`, which may be singular. They are NaN where a variance is negative."""
    floors, columns = 1e-14 * covariances.diagonal(0, -2, -1).abs(), []
    for position in range(covariances.shape[-1]):
        pivot = covariances[..., position, position, None]
        column = covariances[..., position] / pivot.where(~(pivot.abs() <= floors[..., position, None]), 1.0).sqrt()
        columns.append(column := column.where(~(pivot.abs() <= floors[..., position, None]), 0.0))
        covariances = covariances - column[..., None] * column[..., None, :]
    return torch.stack(columns, -1).tril()


@dataclass(frozen=True)
class GaussianSteps:
    """If it `smooths`, the last step's sources go through the same rotations as the state, in rows below it.

    That gives them in terms of the new sources. So the smoother, though it is Rauch, Tung and Striebel's, inverts no
    predicted covariance, and cannot amplify rounding where one is nearly singular.
    """

    rule: Rule
    transition: StateFunction
    observation: StateFunction
    smooths: bool = False

    @property
    def sources(self) -> int:
        """The columns of a filtered root. It is made triangular only where that is needed."""
        return self.transition.size + (0 if self.rule.needs_triangle or self.smooths else self.observation.size)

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
    ) -> tuple[dict[str, Tensor], Linearised]:
        """Move, unless it is the first step, and read `y`. The second result is the prediction of `y`.

        The first has the "mean" and "root", and each reading's "residuals" and "variances" given those before it, which
        are 0 where it is missing or certain. If it smooths, the last sources are `shift + link @ z + rest @ others`.
        """
        size, stays = len(mean), is_first != 0
        root = root.tril() if self.sources == size else root  # zeros that the compiler can see cost nothing
        moved = self.rule(self.transition, mean, root, control)
        rows = torch.cat([moved.root, transition_root.tril()], 1)
        mean, rows = mean.where(stays, moved.mean), widened(root, rows.shape[1]).where(stays, rows)
        earlier = torch.eye(size * self.smooths, rows.shape[1], dtype=rows.dtype)
        rows, unmoved = _orthogonalised(torch.cat([rows, earlier]), size)
        seen = self.rule(self.observation, mean, rows[:size], covariates)
        seen = Linearised(seen.mean, torch.cat([seen.root, observation_root.tril()], 1))
        means, rows, errors = self._conditioned(torch.cat([mean, mean.new_zeros(len(earlier))]), rows, seen, y)
        rows, unread = _orthogonalised(rows, size) if self.sources == size else (rows, rows[size:])
        found = {"mean": means[:size], "root": rows[:size], **errors}
        if self.smooths:
            found |= {"shift": means[size:], "link": rows[size:], "rest": triangular(torch.cat([unmoved, unread], 1))}
        return found, seen

    def _conditioned(
        self, mean: Tensor, root: Tensor, seen: Linearised, y: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        is_read = y == y
        y, readings = y.where(is_read, 0.0), seen.root.where(is_read[:, None], 0.0)
        errors = self.observation.wrapped(y - seen.mean).where(is_read, 0.0)
        floors = _ROUNDING * _squares(readings) + 1e-31 * y * y  # the second is the rounding of y itself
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
        return shifts, rows, {"residuals": residuals.where(~is_impossible, math.inf), "variances": variance}


TAPE = ("mean", "root", "shift", "link", "rest")  # what the smoother needs of each step


def backward(
    sources: Tensor, spread: Tensor, mean: Tensor, root: Tensor, shift: Tensor, link: Tensor, rest: Tensor
) -> dict[str, Tensor]:
    """From the mean and the root of this step's sources given all readings: the last step's, and this step's state."""
    root, spread = root.tril(), spread.tril()
    earlier = {"sources": shift + link @ sources, "spread": triangular(torch.cat([link @ spread, rest.tril()], 1))}
    return earlier | {"mean": mean + root @ sources, "covariance": (root @ spread) @ (root @ spread).T}
