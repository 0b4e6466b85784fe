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
from dubio.inference.programs.minibatches import Setup, next_batch, set_up
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.threads import check_running, in_threads
from dubio.inference.samplers.chains import ChainMethod, windows
from dubio.inference.samplers.metric import Metric, estimate, move, whiten
from dubio.native.jit import call, copy, is_set, native

_DENSE_UP_TO = 300
_CHUNK = 100  # draws held at a time for the running Gaussian
_TOO_HOT = 1.25


@native
def _advance(
    density: Any, anchor: Any, batch: int, metric: Any, clock: Any, rng: Any, stop: Any, counter: Any, chain: Any
) -> None:
    """Fill rows 1, 2, ... of the points and their gradients. `clock` is (steps so far, c, decay, spacing, time owed).

    Draws are evenly spaced in the sum of the step sizes, so that plain averages of them weigh each iterate by its step.
    """
    points, gradients = chain
    size = points.shape[1]
    inputs, result, correction = np.empty(size + batch), np.empty(size + 1), np.zeros(size + 1)
    point, last, force, scratch = points[0].copy(), points[0].copy(), np.empty(size), np.empty(size)
    row = 1
    while row < len(points) and not is_set(stop):
        next_batch(density, anchor, rng, inputs, correction)
        copy(point, inputs)
        call(density, inputs, result)
        result += correction
        whiten(metric, result[1:], force)
        length = 0.0
        for i in range(size):
            length += force[i] * force[i]
        clock[0] += 1
        step = clock[1] * clock[0] ** -clock[2]
        clock[4] -= step
        defined = abs(result[0]) + length < np.inf
        if defined:
            copy(point, last)
        if clock[4] <= 1e-9 * step:
            copy(last, points[row])
            for i in range(size):
                gradients[row, i] = result[i + 1] if defined else 0.0
            clock[4] += clock[3]
            counter[0] += 1
            row += 1
        if not defined:
            copy(last, point)
            continue
        # A cap far beyond any ordinary step keeps one steep place from throwing the chain out for good.
        drift = min(step, (5 + math.sqrt(size)) / math.sqrt(length))
        for i in range(size):
            force[i] = drift * force[i] + math.sqrt(2 * step) * rng.standard_normal()
        move(metric, point, force, 1.0, scratch)


@dataclass(frozen=True, kw_only=True)
class SGLD(ChainMethod, kind="sgld"):
    """Steps of size `step * t ** -decay`, from the mode, on `batch_size` rows at a time (see `SVI` for its default).

    With `precondition`, steps are in coordinates learned in the warm-up, where the posterior has unit variance.
    There are `thin` steps to a draw on average; None means 40 if the program compiles, and otherwise 4.
    `keep="gaussian"` holds only the running mean and covariance, and gives one chain of draws from that Gaussian.
    """

    step: Positive = 0.5
    decay: Annotated[NonNegative, Field(lt=1)] = 1 / 3
    batch_size: Count | None = None
    precondition: bool = True
    thin: Count | None = None
    keep: Literal["draws", "gaussian"] = "draws"

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        rng = numpy_stream(seed, "sgld")
        setup = set_up(program, sites, self.batch_size, rng, compile)
        streams = [numpy_stream(seed, "chain", number) for number in range(self.chains)]
        starts = [self._start(setup, stream) for stream in streams]

        def work(number: int, counter: np.ndarray) -> tuple[np.ndarray, RunningMoments, float]:
            return self._chain(setup, starts[number], streams[number], counter)

        found = in_threads(setup.batched, self.chains, self.warmup + self.draws, "SGLD", work)
        chains, moments, heats = zip(*found, strict=True)
        setup.batched.confirm(chains[0][-1])
        statistics, problems = {"temperature": np.array(heats)}, []
        if not np.mean(heats) < _TOO_HOT:
            problems.append(
                f"its steps are so large or noisy that variances are about {np.mean(heats):.1f} times too large; "
                "lower step, or raise batch_size"
            )
        if self.keep == "draws":
            return Result.of(setup.full, np.stack(chains), statistics, problems)
        pooled = RunningMoments.merged(moments)
        if (np.var([part.mean for part in moments], 0) > 0.1 * pooled.variance).any():
            problems.append("the chains disagree; run them longer")
        gaussian = Approximation.from_covariance(pooled.mean, pooled.covariance)
        return Result.of(setup.full, gaussian.draw(self.chains * self.draws, rng)[None], statistics, problems, gaussian)

    def _start(self, setup: Setup, rng: np.random.Generator) -> np.ndarray:
        mode = setup.mode
        nearby = mode.point + np.minimum(mode.sd, 1) * rng.standard_normal(len(mode.point))
        return nearby if not mode.unsettled and np.isfinite(setup.full(nearby)).all() else setup.full.start(rng)

    def _chain(
        self, setup: Setup, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray
    ) -> tuple[np.ndarray, RunningMoments, float]:
        """The draws (only the last ones for a running Gaussian), their moments, and the chain's temperature."""
        target, thin = setup.batched, self.thin or (40 if setup.batched.compiled else 4)
        dense, clock = target.size <= _DENSE_UP_TO, np.array([0.0, self.step, self.decay, 0.0, 0.0])
        scaled = self.precondition and not setup.mode.unsettled
        metric = Metric.diagonal(setup.mode.sd if scaled else np.full(target.size, 0.1 if self.precondition else 1.0))

        def space(draws: int) -> None:
            times = self.step * (clock[0] + 0.5 + np.array([0, draws * thin])) ** (1 - self.decay) / (1 - self.decay)
            clock[3:] = (times[1] - times[0]) / max(draws, 1)

        def run(count: int, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            chain = np.tile(point, (count + 1, 1)), np.zeros((count + 1, target.size))
            _advance(target.handle(), setup.anchor, target.batch, metric, clock, rng, target.stop, counter, chain)
            check_running(target)
            return chain[0][1:], chain[1][1:]

        points = start[None]
        for length in filter(None, windows(self.warmup)):
            space(length)
            points, gradients = run(length, points[-1])
            if self.precondition:
                metric = estimate(points, gradients, "low_rank" if dense else "diagonal", metric)
        space(self.draws)
        moments, heat = RunningMoments(target.size, dense), np.zeros((2, target.size))
        origin, chunk = points.mean(0), self.draws if self.keep == "draws" else _CHUNK
        for done in range(0, self.draws, chunk):
            points, gradients = run(min(chunk, self.draws - done), points[-1])
            moments.add(points)
            heat += [((points - origin) * gradients).sum(0), gradients.sum(0)]
        # Under the true posterior, each coordinate's covariance with its own gradient is -1.
        return points, moments, float(-(heat[0] - (moments.mean - origin) * heat[1]).mean() / self.draws)
