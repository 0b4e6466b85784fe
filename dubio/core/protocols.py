"""What models, inference methods and their results promise to one another.

S draws, K mixture components, N points, D inputs, L outputs. Everything here is in the model's scaled units and has
its output axis; `Posterior` translates for the user. Hooks on public classes start with an underscore, because they
are not part of the public interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.distributions.predictive import Predictive
from dubio.core.errors import InputError
from dubio.core.records import Record
from dubio.core.scaling import Scaling
from dubio.core.settings import Settings


class Model(Settings, ABC):
    """What is believed before the data. A model holds no fitted state."""

    _default_method: ClassVar[str]
    _shares_outputs: ClassVar[bool] = False  # otherwise each target column gets a fit of its own
    _classifies: ClassVar[bool] = False
    _runs_on_cuda: ClassVar[bool] = False

    @abstractmethod
    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        """The units in which this model wants `x` `[N, D]` and `y` `[N, L]`."""

    def _noise_of_new_rows(self, variance: Any, rows: int) -> Tensor | None:
        """The known noise variances `[rows]` that were passed to `condition`."""
        if variance is not None:
            raise InputError(f"{type(self).__name__} has one noise variance for all rows; leave out noise_variance=")
        return None


class BuiltInModel(Model):
    def program(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The model as a plain Pyro program. It does not scale its data; its observed site is "y"."""
        x = torch.as_tensor(x)
        x = x.reshape(len(x), -1).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())
        y = None if y is None else torch.as_tensor(y, dtype=x.dtype)
        return self._program(Scaling.identity(x.shape[1]), x, y)

    @abstractmethod
    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Any:
        """The program on data that `scaling` has been applied to; variances that the user gave are converted."""


@dataclass(frozen=True, eq=False)
class Data:
    """Complete rows in scaled units: `x` `[N, D]` and `y` `[N, L]`. Class labels are positions 0, 1, ...

    They are on the CPU. `device` is where the user asked for the work to be done. `kept` marks which of the user's
    rows these are, where some were left out.
    """

    x: Tensor
    y: Tensor
    scaling: Scaling
    device: torch.device = CPU
    kept: Tensor | None = None


class Functions(Protocol):
    """S fixed, differentiable functions."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[S or 1, N, D]` to values `[S, N, L]`, and each draw's noise variance, which broadcasts to them."""


class Belief(Record, ABC):
    """An immutable posterior over functions."""

    @abstractmethod
    def predict(self, x: Tensor) -> Predictive:
        """The predictive at `x` `[N, D]`, with entries `[N, L]`."""

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> Functions: ...

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """The point estimates that the belief rests on, in the user's units."""
        return {}


def require_same_code(saved: Tensor, recompute: Callable[[], Tensor]) -> None:
    """A file cannot hold a user's code, so it holds a few of its results, to notice if other code is passed in."""
    problem = "the model that was passed in is not the one that it was fitted with"
    try:
        now = recompute()
    except (RuntimeError, InputError) as error:
        raise InputError(f"{problem}: {error}") from error
    if now.shape != saved.shape or not torch.allclose(now, saved, rtol=1e-6, atol=1e-12, equal_nan=True):
        raise InputError(problem)


class Fingerprinted(Record):
    """A record that may rest on the user's own code, and so checks on loading that it was given the same."""

    @abstractmethod
    def _fingerprint(self) -> Tensor:
        """A few of that code's results."""

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"fingerprint": self._fingerprint()}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Any:
        saved, record = state.pop("fingerprint"), cls(**state)
        require_same_code(saved, record._fingerprint)
        return record


@runtime_checkable
class JointlyGaussian(Protocol):
    def joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean `[..., N]` and covariance `[..., N, N]` of the one noise-free output at `x` `[..., N, D]`."""


@runtime_checkable
class Conjugate(Protocol):
    def condition(self, x: Tensor, y: Tensor) -> Belief:
        """The exact update on more rows, with the hyperparameters held."""

    def log_evidence(self) -> tuple[float, int]:
        """The log marginal likelihood, and the number of targets that it covers."""


@runtime_checkable
class Linear(Protocol):
    def weights(self, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the weights on the user's columns, the intercept first."""


class Method(Settings, ABC):
    """A way from model and data to a belief."""

    @abstractmethod
    def _supports(self, model: Model) -> bool: ...

    @abstractmethod
    def _fit(self, model: Any, data: Data, seed: int, start: Belief | None) -> Belief:
        """`start` is an earlier fit of the same model to similar data, to begin the search from."""
