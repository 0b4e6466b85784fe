"""A user's own Pyro program as a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dubio.core.protocols import Model


@dataclass(frozen=True)
class PyroProgram(Model, kind="pyro_program"):
    """Wraps `program(x, y=None)`, whose observed site is "y". A function draw is that site's mean.

    The program sees the data in your units, so its priors mean what they say. The default method is `NUTS`. A latent
    site with a value for each row counts as noise. `pyro.param`s and registered modules are learned by `SVI` first.

    Args:
        program: A function or a module.
    """

    program: Callable[..., Any]

    _has_own_program = True

    def _holds_own_code(self) -> bool:
        return True
