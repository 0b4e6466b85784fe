"""Runs Pathfinder from many random starts, and sorts the paths by the mode that they reach."""

import math

import numpy as np

from dubio.inference.programs.pathfinder.single_path import Path, PathSettings, single_path
from dubio.inference.programs.random_start import RADII, STEEP
from dubio.inference.programs.target import Target
from dubio.inference.programs.threads import in_threads

REAL_SHARE = 0.01  # of the posterior's mass; a mode with less may be left out
FEW_DIMENSIONS = 40  # up to which a Hessian costs about as much as the path to it
_MEASURED_UP_TO = 150
_HISTORY = 10
_SPARE_STARTS = 3
_PATIENCE = 5  # how many times longer a path may run, when none has reached a higher mode

Modes = list[list[Path]]  # the best ELBO first, at both levels. A path that did not converge is alone in its list


def explore(target: Target, rng: np.random.Generator, first: int, most: int, *, thorough: bool = False) -> Modes:
    """`first` paths, and up to `most` if those suggest that there are several modes.

    A `thorough` path takes its ELBO at more of its iterations and from more draws, and ends with Laplace's Gaussian in
    more dimensions.
    """
    size, measures = target.size, target.size <= _MEASURED_UP_TO
    budget = 80 + 5 * size if measures else 1000 if thorough else 400
    at_end = measures if thorough else size <= FEW_DIMENSIONS
    settings = PathSettings(budget, _HISTORY, 1.1 if thorough else 1.4, measures, at_end)
    # The same draws serve every ELBO, so that their differences have little noise.
    noise = rng.standard_normal((8 if thorough else 2, size))
    noise *= math.sqrt(size) / np.linalg.norm(noise, axis=1, keepdims=True)

    starts = _spread_starts(target, first, rng)
    paths = _follow(target, starts, noise, settings)
    found = sum(mode[0].converged for mode in _by_mode(paths))
    # In many dimensions a path that does not converge is usually on its way down a hierarchical model's funnel.
    if most > first and (found > 1 or (size <= FEW_DIMENSIONS and not all(path.converged for path in paths))):
        starts += _spread_starts(target, most - first, rng)
        paths += _follow(target, starts[first:], noise, settings)
    if measures:
        highest = max((path.height for path in paths if path.converged), default=-math.inf)
        order = sorted(range(len(paths)), key=lambda number: -paths[number].height)[:first]
        again = [number for number in order if not paths[number].converged and paths[number].height > highest]
        settings = settings._replace(gradients=_PATIENCE * budget)
        longer = _follow(target, [starts[number] for number in again], noise, settings)
        for number, path in zip(again, longer, strict=True):
            paths[number] = path
    return _by_mode(paths)


def highest_path(target: Target, rng: np.random.Generator, starts: int) -> Path:
    """The highest of some runs of L-BFGS, and of a few more if it has not converged. Its Gaussian is the last one."""
    measures, no_draws = target.size <= _MEASURED_UP_TO, np.zeros((0, target.size))
    settings, paths = PathSettings(300 + 5 * target.size * measures, _HISTORY, 1.0, measures, measures), []
    for count in (starts, _SPARE_STARTS):
        paths += _follow(target, [target.start(rng) for _ in range(count)], no_draws, settings)
        if (highest := max(paths, key=lambda path: path.height)).converged:
            break
    return highest


def contenders(modes: Modes) -> Modes:
    """Those that may hold real mass. An ELBO can fall far short of the mass, so a high mode stays in any case."""
    if not modes:
        return []
    best = modes[0][0]
    margin = 5 - math.log(REAL_SHARE) + 2 * math.sqrt(len(best.end))
    return [mode for mode in modes if mode[0].elbo > best.elbo - margin or mode[0].height > best.height - margin]


def _follow(target: Target, starts: list[np.ndarray], noise: np.ndarray, settings: PathSettings) -> list[Path]:
    def work(number: int, counter: np.ndarray) -> Path:
        return single_path(target, starts[number], noise, settings, counter)

    return in_threads(target, len(starts), None, "following paths", work) if starts else []


def _spread_starts(target: Target, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """A Latin hypercube, which leaves out fewer basins than independent starts do."""
    strata = rng.permuted(np.tile(np.arange(count), (target.size, 1)), axis=1).T
    points = np.ascontiguousarray(RADII[0] * (2 * (strata + rng.random(strata.shape)) / count - 1))
    results = target.at_rows(points)
    usable = np.isfinite(results).all(1) & (results[:, 0] > STEEP)
    return [point if is_usable else target.start(rng) for point, is_usable in zip(points, usable, strict=True)]


def _by_mode(paths: list[Path]) -> Modes:
    modes: Modes = []
    for path in sorted((path for path in paths if path.elbo > -math.inf), key=lambda path: -path.elbo):
        if (mode := next((mode for mode in modes if mode[0].shares_mode(path)), None)) is None:
            modes.append([path])
        else:
            mode.append(path)
    return modes
