"""What the Markov chain methods share: their settings, their warm-up windows, and the way from chains to a trace."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Natural
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running, in_threads


class Chain(NamedTuple):
    points: np.ndarray  # [draws, D]
    statistics: dict[str, np.ndarray]  # each [draws]


class ChainBuffer:
    """One chain's history, which a native loop fills a window at a time. Row 0 is the start."""

    def __init__(
        self, target: Target, start: np.ndarray, rows: int, names: tuple[str, ...], rng: Any, counter: np.ndarray
    ) -> None:
        self._target, self._rng, self._counter, self.done = target, rng, counter, 0
        self.points, self.results = np.empty((rows + 1, target.size)), np.empty((rows + 1, target.outputs))
        self._table = np.zeros((rows + 1, len(names)))
        self.statistics = dict(zip(names, self._table.T, strict=True))
        self.points[0], self.results[0] = start, target(start)

    def extend(self, count: int, loop: Callable[..., None], *settings: Any) -> slice:
        """Run `count` more iterations of `loop`, and return their rows."""
        rows, target = slice(self.done, self.done + count + 1), self._target
        arrays = self.points[rows], self.results[rows], self._table[rows]
        loop(target.handle(), *settings, self._rng, target.stop, self._counter, arrays)
        check_running(target)
        self.done += count
        return slice(rows.start + 1, rows.stop)

    def chain(self, rows: slice) -> Chain:
        return Chain(self.points[rows], {name: column[rows] for name, column in self.statistics.items()})


@dataclass(frozen=True, kw_only=True)
class ChainMethod(ProgramMethod):
    """A Markov chain Monte Carlo method.

    Args:
        chains: How many independent chains to run.
        warmup: The iterations in which each chain adapts. They are dropped.
        draws: How many draws each chain then makes.
    """

    chains: Count = 4
    warmup: Natural = 1000
    draws: Count = 1000


class FullBatchSampler(ChainMethod):
    """A method whose chains start at random and see all the data."""

    _needs_gradients: ClassVar[bool] = True

    def _density(self, program: Program, sites: Sites) -> Density:
        return Density(program, sites)

    def _user_code(self) -> object:
        """The user's own transition kernel, if any. It draws from torch's global generator, so chains take turns."""
        return None

    @abstractmethod
    def _chain(self, target: Target, start: np.ndarray, rng: np.random.Generator, counter: np.ndarray) -> Chain:
        """Warm up and draw, adding 1 to `counter[0]` for each of the `warmup + draws` iterations."""

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        density = self._density(program, sites)
        target = Target(density, numpy_stream(seed, "check"), compile=compile, gradients=self._needs_gradients)
        streams = [numpy_stream(seed, "chain", number) for number in range(self.chains)]
        starts = [target.start(rng) for rng in streams]
        chains = in_threads(
            target,
            self.chains,
            self.warmup + self.draws,
            type(self).__name__,
            lambda number, counter: self._chain(target, starts[number], streams[number], counter),
            in_turn=bool(self._user_code()),
        )
        return gather(target, chains)


def gather(target: Target, chains: list[Chain]) -> Result:
    statistics = {name: np.stack([chain.statistics[name] for chain in chains]) for name in chains[0].statistics}
    return Result.of(target, np.stack([chain.points for chain in chains]), statistics)


def adaptation_windows(warmup: int) -> list[int]:
    """Lengths of warm-up windows, each about half as long again as the last. The final one tunes only the step."""
    final = max(warmup // 7, min(warmup // 2, 30))
    lengths, length, left = [], 10, warmup - final
    while left >= 10:
        length = left if left < 2.5 * length else length
        lengths.append(length)
        left -= length
        length += length // 2
    return [*lengths, final + left]
