"""Loops for Pyro programs. They are ordinary differentiable torch functions, so a program still runs in plain Pyro."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from dubio.core.errors import InputError


def scan(step: Callable[[Any, Any], tuple[Any, Any]], initial: Any, inputs: Any) -> tuple[Any, Any]:
    """The last carry of a loop, and its outputs stacked along a first axis.

    Args:
        step: `step(carry, inputs[t])` returns `(carry, output)`. Each is a tensor or a tuple of them.
            An output may also be None.
        initial: The first carry.
        inputs: A tensor `[T, ...]`, or a tuple of equally long ones.
    """
    sequences, structure = tree_flatten(inputs)
    sequences = [torch.as_tensor(sequence) for sequence in sequences]
    lengths = [len(sequence) if sequence.ndim else 0 for sequence in sequences]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise InputError(f"scan's inputs must be equally long, and not empty, but their lengths are {lengths}")
    carry, outputs = tree_map(torch.as_tensor, initial), []
    for items in zip(*sequences, strict=True):
        result = step(carry, tree_unflatten(items, structure))
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"scan's step must return a pair (carry, output), not {result!r:.80}")
        carry = result[0]
        outputs.append(result[1])
    return carry, tree_map(lambda *each: None if each[0] is None else torch.stack(each), *outputs)
