"""What models, inference methods and their results promise to one another.

S draws, K mixture components, N points, D inputs, L outputs. Everything here is in the model's scaled units and has
its output axis; `Posterior` translates for the user.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor

from dubio.core.devices import CPU
from dubio.core.dispatch import fitter_for, has_entry
from dubio.core.distributions.predictive import Predictive
from dubio.core.errors import InputError
from dubio.core.holdout import Holdout
from dubio.core.records import Record, is_users
from dubio.core.scaling import Scaling
from dubio.core.settings import Settings


class Model(Settings, ABC):
    """What is believed before the data. A model holds no fitted state.

    To write one, subclass this as a frozen dataclass of its settings, and define `program(self, x, y=None)`: a Pyro
    program on data in your units, which observes the targets at a site named "y". Every method for programs fits it.

    Attributes:
        default_method: What `dubio.fit` uses when it is given none: a `Method`, its class, or a built-in one's kind.
        classifies: Whether `y` holds class labels. The program then sees their positions 0, 1, ... in sorted order.
    """

    default_method: ClassVar["Method | type[Method] | str"] = "nuts"
    classifies: ClassVar[bool] = False
    _shares_outputs: ClassVar[bool] = False  # otherwise each target column gets a fit of its own
    _runs_on_cuda: ClassVar[bool] = False
    _reads_tables: ClassVar[bool] = False  # it takes blanks, pooled labels and a `Table`
    _predicts_by_program: ClassVar[bool] = True  # not where the program has integrated the function out

    @classmethod
    def _missing_hooks(cls) -> list[str]:
        described = hasattr(cls, "program") or has_entry(set(cls.__mro__) - {Model})
        return super()._missing_hooks() + ["program(self, x, y=None)"] * (is_users(cls) and not described)

    def _lineage(self) -> tuple[type, ...]:
        """The classes whose algorithms fit this model. Those of a parent do not, once its program is replaced."""
        classes = type(self).__mro__
        replaced = next((n for n, cls in enumerate(classes, 1) if is_users(cls) and "program" in vars(cls)), None)
        return classes if replaced is None else (*classes[:replaced], Model)

    @property
    def _has_own_program(self) -> bool:
        """Whether the user wrote the program, so that its priors are in the user's units."""
        return self._lineage()[-1] is Model

    def _scaling(self, x: Tensor, y: Tensor) -> Scaling:
        """The units in which this model wants `x` `[N, D]` and `y` `[N, L]`."""
        return Scaling.identity(x.shape[1], y.shape[1])

    def _noise_of_new_rows(self, variance: Any, rows: int) -> Tensor | None:
        """The known noise variances `[rows]` that were passed to `condition`."""
        if variance is not None:
            raise InputError(f"{type(self).__name__} has one noise variance for all rows; leave out noise_variance=")
        return None


class BuiltInModel(Model):
    def program(self, x: Tensor, y: Tensor | None = None) -> Any:
        """The model as a plain Pyro program on `x` and `y`. It does not scale them; its observed site is "y"."""
        x = torch.as_tensor(x)
        x = x.reshape(len(x), -1).to(x.dtype if x.is_floating_point() else torch.get_default_dtype())
        y = None if y is None else torch.as_tensor(y, dtype=x.dtype)
        return self._program(Scaling.identity(x.shape[1]), x, y)

    @abstractmethod
    def _program(self, scaling: Scaling, x: Tensor, y: Tensor | None) -> Any:
        """The program on data that `scaling` has been applied to; variances that the user gave are converted."""


@dataclass(frozen=True, eq=False)
class Table:
    """What a user's rows mean beyond their numbers: which features are dates or pooled labels, and how to hold out."""

    holdout: Holdout
    dates: tuple[int, ...] = ()
    pooled: tuple[int, ...] = ()  # each is a label's position, and the next feature the log of its count
    unused: tuple[int, ...] = ()  # they only name the groups
    blank_labels: tuple[int, ...] = ()  # indicators that a label was blank
    searched: bool = False  # an agent gathered the rows, and will follow gradients to values beyond them

    def at(self, rows: Tensor) -> "Table":
        return replace(self, holdout=self.holdout.at(rows))


@dataclass(frozen=True, eq=False)
class Data:
    """The complete rows that a method is given, as float64 tensors on the CPU, in the units that the model works in.

    Args:
        x: The inputs `[N, D]`.
        y: The targets `[N, L]`. Class labels are positions 0, 1, ...
        scaling: `scaling.x` and `scaling.y` each have `to_user(values)` and `to_model(values)`.
        device: Where the user asked for the work to be done.
        kept: Marks which of the user's rows these are, where some were left out.
    """

    x: Tensor
    y: Tensor
    scaling: Scaling
    device: torch.device = CPU
    kept: Tensor | None = None
    _table: Table | None = None  # None for the rows that agents gather


class Functions(Protocol):
    """S fixed, differentiable functions."""

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[S or 1, N, D]` to values `[S, N, L]`, and each draw's noise variance, which broadcasts to them."""


class Belief(Record, ABC):
    """An immutable posterior over functions, in the units of its `Data`. `Posterior` checks input and converts units.

    Its attributes are what is saved, so they should be tensors, arrays, plain values or other beliefs.
    """

    @abstractmethod
    def predict(self, x: Tensor) -> Predictive:
        """The predictive at `x` `[N, D]`: a `GaussianMixture` with entries `[N, L]`, or a `ClassPredictive`."""

    @abstractmethod
    def draw(self, count: int, generator: torch.Generator) -> Functions:
        """`count` fixed functions, drawn with `generator`, as one differentiable callable.

        It maps `[count or 1, N, D]` to a pair: the values `[count, N, L]` (for a classifier, probabilities
        `[count, N, C]`), and a tensor of noise variances that broadcasts to them.
        """

    def hyperparameters(self, scaling: Scaling) -> dict[str, Tensor]:
        """The point estimates that the belief rests on, in the user's units, to which `scaling` converts."""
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
        saved, record = state.pop("fingerprint", None), cls(**state)
        if saved is not None:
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
class HasWeights(Protocol):
    def weights(self, scaling: Scaling) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the weights on the user's columns, the intercept first."""


class Method(Settings, ABC):
    """A way from model and data to a belief.

    To write one, subclass this as a frozen dataclass of its settings, and say with `fits` how it fits each model. A
    Markov chain method is shorter as a `Sampler`.
    """

    @classmethod
    def _missing_hooks(cls) -> list[str]:
        entry = f"a function (method, model, data, seed, start) under @inference.fits({cls.__name__}, SomeModel)"
        entry += "; as a model's default_method, give the class itself"
        return super()._missing_hooks() + [entry] * (is_users(cls) and not has_entry(cls.__mro__))

    def _fit(self, model: Model, data: Data, seed: int, start: Belief | None) -> Belief:
        fitter = fitter_for(type(self), model)
        if not isinstance(belief := fitter and fitter(self, model, data, seed, start), Belief):
            raise InputError(f"{type(self).__name__} should fit {type(model).__name__} to a Belief, not {belief!r:.80}")
        return belief
