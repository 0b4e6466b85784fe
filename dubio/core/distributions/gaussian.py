"""The multivariate Gaussian and its algebra, on a root of the covariance, so that singular ones need no jitter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import as_tensor, by_label, by_name, is_series, require_finite
from dubio.core.distributions.covariances import checked_covariance, spectral_root
from dubio.core.distributions.variables import Names, checked_names, evidence, matching_order, names_at, positions
from dubio.core.errors import InputError, counted
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, checked

_RESOLUTION = 1e-11  # a standard deviation this far below the terms that make it up is taken to be zero


class Gaussian:
    """A Gaussian over D variables, which are chosen by position or by name. Information is in nats.

    `a + b` and `a - b` treat two Gaussians as independent; `matrix @ a`, `a + vector` and `number * a` are affine maps.

    Args:
        mean: `[D]`.
        covariance: `[D, D]`, which may be singular. A flat one, or a number, gives independent variances.
        names: The variables' names. A pandas mean brings its own.
    """

    __array_ufunc__ = None  # so that `array @ gaussian` comes here

    def __init__(self, mean: Any, covariance: Any, names: Sequence[str] | None = None) -> None:
        mean = by_label(mean, names)
        labels = tuple(mean.index) if is_series(mean) and all(isinstance(label, str) for label in mean.index) else None
        covariance = by_label(covariance, labels or names)
        centre, spread = np.atleast_1d(_finite(mean, "mean")), _finite(covariance, "covariance")
        size = len(centre)
        if centre.ndim != 1 or not size or spread.shape not in ((), (size,), (size, size)):
            raise InputError(f"mean has shape {centre.shape} and covariance {spread.shape}, not [D] and [D, D]")
        spread = checked_covariance(spread if spread.ndim == 2 else np.eye(size) * spread, "covariance")
        root = spectral_root(spread)
        self._mean, self._root, self._covariance = centre, root[:, root.any(0)], spread
        self._names = checked_names(labels if names is None else names, size)

    @classmethod
    def _of(cls, mean: np.ndarray, root: np.ndarray, names: Names = None) -> "Gaussian":
        """`mean + root @ z`, for standard normal z."""
        result = cls.__new__(cls)
        root = np.asarray(np.linalg.qr(root.T, mode="r")).T if root.shape[1] > len(root) else root
        result._mean, result._root, result._covariance, result._names = mean, root, root @ root.T, names
        return result

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self._mean)

    @property
    def covariance(self) -> Tensor:
        return torch.tensor(self._covariance)

    @property
    def variance(self) -> Tensor:
        return torch.tensor(self._covariance.diagonal())

    @property
    def names(self) -> Names:
        return self._names

    @property
    def rank(self) -> int:
        """The number of independent directions in which it varies."""
        return len(_Span(self._root).sizes)

    def marginal(self, which: Any) -> "Gaussian":
        """The distribution of the variables `which`, in the order given. `gaussian[which]` is the same."""
        chosen = self._positions(which)
        return self._of(self._mean[chosen], self._root[chosen], names_at(self._names, chosen))

    def conditional(self, given: Mapping[Any, float]) -> "Gaussian":
        """The distribution of the other variables, `given` `{variable: value}`. Impossible values are an error."""
        known, values, rest = evidence(given, len(self._mean), self._names)
        span = _Span(self._root[known])
        coordinates = span.coordinates(_finite(values, "given"), self._mean[known])
        if coordinates is None:
            raise InputError(f"{dict(given)} is impossible: the covariance is singular, and ties these variables")
        mean = self._mean[rest] + self._root[rest] @ (span.basis.T @ coordinates)
        return self._of(mean, span.without(self._root[rest]), names_at(self._names, rest))

    def affine(self, matrix: Any, shift: Any = 0.0, names: Sequence[str] | None = None) -> "Gaussian":
        """The distribution of `matrix` `[K, D]` times these, plus `shift`, under new `names`. A flat one is a row."""
        rows = np.atleast_2d(_finite(by_name(matrix, self._names, "matrix"), "matrix"))
        if rows.ndim != 2 or rows.shape[1] != len(self._mean) or not len(rows):
            raise InputError(f"matrix has shape {rows.shape}, but it should be [rows, {len(self._mean)}]")
        root = _unless_cancelled(rows @ self._root, np.abs(rows) @ np.linalg.norm(self._root, axis=1))
        return self._of(rows @ self._mean, root, checked_names(names, len(rows))) + shift

    def log_prob(self, x: Any) -> Tensor:
        """The log density at points `[..., D]`. For one variable, a flat `x` is a point for each entry."""
        size, span = len(self._mean), _Span(self._root)
        points = self._vector(x, "x")
        points = points[..., None] if size == 1 and points.ndim < 2 else points
        if points.shape[-1:] != (size,):
            raise InputError(f"x has shape {points.shape}, but there are {counted(size, 'variable')}")
        if len(span.sizes) < size:
            raise InputError(
                f"it has no density: its rank is {len(span.sizes)} of {size}; take a marginal or add noise"
            )
        squares = np.square(span.whitened(points - self._mean)).sum(-1)
        return torch.tensor(-0.5 * (squares + size * math.log(math.tau)) - span.log_volume(), dtype=torch.float64)

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`n` independent draws `[n, D]`, fixed by `seed`."""
        shape = checked(n, Count, "the number of draws"), self._root.shape[1]
        return torch.from_numpy(self._mean + numpy_stream(seed, "gaussian").standard_normal(shape) @ self._root.T)

    def entropy(self, which: Any = slice(None), given: Any = ()) -> Tensor:
        """The differential entropy H[`which` | `given`], by default of all the others; -inf if they are singular."""
        known = self._positions(given)
        chosen = [position for position in self._positions(which) if position not in known]
        span = _Span(_Span(self._root[known]).without(self._root[chosen]))
        value = 0.5 * len(chosen) * math.log(math.tau * math.e) + span.log_volume()
        return _number(value if len(span.sizes) == len(chosen) else -math.inf)

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self || `other`). It is infinite unless both spread over the same subspace."""
        other = self._matching(other)
        span = _Span(other._root)
        gap = span.coordinates(self._mean, other._mean)
        columns = span.whitened(self._root.T)
        outside = self._root - other._root @ span.basis.T @ columns.T
        contained = (np.linalg.norm(outside, axis=1) <= 1e-7 * np.linalg.norm(self._root, axis=1)).all()
        if gap is None or (len(span.sizes) < len(self._mean) and not contained) or self.rank != len(span.sizes):
            return _number(math.inf)
        log_ratio = _Span(columns.T).log_volume()
        return _number(max(0.5 * (np.square(columns).sum() + gap @ gap - len(gap)) - log_ratio, 0.0))

    def mutual_information(self, first: Any, second: Any, given: Any = ()) -> Tensor:
        """I(`first`; `second` | `given`). It is infinite if the two share a combination that is still uncertain."""
        known = _Span(self._root[self._positions(given)])
        a, b = (_Span(known.without(self._root[self._positions(which)])) for which in (first, second))
        # The sum over canonical correlations r of -log(1 - r^2) / 2. Cosines keep small r exact, and sines large r.
        cosines = np.linalg.svd(a.basis @ b.basis.T, compute_uv=False)
        sines = np.linalg.svd(a.basis - a.basis @ b.basis.T @ b.basis, compute_uv=False)[::-1][: len(cosines)]
        if (sines < _RESOLUTION).any():
            return _number(math.inf)
        return _number(-np.where(cosines < 0.5, np.log1p(-(np.minimum(cosines, 0.5) ** 2)) / 2, np.log(sines)).sum())

    def __add__(self, other: Any) -> "Gaussian":
        if isinstance(other, Gaussian):
            other = self._matching(other)
            return self._of(self._mean + other._mean, np.hstack([self._root, other._root]), self._names or other._names)
        return self._of(self._mean + self._elementwise(other, "the shift"), self._root, self._names)

    def __mul__(self, factor: Any) -> "Gaussian":
        if isinstance(factor, Gaussian):
            raise InputError("the product of two Gaussian variables is not Gaussian; to use data, see conditional")
        factors = self._elementwise(factor, "the factor")
        return self._of(factors * self._mean, factors[:, None] * self._root, self._names)

    def __neg__(self) -> "Gaussian":
        return self * -1

    def __sub__(self, other: Any) -> "Gaussian":
        return -(-self + other)

    def __rsub__(self, other: Any) -> "Gaussian":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Gaussian":
        return self * (1 / torch.tensor(self._elementwise(divisor, "the divisor")))

    def __rmatmul__(self, matrix: Any) -> "Gaussian":
        return self.affine(matrix)

    __getitem__, __radd__, __rmul__ = marginal, __add__, __mul__
    __iter__ = None  # indexing would otherwise make it look like a sequence
    __pandas_priority__ = 5000

    def _positions(self, which: Any) -> list[int]:
        return positions(which, len(self._mean), self._names)

    def _vector(self, values: Any, name: str) -> np.ndarray:
        return _finite(by_label(values, self._names) if is_series(values) else by_name(values, self._names, name), name)

    def _elementwise(self, values: Any, name: str) -> np.ndarray:
        vector = self._vector(values, name)
        if vector.shape not in ((), self._mean.shape):
            raise InputError(f"{name} has shape {vector.shape}, but there are {counted(len(self._mean), 'variable')}")
        return np.broadcast_to(vector, self._mean.shape)

    def _matching(self, other: Any) -> "Gaussian":
        if not isinstance(other, Gaussian) or len(other._mean) != len(self._mean):
            raise InputError(f"the other must be a Gaussian over {counted(len(self._mean), 'variable')}, not {other!r}")
        return other.marginal(matching_order(self._names, other._names, len(self._mean)))

    def __repr__(self) -> str:
        names = f", names={self._names}" if self._names else ""
        mean, sd = (np.array2string(v, precision=4, separator=", ") for v in (self._mean, self.variance.sqrt().numpy()))
        return f"Gaussian(mean={mean}, sd={sd}{names})"


class _Span:
    """The independent sources that some variables reveal: their `root` is `sd * (directions * sizes) @ basis`."""

    def __init__(self, root: np.ndarray) -> None:
        self.sd = np.linalg.norm(root, axis=1)
        self._divisor = np.where(self.sd > 0, self.sd, 1.0)
        directions, sizes, basis = np.linalg.svd(root / self._divisor[:, None], full_matrices=False)
        kept = sizes > _RESOLUTION
        self.directions, self.sizes, self.basis = directions[:, kept] * (self.sd > 0)[:, None], sizes[kept], basis[kept]

    def log_volume(self) -> float:
        """Half the log determinant of the covariance, if that has full rank."""
        return float(np.log(self._divisor).sum() + np.log(self.sizes).sum())

    def whitened(self, deviations: np.ndarray) -> np.ndarray:
        return (deviations / self._divisor) @ self.directions / self.sizes

    def coordinates(self, point: np.ndarray, mean: np.ndarray) -> np.ndarray | None:
        """The values of the sources at `point`, or None if none give it."""
        found = self.whitened(point - mean)
        missed = point - mean - self.sd * (self.directions @ (self.sizes * found))
        rounding = 1e-13 * (np.abs(point) + np.abs(mean))
        allowed = rounding + self.sd * (
            1e-7 * (1 + np.linalg.norm(found)) + (rounding / self._divisor)[self.sd > 0].sum()
        )
        return found if (np.abs(missed) <= allowed).all() else None

    def without(self, root: np.ndarray) -> np.ndarray:
        """Other variables' root, once these are known."""
        return _unless_cancelled(root - root @ self.basis.T @ self.basis, np.linalg.norm(root, axis=1))


def _unless_cancelled(root: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return root * (np.linalg.norm(root, axis=1) > _RESOLUTION * sizes)[:, None]


def _finite(values: Any, name: str) -> np.ndarray:
    array = as_tensor(values, name)
    require_finite(array, name)
    return array.numpy()


def _number(value: float) -> Tensor:
    return torch.tensor(value + 0.0, dtype=torch.float64)
