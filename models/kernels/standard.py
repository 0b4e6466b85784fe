"""The standard kernels, and polynomials and exponentials of kernels."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from dubio.core.errors import InputError
from dubio.core.settings import Count, NonNegative, Positive
from dubio.models.kernels.base import WIDE_SD, BuiltInKernel, Kernel, ScaledKernel
from dubio.models.kernels.builder import ByColumn, Columns, ExpressionBuilder, Hyperprior, OutputScale
from dubio.models.kernels.expression import MATERN, Op


@dataclass(frozen=True, kw_only=True, repr=False)
class Linear(ScaledKernel, kind="linear"):
    """`variance * x . x'`. A given `variance` or prior is that of each raw column's weight, with no intercept.

    Otherwise the columns are centred and standardised, and share a learned one.

    Args:
        columns: The positions of the columns of `x` that it reads. None is all.
    """

    columns: Columns = None

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, "Linear")
        raw = self.variance is not None or self.variance_prior is not None
        origin = builder.fixed(prefix + "origin", (builder.zero if raw else builder.middle)[columns])
        weights = 2 * builder.log_scale[columns] if raw else -2 * builder.log_spread[columns] - math.log(len(columns))
        first = builder.fixed(prefix + "weights", weights)
        dot = builder.node(Op.DOT, columns=tuple(columns), first=first, second=origin)
        return builder.scaled(dot, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, kw_only=True, repr=False)
class _Radial(ScaledKernel):
    """A function of the distance r in lengthscales.

    Args:
        lengthscale: In the units of `x`: one value, or one for each column. None learns one for each column.
        lengthscale_prior: A log-normal prior for it: the median in your units, and the sd of the logarithm.
        isotropic: Whether the columns share one learned lengthscale, after any standardising.
        columns: The positions of the columns of `x` that it reads. None is all.
    """

    lengthscale: ByColumn = None
    lengthscale_prior: Hyperprior = None
    isotropic: bool = False
    columns: Columns = None

    _op: ClassVar[int]

    def _shape(self, builder: ExpressionBuilder, prefix: str) -> int:
        return 0

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, type(self).__name__)
        shared = self.isotropic and self.lengthscale is None
        first = builder.lengthscale(prefix + "lengthscale", self.lengthscale, self.lengthscale_prior, columns, shared)
        first, own = first * len(columns) if shared else first, self._shape(builder, prefix)
        leaf = builder.node(self._op, own=own, columns=tuple(columns), first=first)
        return builder.scaled(leaf, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, kw_only=True, repr=False)
class RBF(_Radial, kind="rbf"):
    """`variance * exp(-r^2 / 2)`, where r is the distance in lengthscales. Its paths are infinitely smooth."""

    _op = Op.RBF


@dataclass(frozen=True, kw_only=True, repr=False)
class Exponential(_Radial, kind="exponential"):
    """`variance * exp(-r)`, with r as in `RBF`. Its paths are continuous but rough."""

    _op = Op.MATERN_12


@dataclass(frozen=True, kw_only=True, repr=False)
class Matern(_Radial, kind="matern"):
    """The Matern kernel, with r as in `RBF`.

    Args:
        nu: 0.5, 1.5 or 2.5, for paths with `nu - 1/2` derivatives; `math.inf` gives `RBF`.
    """

    nu: Literal[0.5, 1.5, 2.5, math.inf] = 2.5  # type: ignore[valid-type]

    @property
    def _op(self) -> int:  # type: ignore[override]
        return MATERN.get(self.nu, Op.RBF)


@dataclass(frozen=True, kw_only=True, repr=False)
class RationalQuadratic(_Radial, kind="rational_quadratic"):
    """`variance * (1 + r^2 / (2 alpha))^-alpha`, with r as in `RBF`: a mixture of RBF kernels of many lengthscales.

    Args:
        alpha: The larger, the narrower that mixture. None learns it.
    """

    alpha: Positive | None = None

    _op = Op.RATIONAL

    def _shape(self, builder: ExpressionBuilder, prefix: str) -> int:
        return builder.positive(prefix + "alpha", self.alpha, None, (0.0, 1.5), 0.0, 0.0)[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class Periodic(ScaledKernel, kind="periodic"):
    """`variance * exp(-2 sum_j sin^2(pi (x_j - x'_j) / period) / lengthscale^2)` (MacKay, 1998).

    Args:
        period: In the units of `x`: one value, or one for each column. None learns one for each column.
        period_prior: A log-normal prior for it: the median in your units, and the sd of the logarithm.
        lengthscale: Likewise, but with no units. It is scikit-learn's, and the square root of GPyTorch's.
        lengthscale_prior: A log-normal prior for it.
        columns: The positions of the columns of `x` that it reads. None is all.
    """

    period: ByColumn = None
    period_prior: Hyperprior = None
    lengthscale: ByColumn = None
    lengthscale_prior: Hyperprior = None
    columns: Columns = None

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        prefix, columns = builder.prefix(self.kind), builder.columns(self.columns, "Periodic")
        name, unitless = prefix + "lengthscale", np.zeros(len(columns))
        first = builder.positive(name, self.lengthscale, self.lengthscale_prior, (0.0, 1.0), unitless, 0.0)
        second = builder.period(prefix + "period", self.period, self.period_prior, columns)
        leaf = builder.node(Op.PERIODIC, columns=tuple(columns), first=first, second=second)
        return builder.scaled(leaf, prefix + "signal_variance", self.variance, self.variance_prior, size)


@dataclass(frozen=True, repr=False)
class Polynomial(BuiltInKernel, kind="polynomial_of"):
    """`c[0] + c[1] k + c[2] k^2 + ...`

    Args:
        kernel: The kernel k.
        degree: The highest power, to learn the coefficients.
        coefficients: Or their values, none negative.
    """

    kernel: Kernel
    _: KW_ONLY
    degree: Annotated[Count, Field(le=16)] | None = None
    coefficients: Annotated[tuple[NonNegative, ...], Field(max_length=17)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        constant = self.coefficients and not any(self.coefficients[1:])
        if (self.degree is None) == (self.coefficients is None) or constant:
            raise InputError("Polynomial takes either a degree, or coefficients with a positive one after the first")

    def _given_variance(self) -> float | None:
        inner = self.kernel._given_variance()
        return float(np.polyval(self.coefficients[::-1], inner)) if inner and self.coefficients else None

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        prefix, given = builder.prefix("polynomial"), self.coefficients or [None] * (1 + (self.degree or 0))
        powers = [power for power, coefficient in enumerate(given) if coefficient != 0]
        inner = OutputScale(0.0, redundant=True)
        if leading := given[powers[-1]]:
            inner = OutputScale((size.expected + size.offset - math.log(leading)) / powers[-1], sd=WIDE_SD)
        share = OutputScale(size.expected - math.log(len(powers)), size.offset, WIDE_SD)
        base = self.kernel._build(builder, inner)
        owns = {power: builder.variance(f"{prefix}coefficient_{power}", given[power], None, share) for power in powers}
        node = builder.node(Op.CONSTANT, own=owns[powers[-1]])
        for power in reversed(range(powers[-1])):
            node = builder.node(Op.PRODUCT, node, base)
            if power in owns:
                node = builder.node(Op.SUM, node, builder.node(Op.CONSTANT, own=owns[power]))
        return node


@dataclass(frozen=True, repr=False)
class Exp(BuiltInKernel, kind="exp_of"):
    """`variance * exp(k)`.

    Args:
        kernel: The kernel k, whose own variance has no units.
        variance: The scale, in squared units of the target. None learns it.
    """

    kernel: Kernel
    _: KW_ONLY
    variance: Positive | None = None

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        name, inner = builder.prefix("exp") + "signal_variance", self.kernel._build(builder, OutputScale(0.0, sd=1.0))
        outer = size._replace(expected=size.expected - (self.kernel._given_variance() or 1.0))
        return builder.scaled(builder.node(Op.EXP, inner), name, self.variance, None, outer)
