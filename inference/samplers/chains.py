"""What the Markov chain methods share: their settings, their warm-up windows, and the way from chains to a trace."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Natural
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import in_threads


class Chain(NamedTuple):
    points: np.ndarray  # [draws, D]
    statistics: dict[str, np.ndarray]  # each [draws]


@dataclass(frozen=True, kw_only=True)
class ChainMethod(ProgramMethod):
    """Each of `chains` chains tunes itself for `warmup` iterations, which are dropped, and then makes `draws` draws."""

    chains: Count = 4
    warmup: Natural = 1000
    draws: Count = 1000


class FullBatchSampler(ChainMethod):
    """A method whose chains start at random and see all the data."""

    _needs_gradients: ClassVar[bool] = True

    def _density(self, program: Program, sites: Sites) -> Density:
        return Density(program, sites)

    def _user_code(self) -> object:
        """The user's own moves, if any. They draw from torch's one generator, so their chains take turns."""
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
        return gathered(target, chains)


def gathered(target: Target, chains: list[Chain]) -> Result:
    statistics = {name: np.stack([chain.statistics[name] for chain in chains]) for name in chains[0].statistics}
    return Result.of(target, np.stack([chain.points for chain in chains]), statistics)


def windows(warmup: int) -> list[int]:
    """Lengths of warm-up windows, each about half as long again as the last. The final one tunes only the step."""
    final = max(warmup // 7, min(warmup // 2, 30))
    lengths, length, left = [], 10, warmup - final
    while left >= 10:
        length = left if left < 2.5 * length else length
        lengths.append(length)
        left -= length
        length += length // 2
    return [*lengths, final + left]
