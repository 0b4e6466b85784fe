"""What the Markov chain methods share: their settings, their warm-up windows, and the way from chains to a trace."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count, Natural
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.pathfinder.multi_path import FEW_DIMENSIONS, Modes, explore
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import check_running, in_threads
from dubio.inference.samplers.initial_values import Init, start_at
from dubio.inference.samplers.starts import LogMass, Start, Window, left_behind, log_mass, missed_modes, starts_from

T = TypeVar("T")
Streams = list[np.random.Generator]  # one for each chain
_FIRST_PATHS, _ITERATIONS_A_PATH = 8, 100
_SHORTEST_WINDOW = 25  # from which a chain's mass is judged


class Chain(NamedTuple):
    points: np.ndarray  # [draws, D]
    statistics: dict[str, np.ndarray]  # each [draws]


class WarmChain(NamedTuple):
    window: Window | None  # None if the warm-up says too little about where the chain is
    draw: Callable[[np.ndarray], Chain]  # makes the draws, adding 1 to the counter that it is given for each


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
        assert rows.stop <= len(self.points)
        arrays = self.points[rows], self.results[rows], self._table[rows]
        loop(target.handle(), *settings, self._rng, target.stop, self._counter, arrays)
        check_running(target)
        self.done += count
        return slice(rows.start + 1, rows.stop)

    def warmed(self, draws: int, loop: Callable[..., None], *settings: Any) -> WarmChain:
        """End the warm-up. The draws will come from `loop`."""

        def draw(counter: np.ndarray) -> Chain:
            self._counter = counter
            rows = self.extend(draws, loop, *settings)
            return Chain(self.points[rows], {name: column[rows] for name, column in self.statistics.items()})

        late = slice(self.done // 2 + 1, self.done + 1)
        gradients = self.results[late, 1:] if self._target.outputs > 1 else None
        window = Window(self.points[late], self.statistics["lp"][late], gradients)
        return WarmChain(window if len(window.points) >= _SHORTEST_WINDOW else None, draw)


@dataclass(frozen=True, kw_only=True)
class ChainMethod(ProgramMethod):
    """A Markov chain Monte Carlo method.

    Args:
        chains: How many independent chains to run.
        warmup: The iterations in which each chain adapts. They are dropped.
        draws: How many draws each chain then makes.
        init: Values of latent sites, in their own supports, at which every chain starts. Each is broadcast to its
            site's shape, and sites that are left out start at random. "random" starts all so, and never restarts a
            chain. None starts from `Pathfinder`'s Gaussians, twice as wide, or for `SGLD` near the mode.
    """

    chains: Count = 4
    warmup: Natural = 1000
    draws: Count = 1000
    init: Init = None

    @property
    def _longest_warmup(self) -> int:
        return self.warmup

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"init": self.init}


class FullBatchSampler(ChainMethod):
    """A method whose chains see all the data. They start from Pathfinder, and again if left behind in the warm-up."""

    _needs_gradients: ClassVar[bool] = True

    def _density(self, program: Program, sites: Sites) -> Density:
        return Density(program, sites)

    def _user_code(self) -> object:
        """The user's own transition kernel, if any. It draws from torch's global generator, so chains take turns."""
        return None

    @abstractmethod
    def _warm_up(self, target: Target, start: Start, rng: np.random.Generator, counter: np.ndarray) -> WarmChain:
        """Adapt, adding 1 to `counter[0]` for each iteration."""

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        density = self._density(program, sites)
        target = Target(density, numpy_stream(seed, "check"), compile=compile, gradients=self._needs_gradients)
        streams = [numpy_stream(seed, "chain", number) for number in range(self.chains)]
        modes = self._explore(target, search := numpy_stream(seed, "paths"))
        if isinstance(self.init, dict):
            starts = [Start(start_at(self.init, target, rng)) for rng in streams]
        else:
            starts = starts_from(modes, target, streams)
        chains, masses = self._sample(target, starts, streams)
        result = gather(target, chains)
        assert result.chains is not None
        problems = missed_modes(modes, target, result.chains.reshape(-1, target.size), masses, search)
        statistics = {"log_mass": np.array([mass.estimate for mass in masses])} if masses else {}
        return replace(result, statistics=result.statistics | statistics, problems=(*result.problems, *problems))

    def _explore(self, target: Target, rng: np.random.Generator) -> Modes:
        # Differences stand in for a missing gradient only where they are a small part of the work.
        is_cheap = target.gradients or (target.compiled and target.size <= FEW_DIMENSIONS)
        if self.init is not None or target.density.raw or not is_cheap:
            return []
        affordable = self.chains * (self._longest_warmup + self.draws) // _ITERATIONS_A_PATH
        first = max(self.chains, min(_FIRST_PATHS, affordable))
        return explore(target, rng, first, min(4 * first, affordable))

    def _sample(self, target: Target, starts: list[Start], streams: Streams) -> tuple[list[Chain], list[LogMass]]:
        warm, masses = self._warm_chains(target, starts, streams)
        return self._in_threads(target, [chain.draw for chain in warm], self.draws, ""), masses

    def _warm_chains(
        self, target: Target, starts: list[Start], streams: Streams
    ) -> tuple[list[WarmChain], list[LogMass]]:
        """The chains, with those left behind warmed up again from points of the others, and the mass around each."""

        def warm_up(starts: dict[int, Start]) -> dict[int, WarmChain]:
            jobs = [partial(self._warm_up, target, start, streams[number]) for number, start in starts.items()]
            return dict(zip(starts, self._in_threads(target, jobs, self._longest_warmup, " warm-up"), strict=True))

        warm = warm_up(dict(enumerate(starts)))
        windows = [chain.window for chain in warm.values() if chain.window is not None]
        if not windows or target.density.raw:
            return list(warm.values()), []
        masses = [log_mass(window) for window in windows]
        if self.init != "random" and (behind := left_behind(windows, masses)):
            ahead = cycle(window for number, window in enumerate(windows) if number not in behind)
            warm |= warm_up({number: Start(streams[number].choice(next(ahead).points)) for number in behind})
            masses = [log_mass(chain.window) for chain in warm.values() if chain.window is not None]
        return list(warm.values()), masses

    def _in_threads(self, target: Target, jobs: Sequence[Callable[[np.ndarray], T]], steps: int, stage: str) -> list[T]:
        name, in_turn = type(self).__name__ + stage, bool(self._user_code())
        return in_threads(target, len(jobs), steps, name, lambda job, counter: jobs[job](counter), in_turn=in_turn)


def gather(target: Target, chains: list[Chain]) -> Result:
    statistics = {name: np.stack([chain.statistics[name] for chain in chains]) for name in chains[0].statistics}
    return Result.of(target, np.stack([chain.points for chain in chains]), statistics, is_exact=True)


def adaptation_windows(warmup: int, first: int = 10) -> list[int]:
    """Lengths of warm-up windows, each about half as long again as the last. The final one tunes only the step."""
    final = max(warmup // 7, min(warmup // 2, 30))
    lengths, length, left = [], first, warmup - final
    while left >= 10:
        length = left if left < 2.5 * length else length
        lengths.append(length)
        left -= length
        length += length // 2
    return [*lengths, final + left]
