"""The future of a hidden Markov model: at each step, a mixture of the states' emissions."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, MultivariateNormal, Normal

from dubio.core.errors import InputError, counted
from dubio.core.isolation import seeded
from dubio.core.settings import Count, Fraction, checked
from dubio.inference.state_space.recursion import allocate
from dubio.inference.state_space.series import plotted_times
from dubio.models.state_space import HiddenMarkov
from dubio.models.state_space.emissions import lenient
from dubio.models.state_space.timeline import Timeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS = 20_000  # from each state, where its distribution lacks a formula
_HALVINGS = 64


@dataclass(frozen=True, eq=False, repr=False)
class MarkovForecast:
    """The next K steps. `probs` `[K, S]` are those of the states; the rest describes the observations."""

    probs: Tensor
    _model: HiddenMarkov
    _first_step: int
    _timeline: Timeline | None

    @classmethod
    def after(cls, model: HiddenMarkov, now: Tensor, steps: int, first_step: int, timeline: Timeline | None) -> Self:
        probs, matrix = allocate(checked(steps, Count, "steps"), len(now)), model.transitions.detach().numpy()
        for step in range(len(probs)):
            probs[step] = (probs[step - 1] if step else now.numpy()) @ matrix
        return cls(torch.from_numpy(probs), model, first_step, timeline)

    @property
    def index(self) -> Any:
        """The pandas index of these steps, or None if `y` had no evenly spaced one."""
        return self._timeline and self._timeline.labels(self._first_step, self._first_step + len(self))

    @property
    def symbol_probs(self) -> Tensor:
        """`[K, symbols]`, for a model whose emissions are a table or a `Categorical`."""
        if not isinstance(self._emissions, Categorical):
            raise InputError("the model emits no symbols; ask for mean, interval() or draw()")
        return self.probs @ self._emissions.probs

    @property
    def mean(self) -> Tensor:
        """`[K]`, or `[K, D]` for vectors."""
        return torch.tensordot(self.probs, self._moments[0], 1)

    @property
    def variance(self) -> Tensor:
        """In the shape of `mean`."""
        means, variances = self._moments
        return torch.einsum("ks,ks...->k...", self.probs, variances + (means - self.mean[:, None]) ** 2)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds each value with probability `level`, or for counts at least that."""
        tail = (1 - checked(level, Fraction, "the level")) / 2
        return self._quantile(tail), self._quantile(1 - tail)

    def draw(self, n: int = 1, seed: int = 0) -> Tensor:
        """`[n, K, ...]`: whole future series, from `seed`."""
        states = allocate(checked(n, Count, "the number of draws"), len(self))
        matrix = self._model.transitions.detach().numpy()
        with seeded(seed), torch.no_grad():
            for step, uniforms in enumerate(np.random.random((len(self), n, 1))):
                sums = (matrix[states[:, step - 1].astype(int)] if step else self.probs[:1].numpy()).cumsum(1)
                states[:, step] = (sums <= uniforms * sums[:, -1:]).sum(1)
            return self._model._emit(torch.from_numpy(states).long().flatten()).unflatten(0, states.shape)

    def plot(self, column: int = 0, level: float = 0.9, *, axes: "Axes | None" = None) -> "Axes":
        """Draw one `column`'s mean and its interval of this `level`, on new or given `axes`."""
        import matplotlib.pyplot as plt

        columns = [values.reshape(len(self), -1) for values in (self.mean, *self.interval(level))]
        if column not in range(columns[0].shape[1]):
            raise InputError(f"the columns are 0 to {columns[0].shape[1] - 1}")
        mean, low, high = (values[:, column] for values in columns)
        axes, times = axes or plt.subplots()[1], plotted_times(self._timeline, self._first_step, len(self))
        axes.plot(times, mean, color="dimgray", label=f"forecast, with its {100 * level:g}% interval")
        axes.fill_between(times, low, high, color="dimgray", alpha=0.25, linewidth=0)
        return axes

    @cached_property
    def _emissions(self) -> Any:
        given = self._model.emissions
        return lenient(Categorical(given) if isinstance(given, Tensor) else given)

    @cached_property
    def _sample(self) -> Tensor:
        with seeded(0):
            return self._emissions.sample((_DRAWS,)).double()

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        if isinstance(self._marginals, Categorical):
            probs = self._marginals.probs.detach()
            symbols = torch.arange(probs.shape[-1], dtype=torch.float64)
            return (means := probs @ symbols), probs @ symbols**2 - means**2
        fn = self._emissions
        try:
            return fn.mean.detach(), fn.variance.detach()
        except NotImplementedError:
            return self._sample.mean(0), self._sample.var(0)

    def _quantile(self, probability: float) -> Tensor:
        """By bisection on the mixture's distribution function."""
        low, high = (ends.expand(len(self), *ends.shape) for ends in self._sample.flatten(0, 1).aminmax(dim=0))
        low, high = 2 * low - high - (low == high) * 1.0, 2 * high - low
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_below = torch.einsum("ks,ks...->k...", self.probs, self._cdf(middle[:, None])) < probability
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return high.round().abs() if self._masses is not None else high

    def _cdf(self, values: Tensor) -> Tensor:
        """`[K, S, ...]`, for each element of a reading by itself."""
        fn = self._marginals
        if self._masses is not None:
            at = (values.floor() + 1).clamp(0, len(self._masses) - 1).long()
            return self._masses.gather(0, at.expand(-1, *self._masses.shape[1:]))
        try:
            # Outside a support, some formulas give NaN.
            inside = fn.support.check(values) if not fn.event_shape else None
            return fn.cdf(values).detach().where(inside, (values > self._sample[0]).double())
        except (NotImplementedError, TypeError):
            wanted = values.expand(-1, *self._sample.shape[1:]).movedim(0, -1).contiguous()
            return torch.searchsorted(self._sorted, wanted, right=True).movedim(-1, 0).double() / _DRAWS

    @cached_property
    def _sorted(self) -> Tensor:
        return self._sample.movedim(0, -1).sort().values.contiguous()

    @cached_property
    def _marginals(self) -> Any:
        if isinstance(fn := self._emissions, MultivariateNormal):
            return Normal(fn.mean, fn.stddev, validate_args=False)
        return fn.base_dist if isinstance(fn, Independent) else fn

    @cached_property
    def _masses(self) -> Tensor | None:
        """For counts, `[c, S, ...]` is the probability of fewer than c."""
        fn, most = self._marginals, int(self._sample.max().clamp(max=1e9))
        if fn.event_shape or most > _DRAWS or not ((self._sample == self._sample.round()) & (self._sample >= 0)).all():
            return None
        top = fn.probs.shape[-1] if isinstance(fn, Categorical) else 2 * most + 2
        counts = torch.arange(top, dtype=torch.float64).reshape(-1, *[1] * len(fn.batch_shape))
        masses = fn.log_prob(counts).detach().exp().where(fn.support.check(counts), 0.0)
        return torch.cat([torch.zeros_like(masses[:1]), masses]).cumsum(0)

    def __len__(self) -> int:
        return len(self.probs)

    def __repr__(self) -> str:
        return f"MarkovForecast({counted(len(self), 'step')}, last mean={self.mean[-1].tolist()})"
