"""Multi-path Pathfinder: a mixture of Gaussians found along runs of L-BFGS, corrected by importance resampling."""

import math
from dataclasses import dataclass, replace

import numpy as np

from dubio.core.errors import InputError
from dubio.core.progress import progress
from dubio.core.randomness import numpy_stream
from dubio.core.settings import Count
from dubio.inference.diagnostics.psis import MAX_PARETO_K, pareto_smoothed
from dubio.inference.programs.density import Density
from dubio.inference.programs.method import ProgramMethod, Result
from dubio.inference.programs.pathfinder.multi_path import contenders, explore
from dubio.inference.programs.pathfinder.single_path import Path, ProductGaussian
from dubio.inference.programs.program import Program
from dubio.inference.programs.sites import Sites
from dubio.inference.programs.target import Target

_PATHS_OF_A_MODE = 4
_WIDE_EVERY = 4  # one draw in so many is from a widened Gaussian
_FEWEST_PROPOSALS, _MOST_A_DRAW, _BUDGET = 1000, 5, 2e8  # the last in operations
_CHUNK = 256
_MIN_ESS = 100
_USELESS_ESS = 10
_EVEN_WEIGHTS = 0.5  # a relative ESS above which the tail's shape is fitted to noise


@dataclass(frozen=True, kw_only=True)
class Pathfinder(ProgramMethod, kind="pathfinder"):
    """Pathfinder (Zhang, Carpenter, Gelman and Vehtari, 2022): quick draws, from several modes if there are several.

    Each path runs L-BFGS from a random start, and keeps the Gaussian with the best ELBO among those that its curvature
    estimates give. Their draws are resampled by Pareto-smoothed importance weights, so some are repeated.

    Unlike theirs, a path in up to 150 dimensions also tries Laplace's Gaussian at its end. A quarter of the draws come
    from widened Gaussians. Weights are against the whole mixture (Owen and Zhou, 2000), so a mode's share does not
    depend on how many paths found it. If the weights fall on a handful of draws, it warns and does not resample.

    Args:
        paths: How many paths to run. Four times as many run if these reach different modes.
        draws: How many draws to give.
    """

    paths: Count = 8
    draws: Count = 4000

    def _run(self, program: Program, sites: Sites, seed: int, compile: bool) -> Result:
        target = Target(Density(program, sites), numpy_stream(seed, "check"), compile=compile)
        rng = numpy_stream(seed, "paths")
        modes = contenders(explore(target, rng, self.paths, 4 * self.paths, thorough=True))
        if not modes:
            raise InputError(
                "every Gaussian that Pathfinder tried covers values at which the program is undefined; constrain "
                "those sites, or use NUTS"
            )
        paths = [path for mode in modes for path in mode[:_PATHS_OF_A_MODE] if path.elbo > mode[0].elbo - 5]
        # Where the density is cheap, spare proposals keep the resampled draws nearly all distinct.
        plenty = np.clip(_BUDGET / (target.cost + 50 * target.size * len(paths)), self.draws, _MOST_A_DRAW * self.draws)
        count = max(int(plenty), _FEWEST_PROPOSALS)
        points, log_proposals = _propose([path.gaussian for path in paths], count, rng)
        log_ratios = _log_densities(target, points) - log_proposals
        weights, shape = pareto_smoothed(log_ratios)
        ess, problems = 1 / np.square(weights).sum(), []
        is_uneven = ess < _EVEN_WEIGHTS * len(points)
        if ess < _MIN_ESS or (is_uneven and (shape > MAX_PARETO_K or _is_funnel(paths[0]))):
            problems.append(
                f"its Gaussians miss much of the posterior (Pareto k is {shape:.2f}, and the draws are worth {ess:.0f} "
                "independent ones), so its intervals are unreliable; use NUTS"
            )
        if ess < _USELESS_ESS:
            points = paths[0].gaussian.mean + paths[0].gaussian.offsets(rng.standard_normal((count, target.size)))
            weights = np.isfinite(_log_densities(target, points)) + 1e-300
        statistics = {"pareto_k": np.array(shape), "elbo": np.array([path.elbo for path in paths])}
        result = Result.of(target, points[_resampled(weights, self.draws, rng)][None], statistics, problems)
        return replace(result, chains=None)


def _is_funnel(path: Path) -> bool:
    """Whether the density peaks far outside its best Gaussian. Pareto k cannot see the mass that no draw is near."""
    return bool(path.gaussian.squared_distances(path.end[None])[0] > 20 + 4 * len(path.end))


def _propose(gaussians: list[ProductGaussian], count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """At least `count` draws, equally many from each Gaussian, and the mixture's log density at them."""
    size = len(gaussians[0].mean)
    widening = 1 + 1.5 / math.sqrt(size)  # which keeps the two overlapping in any dimension
    spreads = np.tile([widening] + [1.0] * (_WIDE_EVERY - 1), math.ceil(count / (_WIDE_EVERY * len(gaussians))))
    points = np.concatenate(
        [each.mean + each.offsets(spreads[:, None] * rng.standard_normal((len(spreads), size))) for each in gaussians]
    )
    total = np.full(len(points), -np.inf)
    for gaussian in gaussians:
        halves = gaussian.squared_distances(points) / 2
        plain, wide = math.log(_WIDE_EVERY - 1) - halves, -halves / widening**2 - size * math.log(widening)
        total = np.logaddexp(total, np.logaddexp(plain, wide) - gaussian.log_normaliser())
    return points, total - math.log(_WIDE_EVERY * len(gaussians))


def _log_densities(target: Target, points: np.ndarray) -> np.ndarray:
    """In chunks, between which Ctrl-C is heard."""
    values = np.empty(len(points))
    with progress("Pathfinder's weights", len(points), "draw") as bar:
        for first in range(0, len(points), _CHUNK):
            values[first : first + _CHUNK] = found = target.at_rows(points[first : first + _CHUNK])[:, 0]
            bar.update(len(found))
    return np.where(np.isfinite(values), values, -np.inf)


def _resampled(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling (Kitagawa, 1996), which repeats as few draws as it can, in random order."""
    totals = np.cumsum(weights)
    return rng.permutation(np.searchsorted(totals, totals[-1] * (np.arange(count) + rng.random()) / count))
