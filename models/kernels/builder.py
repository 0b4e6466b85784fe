"""Builds a kernel's expression for one data set, with each hyperparameter's prior in the model's units."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from dubio.core.errors import InputError, counted
from dubio.core.scaling import Scaling, Units
from dubio.core.settings import Natural, Positive, PositiveOrInfinite, plain
from dubio.models.kernels.expression import KernelExpression, KernelNode, Op
from dubio.models.kernels.validity import checked_gram

Hyperprior = tuple[Positive, PositiveOrInfinite] | None  # a log-normal's median, and the sd of the logarithm
ByColumn = Annotated[Positive | tuple[Positive, ...] | None, BeforeValidator(plain)]
Columns = Annotated[tuple[Natural, ...], Field(min_length=1)] | None


class Hyperparameter(NamedTuple):
    """A group of values with the prior `Normal(centre, sd)`. They are given if `sd` is 0.

    Most are logarithms, whose value in the user's units is `exp(value + offset)`.
    """

    name: str
    centre: np.ndarray
    sd: float
    default_sd: float
    offset: np.ndarray | None  # None if it is not reported
    columns: tuple[int, ...] = ()  # of `x`, if it is a length along them

    @property
    def is_vector(self) -> bool:
        return len(self.centre) > 1 or self.name.endswith(("lengthscale", "period"))


class OutputScale(NamedTuple):
    """The log variance that a part is expected to have, and the log of the model's unit in the user's."""

    expected: float
    offset: float = 0.0
    sd: float = 1.5
    redundant: bool = False  # another factor of the same product learns the scale


class NodeList:
    """The nodes of an expression, as they are added."""

    def __init__(self) -> None:
        self.nodes: list[KernelNode] = []

    def node(self, op: int, *children: int, **fields: Any) -> int:
        self.nodes.append(KernelNode(op, children, **fields))
        return len(self.nodes) - 1

    def expression(self) -> KernelExpression:
        return KernelExpression(tuple(self.nodes))


class ExpressionBuilder(NodeList):
    """`inputs` are the units of the scaled data. With `relative`, the medians of priors are multiples of its spread."""

    def __init__(self, scaling: Scaling, inputs: Units, log_variance: float, relative: bool, prefixed: bool) -> None:
        super().__init__()
        self.hyperparameters: list[Hyperparameter] = []
        self.custom_leaves: list[tuple[str, Any, dict[str, tuple[int, ...]]]] = []  # name, function, fields' positions
        self.log_scale, self.log_spread = scaling.x.scale.log().numpy(), inputs.scale.log().numpy()
        self.middle, self.zero = inputs.shift.numpy(), (-scaling.x.shift / scaling.x.scale).numpy()
        self.log_variance, self._relative, self._prefixed = log_variance, relative, prefixed
        self._seen: list[str] = []

    def centres(self) -> Tensor:
        return torch.from_numpy(np.concatenate([parameter.centre for parameter in self.hyperparameters]))

    def check(self, values: Tensor, x: Tensor) -> None:
        """Refuse a custom leaf that is no covariance on `x`, or through which gradients do not reach its fields."""
        learned = [parameter.sd > 0 for parameter in self.hyperparameters for _ in parameter.centre]
        for owner, covariance, positions in self.custom_leaves if len(x) else ():
            with torch.inference_mode(False), torch.enable_grad():
                # A leaf for each value, so that one which is not used has no gradient, rather than one of zero.
                pieces = [value.detach().clone().requires_grad_() for value in values]
                gram = checked_gram(partial(covariance, pieces), x.detach().clone(), owner)
                wanted = {name: pieces[index[0]] for name, index in positions.items() if learned[index[0]]}
                for name, piece in wanted.items():
                    found = gram.requires_grad and torch.autograd.grad(gram.sum(), piece, None, True, allow_unused=True)
                    if not found or found[0] is None:
                        raise InputError(f"{owner} has no gradient in {name}; compute with it in torch, or give it")
                    if not found[0].isfinite():
                        cause = "the root of a zero distance is the usual cause, and torch.cdist avoids it"
                        raise InputError(f"{owner} has a gradient in {name} that is not finite; {cause}")

    def prefix(self, kind: str) -> str:
        """What the names of a part's hyperparameters start with: "rbf.", then "rbf_2.", and so on."""
        self._seen.append(kind)
        count = self._seen.count(kind)
        return "" if not self._prefixed else f"{kind}." if count == 1 else f"{kind}_{count}."

    def columns(self, chosen: Sequence[int] | None, owner: str) -> list[int]:
        if chosen is not None and max(chosen) >= len(self.middle):
            have = counted(len(self.middle), "column")
            raise InputError(f"the {owner} kernel reads column {max(chosen)}, counted from 0, but x has {have}")
        return list(range(len(self.middle)) if chosen is None else chosen)

    def fixed(self, name: str, values: Any) -> tuple[int, ...]:
        return self._add(Hyperparameter(name, np.atleast_1d(values), 0.0, 0.0, None))

    def positive(
        self,
        name: str,
        given: Any,
        prior: Hyperprior,
        default: tuple[Any, float],
        offset: Any,
        spread: Any,
        columns: Any = (),
    ) -> tuple[int, ...]:
        """The positions of the logarithms of a quantity with one value for each `offset`.

        `default` is its default prior, and `spread` the log of what a relative median is a multiple of.
        """
        offset = np.atleast_1d(offset)
        if given is not None:
            if np.size(given) not in (1, len(offset)):
                have = counted(len(offset), "column")
                raise InputError(f"the kernel's {name} has {np.size(given)} values for {have}")
            return self._add(Hyperparameter(name, np.log(given) - offset, 0.0, 0.0, offset))
        centre, sd = default
        if prior is not None:
            centre, sd = math.log(prior[0]) + (spread if self._relative else -offset), prior[1]
        return self._add(Hyperparameter(name, centre + 0 * offset, sd, default[1], offset, tuple(columns)))

    def lengthscale(self, name: str, given: Any, prior: Hyperprior, columns: list[int], shared: bool) -> Any:
        spread, offset = self.log_spread[columns], self.log_scale[columns]
        if shared:
            spread, offset = spread.mean(), offset.mean()
        # Distances grow as the root of the number of columns, so lengthscales do too (Hvarfner et al., 2024).
        default = spread + 0.5 * math.log(len(columns)), 1.5
        return self.positive(name, given, prior, default, offset, spread, columns)

    def period(self, name: str, given: Any, prior: Hyperprior, columns: list[int]) -> tuple[int, ...]:
        spread = self.log_spread[columns]
        return self.positive(name, given, prior, (spread, 3.0), self.log_scale[columns], spread, columns)

    def variance(self, name: str, given: float | None, prior: Hyperprior, size: OutputScale) -> int:
        spread = 0.0 if size.redundant else self.log_variance
        return self.positive(name, given, prior, (size.expected, size.sd), size.offset, spread)[0]

    def scaled(self, inner: int, name: str, given: float | None, prior: Hyperprior, size: OutputScale) -> int:
        if size.redundant and given is None and prior is None:
            return inner
        return self.node(Op.SCALE, inner, own=self.variance(name, given, prior, size))

    def _add(self, parameter: Hyperparameter) -> tuple[int, ...]:
        begin = sum(len(other.centre) for other in self.hyperparameters)
        self.hyperparameters.append(parameter)
        return tuple(range(begin, begin + len(parameter.centre)))
