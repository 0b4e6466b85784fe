"""A step of Adam (Kingma and Ba, 2015) on arrays that the caller owns, and so can save: natively, or in torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from dubio.native.jit import native_in_place

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_TINY = 1e-25  # keeps the moments of a zero gradient from becoming denormal, which some processors handle slowly


@native_in_place
def adam_step(parameters: Any, gradient: Any, first: Any, second: Any, rate: float, step: int, beta2: float) -> None:
    """Descend in place. The arrays are flat, and all float32 or all float64. The moments start at 0, `step` at 1."""
    real = parameters.dtype.type
    size, correction = real(rate / (1 - BETA1 ** float(step))), real(1 / (1 - beta2 ** float(step)))
    for i in range(len(parameters)):
        first[i] += real(1 - BETA1) * (gradient[i] + real(_TINY) - first[i])
        second[i] += real(1 - beta2) * (gradient[i] * gradient[i] + real(_TINY) - second[i])
        parameters[i] -= size * first[i] / (np.sqrt(second[i] * correction) + real(EPSILON))


def torch_adam_step(
    parameters: Tensor, gradient: Tensor, first: Tensor, second: Tensor, rate: float, step: int, beta2: float
) -> None:
    """The same for tensors. Unlike this function of torch's, its class `Adam` imports Dynamo, which takes a second."""
    arrays, done = (parameters, gradient, first, second), parameters.new_full((), step - 1, dtype=torch.float32)
    settings: dict[str, Any] = {"lr": rate, "beta1": BETA1, "beta2": beta2, "eps": EPSILON, "weight_decay": 0.0}
    fused = all(array.is_contiguous() for array in arrays)  # that kernel ignores strides
    adam(
        [parameters], [gradient], [first], [second], [], [done], fused=fused, amsgrad=False, maximize=False, **settings
    )


@native_in_place
def lerp(average: Any, values: Any, weight: float) -> None:
    """Move a running `average` towards `values`, as `Tensor.lerp_` does."""
    share = average.dtype.type(weight)
    for i in range(len(average)):
        average[i] += share * (values[i] - average[i])
