"""A kernel as an expression over one flat vector of values, and its plain evaluation in torch.

dubio's kernels and GPyTorch's common ones both become a `Form`, so the fused evidence and the Fourier features are
written once.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

RBF, MATERN_12, MATERN_32, MATERN_52, RATIONAL, PERIODIC, DOT, CONSTANT, SCALE, EXP, SUM, PRODUCT = range(12)
MATERN = {0.5: MATERN_12, 1.5: MATERN_32, 2.5: MATERN_52}


class Node(NamedTuple):
    """One operation. `children` are earlier nodes; `own`, `first` and `second` are positions among the values.

    `own` is a log variance, or the rational quadratic's log alpha. For each of `columns`, `first` is a log lengthscale
    (DOT: a log variance) and `second` a log period (DOT: the origin).
    """

    op: int
    children: tuple[int, ...] = ()
    own: int = 0
    columns: tuple[int, ...] = ()
    first: tuple[int, ...] = ()
    second: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Form:
    """The last node is the kernel."""

    nodes: tuple[Node, ...]

    def covariance(self, values: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Between `a` `[..., N, D]` and `b` `[..., M, D]`."""
        return self._evaluate(values, a, b).expand(
            *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]
        )

    def variance(self, values: Tensor, x: Tensor) -> Tensor:
        return self._evaluate(values, x, None).expand(x.shape[:-1])

    def _evaluate(self, values: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
        results: list[Tensor] = []
        for node in self.nodes:
            parts = [results[child] for child in node.children]
            if node.op == SUM:
                results.append(parts[0] + parts[1])
            elif node.op == PRODUCT:
                results.append(parts[0] * parts[1])
            elif node.op == EXP:
                results.append(parts[0].exp())
            elif node.op in (SCALE, CONSTANT):
                results.append(values[node.own].exp() * parts[0] if parts else values[node.own].exp())
            else:
                results.append(_leaf(node, values, a, b))
        return results[-1]

    @cached_property
    def tape(self) -> tuple[np.ndarray, np.ndarray]:
        """For native loops: `(op, own, child, child, first slot, end slot)` for each node, and a slot for each column
        that it reads, `(op, column, first, second)`."""
        steps: list[tuple[int, ...]] = []
        slots: list[tuple[int, ...]] = []
        for node in self.nodes:
            begin = len(slots)
            slots += [
                (node.op, *slot) for slot in zip(node.columns, node.first, node.second or node.first, strict=True)
            ]
            steps.append((node.op, node.own, *(*node.children, 0, 0)[:2], begin, len(slots)))
        return np.array(steps, np.int64), np.array(slots, np.int64).reshape(-1, 4)


def embedded(node: Node, values: Tensor, x: Tensor) -> Tensor:
    """The coordinates in which a leaf is a function of the distance, or DOT the plain product."""
    x = x if node.columns == tuple(range(x.shape[-1])) else x[..., list(node.columns)]
    first = values[list(node.first)]
    if node.op == DOT:
        return (x - values[list(node.second)]) * (first / 2).exp()
    if node.op == PERIODIC:
        angles, inverse = x * (2 * math.pi * (-values[list(node.second)]).exp()), (-first).exp()
        return torch.cat([angles.cos() * inverse, angles.sin() * inverse], -1)
    return x * (-first).exp()


def _leaf(node: Node, values: Tensor, a: Tensor, b: Tensor | None) -> Tensor:
    if b is None:
        return embedded(node, values, a).square().sum(-1) if node.op == DOT else values.new_ones(())
    a, b = embedded(node, values, a), embedded(node, values, b)
    if node.op == DOT:
        return a @ b.mT
    r = _distances(a, b)
    if node.op in (RBF, PERIODIC):
        return (-0.5 * r.square()).exp()
    if node.op == RATIONAL:
        alpha = values[node.own].exp()
        return (-alpha * (r.square() / (2 * alpha)).log1p()).exp()
    if node.op == MATERN_12:
        return (-r).exp()
    z = r * math.sqrt(3 if node.op == MATERN_32 else 5)
    return (1 + z if node.op == MATERN_32 else 1 + z * (1 + z / 3)) * (-z).exp()


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """From differences rather than products: those lose digits, and depend on what else is in the batch."""
    # On a GPU cdist starts a block of threads for each entry, which pays only for many columns.
    if a.is_cuda and a.shape[-1] <= 16:
        return (a[..., None, :] - b[..., None, :, :]).square().sum(-1).clamp_min(1e-300).sqrt()
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
