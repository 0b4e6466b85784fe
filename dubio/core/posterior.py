"""The posterior as users see it: their units, their shapes and their column names around the fitted beliefs."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dubio.core import storage
from dubio.core.arrays import (
    as_targets,
    as_tensor,
    by_name,
    index_of,
    require_paired,
    warn_if_noise_shuffled,
    warn_if_shuffled,
)
from dubio.core.distributions.derived import averaged, joined, rescaled
from dubio.core.distributions.predictive import ClassPredictive, RegressionPredictive
from dubio.core.errors import InputError, Unavailable, counted
from dubio.core.layout import Layout
from dubio.core.protocols import Belief, Conjugate, Fingerprinted, Functions, HasWeights, Method, Model
from dubio.core.randomness import torch_stream
from dubio.core.scaling import Scaling
from dubio.core.settings import Count, Fraction, Settings, checked
from dubio.core.storage import Saveable

if TYPE_CHECKING:
    import pandas as pd

    from dubio.core.explanations.effects import Effects

# Predictions are detached for users. A belief that is made of posteriors needs their gradients when it is recalibrated.
KEEP_GRADIENTS = ContextVar("keep_gradients", default=False)


@dataclass(frozen=True, eq=False)
class Part(Fingerprinted, kind="part"):
    """The belief about one or more neighbouring target columns, with the units that it works in."""

    belief: Belief
    scaling: Scaling
    example: Tensor | None = None  # a few scaled rows, kept where predictions rest on a user's class

    def _fingerprint(self) -> Tensor:
        with torch.no_grad():
            found = self.belief.predict(self.example)  # type: ignore[arg-type]
        return found.probs if isinstance(found, ClassPredictive) else torch.stack([found.mean, found.variance])

    def _state(self) -> dict[str, Any]:
        return {"belief": self.belief, "scaling": self.scaling} if self.example is None else super()._state()


@dataclass(frozen=True, eq=False)
class Weights:
    """Weights on the user's columns: `mean` `[P]` and `covariance` `[P, P]`, after an axis `[M]` of several targets."""

    mean: Tensor
    covariance: Tensor


class Draws:
    """S functions drawn from a posterior. They are the same at every call, and differentiable in `x`."""

    def __init__(self, count: int, parts: list[tuple[Functions, Scaling]], layout: Layout) -> None:
        self._count, self._parts, self._layout = count, parts, layout

    def __len__(self) -> int:
        return self._count

    def __call__(self, x: Any) -> Tensor:
        """Noise-free values `[S, N]` or `[S, N, M]`, at shared points `[N, D]` or at each draw's own `[S, N, D]`.

        A classifier's values are its class probabilities `[S, N, C]`.
        """
        return self._shaped(self._evaluate(self._points(x))[0])

    def noise_variance(self, x: Any) -> Tensor:
        """The variance of an observation around each draw, in the shape of the values."""
        values, noise = self._evaluate(self._points(x))
        return self._shaped(noise.expand_as(values))

    def _evaluate(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Unchecked, for inner loops: `[S or 1, N, D]` to values `[S, N, L]` and noise that broadcasts to them."""
        results = []
        for functions, scaling in self._parts:
            values, noise = functions(scaling.x.to_model(x))
            results.append((scaling.y.to_user(values), noise * scaling.y.scale**2))
        if len(results) == 1:
            return results[0]
        noises = [noise.expand_as(values) for values, noise in results]
        return torch.cat([values for values, _ in results], -1), torch.cat(noises, -1)

    def _points(self, x: Any) -> Tensor:
        if getattr(x, "ndim", None) != 3:
            return self._layout.usable(self._layout.rows(x, differentiable=True))[None]
        points = as_tensor(x, "x", differentiable=True)
        self._layout.require_width(points)
        if len(points) not in (1, self._count):
            raise InputError(f"x holds points for {len(points)} draws, but there are {self._count}")
        return points

    def _shaped(self, values: Tensor) -> Tensor:
        return values[..., 0] if self._layout.flat_target and values.shape[-1] == 1 else values

    def __repr__(self) -> str:
        return f"Draws({counted(self._count, 'function')})"


@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Saveable, kind="posterior"):
    """What is believed after the data. `dubio.fit` makes one; it is immutable, and every decision maker takes it.

    Args:
        model: The model that was fitted.
        method: The method that fitted it.
    """

    model: Model
    method: Method
    _parts: tuple[Part, ...]
    _layout: Layout
    _recalibrated: tuple[Settings, ...] = ()

    def predict(self, x: Any) -> Any:
        """The distribution of a new observation, or of the class, at each row of `x`."""
        rows = self._layout.rows(x, differentiable=KEEP_GRADIENTS.get())
        rows, owners = (self._layout.donors and self._layout.donors.expanded(rows)) or (rows, None)
        with torch.set_grad_enabled(rows.requires_grad):
            results = [part.belief.predict(part.scaling.x.to_model(rows)) for part in self._parts]
        predictive = results[0]
        if isinstance(predictive, ClassPredictive):
            predictive = predictive if owners is None else averaged(predictive, owners)
            classes = self._layout.classes or tuple(range(predictive.probs.shape[1]))
            return replace(predictive, classes=classes, _index=index_of(x))
        predictive = joined(
            [
                rescaled(result, part.scaling.y.shift, part.scaling.y.scale)
                for result, part in zip(results, self._parts, strict=True)
                if isinstance(result, RegressionPredictive)
            ]
        )
        predictive = predictive if owners is None else averaged(predictive, owners)
        predictive._target_names = self._layout.target_names
        predictive = predictive._flattened() if self._layout.flat_target else predictive
        predictive._index = index_of(x)
        return predictive

    def draw(self, n: int = 1, seed: int = 0) -> Draws:
        """`n` whole functions from the posterior, fixed by `seed`."""
        n = checked(n, Count, "the number of draws")
        parts = [
            (part.belief.draw(n, torch_stream(seed, "draw", position)), part.scaling)
            for position, part in enumerate(self._parts)
        ]
        return Draws(n, parts, self._layout)

    def condition(self, x: Any, y: Any, *, noise_variance: Any = None) -> "Posterior":
        """A new posterior that has also seen the rows `x` and `y`. Hyperparameters and scaling stay as they are.

        A Gaussian process also takes their known `noise_variance`: one value, or one for each row.
        """
        beliefs = self._beliefs(Conjugate, "exact update; fit again on all rows")
        rows = self._layout.usable(self._layout.rows(x))
        targets = as_targets(by_name(y, self._layout.target_names, "y"))
        require_paired(rows, targets)
        warn_if_shuffled(x, y)
        warn_if_noise_shuffled(x, y, noise_variance)
        targets = targets.reshape(len(rows), -1)
        if targets.shape[1] != len(beliefs):
            raise InputError(f"y has {counted(targets.shape[1], 'column')}, but the model has {len(beliefs)}")
        noise, updated = self.model._noise_of_new_rows(noise_variance, len(rows)), []
        for (belief, scaling), column in zip(beliefs, targets.split(1, 1), strict=True):
            known = () if noise is None else (noise / scaling.y.scale**2,)
            updated.append(belief.condition(scaling.x.to_model(rows), scaling.y.to_model(column), *known))
        return self._with_beliefs(updated)

    @property
    def columns(self) -> tuple[str, ...] | None:
        """After a fit to a table, the names of the columns of numbers that the model is given, in order."""
        columns = self._layout.columns
        return self._layout.input_names if columns is None else tuple(name for c in columns for name in c.features)

    def outside(self, x: Any) -> Tensor:
        """After a fit to a table, which rows of `x` lie far from its rows, so that the model can only guess."""
        if self._layout.extent is None:
            raise Unavailable("this posterior does not know its training range; fit it again on a DataFrame")
        return self._layout.extent.far(self._layout.rows(x))

    def importance(self, x: Any, y: Any, *, level: float = 0.9, seed: int = 0) -> "pd.DataFrame":
        """For each column, how much worse predictions get when it is shuffled: `importance`, `lower` and `upper`.

        It is the rise in the ranked probability score, or the Brier score of classes, as a share of the score of a
        forecast without inputs (after Breiman, 2001). Several targets count equally.

        Args:
            x: Rows that the model was not fitted to. Of more than 10,000, a sample is used.
            y: Their targets or labels, which may have blanks.
            level: The confidence of the interval, which allows for the luck of these rows and of the shuffles.
            seed: Fixes the shuffles.
        """
        from dubio.core.explanations.importance import permutation_importance
        from dubio.core.explanations.inputs import own_columns

        folds, level = [(self, own_columns(self._layout, x))], checked(level, Fraction, "the level")
        warn_if_shuffled(x, y)
        return permutation_importance(folds, y, level, seed)

    def effects(self, x: Any, *, columns: Sequence[Any] | None = None, level: float = 0.9, seed: int = 0) -> "Effects":
        """How the mean prediction moves as each column goes through its values (partial dependence; Friedman, 2001).

        Args:
            x: Rows like those of interest, such as the training rows. They give the values, and the other columns.
            columns: The names, or else the positions, of those to vary. None is all of them.
            level: The posterior probability of each band.
            seed: Fixes the draws, and the 50 rows over which they are averaged.
        """
        from dubio.core.explanations.effects import partial_dependence
        from dubio.core.explanations.inputs import own_columns

        table = own_columns(self._layout, x)
        return partial_dependence(self, table, columns, checked(level, Fraction, "the level"), seed)

    @property
    def log_evidence(self) -> float:
        """The log marginal likelihood of the targets in their own units, at the fitted hyperparameters."""
        total = 0.0
        for belief, scaling in self._beliefs(Conjugate, "exact evidence"):
            evidence, rows = belief.log_evidence()
            total += evidence - rows * float(scaling.y.scale.log())
        return total

    @property
    def weights(self) -> Weights:
        """A linear model's weights. The intercept, if there is one, comes first."""
        moments = [belief.weights(scaling) for belief, scaling in self._beliefs(HasWeights, "weights on its columns")]
        return Weights(*(self._per_target(field) for field in zip(*moments, strict=True)))

    @property
    def hyperparameters(self) -> dict[str, Tensor]:
        """The fitted variances and lengthscales. Several targets add a first axis."""
        each = [part.belief.hyperparameters(part.scaling) for part in self._parts]
        return {name: self._per_target([values[name] for values in each]) for name in each[0]}

    def __reduce__(self) -> tuple[Any, ...]:
        return storage.for_pickling(self)

    def _per_target(self, values: Any) -> Tensor:
        if len({value.shape for value in values}) > 1:  # targets with different rows can have fewer inducing points
            return torch.nn.utils.rnn.pad_sequence(list(values), batch_first=True, padding_value=torch.nan)
        return values[0].clone() if len(values) == 1 else torch.stack(values)

    def _with_beliefs(self, beliefs: Iterable[Belief]) -> "Posterior":
        """The same targets in the same units, under other beliefs."""
        parts = (replace(part, belief=belief) for part, belief in zip(self._parts, beliefs, strict=True))
        return replace(self, _parts=tuple(parts))

    def _offers(self, capability: Any) -> bool:
        return all(isinstance(part.belief, capability) for part in self._parts)

    def _beliefs(self, capability: Any = Belief, what: str = "") -> list[tuple[Any, Scaling]]:
        """Each group of targets' belief and units, if all have the capability that is called `what`."""
        if not self._offers(capability):
            source = f"{type(self.model).__name__} fitted by {type(self.method).__name__}"
            raise Unavailable(f"{'a recalibrated posterior' if self._recalibrated else source} has no {what}")
        return [(part.belief, part.scaling) for part in self._parts]

    def __repr__(self) -> str:
        later = "".join(f", recalibrated by {method}" for method in self._recalibrated)
        return f"Posterior(model={self.model}, method={self.method}, inputs={self._layout.inputs}{later})"
