"""Kernels for Gaussian processes. Combine them with `+` and `*`; whatever is left as None is learned.

Values and the medians of priors are in your units. A prior is a pair: the median, and the sd of the logarithm.
`columns` are the positions of the columns of `x` that a kernel reads, by default all.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial, reduce
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from dubio.core.arrays import as_rows
from dubio.core.errors import InputError
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Count, Natural, NonNegative, Positive, PositiveOrInfinite, Settings, plain
from dubio.models.gp import expression as form
from dubio.models.gp.builder import Builder, Size

__all__ = [
    "RBF",
    "Constant",
    "Exp",
    "Exponential",
    "Kernel",
    "Linear",
    "Matern",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Sum",
]

Prior = tuple[Positive, PositiveOrInfinite] | None
_ByColumn = Annotated[Positive | tuple[Positive, ...] | None, BeforeValidator(plain)]
_Columns = Annotated[tuple[Natural, ...], Field(min_length=1)] | None
_WIDE = 3.0  # the sd of a log variance where terms share the signal, as one may be far smaller than another


class Kernel(Settings, ABC):
    """The base of dubio's kernels. `kernel(a, b)` is the covariance `[A, B]`, once every value in it is given."""

    @abstractmethod
    def _build(self, builder: Builder, size: Size) -> int:
        """Add this kernel's nodes, and return the last."""

    def _given_variance(self) -> float | None:
        """Roughly its variance, or None if it learns its scale."""
        return getattr(self, "variance", None)

    def _laid_out(self, scaling: Scaling, inputs: Units, log_variance: float, relative: bool = False) -> Builder:
        builder = Builder(scaling, inputs, relative, prefixed=not isinstance(self, _Leaf))
        builder.log_variance = log_variance
        self._build(builder, Size(log_variance, 2 * math.log(scaling.y.scale[0])))
        return builder

    def __call__(self, a: Any, b: Any = None) -> Tensor:
        a, b = as_rows(a, "a"), as_rows(a if b is None else b, "b")
        if a.shape[1] != b.shape[1]:
            raise InputError(f"a has {a.shape[1]} columns, but b has {b.shape[1]}")
        builder = self._laid_out(Scaling.identity(a.shape[1]), Units.identity(a.shape[1]), 0.0)
        if learned := [hyper.name for hyper in builder.hypers if hyper.sd]:
            raise InputError(f"this kernel learns its {learned[0]}; give that a value, or fit a model with it")
        values = torch.from_numpy(np.concatenate([hyper.centre for hyper in builder.hypers]))
        return form.Form(tuple(builder.nodes)).covariance(values, a, b).clone()

    def __add__(self, other: "Kernel | float") -> "Sum":
        return Sum((*_parts(self, Sum), *_parts(other, Sum)))

    def __mul__(self, other: "Kernel | float") -> "Product":
        return Product((*_parts(self, Product), *_parts(other, Product)))

    def __radd__(self, other: float) -> "Kernel":
        return self + other if other != 0 else self  # sum() starts from 0

    __rmul__ = __mul__

    def __repr__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in fields(self)]
        return f"{type(self).__name__}({', '.join(f'{f.name}={v!r}' for f, v in values if v != f.default)})"


def _parts(value: Any, within: type) -> tuple[Kernel, ...]:
    if isinstance(value, torch.nn.Module):
        raise InputError("dubio's kernels and GPyTorch's cannot be combined; write the whole kernel in one of them")
    if isinstance(value, Sum | Product) and isinstance(value, within):
        return value.terms if isinstance(value, Sum) else value.factors
    return (value if isinstance(value, Kernel) else Constant(variance=value),)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Leaf(Kernel):
    variance: Positive | None = None
    variance_prior: Prior = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Constant(_Leaf, kind="constant"):
    """`variance` everywhere: an unknown offset as a term, and a scale as a factor. A number stands for this."""

    def _build(self, builder: Builder, size: Size) -> int:
        name = builder.prefix(self.kind) + "signal_variance"
        given = 1.0 if size.redundant and self.variance is None and not self.variance_prior else self.variance
        return builder.node(form.CONSTANT, own=builder.variance(name, given, self.variance_prior, size))


@dataclass(frozen=True, kw_only=True, repr=False)
class Linear(_Leaf, kind="linear"):
    """`variance * x . x'`. A given `variance` or prior is that of each raw column's weight, with no intercept.

    Otherwise the columns are centred and standardised, and share a learned one.
    """

    columns: _Columns = None

    def _build(self, builder: Builder, size: Size) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, "Linear")
        raw = self.variance is not None or self.variance_prior is not None
        origin = builder.fixed(prefix + "origin", (builder.zero if raw else builder.middle)[columns])
        weights = 2 * builder.log_scale[columns] if raw else -2 * builder.log_spread[columns] - math.log(len(columns))
        first = builder.fixed(prefix + "weights", weights)
        dot = builder.node(form.DOT, columns=tuple(columns), first=first, second=origin)
        return builder.scaled(dot, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Radial(_Leaf):
    lengthscale: _ByColumn = None
    lengthscale_prior: Prior = None
    isotropic: bool = False
    columns: _Columns = None

    _op: ClassVar[int]

    def _shape(self, builder: Builder, prefix: str) -> int:
        return 0

    def _build(self, builder: Builder, size: Size) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, type(self).__name__)
        spread, offset = builder.log_spread[columns], builder.log_scale[columns]
        if shared := self.isotropic and self.lengthscale is None:
            spread, offset = spread.mean(), offset.mean()
        # Distances grow as the root of the number of columns, so lengthscales do too.
        usual = (spread + 0.5 * math.log(len(columns)), 1.5)
        first = builder.positive(
            prefix + "lengthscale", self.lengthscale, self.lengthscale_prior, usual, offset, spread
        )
        first, own = first * len(columns) if shared else first, self._shape(builder, prefix)
        leaf = builder.node(self._op, own=own, columns=tuple(columns), first=first)
        return builder.scaled(leaf, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, kw_only=True, repr=False)
class RBF(_Radial, kind="rbf"):
    """`variance * exp(-r^2 / 2)`, where r is the distance in lengthscales. Its paths are infinitely smooth.

    Each column learns its own lengthscale. With `isotropic`, the columns share one, after any standardising.
    """

    _op = form.RBF


@dataclass(frozen=True, kw_only=True, repr=False)
class Exponential(_Radial, kind="exponential"):
    """`variance * exp(-r)`, with r as in `RBF`. Its paths are continuous but rough."""

    _op = form.MATERN_12


@dataclass(frozen=True, kw_only=True, repr=False)
class Matern(_Radial, kind="matern"):
    """The Matern kernel, with r as in `RBF`. Its paths have `nu - 1/2` derivatives; `math.inf` gives `RBF`."""

    nu: Literal[0.5, 1.5, 2.5, math.inf] = 2.5  # type: ignore[valid-type]

    @property
    def _op(self) -> int:  # type: ignore[override]
        return form.MATERN.get(self.nu, form.RBF)


@dataclass(frozen=True, kw_only=True, repr=False)
class RationalQuadratic(_Radial, kind="rational_quadratic"):
    """`variance * (1 + r^2 / (2 alpha))^-alpha`, with r as in `RBF`: a mixture of RBF kernels of many lengthscales."""

    alpha: Positive | None = None

    _op = form.RATIONAL

    def _shape(self, builder: Builder, prefix: str) -> int:
        return builder.positive(prefix + "alpha", self.alpha, None, (0.0, 1.5), 0.0, 0.0)[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class Periodic(_Leaf, kind="periodic"):
    """`variance * exp(-2 sum_j sin^2(pi (x_j - x'_j) / period) / lengthscale^2)`.

    The lengthscale has no units. It is scikit-learn's, and the square root of GPyTorch's.
    """

    period: _ByColumn = None
    period_prior: Prior = None
    lengthscale: _ByColumn = None
    lengthscale_prior: Prior = None
    columns: _Columns = None

    def _build(self, builder: Builder, size: Size) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, "Periodic")
        spread, offset, none = builder.log_spread[columns], builder.log_scale[columns], np.zeros(len(columns))
        first = builder.positive(
            prefix + "lengthscale", self.lengthscale, self.lengthscale_prior, (0.0, 1.0), none, 0.0
        )
        second = builder.positive(
            prefix + "period", self.period, self.period_prior, (spread, 3.0), offset, spread, columns
        )
        leaf = builder.node(form.PERIODIC, columns=tuple(columns), first=first, second=second)
        return builder.scaled(leaf, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, repr=False)
class Sum(Kernel, kind="sum"):
    """The sum of `terms`: independent processes added together."""

    terms: tuple[Kernel, ...]

    def _given_variance(self) -> float | None:
        given = [term._given_variance() for term in self.terms]
        return None if None in given else sum(filter(None, given))

    def _build(self, builder: Builder, size: Size) -> int:
        share = Size(size.expected - math.log(len(self.terms)), size.offset, _WIDE)
        return reduce(partial(builder.node, form.SUM), [term._build(builder, share) for term in self.terms])

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


@dataclass(frozen=True, repr=False)
class Product(Kernel, kind="product"):
    """The product of `factors`. Only one of them learns a variance, because only their product matters."""

    factors: tuple[Kernel, ...]

    def _given_variance(self) -> float | None:
        given = [factor._given_variance() for factor in self.factors]
        return None if None in given else math.prod(filter(None, given))

    def _build(self, builder: Builder, size: Size) -> int:
        given = [factor._given_variance() for factor in self.factors]
        learning = [position for position, variance in enumerate(given) if variance is None]
        # A sum has to learn its terms' variances anyway, so it carries the scale if there is one.
        carrier = min(learning, key=lambda position: isinstance(self.factors[position], _Leaf), default=0)
        carried = size._replace(expected=size.expected - sum(map(math.log, filter(None, given))))
        sizes = [carried if position == carrier else Size(0.0, redundant=True) for position in range(len(given))]
        nodes = [factor._build(builder, own) for factor, own in zip(self.factors, sizes, strict=True)]
        return reduce(partial(builder.node, form.PRODUCT), nodes)

    def __repr__(self) -> str:
        return " * ".join(f"({factor})" if isinstance(factor, Sum) else repr(factor) for factor in self.factors)


@dataclass(frozen=True, repr=False)
class Polynomial(Kernel, kind="polynomial_of"):
    """`c[0] + c[1] k + c[2] k^2 + ...` for the kernel k. Give the `coefficients`, or a `degree` to learn them."""

    kernel: Kernel
    _: KW_ONLY
    degree: Annotated[Count, Field(le=16)] | None = None
    coefficients: Annotated[tuple[NonNegative, ...], Field(max_length=17)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.degree is None) == (self.coefficients is None) or (
            self.coefficients and not any(self.coefficients[1:])
        ):
            raise InputError("Polynomial takes either a degree, or coefficients with a positive one after the first")

    def _given_variance(self) -> float | None:
        inner = self.kernel._given_variance()
        return float(np.polyval(self.coefficients[::-1], inner)) if inner and self.coefficients else None

    def _build(self, builder: Builder, size: Size) -> int:
        prefix, given = builder.prefix("polynomial"), self.coefficients or [None] * (1 + (self.degree or 0))
        powers, inner = (
            [power for power, coefficient in enumerate(given) if coefficient != 0],
            Size(0.0, redundant=True),
        )
        if leading := given[powers[-1]]:
            inner = Size((size.expected + size.offset - math.log(leading)) / powers[-1], sd=_WIDE)
        share, base = (
            Size(size.expected - math.log(len(powers)), size.offset, _WIDE),
            self.kernel._build(builder, inner),
        )
        owns = {power: builder.variance(f"{prefix}coefficient_{power}", given[power], None, share) for power in powers}
        node = builder.node(form.CONSTANT, own=owns[powers[-1]])
        for power in reversed(range(powers[-1])):
            node = builder.node(form.PRODUCT, node, base)
            if power in owns:
                node = builder.node(form.SUM, node, builder.node(form.CONSTANT, own=owns[power]))
        return node


@dataclass(frozen=True, repr=False)
class Exp(Kernel, kind="exp_of"):
    """`variance * exp(k)` for the kernel k, whose own variance has no units."""

    kernel: Kernel
    _: KW_ONLY
    variance: Positive | None = None

    def _build(self, builder: Builder, size: Size) -> int:
        name, inner = builder.prefix("exp") + "signal_variance", self.kernel._build(builder, Size(0.0, sd=1.0))
        outer = size._replace(expected=size.expected - (self.kernel._given_variance() or 1.0))
        return builder.scaled(builder.node(form.EXP, inner), name, self.variance, None, outer)
