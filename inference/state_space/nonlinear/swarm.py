"""Weighted particles, and the bootstrap filter's way of moving them through a series."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from dubio.compiler.noise import FIRST_KEY, KEYS, KeyedNoise
from dubio.core.errors import InputError
from dubio.core.isolation import isolated
from dubio.core.randomness import derive
from dubio.core.records import Record
from dubio.inference.programs.traced import for_each_draw
from dubio.inference.state_space.nonlinear.conditionals import Conditional
from dubio.inference.state_space.nonlinear.inputs import Inputs, at_step
from dubio.inference.state_space.nonlinear.system import System

_DRAWS_APART = 2**16  # the most random numbers that one particle may use in a step


@dataclass(frozen=True, eq=False)
class Swarm(Record, kind="particle_swarm"):
    """`particles` `[P, N]` after `steps` steps, with `weights` that add up to 1."""

    particles: np.ndarray
    weights: np.ndarray
    steps: int = 0
    log_likelihood: float = 0.0

    @property
    def effective_size(self) -> float:
        return 1 / float(self.weights @ self.weights)

    def resampled(self, uniform: float) -> "Swarm":
        """Systematic resampling (Kitagawa, 1996)."""
        count, totals = len(self.weights), self.weights.cumsum()
        chosen = totals.searchsorted((uniform + np.arange(count)) * (totals[-1] / count), "right").clip(max=count - 1)
        return replace(self, particles=self.particles.take(chosen, 0), weights=np.full(count, 1 / count))


def unwrapped(values: np.ndarray, weights: np.ndarray, periods: tuple[float, ...]) -> np.ndarray:
    """`values` `[P, D]`, with each angle within half a turn of its circular mean."""
    values = values.copy() if any(periods) else values
    for column in np.flatnonzero(periods):
        turns = (values[:, column] - values[weights.argmax(), column]) / periods[column]
        centre = np.angle(weights @ np.exp(1j * math.tau * turns)) / math.tau
        values[:, column] -= periods[column] * np.round(turns - centre)
    return values


def moments(values: np.ndarray, weights: np.ndarray, periods: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    values = unwrapped(values, weights, periods)
    mean = weights @ values
    errors = np.subtract(values.T, mean[:, None], order="C")
    errors *= np.sqrt(weights)
    return mean, errors @ errors.T


class Bootstrap:
    """The steps of `inputs`. A step's random numbers depend only on the `seed` and on its position in the series."""

    def __init__(self, system: System, inputs: Inputs, noises: tuple[Any, Any], seed: int) -> None:
        self.system, self._inputs, self._seed = system, inputs, seed
        self._transition, self._observation = map(Conditional, (system.transition, system.observation), noises)
        self._is_gaussian = noises[1] is None and "observation" not in system.distributions
        self._whitened: tuple[Any, np.ndarray, float] = None, np.zeros((1, 0)), 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        # A distribution's checks would be branches. Weights that are not numbers show the same faults.
        with isolated(), pyro.validation_enabled(False), np.errstate(all="ignore"):
            yield

    def filtered(self, swarm: Swarm, time: int, resample_below: float) -> Swarm:
        """After the step at `time` in the inputs."""
        given, count = at_step(self._inputs, time), len(swarm.weights)
        if swarm.effective_size < resample_below * count:
            swarm = swarm.resampled(derive(self._seed, "resampling", swarm.steps) / 2**63)
        whitening, normaliser = self._whitening(given) if self._is_gaussian else self._whitened[1:]
        step = self._moved_and_weighed if swarm.steps else self._weighed
        found = self._for_each(step, swarm, given, given.y, given.covariates, whitening)
        particles, scores = found["state"], found["log weight"]
        if not math.isfinite(particles.sum() + scores.sum()):
            is_lost = np.isnan(scores) | ~np.isfinite(particles).all(1)
            particles[is_lost], scores[is_lost] = swarm.particles[is_lost], -math.inf
            _require_survivors(scores[swarm.weights > 0], is_lost, swarm.steps)
        scores += np.log(swarm.weights)
        weights = np.exp(scores - (peak := scores.max()))
        gained = peak + math.log(total := weights.sum()) + normaliser
        return Swarm(particles, weights / total, swarm.steps + 1, swarm.log_likelihood + float(gained))

    def simulated(self, swarm: Swarm, time: int) -> tuple[Swarm, np.ndarray]:
        """After the step at `time` in the inputs, with a reading `[P, M]` drawn for each particle."""
        given, step = at_step(self._inputs, time), self._moved_and_read if swarm.steps else self._read
        found = self._for_each(step, swarm, given, given.covariates, given.observation_root)
        if not all(np.isfinite(each).all() for each in found.values()):
            raise InputError(f"the model gives values that are not finite at step {swarm.steps}")
        return replace(swarm, particles=found["state"], steps=swarm.steps + 1), found["reading"]

    def _weighed(
        self, x: Tensor, _: Any, __: Any, y: Tensor, covariate: Tensor, whitening: Tensor
    ) -> dict[str, Tensor]:
        return {"state": x, "log weight": self._observation.log_prob(y, x, covariate, whitening)}

    def _moved_and_weighed(self, x: Tensor, control: Tensor, root: Tensor, *others: Tensor) -> dict[str, Tensor]:
        return self._weighed(self._transition.draw(x, control, _shock(root)), None, None, *others)

    def _read(self, x: Tensor, _: Any, __: Any, covariate: Tensor, root: Tensor) -> dict[str, Tensor]:
        return {"state": x, "reading": self._observation.draw(x, covariate, _shock(root))}

    def _moved_and_read(self, x: Tensor, control: Tensor, root: Tensor, *others: Tensor) -> dict[str, Tensor]:
        return self._read(self._transition.draw(x, control, _shock(root)), None, None, *others)

    def _for_each(
        self, step: Callable[..., dict[str, Tensor]], swarm: Swarm, given: Inputs, *others: np.ndarray
    ) -> dict[str, np.ndarray]:
        shared, count = [given.controls, given.transition_root, *others], len(swarm.weights)
        recursion, stream = self.system.recursion(step.__name__), derive(self._seed, "particles", swarm.steps)

        def keyed(key: Tensor, *arguments: Tensor) -> dict[str, Tensor]:
            with KeyedNoise(key, checks=False):
                return step(*arguments)

        keys = np.arange(count) * float(_DRAWS_APART) + (FIRST_KEY + stream % KEYS)
        inputs = [keys, swarm.particles, *(each[None] for each in shared)]
        if (found := recursion.natively(keyed, inputs)) is not None:
            return found
        torch.default_generator.manual_seed(stream)
        tensors, particles = list(map(torch.tensor, shared)), torch.tensor(swarm.particles)
        with torch.no_grad():
            drawn = for_each_draw(lambda x: step(x, *tensors), particles, count, "moving particles")
        return {name: value.numpy().copy() for name, value in drawn.items()}

    def _whitening(self, given: Inputs) -> tuple[np.ndarray, float]:
        """For the readings that are there: the inverse of their noise's root, and the log of its normaliser."""
        is_read = ~np.isnan(given.y)
        if (key := (is_read.tobytes(), given.observation_root.tobytes())) != self._whitened[0]:
            rows, whitening = given.observation_root[is_read], np.zeros_like(given.observation_root)
            try:
                root = np.linalg.cholesky(rows @ rows.T)
            except np.linalg.LinAlgError:
                raise InputError(
                    "the particle filter needs an observation_cov that is not singular, or y has no density"
                ) from None
            whitening[np.ix_(is_read, is_read)] = np.linalg.inv(root)
            self._whitened = key, whitening, -np.log(root.diagonal() * math.sqrt(math.tau)).sum()
        return self._whitened[1:]


def _shock(root: Tensor) -> Tensor:
    return root.tril() @ torch.randn(len(root), dtype=torch.float64)


def _require_survivors(scores: np.ndarray, is_lost: np.ndarray, step: int) -> None:
    if (scores == math.inf).any():
        raise InputError(
            f"the reading at step {step} has no finite density. If it is partly missing, the distribution must be "
            "Gaussian or independent between sensors; otherwise mark all of it as missing"
        )
    if is_lost.all():
        raise InputError(f"at step {step}, transition or observation is not finite for any particle")
    if (scores == -math.inf).all():
        raise InputError(
            f"y is impossible at step {step} for every particle; check that it is in the distribution's support, or "
            "use more particles or noise with wider tails"
        )
