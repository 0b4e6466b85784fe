"""A kernel as an expression over one flat vector of values, and its plain evaluation in torch.

dubio's kernels and GPyTorch's common ones both become one, so the fused evidence and the Fourier features are written
once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_DIAGONAL_BLOCK = 128  # points; a custom leaf gives its variances only as the diagonal of a matrix


class Op(IntEnum):
    """The operation of a node. Native loops can evaluate all but CUSTOM, which is a user's torch code."""

    RBF, MATERN_12, MATERN_32, MATERN_52, RATIONAL, PERIODIC, DOT, CONSTANT, CUSTOM = range(9)  # leaves
    SCALE, EXP, SUM, PRODUCT = range(9, 13)


MATERN = {0.5: Op.MATERN_12, 1.5: Op.MATERN_32, 2.5: Op.MATERN_52}


class KernelNode(NamedTuple):
    """One operation. `children` are earlier nodes; `own`, `first` and `second` are positions among the values.

    `own` is a log variance, or the rational quadratic's log alpha. For each of `columns`, `first` is a log lengthscale
    (DOT: a log variance) and `second` a log period (DOT: the origin). A custom leaf is `function(values, a, b)`.
    """

    op: int
    children: tuple[int, ...] = ()
    own: int = 0
    columns: tuple[int, ...] = ()
    first: tuple[int, ...] = ()
    second: tuple[int, ...] = ()
    function: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class KernelExpression:
    """The last node is the kernel."""

    nodes: tuple[KernelNode, ...]

    @cached_property
    def is_native(self) -> bool:
        return all(node.op != Op.CUSTOM for node in self.nodes)

    @property
    def distance_leaf(self) -> KernelNode | None:
        """The leaf on whose distance alone the kernel depends, if there is such a one."""
        leaves = [node for node in self.nodes if node.columns]
        return leaves[0] if len(leaves) == 1 and leaves[0].op not in (Op.DOT, Op.CUSTOM) else None

    def covariance(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Between `a` `[..., N, D]` and `b` `[..., M, D]`."""
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return self._evaluate(values, a, b).expand(*batch, a.shape[-2], b.shape[-2])

    def variance(self, values: Tensor, x: Tensor) -> Tensor:
        return self._evaluate(values, x, None).expand(x.shape[:-1])

    def _evaluate(self, values: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
        results: list[Tensor] = []
        for node in self.nodes:
            parts = [results[child] for child in node.children]
            if node.op == Op.SUM:
                results.append(parts[0] + parts[1])
            elif node.op == Op.PRODUCT:
                results.append(parts[0] * parts[1])
            elif node.op == Op.EXP:
                results.append(parts[0].exp())
            elif node.op in (Op.SCALE, Op.CONSTANT):
                results.append(values[node.own].exp() * parts[0] if parts else values[node.own].exp())
            elif node.function:
                results.append(in_matrices(partial(node.function, values), a, b))
            else:
                results.append(_leaf(node, values, a, b))
        return results[-1]

    @cached_property
    def instructions(self) -> tuple[np.ndarray, np.ndarray]:
        """For native loops: `(op, own, child, child, first slot, end slot)` for each node, and a slot for each column
        that it reads, `(op, column, first, second)`."""
        steps: list[tuple[int, ...]] = []
        slots: list[tuple[int, ...]] = []
        for node in self.nodes:
            begin = len(slots)
            columns = zip(node.columns, node.first, node.second or node.first, strict=True)
            slots += [(node.op, *slot) for slot in columns]
            steps.append((node.op, node.own, *(*node.children, 0, 0)[:2], begin, len(slots)))
        return np.array(steps, np.int64), np.array(slots, np.int64).reshape(-1, 4)


def in_matrices(covariance: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor | None) -> Tensor:
    """A user's covariance, which takes two matrices of points, on batches of them. Without `b`, the variances."""
    if not a.numel() or (b is not None and not b.numel()):
        return a.new_zeros(*a.shape[:-1], *(() if b is None else b.shape[-2:-1]))
    if b is None:
        blocks = a.flatten(0, -2).split(_DIAGONAL_BLOCK)
        return torch.cat([covariance(block, block).diagonal() for block in blocks]).reshape(a.shape[:-1])
    if b.ndim > 2:
        pairs = zip(a.expand(*b.shape[:-2], -1, -1), b, strict=True)
        return torch.stack([in_matrices(covariance, *pair) for pair in pairs])
    return covariance(a.flatten(0, -2), b).unflatten(0, a.shape[:-1])


def embedded(node: KernelNode, values: Tensor, x: Tensor) -> Tensor:
    """The coordinates in which a leaf is a function of the distance, or for DOT of the plain product."""
    x = x if node.columns == tuple(range(x.shape[-1])) else x[..., list(node.columns)]
    first = values[list(node.first)]
    if node.op == Op.DOT:
        return (x - values[list(node.second)]) * (first / 2).exp()
    if node.op == Op.PERIODIC:
        angles, inverse = x * (2 * math.pi * (-values[list(node.second)]).exp()), (-first).exp()
        return torch.cat([angles.cos() * inverse, angles.sin() * inverse], -1)
    return x * (-first).exp()


def _leaf(node: KernelNode, values: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    if b is None:
        return embedded(node, values, a).square().sum(-1) if node.op == Op.DOT else values.new_ones(())
    a, b = embedded(node, values, a), embedded(node, values, b)
    if node.op == Op.DOT:
        return a @ b.mT
    r = _distances(a, b)
    if node.op in (Op.RBF, Op.PERIODIC):
        return (-0.5 * r.square()).exp()
    if node.op == Op.RATIONAL:
        alpha = values[node.own].exp()
        return (-alpha * (r.square() / (2 * alpha)).log1p()).exp()
    if node.op == Op.MATERN_12:
        return (-r).exp()
    z = r * math.sqrt(3 if node.op == Op.MATERN_32 else 5)
    return (1 + z if node.op == Op.MATERN_32 else 1 + z * (1 + z / 3)) * (-z).exp()


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """From differences rather than products: those lose digits, and depend on what else is in the batch."""
    # On a GPU cdist starts a block of threads for each entry, which pays only for many columns.
    if a.is_cuda and a.shape[-1] <= 16:
        return (a[..., None, :] - b[..., None, :, :]).square().sum(-1).clamp_min(1e-300).sqrt()
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
