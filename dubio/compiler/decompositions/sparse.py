"""Products with a fixed sparse matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _sparse_product(a: Tensor, b: Tensor) -> Tensor:
    if a.layout == torch.strided:
        return _sparse_product(b.t(), a.t()).t()
    entries = a.to_sparse_coo().coalesce()
    (rows, columns), values = entries.indices(), entries.values()
    return b.new_zeros(len(a), *b.shape[1:]).index_add(0, rows, values.reshape(-1, *[1] * (b.ndim - 1)) * b[columns])


def _sparse_addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = _sparse_product(a, b) * alpha
    return product + bias * beta if beta else product


OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "mv"), _sparse_product),
    **dict.fromkeys(("addmm", "addmv", "_sparse_addmm"), _sparse_addmm),
}
