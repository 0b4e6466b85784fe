"""Translates GPyTorch's common kernels into expressions, which gives them the fused evidence and Fourier features."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from torch import Tensor

from dubio.models.gp.module import ExpressionKernel
from dubio.models.kernels.builder import NodeList
from dubio.models.kernels.expression import MATERN, KernelExpression, Op


class Translation(NamedTuple):
    expression: KernelExpression
    values: Callable[[], Tensor]  # from the module's present parameters, and differentiable in them


class _Untranslatable(Exception):
    """A kernel, or a use of one, that only GPyTorch can evaluate."""


def translated(kernel: Any, inputs: int) -> Translation | None:
    if isinstance(kernel, ExpressionKernel):
        return Translation(kernel.expression, kernel.values)
    translator = _KernelTranslator()
    try:
        translator.called(kernel, tuple(range(inputs)))
    except (_Untranslatable, IndexError):
        return None
    return Translation(translator.expression(), lambda: torch.cat([read().reshape(-1) for read in translator.reads]))


class _KernelTranslator(NodeList):
    def __init__(self) -> None:
        super().__init__()
        self.reads: list[Callable[[], Tensor]] = []
        self._count = 0

    def values(self, read: Callable[[], Tensor], count: int = 1) -> tuple[int, ...]:
        """`count` positions: one for each value that `read` gives, or its single value repeated."""
        if (size := read().numel()) not in (1, count):
            raise _Untranslatable
        self.reads.append(read)
        self._count += size
        return tuple(range(self._count - size, self._count)) * (count // size)

    def called(self, kernel: Any, columns: tuple[int, ...]) -> int:
        """A call selects the active columns. A ScaleKernel has its base's, and then skips that selection."""
        if kernel.active_dims is not None:
            columns = tuple(columns[i] for i in kernel.active_dims.reshape(-1).tolist())
        return self.forward(kernel, columns)

    def forward(self, kernel: Any, columns: tuple[int, ...]) -> int:
        kind, width = type(kernel), len(columns)

        def log(name: str, count: int = 1, power: float = 1.0) -> tuple[int, ...]:
            return self.values(lambda: power * getattr(kernel, name).log(), count)

        def dot(first: tuple[int, ...] = ()) -> int:
            zeros = self.values(lambda: next(kernel.parameters()).new_zeros(1), width)
            return self.node(Op.DOT, columns=columns, first=first or zeros, second=zeros)

        if kernel.batch_shape or "forward" in vars(kernel):
            raise _Untranslatable
        if kind in (kernels.AdditiveKernel, kernels.ProductKernel):
            op = Op.SUM if kind is kernels.AdditiveKernel else Op.PRODUCT
            return reduce(partial(self.node, op), [self.called(part, columns) for part in kernel.kernels])
        if kind is kernels.ScaleKernel:
            return self.node(Op.SCALE, self.forward(kernel.base_kernel, columns), own=log("outputscale")[0])
        if kind is kernels.ConstantKernel:
            return self.node(Op.CONSTANT, own=log("constant")[0])
        if kind is kernels.LinearKernel:
            return dot(log("variance", width))
        if kind is kernels.PolynomialKernel and isinstance(kernel.power, int) and kernel.power > 0:
            base = self.node(Op.SUM, dot(), self.node(Op.CONSTANT, own=log("offset")[0]))
            return reduce(partial(self.node, Op.PRODUCT), [base] * kernel.power)
        if kind is kernels.PeriodicKernel:  # GPyTorch's lengthscale is the square of ours
            first, second = log("lengthscale", width, 0.5), log("period_length", width)
            return self.node(Op.PERIODIC, columns=columns, first=first, second=second)
        if kind is kernels.RQKernel:
            return self.node(Op.RATIONAL, own=log("alpha")[0], columns=columns, first=log("lengthscale", width))
        if kind in (kernels.RBFKernel, kernels.MaternKernel):
            op = Op.RBF if kind is kernels.RBFKernel else MATERN[kernel.nu]
            return self.node(op, columns=columns, first=log("lengthscale", width))
        raise _Untranslatable
