"""A posterior's beliefs behind one change of units, without the checks and the detaching that users get."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dubio.core.distributions.predictive import ClassPredictive, RegressionPredictive
from dubio.core.errors import InputError
from dubio.core.posterior import Posterior
from dubio.core.protocols import Functions
from dubio.core.scaling import Units

_RELATIVE_JITTER = 1e-11  # for targets whose scale the posterior does not know
Map = Callable[[Tensor], Tensor]


def _expanded(before: Units, expand: Map, after: Units, points: Tensor) -> Tensor:
    return after.to_model(expand(before.to_user(points)))


class RescaledPosterior:
    """`inputs` maps points to the posterior's inputs, and `outcome` maps values to its M targets.

    The outcome's scale may be negative. `jitter` is added to each variance, so that Cholesky factors exist.
    Where the inputs are more than a change of units, `expand` does the rest.
    """

    def __init__(
        self, posterior: Posterior, inputs: Units, outcome: Units, jitter: Tensor | float, expand: Map | None = None
    ) -> None:
        self.posterior, self._inputs, self._outcome, self._expand = posterior, inputs, outcome, expand
        self.width = posterior._layout.inputs if expand is None else len(inputs.shift)
        # The two changes are composed, since a detour through the user's units would round values such as 1e9 + 0.001.
        self._parts: list[tuple[Any, Map]] = [
            (belief, Units(scaling.x.to_model(inputs.shift), inputs.scale / scaling.x.scale).to_user)
            if expand is None
            else (belief, partial(_expanded, inputs, expand, scaling.x))
            for belief, scaling in posterior._beliefs()
        ]
        targets = [scaling.y for _, scaling in posterior._beliefs()]
        self._shift = outcome.to_model(torch.cat([units.shift for units in targets]))
        self._scale = torch.cat([units.scale for units in targets]) / outcome.scale
        self.outputs, self._squared_scale = len(self._scale), self._scale**2
        self._jitter = jitter * torch.ones_like(self._scale)

    def marginals(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the epistemic variance `[N, M]`, at `[N, D]`."""
        found = [(one.mean, one.epistemic_variance) for one in self._predictives(rows)]
        mean, variance = found[0] if len(found) == 1 else (torch.cat(each, -1) for each in zip(*found, strict=True))
        return torch.addcmul(self._shift, self._scale, mean), torch.addcmul(self._jitter, self._squared_scale, variance)

    def noise(self, rows: Tensor) -> Tensor:
        """The noise variance `[N, M]`, at `[N, D]`."""
        return self._squared_scale * torch.cat([one.aleatoric_variance for one in self._predictives(rows)], -1)

    def _predictives(self, rows: Tensor) -> Iterator[RegressionPredictive]:
        for belief, x in self._parts:
            if isinstance(predictive := belief.predict(x(rows)), ClassPredictive):
                raise InputError("this needs a regression posterior, but this one predicts classes")
            yield predictive

    def joint(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For Gaussian beliefs: the means `[..., M, q]` and covariances `[..., M, q, q]`, at `[..., q, D]`."""
        means, covariances = zip(*(belief.joint(x(points)) for belief, x in self._parts), strict=True)
        eye = torch.eye(points.shape[-2], dtype=points.dtype)
        scales = self._squared_scale.view(-1, 1, 1) * (_RELATIVE_JITTER * eye).add_(1)
        mean = torch.addcmul(self._shift[:, None], self._scale[:, None], torch.stack(means, -2))
        return mean, torch.addcmul(self._jitter.view(-1, 1, 1) * eye, scales, torch.stack(covariances, -3))

    def draw(self, count: int, seed: int) -> Functions:
        return _RescaledDraws(self, count, seed)

    def __reduce__(self) -> tuple[Any, ...]:
        """Beliefs and draws may hold closures, but a posterior can be pickled."""
        return type(self), (self.posterior, self._inputs, self._outcome, self._jitter, self._expand)


class _RescaledDraws:
    def __init__(self, source: RescaledPosterior, count: int, seed: int) -> None:
        self._arguments, self._draws = (source, count, seed), source.posterior.draw(count, seed)
        self._inputs, self._outcome, self._expand = source._inputs, source._outcome, source._expand

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._inputs.to_user(x)
        values, noise = self._draws._evaluate(rows if self._expand is None else self._expand(rows))
        return self._outcome.to_model(values), noise / self._outcome.scale**2

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments
