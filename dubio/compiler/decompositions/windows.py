"""Convolutions and pooling, as sums over sliding windows."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _each_axis(rank: int, *settings: Sequence[int]) -> list[list[int]]:
    return [list(sizes) * (rank // len(sizes)) for sizes in settings]


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    sizes = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return functional.pad(x, sizes) if any(sizes) else x


def _windows(x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """`[..., *places, *kernel]`."""
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), x.ndim - len(kernel)):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    rank, kernel = x.ndim - 2, weight.shape[2:]
    stride, before, dilation, extra = _each_axis(rank, stride, padding, dilation, extra)
    if transposed:  # a plain one, with zeros between the inputs and the kernel turned round
        sizes = [step * (size - 1) + 1 for step, size in zip(stride, x.shape[2:], strict=True)]
        spread = x.new_zeros(*x.shape[:2], *sizes)
        spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, x.ndim)))
        before = [gap * (size - 1) - cut for gap, size, cut in zip(dilation, kernel, before, strict=True)]
        x, stride = spread, [1] * rank
    after = [size + more * transposed for size, more in zip(before, extra, strict=True)]
    windows = _windows(_padded(x, before, after), kernel, stride, dilation)
    places = windows.shape[2 : 2 + rank]
    columns = windows.movedim(1, 1 + rank).reshape(len(x), math.prod(places), groups, -1).permute(0, 2, 3, 1)
    result = (weight.reshape(groups, len(weight) // groups, -1) @ columns).reshape(len(x), -1, *places)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def _average_pool(rank: int, x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any) -> Tensor:
    """What torch makes of an array of ones gives the result's shape and each window's divisor, whatever the options."""
    kernel, stride, padding = _each_axis(rank, kernel, stride or kernel, padding)
    ones = x.new_ones(1, *x.shape[-rank:])
    pooled = getattr(torch.ops.aten, f"avg_pool{rank}d")(ones, kernel, stride, padding, *options)

    def sums(values: Tensor) -> Tensor:
        after = [size + step for size, step in zip(padding, stride, strict=True)]
        windows = _windows(_padded(values, padding, after), kernel, stride, [1] * rank)
        return windows.sum(list(range(-rank, 0)))[tuple(map(slice, values.shape[:-rank] + pooled.shape[1:]))]

    return sums(x) * (pooled / sums(ones))[0]


def _adaptive_average_pool(x: Tensor, sizes: Sequence[int]) -> Tensor:
    for axis, size in enumerate(sizes, -len(sizes)):
        weights = functional.adaptive_avg_pool1d(torch.eye(x.shape[axis], dtype=x.dtype), size)
        x = (x.movedim(axis, -1) @ weights).movedim(-1, axis)
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (2, 3)},
    **{f"_adaptive_avg_pool{rank}d": _adaptive_average_pool for rank in (2, 3)},
}
