"""A user's own Pyro program as a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dubio.core.protocols import Model
from dubio.core.scaling import Scaling


@dataclass(frozen=True)
class PyroProgram(Model, kind="pyro_program"):
    """Wraps `program(x, y=None)`, whose observed site is "y". A function draw is that site's mean.

    The program sees the data in your units, so its priors mean what they say. The default method is `NUTS`.
    """

    program: Callable[..., Any]

    _default_method = "nuts"
    _shares_outputs = True

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        return Scaling.identity(x.shape[1], y.shape[1])

    def _holds_own_code(self) -> bool:
        return True
