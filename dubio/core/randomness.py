"""Named random streams, all derived from one seed."""

import hashlib
import json
from numbers import Integral

import numpy as np
import torch

from dubio.core.errors import InputError

MIXTURE_SIZE = 1000  # predictions mix at most this many draws, evenly thinned


def derive(seed: int, *names: str | int) -> int:
    """The seed of the stream called `names`. It does not depend on which other streams exist."""
    if isinstance(seed, bool) or not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"seed must be a whole number from 0 up, not {seed!r}")
    digest = hashlib.blake2b(json.dumps([int(seed), *names]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def torch_stream(seed: int, *names: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *names))


def numpy_stream(seed: int, *names: str | int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, *names))


def normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    """Standard normal draws in float64."""
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def balanced_choice(generator: torch.Generator, options: int, count: int) -> torch.Tensor:
    """`count` random picks from `range(options)` that use every option once before any is repeated."""
    rounds = torch.rand(-(-count // options), options, generator=generator, dtype=torch.float64)
    return rounds.argsort(1).reshape(-1)[:count]


def thinned(count: int, most: int = MIXTURE_SIZE) -> torch.Tensor:
    """The positions of at most `most` of `count` draws, evenly spaced."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()
