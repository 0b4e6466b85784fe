"""What the public contract checks share: every promise is tried, and all broken ones are reported together."""

import random
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch


def require_all(subject: str, checks: Iterable[Callable[[], None]]) -> None:
    """Run each check, whose docstring states its promise. The first error is the cause of the report."""
    broken: list[tuple[str, Exception]] = []
    for check in checks:
        try:
            check()
        except Exception as error:
            broken.append((f"- {check.__doc__} {_described(error)}", error))
    if broken:
        lines = "\n".join(line for line, _ in broken)
        raise AssertionError(f"{subject} does not keep these promises:\n{lines}") from broken[0][1]


def require(condition: Any, otherwise: str) -> None:
    """As `assert`, which `python -O` would drop."""
    if not condition:
        raise AssertionError(otherwise)


def _described(error: Exception) -> str:
    if isinstance(error, AssertionError) and str(error):
        return f"But {error}."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"But {Path(frame.filename).name}, line {frame.lineno}, raised {type(error).__name__}: {error}"


def global_state() -> dict[str, Any]:
    """What a fit or a run must leave as it found it, by name."""
    return {
        "torch's global generator": torch.get_rng_state().tolist(),
        "NumPy's global generator": repr([np.asarray(part).tolist() for part in np.random.get_state()]),
        "Python's global generator": random.getstate(),
        "Pyro's parameter store": {name: value.tolist() for name, value in pyro.get_param_store().items()},
        "torch's default type": torch.get_default_dtype(),
    }
