"""A user's own Pyro program as a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dubio.core.errors import InputError
from dubio.core.protocols import Model


@dataclass(frozen=True)
class PyroProgram(Model, kind="pyro_program"):
    """Wraps `program(x, y=None)`, whose observed site is "y". A function draw is that site's mean.

    The program sees the data in your units, so its priors mean what they say. The default method is `NUTS`. A latent
    site with a value for each row counts as noise. `pyro.param`s and registered modules are learned by `SVI` first.

    Args:
        program: A function or a module.
        residual: A regression model, such as `NeuralNetwork()`, which learns by its default method what the fitted
            program leaves unexplained. Its function is added to the program's, and its noise replaces the program's.
    """

    program: Callable[..., Any]
    residual: Model | None = field(default=None, kw_only=True)

    _has_own_program = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.residual is not None and self.residual.classifies:
            raise InputError(f"PyroProgram: the residual must be a regression model, but {self.residual} classifies")

    def _holds_own_code(self) -> bool:
        return True
