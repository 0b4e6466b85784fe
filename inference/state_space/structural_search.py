"""The search for one structural model's parameters."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from dubio.core.randomness import numpy_stream
from dubio.inference.state_space.objective import ArrayLikelihood
from dubio.inference.state_space.search import Optimum, best_of, maximise
from dubio.inference.state_space.search_loop import ROUGH
from dubio.models.state_space.structural import COEFFICIENTS, SDS, Prepared, Structural

_DAMPING = (
    0.7,
    0.98,
)  # outside these, a damped slope cannot be told from the level's shocks, or from one that persists
# Variances as shares of a common scale. In the first start the level wanders; in the second, the trend is smooth.
_SHARES = (
    {"noise_sd": 0.3, "level_sd": 0.5, "slope_sd": 1e-3, "ar_sd": 0.3, "season_sds": 2e-3},
    {"noise_sd": 0.5, "level_sd": 0.02, "slope_sd": 0.03, "ar_sd": 0.5, "season_sds": 2e-4},
)


def from_partial_autocorrelations(partials: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A stationary autoregression's coefficients, by the Durbin-Levinson recursion, and their Jacobian."""
    coefficients, jacobian = partials.copy(), np.eye(len(partials))
    for k in range(1, len(partials)):
        jacobian[:k] = jacobian[:k] - partials[k] * jacobian[:k][::-1]
        jacobian[:k, k] = -coefficients[:k][::-1]
        coefficients[:k] = coefficients[:k] - partials[k] * coefficients[:k][::-1]
    return coefficients, jacobian


class StructuralSearch:
    """A model with nothing left to weigh, and the best `optimum` so far.

    The coordinates are the logarithms of the unknown variances, and logits of the damping and the partial
    autocorrelations.
    """

    def __init__(self, model: Structural, prepared: Prepared, bar: Any) -> None:
        self.model, self.prepared, self._bar = model, prepared, bar
        sizes = {"season_sds": len(model.seasons), "ar_coefficients": model._parts()[1]}
        known = model._given()
        self._names = np.array([n for n in model._parameters(*model._parts()) for _ in range(sizes.get(n, 1))])
        self._free, self._count = ~np.isin(self._names, list(known)), int(np.isin(self._names, SDS).sum())
        self._numbers = np.zeros(len(self._names))  # the variances and then the coefficients
        for name, value in known.items():
            self._numbers[self._names == name] = value.numpy(force=True) ** (2 if name in SDS else 1)
        self.unknown = self._names[self._free]
        self._variances = int(np.isin(self.unknown, SDS).sum())
        self._damped, self._order = "damping" in self.unknown, int((self.unknown == COEFFICIENTS[1]).sum())
        components, self._logarithmic = prepared.components, np.ones(len(self.unknown), bool)
        variances, coefficients = np.split(self._numbers, [self._count])
        linear = components.linear(variances, coefficients, prepared.prior, prepared.x)
        block = components.autoregression if model.autoregressive else None
        self._likelihood = ArrayLikelihood(linear, prepared.y[:, None], None, block)
        self._moving = components.moving if self._damped or self._order else 0
        self._entries = components.entries.reshape(len(components.entries), components.size**2)
        # Without this much noise, the likelihood of a series that the model fits exactly would have no maximum.
        self._rounding = (1e-13 * np.nanmax(np.abs(prepared.y)) or 1e-13) ** 2
        self.optimum = Optimum(-math.inf, np.zeros(len(self.unknown)), False)

    def numbers(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All variances and coefficients, and the Jacobian of the unknown ones."""
        values, first = np.exp(point), len(point) - self._order
        jacobian = np.diag(values)
        if self._damped:
            share, span = 1 / (1 + 1 / values[first - 1]), _DAMPING[1] - _DAMPING[0]
            values[first - 1], jacobian[first - 1, first - 1] = _DAMPING[0] + span * share, span * share * (1 - share)
        if self._order:
            partials = np.tanh(point[first:] / 2)
            values[first:], slopes = from_partial_autocorrelations(0.995 * partials)
            jacobian[first:, first:] = slopes * 0.995 * (1 - partials**2) / 2
        numbers = self._numbers.copy()
        numbers[self._free] = values
        numbers[0] += self._rounding * self._free[0]
        return numbers, jacobian

    def __call__(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        self._bar.update()
        (numbers, jacobian), components = self.numbers(point), self.prepared.components
        transition, shocks = components.filled(numbers[: self._count], numbers[self._count :])
        arrays = {"transition": transition, "transition_cov": np.diag(shocks), "observation_cov": numbers[:1]}
        value, score = self._likelihood(arrays, self._moving)
        slopes = components.shares @ score["transition_cov"].diagonal()
        slopes[0] = score["observation_cov"][0, 0]
        gradient = np.concatenate([slopes, self._entries @ score["transition"].ravel()])
        return value + self.prepared.jacobian, gradient[self._free] @ jacobian

    def sketch(self, *near: "StructuralSearch") -> "StructuralSearch":
        """One rough search, from the best of the usual starts and the optima of similar models."""
        starts = [*map(self._start, _SHARES), *map(self._borrowed, near)]
        start = max(starts, key=lambda point: np.nan_to_num(self(point)[0], nan=-math.inf))
        self.optimum = maximise(self, start, self._logarithmic, 10 * ROUGH)
        return self

    def finish(self, count: int, least: int, seed: int) -> None:
        """Search until two starts agree, and refine the best."""
        known = [self.optimum] if math.isfinite(self.optimum.value) else []
        self.optimum = best_of(self, self._starts(count - len(known), seed), self._logarithmic, least, known)

    @property
    def doubt(self) -> str:
        """Why the optimum should not be trusted, if there is a reason."""
        if self._variances and self.numbers(self.optimum.point)[0][: self._count].sum() < 1e4 * self._rounding:
            return "the model fits y exactly, so its intervals have no width"
        readings, states = np.isfinite(self.prepared.y).sum(), np.count_nonzero(self.prepared.prior[1])
        if self._variances and readings <= states + 1:
            return f"{readings} readings are too few to learn the noise beside {states} states; use fewer harmonics"
        return "" if self.optimum.converged else "the likelihood was still rising when the search stopped"

    def fitted(self, point: np.ndarray | None = None) -> Structural:
        numbers, _ = self.numbers(self.optimum.point if point is None else point)
        numbers[: self._count] **= 0.5
        return replace(self.model, **{str(name): numbers[self._names == name] for name in set(self.unknown)})

    def _starts(self, count: int, seed: int) -> Iterator[np.ndarray]:
        usual = sorted(map(self._start, _SHARES), key=lambda point: np.nan_to_num(self(point)[0], nan=-math.inf))
        yield from (usual if math.isfinite(self.optimum.value) else usual[::-1])[:count]
        rng = numpy_stream(seed, "starts")
        yield from (usual[at % 2] + rng.normal(0, 2, len(self.unknown)) for at in range(count - len(usual)))

    def _start(self, shares: dict[str, float]) -> np.ndarray:
        """With the common scale that is best, which is one step if no variance is known."""
        point, scales = np.zeros(len(self.unknown)), slice(self._variances)
        seen = self.prepared.y[~np.isnan(self.prepared.y)]
        point[scales] = np.log([shares[name] * (np.diff(seen).var() or 1.0) for name in self.unknown[scales]])
        if self._order:
            point[-self._order :][:2] = [2.0, -1.0 if shares is _SHARES[1] else 0.0][: self._order]
        ratio = 1 + 2 * self(point)[1][scales].sum() / max(len(seen) - self.prepared.components.size, len(seen) / 4)
        point[scales] += math.log(ratio) if ratio > 1e-3 else math.log(1e-3)
        return point

    def _borrowed(self, other: "StructuralSearch") -> np.ndarray:
        point, scales = self._start(_SHARES[0]), slice(self._variances)
        floor = point[scales] - 4  # a variance that one model has no use for, another may
        for name in set(self.unknown) & set(other.unknown):
            point[self.unknown == name] = other.optimum.point[other.unknown == name]
        point[scales] = np.maximum(point[scales], floor)
        return point
