"""A hidden Markov model's likelihood as one differentiable torch operation, which the compiler knows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def _evaluated(chain: Tensor, scores: Tensor, ends: Tensor) -> Tensor:
    from dubio.native.markov import path_sum_and_gradient, unrolling  # it loads Numba, which few models need

    result = np.empty(1 + chain.numel() + scores.numel())
    arrays = (np.ascontiguousarray(each.numpy(force=True), np.float64) for each in (chain, scores))
    path_sum_and_gradient(*arrays, ends.numpy().astype(np.int64), result, unrolling(len(scores)))
    return torch.from_numpy(result)


_LIBRARY = torch.library.Library("dubio", "FRAGMENT")
_LIBRARY.define("path_sum(Tensor chain, Tensor scores, Tensor ends) -> Tensor")
_LIBRARY.impl("path_sum", _evaluated, "CPU")


class _PathSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, chain: Tensor, scores: Tensor, ends: Tensor) -> Tensor:
        value, *slopes = torch.ops.dubio.path_sum(chain, scores, ends).split([1, chain.numel(), scores.numel()])
        context.save_for_backward(slopes[0].reshape(chain.shape), slopes[1].reshape(scores.shape))
        return value[0].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return *(cotangent * slope for slope in context.saved_tensors), None


def log_path_sum(initial: Tensor, transitions: Tensor, scores: Tensor, lengths: list[int]) -> Tensor:
    """The log likelihood of sequences of these `lengths`, whose log emissions `scores` `[T, S]` lie end to end.

    It is minus infinity if a row of probabilities does not sum to 1.
    """
    ends = torch.tensor(lengths, dtype=torch.float64).cumsum(0)
    return _PathSum.apply(torch.cat([transitions, initial[None]]), scores.T, ends)
