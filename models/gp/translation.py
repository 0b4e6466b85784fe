"""Reads GPyTorch's common kernels as a `Form`, so that they get the fused evidence and Fourier features too."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from gpytorch import kernels
from torch import Tensor

from dubio.models.gp import expression as form
from dubio.models.gp.expression import Form, Node
from dubio.models.gp.module import FormKernel


class Translation(NamedTuple):
    form: Form
    values: Callable[[], Tensor]  # from the module's present parameters, and differentiable in them


class _Unknown(Exception):
    """A kernel, or a use of one, that only GPyTorch can evaluate."""


def translated(kernel: Any, inputs: int) -> Translation | None:
    if isinstance(kernel, FormKernel):
        return Translation(kernel.form, kernel.values)
    reader = _Reader()
    try:
        reader.called(kernel, tuple(range(inputs)))
    except (_Unknown, IndexError):
        return None
    return Translation(Form(tuple(reader.nodes)), lambda: torch.cat([read().reshape(-1) for read in reader.reads]))


class _Reader:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.reads: list[Callable[[], Tensor]] = []
        self._count = 0

    def node(self, op: int, *children: int, **fields: Any) -> int:
        self.nodes.append(Node(op, children, **fields))
        return len(self.nodes) - 1

    def values(self, read: Callable[[], Tensor], count: int = 1) -> tuple[int, ...]:
        """`count` positions: one for each value that `read` gives, or its single value repeated."""
        if (size := read().numel()) not in (1, count):
            raise _Unknown
        self.reads.append(read)
        self._count += size
        return tuple(range(self._count - size, self._count)) * (count // size)

    def called(self, kernel: Any, columns: tuple[int, ...]) -> int:
        """A call selects the active columns. A ScaleKernel has its base's, and then skips that selection."""
        active = kernel.active_dims
        return self.forward(
            kernel, columns if active is None else tuple(columns[i] for i in active.reshape(-1).tolist())
        )

    def forward(self, kernel: Any, columns: tuple[int, ...]) -> int:
        kind, width = type(kernel), len(columns)

        def log(name: str, count: int = 1, power: float = 1.0) -> tuple[int, ...]:
            return self.values(lambda: power * getattr(kernel, name).log(), count)

        def dot(first: tuple[int, ...] = ()) -> int:
            zeros = self.values(lambda: next(kernel.parameters()).new_zeros(1), width)
            return self.node(form.DOT, columns=columns, first=first or zeros, second=zeros)

        if kernel.batch_shape or "forward" in vars(kernel):
            raise _Unknown
        if kind in (kernels.AdditiveKernel, kernels.ProductKernel):
            op = form.SUM if kind is kernels.AdditiveKernel else form.PRODUCT
            return reduce(partial(self.node, op), [self.called(part, columns) for part in kernel.kernels])
        if kind is kernels.ScaleKernel:
            return self.node(form.SCALE, self.forward(kernel.base_kernel, columns), own=log("outputscale")[0])
        if kind is kernels.ConstantKernel:
            return self.node(form.CONSTANT, own=log("constant")[0])
        if kind is kernels.LinearKernel:
            return dot(log("variance", width))
        if kind is kernels.PolynomialKernel and isinstance(kernel.power, int) and kernel.power > 0:
            base = self.node(form.SUM, dot(), self.node(form.CONSTANT, own=log("offset")[0]))
            return reduce(partial(self.node, form.PRODUCT), [base] * kernel.power)
        if kind is kernels.PeriodicKernel:  # GPyTorch's lengthscale is the square of ours
            first, second = log("lengthscale", width, 0.5), log("period_length", width)
            return self.node(form.PERIODIC, columns=columns, first=first, second=second)
        if kind is kernels.RQKernel:
            return self.node(form.RATIONAL, own=log("alpha")[0], columns=columns, first=log("lengthscale", width))
        if kind in (kernels.RBFKernel, kernels.MaternKernel):
            op = form.RBF if kind is kernels.RBFKernel else form.MATERN[kernel.nu]
            return self.node(op, columns=columns, first=log("lengthscale", width))
        raise _Unknown
