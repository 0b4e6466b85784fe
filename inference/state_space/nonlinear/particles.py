"""The bootstrap particle filter over a whole series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubio.core.arrays import column_names
from dubio.core.progress import progress
from dubio.core.storage import Saveable
from dubio.inference.state_space.nonlinear.inputs import (
    moves_of,
    on_grid_of,
    readings,
)
from dubio.inference.state_space.nonlinear.online_particles import (
    FEWEST,
    ParticleFilter,
    SampledForecast,
    warn_of_collapse,
)
from dubio.inference.state_space.recursion import allocate
from dubio.inference.state_space.series import Series
from dubio.models.state_space import LinearGaussian, StateSpace

_THIN_SHARE, _THIN_STEPS = 0.02, 0.25  # of the particles, and of the steps at which so few may carry the weight


@dataclass(frozen=True, eq=False, repr=False)
class ParticleStates(Series, Saveable, kind="particle_states"):
    """The particles' `mean` `[T, N]` and `covariance` `[T, N, N]`, and their `effective_size` `[T]`, at each step."""

    effective_size: Tensor
    _flat: bool
    _end: ParticleFilter

    @property
    def model(self) -> StateSpace | LinearGaussian:
        return self._end.model

    @property
    def particles(self) -> Tensor:
        """`[P, N]`, at the last step."""
        return self._end.particles

    @property
    def weights(self) -> Tensor:
        """`[P]`, adding up to 1."""
        return self._end.weights

    @property
    def log_likelihood(self) -> Tensor:
        """The log of an unbiased estimate of the density of all the readings."""
        return self._end.log_likelihood

    def forecast(self, steps: int, controls: Any = None) -> SampledForecast:
        """The next `steps` observations. Row 0 of `controls` `[steps, U]` leads from the last observed step."""
        controls = self._future(controls, steps)
        return self._end._forecast(steps, controls, self._flat, self._timeline)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, log_likelihood={self.log_likelihood:.6g})"


def particle_filter(
    model: StateSpace | LinearGaussian,
    y: Any,
    controls: Any = None,
    *,
    particles: int = 1000,
    resample_below: float = 0.5,
    seed: int = 0,
) -> ParticleStates:
    """The state at each step given the observations so far, by the bootstrap filter (Gordon, Salmond and Smith, 1993).

    The noise may have any distribution. It warns when the weight falls on too few particles to trust the result.

    Args:
        model: A `models.StateSpace` or a `models.LinearGaussian`.
        y: As for `extended_kalman_filter`.
        controls: As for `extended_kalman_filter`.
        particles: How many there are.
        resample_below: They are resampled, systematically, when their effective number falls below this share.
        seed: Fixes all the random numbers.
    """
    live = ParticleFilter(model, particles=particles, resample_below=resample_below, seed=seed)
    columns = column_names(controls)
    y, controls, timeline = on_grid_of(model, y, controls)
    rows, size = readings(y), model._states
    steps, moves = len(rows), moves_of(controls, len(rows) - 1, spare=1)
    mean, covariance, sizes = allocate(steps, size), allocate(steps, size, size), np.full(steps, float(particles))
    while live._exact is not None and (time := live.steps) < steps:
        live.step(rows[time], moves[time - 1] if time and moves is not None else None)
        mean[time], covariance[time] = live.mean, live.covariance
    if (start := live.steps) < steps:
        bootstrap = live._bootstrap(model, rows[start:], None if moves is None else moves[max(start - 1, 0) :])
        with bootstrap.running(), progress("filtering", steps - start) as bar:
            for time in range(start, steps):
                live._swarm = bootstrap.filtered(live._swarm, time - start, live._resample_below)
                (mean[time], covariance[time]), sizes[time] = live._moments(), live.effective_size
                bar.update()
    if sizes.min() < min(FEWEST, particles / 4):
        warn_of_collapse(f"at step {sizes.argmin()}, {sizes.min():.1f} carry", particles)
    elif (typical := np.quantile(sizes, _THIN_STEPS)) < min(_THIN_SHARE * particles, 20):
        warn_of_collapse(f"at {_THIN_STEPS:.0%} of the steps, at most {typical:.0f} carry", particles)
    else:
        live._warn_if_impoverished()
    arrays = torch.from_numpy(mean), torch.from_numpy(covariance)
    return ParticleStates(
        *arrays, 0, torch.from_numpy(sizes), np.ndim(y) < 2, live, _timeline=timeline, _columns=columns
    )
