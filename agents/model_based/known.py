"""Calling the functions that a user gives for what need not be learned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dubio.agents.control.spaces import Actions, DiscreteActions
from dubio.core.errors import InputError


def as_taken(actions: Actions, features: Tensor) -> Tensor:
    """Rows of actions as the environment has them: `[N, A]` in its units, or `[N]` whole numbers."""
    return features.argmax(1) + actions.start if isinstance(actions, DiscreteActions) else features


def called(function: Callable[..., Any], name: str, width: int | None, *rows: Tensor) -> Tensor:
    """What the function gives for N rows: `[N, width]`, or `[N]` where there is no width."""
    shape = (len(rows[0]),) if width is None else (len(rows[0]), width)
    wanted = f"{name} is given batches of shapes {', '.join(str(list(part.shape)) for part in rows)}"
    try:
        # Copies, because code that was written for an environment often changes its state in place.
        result = torch.as_tensor(function(*(part.clone() for part in rows))).to(torch.float64)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"{wanted}, as torch tensors with a row for each case, and failed: {error}") from error
    if result.squeeze().shape != torch.Size(length for length in shape if length != 1):
        raise InputError(f"{wanted}, and should give {list(shape)}, not {list(result.shape)}")
    return result.reshape(shape)
