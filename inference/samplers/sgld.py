"""Stochastic gradient Langevin dynamics: gradient steps on minibatches plus noise, with no accept step."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, NonNegative, Positive
from dubio.inference.programs.approximation import Approximation, RunningMoments
from dubio.inference.programs.method import Result
from dubio.inference.programs.minibatches import MinibatchTargets, next_batch, prepare_minibatches
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.threads import check_running, in_threads
from dubio.inference.samplers.chains import ChainMethod, adaptation_windows
from dubio.inference.samplers.initial_values import start_at
from dubio.inference.samplers.metric import Metric, estimate_metric, move, whiten_gradient
from dubio.native.jit import call, copy, is_set, native

_DENSE_UP_TO = 300
_CHUNK = 100  # draws held at a time for the running Gaussian
_MAX_TEMPERATURE = 1.25


@native
def _iterate(
    density: Any, anchor: Any, batch: int, metric: Any, schedule: Any, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the points and their gradients.

    `schedule` is (steps so far, first step size, decay, time between draws, time to the next draw).
    Draws are evenly spaced in the sum of the step sizes, so that plain averages of them weigh each iterate by its step.
    """
    points, gradients = chain
    size = points.shape[1]
    inputs, result, correction = np.empty(size + batch), np.empty(size + 1), np.zeros(size + 1)
    point, last, score, scratch = points[0].copy(), points[0].copy(), np.empty(size), np.empty(size)
    row = 1
    while row < len(points) and not is_set(stop):
        next_batch(density, anchor, rng, inputs, correction)
        copy(point, inputs)
        call(density, inputs, result)
        result += correction
        whiten_gradient(metric, result[1:], score)
        length = 0.0
        for i in range(size):
            length += score[i] * score[i]
        schedule[0] += 1
        step = schedule[1] * schedule[0] ** -schedule[2]
        schedule[4] -= step
        defined = abs(result[0]) + length < np.inf
        if defined:
            copy(point, last)
        if schedule[4] <= 1e-9 * step:
            copy(last, points[row])
            for i in range(size):
                gradients[row, i] = result[i + 1] if defined else 0.0
            schedule[4] += schedule[3]
            counter[0] += 1
            row += 1
        if not defined:
            copy(last, point)
            continue
        # A cap far beyond any ordinary step keeps one steep place from throwing the chain out for good.
        drift = min(step, (5 + math.sqrt(size)) / math.sqrt(length))
        for i in range(size):
            score[i] = drift * score[i] + math.sqrt(2 * step) * rng.standard_normal()
        move(metric, point, score, 1.0, scratch)


@dataclass(frozen=True, kw_only=True)
class SGLD(ChainMethod, kind="sgld"):
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011), with steps of size `step * t ** -decay`.

    Unlike theirs, it starts near the mode and uses the gradient there as a control variate (Baker et al., 2019), learns
    a preconditioner, caps the drift, and by default decays as t^(-1/3) (Teh, Thiery and Vollmer, 2016).

    Args:
        step: The first step size.
        decay: The power at which it falls. 0 holds it constant.
        batch_size: The rows in each step. None is a plate's `subsample_size`, or else 512 if there are over 10,240.
        precondition: Whether steps are in coordinates learned in the warm-up, where the posterior has unit variance.
        thin: The mean number of steps to a draw. None is 40 if the program compiles, or else 4.
        keep: "gaussian" holds only the running mean and covariance, and gives one chain of draws from that Gaussian.
    """

    step: Positive = 0.5
    decay: Annotated[NonNegative, Field(lt=1)] = 1 / 3
    batch_size: Count | None = None
    precondition: bool = True
    thin: Count | None = None
    keep: Literal["draws", "gaussian"] = "draws"

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        rng = numpy_stream(seed, "sgld")
        setup = prepare_minibatches(program, sites, self.batch_size, rng, compile)
        streams = [numpy_stream(seed, "chain", number) for number in range(self.chains)]
        starts = [self._start(setup, stream) for stream in streams]

        def run_chain(number: int, counter: np.ndarray) -> tuple[np.ndarray, RunningMoments, float]:
            return self._chain(setup, starts[number], streams[number], counter)

        found = in_threads(setup.batched, self.chains, self.warmup + self.draws, "SGLD", run_chain)
        chains, moments, temperatures = zip(*found, strict=True)
        setup.batched.confirm(chains[0][-1])
        statistics, problems = {"temperature": np.array(temperatures)}, []
        if not (temperature := np.mean(temperatures)) < _MAX_TEMPERATURE:
            problems.append(
                f"its steps are so large or noisy that variances are about {temperature:.1f} times too large; "
                "lower step, or raise batch_size"
            )
        if self.keep == "draws":
            return Result.of(setup.full, np.stack(chains), statistics, problems)
        pooled = RunningMoments.merged(moments)
        if (np.var([part.mean for part in moments], 0) > 0.1 * pooled.variance).any():
            problems.append("the chains disagree; run them longer")
        gaussian = Approximation.from_covariance(pooled.mean, pooled.covariance)
        return Result.of(setup.full, gaussian.draw(self.chains * self.draws, rng)[None], statistics, problems, gaussian)

    def _start(self, setup: MinibatchTargets, rng: np.random.Generator) -> np.ndarray:
        if self.init is not None:
            return start_at(self.init, setup.full, rng) if isinstance(self.init, dict) else setup.full.start(rng)
        mode = setup.mode
        nearby = mode.point + np.minimum(mode.sd, 1) * rng.standard_normal(len(mode.point))
        return nearby if not mode.unconverged and np.isfinite(setup.full(nearby)).all() else setup.full.start(rng)

    def _chain(
        self, setup: MinibatchTargets, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray
    ) -> tuple[np.ndarray, RunningMoments, float]:
        """The draws (only the last ones for a running Gaussian), their moments, and the chain's temperature."""
        target, thin = setup.batched, self.thin or (40 if setup.batched.compiled else 4)
        dense, schedule = target.size <= _DENSE_UP_TO, np.array([0.0, self.step, self.decay, 0.0, 0.0])
        scaled = self.precondition and not setup.mode.unconverged
        metric = Metric.diagonal(setup.mode.sd if scaled else np.full(target.size, 0.1 if self.precondition else 1.0))

        def set_spacing(draws: int) -> None:
            times = self.step * (schedule[0] + 0.5 + np.array([0, draws * thin])) ** (1 - self.decay) / (1 - self.decay)
            schedule[3:] = (times[1] - times[0]) / max(draws, 1)

        def run(count: int, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            chain = np.tile(point, (count + 1, 1)), np.zeros((count + 1, target.size))
            _iterate(target.handle(), setup.anchor, target.batch, metric, schedule, rng, target.stop, counter, chain)
            check_running(target)
            return chain[0][1:], chain[1][1:]

        points = start[None]
        for length in filter(None, adaptation_windows(self.warmup)):
            set_spacing(length)
            points, gradients = run(length, points[-1])
            if self.precondition:
                metric = estimate_metric(points, gradients, "low_rank" if dense else "diagonal", metric)
        set_spacing(self.draws)
        moments, virial = RunningMoments(target.size, dense), np.zeros((2, target.size))
        origin, chunk = points.mean(0), self.draws if self.keep == "draws" else _CHUNK
        for done in range(0, self.draws, chunk):
            points, gradients = run(min(chunk, self.draws - done), points[-1])
            moments.add(points)
            virial += [((points - origin) * gradients).sum(0), gradients.sum(0)]
        # Under the true posterior, each coordinate's covariance with its own gradient is -1.
        return points, moments, float(-(virial[0] - (moments.mean - origin) * virial[1]).mean() / self.draws)
