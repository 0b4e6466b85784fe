"""Feature maps, which let a model that is linear in its weights be curved in its inputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor

from dubio.core.arrays import as_rows, as_tensor
from dubio.core.errors import InputError, counted
from dubio.core.scaling import Units
from dubio.core.settings import Count, Finite, Positive, Settings

_MAX_FEATURES = 5000


class FeatureMap(Settings, ABC):
    """A fixed function from D columns to P features, none of them constant. `a + b` has the features of both."""

    def __call__(self, x: Any) -> Tensor:
        """The features `[N, P]` of `x` `[N, D]`, in the order of a model's weights."""
        rows = as_rows(x, "x", differentiable=True)
        return self._evaluate(rows, Units.identity(rows.shape[1]))

    def __add__(self, other: "FeatureMap") -> "FeatureMap":
        return JoinedFeatures(first=self, second=other)

    @abstractmethod
    def _evaluate(self, x: Tensor, inputs: Units) -> Tensor:
        """`[..., D]` to `[..., P]`. A map may work in the units `inputs`, if that spans the same functions."""

    def _to_raw(self, inputs: Units, weights: Tensor) -> Tensor:
        """Weights `[..., 1 + P]` on a constant and those features, as weights on a constant and the raw features."""
        return weights

    def _count(self, columns: int) -> int:
        return self._evaluate(torch.zeros(0, columns, dtype=torch.float64), Units.identity(columns)).shape[-1]


def _check_count(count: int, features: FeatureMap) -> None:
    if count > _MAX_FEATURES:
        raise InputError(f"{type(features).__name__} would make {count:,} features; the limit is {_MAX_FEATURES:,}")


@cache
def _monomials(columns: int, degree: int, interactions: bool) -> dict[tuple[int, ...], int]:
    """The position of each product of columns, the empty one first."""
    powers = range(1, degree + 1)
    if interactions:
        terms = [term for power in powers for term in combinations_with_replacement(range(columns), power)]
    else:
        terms = [(column,) * power for power in powers for column in range(columns)]
    return {term: position for position, term in enumerate([(), *terms])}


@dataclass(frozen=True, kw_only=True)
class PolynomialFeatures(FeatureMap, kind="polynomial_features"):
    """Products of columns: a, b, a^2, ab, b^2, ...

    Args:
        degree: The most factors in a product.
        interactions: False keeps only the powers of each column.
    """

    degree: Count = 2
    interactions: bool = True

    def _terms(self, columns: int) -> dict[tuple[int, ...], int]:
        count = math.comb(columns + self.degree, columns) - 1 if self.interactions else columns * self.degree
        _check_count(count, self)
        return _monomials(columns, self.degree, self.interactions)

    def _evaluate(self, x: Tensor, inputs: Units) -> Tensor:
        terms, columns = self._terms(x.shape[-1]), inputs.to_model(x).unbind(-1)
        products = [torch.ones_like(columns[0])]
        for term in list(terms)[1:]:
            products.append(products[terms[term[:-1]]] * columns[term[-1]])
        return torch.stack(products[1:], -1)

    def _to_raw(self, inputs: Units, weights: Tensor) -> Tensor:
        terms, shift, scale = self._terms(len(inputs.shift)), inputs.shift.tolist(), inputs.scale.tolist()
        # Each product is an earlier one times (x - shift) / scale, so it expands by the same recursion.
        expansions: dict[tuple[int, ...], dict[tuple[int, ...], float]] = {(): {(): 1.0}}
        for term in list(terms)[1:]:
            last, expansion = term[-1], expansions.setdefault(term, {})
            for raw, coefficient in expansions[term[:-1]].items():
                for product, factor in ((raw, -shift[last]), ((*raw, last), 1.0)):
                    expansion[product] = expansion.get(product, 0.0) + coefficient * factor / scale[last]
        entries = [(terms[raw], terms[term], value) for term in terms for raw, value in expansions[term].items()]
        targets, sources, values = map(list, zip(*entries, strict=True))
        return torch.zeros_like(weights).index_add(
            -1, torch.tensor(targets), weights[..., sources] * weights.new_tensor(values)
        )


@dataclass(frozen=True, kw_only=True)
class PeriodicFeatures(FeatureMap, kind="periodic_features"):
    """Fourier features: `sin` and `cos` of `2 pi k x / period`, for each column in turn.

    Args:
        period: In the units of x.
        harmonics: k runs from 1 to this.
    """

    period: Positive
    harmonics: Count = 1

    def _evaluate(self, x: Tensor, inputs: Units) -> Tensor:
        _check_count(2 * self.harmonics * x.shape[-1], self)
        turns = (x.remainder(self.period) / self.period)[..., None] * torch.arange(1, self.harmonics + 1)
        waves = torch.stack([(math.tau * turns).sin(), (math.tau * turns).cos()], -1).flatten(-3)
        # sin(k pi) must be exactly 0, or a flat prior would fit its rounding error.
        return waves - waves.detach() * (waves.abs() < 1e-12)


@dataclass(frozen=True, kw_only=True)
class RadialFeatures(FeatureMap, kind="radial_features"):
    """Gaussian radial basis functions, `exp(-|(x - centre) / lengthscale|^2 / 2)`.

    Args:
        centres: `[P]` or `[P, D]`, in the units of x.
        lengthscale: One number, or one for each column.
    """

    centres: tuple[tuple[Finite, ...], ...]
    lengthscale: Positive | tuple[Positive, ...]

    def __post_init__(self) -> None:
        centres, lengthscale = as_rows(self.centres, "centres"), as_tensor(self.lengthscale, "lengthscale")
        if not centres.numel() or lengthscale.shape not in ((), centres.shape[1:]):
            raise InputError("RadialFeatures needs at least one centre, and one lengthscale or one for each column")
        _check_count(len(centres), self)
        object.__setattr__(self, "centres", centres.tolist())
        object.__setattr__(self, "lengthscale", lengthscale.tolist())
        super().__post_init__()

    def _evaluate(self, x: Tensor, inputs: Units) -> Tensor:
        centres = x.new_tensor(self.centres)
        if centres.shape[1] != x.shape[-1]:
            raise InputError(f"the centres have {counted(centres.shape[1], 'column')}, but x has {x.shape[-1]}")
        lengths = x.new_tensor(self.lengthscale).expand(x.shape[-1])
        squares = sum(((x[..., d, None] - centres[:, d]) / lengths[d]) ** 2 for d in range(x.shape[-1]))
        return torch.exp(-0.5 * torch.as_tensor(squares))


@dataclass(frozen=True, kw_only=True)
class JoinedFeatures(FeatureMap, kind="joined_features"):
    """The features of `first`, and then those of `second`."""

    first: FeatureMap
    second: FeatureMap

    def _evaluate(self, x: Tensor, inputs: Units) -> Tensor:
        return torch.cat([self.first._evaluate(x, inputs), self.second._evaluate(x, inputs)], -1)

    def _to_raw(self, inputs: Units, weights: Tensor) -> Tensor:
        split = 1 + self.first._count(len(inputs.shift))
        first = self.first._to_raw(inputs, weights[..., :split])
        second = self.second._to_raw(inputs, torch.cat([first[..., :1], weights[..., split:]], -1))
        return torch.cat([second[..., :1], first[..., 1:], second[..., 1:]], -1)


def evaluate(features: FeatureMap | Callable[[Tensor], Any], x: Tensor, inputs: Units) -> Tensor:
    """`[..., D]` to `[..., P]`, by a built-in map or by a user's function of rows `[N, D]`."""
    if isinstance(features, FeatureMap):
        return features._evaluate(x, inputs)
    rows = x.reshape(-1, x.shape[-1])
    try:
        result = features(rows.clone())
    except RuntimeError as error:
        if not (rows.requires_grad and "numpy" in str(error).lower()):
            raise
        result = None
    if rows.requires_grad and not isinstance(result, Tensor):
        raise InputError("this needs gradients in x, so write the features function with torch, not NumPy")
    values = as_tensor(result, "the result of the features function", differentiable=True)
    if values.ndim not in (1, 2) or len(values) != len(rows) or 0 in values.shape[1:]:
        raise InputError(
            f"the features function turned x of shape {tuple(rows.shape)} into {tuple(values.shape)}, "
            f"but it should give [{len(rows)}, features]"
        )
    return values.reshape(*x.shape[:-1], *values.shape[1:] or [1])
