"""Where the heavy arithmetic runs. Inputs and results are always on the CPU."""

from typing import Any

import torch

from dubio.core.errors import InputError


def checked_device(device: Any) -> torch.device:
    """The CPU, or a CUDA device that is present."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise InputError(f'device cannot be {device!r}: it should be "cpu", "cuda" or "cuda:N"')
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but torch finds {torch.cuda.device_count()} CUDA devices")
    return found if found.type == "cuda" else CPU


CPU = torch.device("cpu")
