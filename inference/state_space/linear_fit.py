"""Maximum likelihood for a linear Gaussian model: its arrays, or the parameters of a function that builds it."""

import math
import time
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from dubio.core.errors import InputError, warn
from dubio.core.progress import progress
from dubio.inference.state_space.fits import StateSpaceFit, fitter
from dubio.inference.state_space.parameters import (
    EitherLibrary,
    array_parameters,
    named_parameters,
    typical_variances,
)
from dubio.inference.state_space.point_likelihood import AffineLikelihood, FunctionLikelihood, PointLikelihood
from dubio.inference.state_space.recursion import run_filter
from dubio.inference.state_space.search import Optimum, best_of, maximise
from dubio.inference.state_space.starts import Starts, undeclared_scales
from dubio.models.state_space.linear_gaussian import LinearGaussian

MOST_STARTS = 8
_RUNAWAY = 3.0  # a gain in the diffuse part of the log likelihood that only a degenerate model gives


class _LateProgress(ExitStack):
    """A bar takes as long to make as several small likelihoods, so it is made only once the fit has proved slow."""

    def __init__(self) -> None:
        super().__init__()
        self._due, self._bar = time.monotonic() + 0.1, None

    def update(self) -> None:
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() > self._due:
            self._bar = self.enter_context(progress("fitting", None, "evaluation"))


@fitter.register(LinearGaussian)
def _fit(
    first: LinearGaussian, y: Any, controls: Any, *, build: Any, learn: Any, bounds: Any, starts: Any, seed: int
) -> StateSpaceFit:
    y, controls, _ = first._on_grid(y, controls)
    rows = first._observations(y)
    moves, typical = first._controls(controls, len(rows) - 1, spare=1), typical_variances(first, rows)
    with np.errstate(all="ignore"), _LateProgress() as bar:
        if build is None:
            likelihood = PointLikelihood(array_parameters(first, typical, learn, bounds), rows, moves, bar)
        else:
            likelihood = general = FunctionLikelihood(
                named_parameters(EitherLibrary(build), learn, bounds), rows, moves, bar
            )
            named = likelihood.parameters
            scales = undeclared_scales(likelihood.arrays_at, named.start, ~named.logarithmic, typical)
            likelihood.parameters = named.with_logarithms(scales)
            likelihood = AffineLikelihood.of(general) or general
        parameters = likelihood.parameters
        found = _search(likelihood, typical, starts, seed)
        if isinstance(likelihood, AffineLikelihood) and not likelihood.holds_at(found.point):
            found = _search(likelihood := general, typical, starts, seed)
        values, (value, accurate) = parameters.values(found.point), likelihood.checked(found.point)
        if fits_exactly(model := parameters.build(**values), rows, moves, value, typical[1]):
            warn(
                "the model can fit y exactly, so the likelihood has no maximum: it rises as the variances tend to zero"
            )
        else:
            if not (accurate or likelihood.agrees(found, value)):
                found = maximise(likelihood.by_differences, found.point, parameters.logarithmic, 1e-7)
                value, values = found.value, parameters.values(found.point)
                model = parameters.build(**values)
            if not found.converged:
                warn(
                    "the likelihood was still rising when the search stopped; try other starting values, or learn less"
                )
    return StateSpaceFit(
        model,
        {name: torch.tensor(array, dtype=torch.float64) for name, array in values.items()},
        torch.tensor(value, dtype=torch.float64),
    )


def _search(
    likelihood: PointLikelihood, typical: tuple[np.ndarray, np.ndarray], starts: int | None, seed: int
) -> Optimum:
    start, logarithmic = likelihood.parameters.start, likelihood.parameters.logarithmic
    points = Starts(likelihood, likelihood.arrays_at, start, logarithmic, typical, likelihood.readings)
    count, least = starts or MOST_STARTS, starts or (2 if len(start) < 3 else 3)
    if points.touched.isdisjoint(("transition", "observation")) or not likelihood.condition():
        return best_of(likelihood.fastest(points.touched), points(count, seed), logarithmic, least)
    # The diffuse likelihood grows without bound as a diffuse state fades from view. That of the later readings, given
    # those that determine the start, does not. It leads to the diffuse one's maximum, if there is one nearby.
    given = best_of(likelihood, points(count, seed), logarithmic, least)
    likelihood.head, ceiling = None, likelihood.unconditioned(given.point) + _RUNAWAY

    def bounded(point: np.ndarray) -> tuple[float, np.ndarray]:
        if (found := likelihood(point))[0] > ceiling:
            raise OverflowError
        return found

    try:
        if (diffuse := maximise(bounded, given.point, logarithmic)).converged:
            return diffuse
    except OverflowError:
        pass
    return given._replace(value=ceiling - _RUNAWAY)


def fits_exactly(model: LinearGaussian, y: np.ndarray, controls: Any, value: float, typical: np.ndarray) -> bool:
    """Whether the variances are so small that the last digits of y matter."""
    present = np.isfinite(y)
    if model.observation_cov.numpy().diagonal(0, -2, -1).min() > 1e-12 * max(np.abs(y[present]).max() ** 2, *typical):
        return not math.isfinite(value)
    nudged = y + (1e-14 * np.abs(y) + 1e-14 * np.sqrt(typical)) * np.sin(np.arange(y.size) ** 2).reshape(y.shape)
    try:
        return not abs(run_filter(model, nudged, controls).log_likelihood - value) < 0.05 * present.sum()
    except InputError:
        return True
