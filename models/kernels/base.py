"""The base of all kernels, and their sums and products."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from dubio.core.arrays import as_rows
from dubio.core.errors import InputError
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Positive, Settings
from dubio.models.kernels.builder import ExpressionBuilder, Hyperprior, OutputScale
from dubio.models.kernels.custom import build_custom, hyperparameter_fields
from dubio.models.kernels.expression import Op

WIDE_SD = 3.0  # the sd of a log variance where terms share the signal, as one may be far smaller than another


class Kernel(Settings, ABC):
    """The base of all kernels. `kernel(a, b)` is the covariance `[A, B]`, once every value in it is given.

    To write one, subclass this as a frozen dataclass and define `covariance`. Each field of type `float | None` is a
    positive hyperparameter, which is learned if it is None. One that also takes a `tuple[float, ...]` has a value for
    each column. Its name gives its units and default prior: `variance` is the kernel's scale, in squared units of the
    target; a name that ends in `lengthscale` or `period` is in the units of `x`; any other has none, and a median of 1.
    Fields called `<name>_prior` and `columns` work as they do in `RBF`.
    """

    @abstractmethod
    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariance `[A, B]` of the rows of `a` `[A, D]` with those of `b` `[B, D]`, in your units and in torch.

        When dubio calls this, each hyperparameter of `self` is a float64 tensor: a scalar, or `[D]`.
        """

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self)._build is Kernel._build and hyperparameter_fields(type(self)).get("variance"):
            advice = "give a value for each column another name"
            raise InputError(f"{type(self).__name__}: variance is the whole kernel's scale, so one number; {advice}")

    @classmethod
    def _adopt(cls, foreign: type, options: dict[str, Any]) -> Any:
        if not issubclass(foreign, torch.nn.Module):
            return super()._adopt(foreign, options)
        try:
            return foreign(**options)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{foreign.__name__} cannot be built with {options}: {error}") from error

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        """Add this kernel's nodes, and return the last."""
        return build_custom(self, builder, size)

    def _given_variance(self) -> float | None:
        """Roughly its variance, or None if it learns its scale."""
        return getattr(self, "variance", 1.0)

    @property
    def _is_composite(self) -> bool:
        return isinstance(self, BuiltInKernel) and not isinstance(self, ScaledKernel)

    def _built(self, scaling: Scaling, inputs: Units, log_variance: float = 0.0, relative: bool = False) -> Any:
        builder = ExpressionBuilder(scaling, inputs, log_variance, relative, prefixed=self._is_composite)
        self._build(builder, OutputScale(log_variance, 2 * math.log(scaling.y.scale[0])))
        return builder

    def __call__(self, a: Any, b: Any = None) -> Tensor:
        """The covariance of the points `a` `[A, D]` with the points `b` `[B, D]`, or with themselves."""
        a, b = as_rows(a, "a", differentiable=True), as_rows(a if b is None else b, "b", differentiable=True)
        if a.shape[1] != b.shape[1]:
            raise InputError(f"a has {a.shape[1]} columns, but b has {b.shape[1]}")
        builder = self._built(Scaling.identity(a.shape[1]), Units.identity(a.shape[1]))
        if learned := [parameter.name for parameter in builder.hyperparameters if parameter.sd]:
            raise InputError(f"this kernel learns its {learned[0]}; give that a value, or fit a model with it")
        builder.check(builder.centres(), a)
        return builder.expression().covariance(builder.centres(), a, b).clone()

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


class BuiltInKernel(Kernel):
    """A kernel that writes itself as nodes of an expression, which native loops and Fourier features can read."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        super().__init_subclass__(kind)
        if "covariance" in vars(cls):  # a user's formula replaces the parent's
            cls._build = Kernel._build  # type: ignore[method-assign]

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariance `[A, B]` of the points `a` with the points `b`, once every value is given."""
        if type(self)._build is Kernel._build:  # the call below would come back to the subclass, without end
            raise InputError(f"{type(self).__name__}.covariance cannot call super(); write the whole formula in torch")
        return self(a, b)


def _parts(value: Any, within: type) -> tuple[Kernel, ...]:
    if isinstance(value, torch.nn.Module):
        raise InputError("dubio's kernels and GPyTorch's cannot be combined; write the whole kernel in one of them")
    if isinstance(value, Sum | Product) and isinstance(value, within):
        return value.terms if isinstance(value, Sum) else value.factors
    return (value if isinstance(value, Kernel) else Constant(variance=value),)


@dataclass(frozen=True, kw_only=True, repr=False)
class ScaledKernel(BuiltInKernel):
    """A kernel with a variance of its own.

    Args:
        variance: The kernel's scale, in squared units of the target. None learns it.
        variance_prior: A log-normal prior for it: the median in your units, and the sd of the logarithm.
    """

    variance: Positive | None = None
    variance_prior: Hyperprior = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Constant(ScaledKernel, kind="constant"):
    """`variance` everywhere: an unknown offset as a term, and a scale as a factor. A number stands for this."""

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        name = builder.prefix(self.kind) + "signal_variance"
        given = 1.0 if size.redundant and self.variance is None and not self.variance_prior else self.variance
        return builder.node(Op.CONSTANT, own=builder.variance(name, given, self.variance_prior, size))


@dataclass(frozen=True, repr=False)
class Sum(BuiltInKernel, kind="sum"):
    """Independent processes added together: `a + b`.

    Args:
        terms: Their kernels.
    """

    terms: tuple[Kernel, ...]

    def _given_variance(self) -> float | None:
        given = [term._given_variance() for term in self.terms]
        return None if None in given else sum(filter(None, given))

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        share = OutputScale(size.expected - math.log(len(self.terms)), size.offset, WIDE_SD)
        return reduce(partial(builder.node, Op.SUM), [term._build(builder, share) for term in self.terms])

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


@dataclass(frozen=True, repr=False)
class Product(BuiltInKernel, kind="product"):
    """The product of kernels: `a * b`.

    Args:
        factors: The kernels. Only one of them learns a variance, because only their product matters.
    """

    factors: tuple[Kernel, ...]

    def _given_variance(self) -> float | None:
        given = [factor._given_variance() for factor in self.factors]
        return None if None in given else math.prod(filter(None, given))

    def _build(self, builder: ExpressionBuilder, size: OutputScale) -> int:
        given = [factor._given_variance() for factor in self.factors]
        learning = [position for position, variance in enumerate(given) if variance is None]
        # A sum has to learn its terms' variances anyway, so it carries the scale if there is one.
        carrier = min(learning, key=lambda position: not self.factors[position]._is_composite, default=0)
        carried = size._replace(expected=size.expected - sum(map(math.log, filter(None, given))))
        sizes = [carried if position == carrier else OutputScale(0.0, redundant=True) for position in range(len(given))]
        nodes = [factor._build(builder, own) for factor, own in zip(self.factors, sizes, strict=True)]
        return reduce(partial(builder.node, Op.PRODUCT), nodes)

    def __repr__(self) -> str:
        return " * ".join(f"({factor})" if isinstance(factor, Sum) else repr(factor) for factor in self.factors)
