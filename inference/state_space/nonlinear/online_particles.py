"""The bootstrap particle filter one step at a time, and its forecasts."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dubio.core.errors import counted, listing, warn
from dubio.core.progress import progress
from dubio.core.randomness import derive, numpy_stream
from dubio.core.settings import Count, Discount, Fraction, checked
from dubio.core.storage import Saveable
from dubio.inference.state_space.nonlinear import linear
from dubio.inference.state_space.nonlinear.consistency import BLOCK
from dubio.inference.state_space.nonlinear.inputs import (
    gathered,
    moves_of,
    one_step,
    require_noise,
    require_state_space,
)
from dubio.inference.state_space.nonlinear.passes import Position
from dubio.inference.state_space.nonlinear.swarm import Bootstrap, Swarm, moments, unwrapped
from dubio.inference.state_space.online import KalmanFilter
from dubio.inference.state_space.recursion import allocate
from dubio.inference.state_space.series import Forecast, Series
from dubio.models.state_space import LinearGaussian, StateSpace
from dubio.models.state_space.timeline import Timeline

FEWEST = 3  # effective particles at any one step, or different values of a continuous state


@dataclass(frozen=True, eq=False, repr=False)
class SampledForecast(Forecast):
    """A forecast by simulation. `draws` `[P, K, M]`, or `[P, K]` if `y` was flat, are equally likely futures."""

    draws: Tensor

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds the share `level` of the draws."""
        tail = (1 - checked(level, Fraction, "the level")) / 2
        low, high = torch.from_numpy(np.quantile(self.draws.numpy(), [tail, 1 - tail], 0))
        return low, high


class ParticleFilter(Saveable, kind="particle_filter"):
    """A filter for live data. It keeps only the present, and gives what `particle_filter` would on the same steps.

    Args:
        model: A `models.StateSpace` or a `models.LinearGaussian`.
        particles: How many there are.
        resample_below: They are resampled when their effective number falls below this share.
        seed: Fixes all the random numbers.
    """

    def __init__(
        self, model: StateSpace | LinearGaussian, *, particles: int = 1000, resample_below: float = 0.5, seed: int = 0
    ) -> None:
        self.model, self._seed = model, derive(seed, "particle filter")
        self._resample_below = checked(resample_below, Discount, "resample_below")
        self._count = checked(checked(particles, Count, "particles"), Annotated[int, Field(ge=2)], "particles")
        self._periods: tuple[float, ...] = ()
        # No particles can be drawn from a diffuse start, so the Kalman filter takes the steps that determine it.
        self._exact = KalmanFilter(model) if isinstance(model, LinearGaussian) else None
        if self._exact is None:
            self._draw(Position.first(require_state_space(model)))
        else:
            self._follow_exact()

    def _draw(self, position: Position) -> None:
        particles = allocate(self._count, len(position.mean))
        noise = numpy_stream(self._seed, "start").standard_normal((self._count, position.root.shape[1]))
        np.add(position.mean, noise @ position.root.T, out=particles)
        self._swarm = Swarm(particles, np.full(self._count, 1 / self._count), position.steps, position.log_likelihood)

    def _follow_exact(self) -> None:
        assert self._exact is not None
        state = self._exact._filter_state
        self._draw(Position(state.mean, state.root.T, state.steps, state.log_likelihood))
        self._exact = self._exact if state.undetermined() else None

    def step(self, y: Any, controls: Any = None, **arrays: Any) -> Self:
        """Move to the next step and read `y` `[M]` there. NaN marks a missing reading, and None a step with none.

        `controls` `[U]` are those applied since the last step. `arrays` replace the model's for this step alone. The
        first step has no move before it. A refused step changes nothing.
        """
        if self._exact is not None:
            self._exact.step(y, controls, **arrays)
            self._follow_exact()
            return self
        model, row, moves, covariates = one_step(self.model, self.steps, y, controls, arrays)
        bootstrap = self._bootstrap(model, row, moves, covariates)
        with bootstrap.running():
            self._swarm = bootstrap.filtered(self._swarm, 0, self._resample_below)
        if self._swarm.effective_size < min(FEWEST, self._count / 4):
            warn_of_collapse(f"at step {self.steps - 1}, {self._swarm.effective_size:.1f} carry", self._count)
        elif self.steps % BLOCK == 0:
            self._warn_if_impoverished()
        return self

    def _bootstrap(self, model: Any, y: Any, moves: Any, covariates: Any = None, seed: int | None = None) -> Bootstrap:
        if isinstance(model, LinearGaussian):
            (system, inputs), noises = linear.gathered(model, y, moves, self.steps), (None, None)
        else:
            system, inputs = gathered(model, y, moves, self.steps, covariates, shares=False)
            require_noise(model, system)
            noises = model.transition_noise, model.observation_noise
        self._periods = system.transition.periods
        return Bootstrap(system, inputs, noises, self._seed if seed is None else seed)

    def _warn_if_impoverished(self) -> None:
        """Resampling only copies, so a state that gets no noise is left with ever fewer values."""
        particles, start = self._swarm.particles, self.model.initial_cov
        was_uncertain = start.diagonal().numpy() > 0 if isinstance(start, Tensor) else np.ones(particles.shape[1], bool)
        stuck = [
            state
            for state, values in enumerate(particles.T)
            if was_uncertain[state] and (values % 1).any() and len(np.unique(values)) <= min(FEWEST, self._count / 4)
        ]
        if stuck:
            warn(
                f"the particles have collapsed: by step {self.steps - 1}, state {listing(stuck)} has at most {FEWEST} "
                "different values among them, so its variance is too small; give it some transition noise"
            )

    @property
    def steps(self) -> int:
        """How many steps have been read."""
        return self._swarm.steps

    @property
    def particles(self) -> Tensor:
        """`[P, N]`, at the latest step."""
        return torch.tensor(self._determined("particles").particles)

    @property
    def weights(self) -> Tensor:
        """`[P]`, adding up to 1."""
        return torch.tensor(self._swarm.weights)

    @property
    def effective_size(self) -> float:
        """The number of equal weights that would be worth as much as these."""
        return self._swarm.effective_size

    @property
    def mean(self) -> Tensor:
        """`[N]`: the state at the latest step; before any, the prior."""
        return self._exact.mean if self._exact else torch.from_numpy(self._moments()[0])

    @property
    def covariance(self) -> Tensor:
        """`[N, N]`."""
        return self._exact.covariance if self._exact else torch.from_numpy(self._moments()[1])

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        return moments(self._swarm.particles, self._swarm.weights, self._periods)

    @property
    def log_likelihood(self) -> Tensor:
        """The log of an unbiased estimate of the density of all the readings so far."""
        return torch.tensor(self._swarm.log_likelihood, dtype=torch.float64)

    def _determined(self, purpose: str) -> Swarm:
        if self._exact is not None:
            self._exact._filter_state.require_determined(purpose)
        return self._swarm

    def forecast(self, steps: int, controls: Any = None) -> SampledForecast:
        """The next `steps` observations `[steps, M]`. Row 0 of `controls` `[steps, U]` leads from the latest step."""
        return self._forecast(steps, controls, False, None)

    def _forecast(self, steps: int, controls: Any, flat: bool, timeline: Timeline | None) -> SampledForecast:
        steps, start, seed = checked(steps, Count, "steps"), self.steps, derive(self._seed, "forecast")
        swarm = self._determined("forecast").resampled(seed / 2**63)
        bootstrap = self._bootstrap(self.model, steps, moves_of(controls, steps - (start == 0)), seed=seed)
        observation, states, seen = bootstrap.system.observation, [], []
        draws = allocate(self._count, steps, observation.size)
        with bootstrap.running(), progress("forecasting", steps) as bar:
            for time in range(steps):
                swarm, drawn = bootstrap.simulated(swarm, time)
                draws[:, time] = drawn = unwrapped(drawn, swarm.weights, observation.periods)
                states.append(moments(swarm.particles, swarm.weights, self._periods))
                seen.append(moments(drawn, swarm.weights, ()))
                bar.update()
        (mean, covariance), future = _stacked(seen), Series(*_stacked(states), start, _timeline=timeline)
        mean, futures = (each[..., 0] if flat else each for each in (mean, torch.from_numpy(draws)))
        return SampledForecast(mean, covariance, start, future, futures, _timeline=timeline)

    def _state(self) -> dict[str, Any]:
        return {name.lstrip("_"): value for name, value in vars(self).items()}

    @classmethod
    def _restore(cls, state: dict[str, Any]) -> Self:
        restored = cls.__new__(cls)
        vars(restored).update({name if name == "model" else f"_{name}": value for name, value in state.items()})
        return restored

    def __repr__(self) -> str:
        return f"ParticleFilter({counted(self.steps, 'step')}, mean={self.mean.tolist()})"


def warn_of_collapse(finding: str, count: int) -> None:
    warn(
        f"the particles have collapsed: {finding} the weight of all {count:,}, so the states and the likelihood are "
        "unreliable. Use more particles, a narrower initial_cov, or observation noise with wider tails; for very "
        "precise readings, use unscented_kalman_filter"
    )


def _stacked(pairs: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Tensor, Tensor]:
    means, covariances = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
    return means, covariances
