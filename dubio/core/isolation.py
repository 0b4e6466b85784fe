"""Running third-party code without reading or leaving global state."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch

from dubio.core.randomness import derive

# Pyro's handlers, GPyTorch's settings and torch's default type are shared by all threads.
_LOCK, _GPYTORCH_LOCK = threading.RLock(), threading.RLock()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeded global generators, restored on exit."""
    generators, stream = pyro.util.get_rng_state(), derive(seed, "global")
    try:
        torch.default_generator.manual_seed(stream)
        np.random.seed(stream % 2**32)
        random.seed(stream)
        yield
    finally:
        pyro.util.set_rng_state(generators)


@contextmanager
def in_float64() -> Iterator[None]:
    """float64 defaults and a private copy of Pyro's parameters; both restored on exit."""
    with _LOCK:
        default_type = torch.get_default_dtype()
        store = pyro.get_param_store()
        state = store.get_state()
        state["params"] = {name: _copy(value) for name, value in state["params"].items()}
        try:
            torch.set_default_dtype(torch.float64)
            with store.scope(state):
                yield
        finally:
            torch.set_default_dtype(default_type)


def _copy(value: torch.Tensor) -> torch.Tensor:
    copy = value.detach().clone()
    return torch.nn.Parameter(copy) if isinstance(value, torch.nn.Parameter) else copy.requires_grad_()


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """`in_float64`, with seeded global generators and out of sight of any handlers around it."""
    with in_float64(), seeded(seed), pyro.poutine.block():
        yield


@contextmanager
def exact_gpytorch() -> Iterator[None]:
    """Cholesky at every size. GPyTorch's defaults are random estimates above 800 rows, until BoTorch is imported."""
    from gpytorch import settings

    with (
        _GPYTORCH_LOCK,
        settings.fast_computations(False, False, False),
        settings.fast_pred_var(False),
        settings.max_cholesky_size(2**31),
        settings.max_eager_kernel_size(2**31),
        settings.cholesky_max_tries(6),
    ):
        yield
