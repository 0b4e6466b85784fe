"""Loops for Pyro programs. They are ordinary differentiable torch functions, so a program still runs in plain Pyro."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from dubio.core.errors import InputError

Step = Callable[[Any, Any], tuple[Any, Any]]
LOOP = ContextVar[Callable[[Step, Any, Any], tuple[Any, Any]]]("what runs a scan inside dubio")


def scan(step: Step, initial: Any, inputs: Any) -> tuple[Any, Any]:
    """The last carry of a loop, and its outputs stacked along a first axis.

    Inside dubio, a long loop's step is traced only once, unless it has a sample site or another side effect.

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
    carry = tree_map(lambda leaf: None if leaf is None else torch.as_tensor(leaf), initial)
    return LOOP.get(python_loop)(step, carry, tree_unflatten(sequences, structure))


def python_loop(step: Step, carry: Any, inputs: Any) -> tuple[Any, Any]:
    (sequences, structure), outputs = tree_flatten(inputs), []
    for items in zip(*sequences, strict=True):
        result = step(carry, tree_unflatten(items, structure))
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"scan's step must return a pair (carry, output), not {result!r:.80}")
        carry = result[0]
        outputs.append(result[1])
    return carry, tree_map(
        lambda *each: None if each[0] is None else torch.stack(list(map(torch.as_tensor, each))), *outputs
    )
