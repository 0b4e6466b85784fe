"""What each kind of state-space model registers, to be fitted by maximum likelihood and forecast from a trace."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

from torch import Tensor

from dubio.core.errors import InputError
from dubio.core.storage import Saveable


@dataclass(frozen=True, eq=False)
class StateSpaceFit(Saveable, kind="state_space_fit"):
    """The fitted `model`, the learned `parameters` by name, and the `log_likelihood` that they reach."""

    model: Any
    parameters: dict[str, Tensor]
    log_likelihood: Tensor


@singledispatch
def fitter(
    first: Any, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: int | None, seed: int
) -> Any:
    """Fit the model `first`. If the user gave a function, that is `build`, and `first` is what it builds at first."""
    raise InputError(
        f"give a state-space model, such as a models.LinearGaussian, or a function that builds one, not {first!r}"
    )


@singledispatch
def future_draws(model: Any, y: Tensor, controls: Any, steps: int, future_controls: Any, n: int, seed: int) -> Tensor:
    """`[n, steps, ...]`: draws of the observations that follow `y`."""
    raise InputError(f"{model!r} cannot forecast")
