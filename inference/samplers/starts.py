"""Where chains start, which of them start again, and whether they left out a mode that Pathfinder found."""

import math
from typing import Any, NamedTuple

import numpy as np

from dubio.core.errors import counted, listing
from dubio.inference.programs.pathfinder.multi_path import REAL_SHARE, Modes, contenders
from dubio.inference.programs.pathfinder.single_path import Path, ProductGaussian
from dubio.inference.programs.target import Target

_SPREADS = np.array([2.0, 1.0, 0.3, 0.0])  # R-hat needs starts that are wider than the posterior
_FULL_COVARIANCE_UP_TO = 60
_VALLEY = 3.0  # a dip in the log density that chains may fail to cross
_MASS_DRAWS, _NEAREST_AMONG = 128, 1000


class Start(NamedTuple):
    point: np.ndarray
    gaussian: ProductGaussian | None = None  # of the posterior near the point


class Window(NamedTuple):
    """The later part of a chain's warm-up."""

    points: np.ndarray  # [N, D]
    log_densities: np.ndarray  # [N]
    gradients: np.ndarray | None  # [N, D]


class LogMass(NamedTuple):
    """The logarithm of the density's integral over the region that a chain explores."""

    estimate: float
    slack: float  # half the distance between the bounds that it is the middle of


def starts_from(modes: Modes, target: Target, streams: list[np.random.Generator]) -> list[Start]:
    """One for each stream. Modes take turns, so that R-hat sees them, and within a mode so do its paths."""
    if not (modes := contenders(modes)):
        return [Start(target.start(rng)) for rng in streams]
    turns = [divmod(number, len(modes)) for number in range(len(streams))]
    paths = [modes[mode][turn % len(modes[mode])] for turn, mode in turns]
    return [_overdispersed(path.gaussian, target, rng) for path, rng in zip(paths, streams, strict=True)]


def _overdispersed(gaussian: ProductGaussian, target: Target, rng: np.random.Generator) -> Start:
    """The widest draw whose density is not far below what the Gaussian expects."""
    points = gaussian.mean + _SPREADS[:, None] * gaussian.offsets(rng.standard_normal((1, target.size)))
    results = target.at_rows(points)
    usable = np.isfinite(results).all(1) & (results[:, 0] > results[-1, 0] - 20 - 4 * target.size)
    return Start(points[usable.argmax()], gaussian) if usable.any() else Start(target.start(rng))


def log_mass(window: Window) -> LogMass:
    """The mean log density plus the entropy, which lies between two bounds that meet for a Gaussian.

    It is at most that of a Gaussian with the draws' covariance. By Stam's inequality it is at least that of one whose
    precision is the second moment of the gradients.
    """
    count, size = window.points.shape
    full = size <= _FULL_COVARIANCE_UP_TO and count >= 3 * size

    def half_log_det(rows: np.ndarray) -> float:
        scale = np.sqrt(np.einsum("ij,ij->j", rows, rows) / count).clip(1e-100, 1e100)
        if not full:
            return float(np.log(scale).sum())
        correlation = (rows / scale).T @ (rows / scale) / count + 1e-12 * np.eye(size)
        return float(np.log(scale).sum() + np.linalg.slogdet(correlation)[1] / 2)

    lower = upper = half_log_det(window.points - window.points.mean(0))
    if window.gradients is not None and window.gradients.any(0).all():
        lower = -half_log_det(window.gradients)
    slack = max(upper - lower, 0.0) / 2  # the bounds cross for a chain that has hardly moved
    return LogMass(window.log_densities.mean() + lower + slack + size / 2 * math.log(2 * math.pi * math.e), slack)


def left_behind(windows: list[Window], masses: list[LogMass]) -> list[int]:
    """The chains that are somewhere else than the one with the most mass, and surely have no real share."""
    first = int(np.argmax([mass.estimate for mass in masses]))
    leader, most = windows[first], masses[first]
    margin = -math.log(REAL_SHARE) + math.sqrt(leader.points.shape[1]) / 2

    def is_behind(window: Window, mass: LogMass) -> bool:
        if not mass.estimate < most.estimate - margin - abs(mass.slack - most.slack):
            return False
        # Without gradients, a chain that is stuck on a high peak cannot be told from one on a narrow peak.
        if window.gradients is None and window.log_densities.mean() > leader.log_densities.mean():
            return False
        own, other = (np.c_[each.points, each.log_densities] for each in (window, leader))
        return bool((np.abs(own.mean(0) - other.mean(0)) > 2 * (own.std(0) + other.std(0))).any())

    return [number for number, pair in enumerate(zip(windows, masses, strict=True)) if is_behind(*pair)]


def missed_modes(modes: Modes, target: Target, points: np.ndarray, seen: list[LogMass], rng: Any) -> list[str]:
    """A problem if a path reached a mode of real mass that none of the chains' `points` `[N, D]` is near."""
    peaks = [mode[0] for mode in contenders(modes) if mode[0].converged]
    if len(peaks) < 2:
        return []
    points = points[:: max(1, len(points) // _NEAREST_AMONG)]
    missed = np.array([not _is_visited(peak, target, points) for peak in peaks])
    if not missed.any():
        return []
    masses = np.array([_importance_mass(peak.gaussian, target, rng) for peak in peaks])
    # Like is compared with like where it can be, because importance sampling falls short in many dimensions.
    elsewhere = max((mass.estimate for mass in seen if missed.all()), default=-np.inf)
    shares = np.exp(masses - np.logaddexp.reduce(masses, initial=elsewhere)) * missed
    if not shares.sum() >= REAL_SHARE:
        return []
    largest = peaks[shares.argmax()]
    distances = np.abs(largest.gaussian.mean - points.mean(0)) / (points.std(0) + 1e-300)
    names = np.array(target.density.coordinate_names())[distances >= min(3.0, distances.max())].tolist()
    is_copy = any(
        abs(peak.height - largest.height) < 0.01 for peak, lost in zip(peaks, missed, strict=True) if not lost
    )
    advice = "if components can swap labels or signs, order them" if is_copy else "look at each with init="
    number = counted(max(int((shares > REAL_SHARE / 10).sum()), 1), "mode")
    return [
        f"the posterior has several modes, and the chains miss {number} with about {shares.sum():.0%} of the mass, at "
        f"other values of {listing(names, 4)}; {advice}, or use Pathfinder, which weighs them"
    ]


def _is_visited(peak: Path, target: Target, points: np.ndarray) -> bool:
    """Whether the line from the mode to the nearest draw crosses no valley."""
    nearest = points[peak.gaussian.squared_distances(points).argmin()]
    # The steps are finest at the ends, where a narrow mode falls away.
    fractions = np.sin(np.linspace(0, math.pi / 2, 17))[:, None] ** 2
    heights = target.at_rows(peak.gaussian.mean + fractions * (nearest - peak.gaussian.mean))[:, 0]
    return bool(heights.min() > min(heights[0], heights[-1]) - _VALLEY)


def _importance_mass(gaussian: ProductGaussian, target: Target, rng: np.random.Generator) -> float:
    noise = rng.standard_normal((_MASS_DRAWS, target.size))
    ratios = target.at_rows(gaussian.mean + gaussian.offsets(noise))[:, 0] + np.square(noise).sum(1) / 2
    return float(np.logaddexp.reduce(ratios[np.isfinite(ratios)]) - math.log(_MASS_DRAWS) + gaussian.log_normaliser())
