"""Periods from which a search can start: peaks of the periodogram, each removed before the next is sought."""

import math
from typing import NamedTuple

import numpy as np
import torch

from dubio.core.scaling import far_values

_FEWEST_TIMES, _MOST_ROWS = 6, 4000
_OVERSAMPLING, _BINS_PER_CYCLE = 8, 8
_MOST_CYCLES = 2**15
_HARMONICS = 6


class Peak(NamedTuple):
    period: float
    significant: bool  # white noise would have so high a peak about one time in a hundred


def strongest_periods(times: np.ndarray, values: np.ndarray, count: int = 3) -> list[Peak]:
    """Up to `count` cycles in `values` `[N]` beside a quadratic trend, by prewhitening (Ponman, 1981).

    They come in the order found, except that the harmonics of another come last.
    """
    step, near = 1 + len(times) // _MOST_ROWS, ~far_values(torch.from_numpy(times)[:, None])[:, 0].numpy()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(near))[::step]  # a regular stride would alias
    times, values = times[rows], values[rows]
    if len(distinct := np.unique(times)) < _FEWEST_TIMES:
        return []
    span = distinct[-1] - distinct[0]
    # Uneven times show cycles far shorter than their average gap, down to twice their smaller ones.
    most = min(span / np.quantile(np.diff(distinct), 0.1) / 2, _MOST_CYCLES)
    phases = (times - distinct[0]) / span
    design = np.vander(phases - 0.5, 3)
    found: list[tuple[float, bool]] = []
    while len(found) < count and design.shape[1] + 2 <= len(distinct):
        residuals = values - design @ np.linalg.lstsq(design, values)[0]
        cycles, power = _highest_peak(phases, residuals, most)
        if not power > 0:
            break
        found.append((cycles, power > math.log(100 * max(most, 1))))
        design = np.column_stack([design, np.cos(angles := 2 * np.pi * cycles * phases), np.sin(angles)])
    lower = [cycles for cycles, significant in found if significant and cycles > 1.5]
    found.sort(key=lambda peak: any(_is_harmonic(peak[0], other) for other in lower))
    return [Peak(span / cycles, significant) for cycles, significant in found]


def _is_harmonic(cycles: float, other: float) -> bool:
    return 2 <= (multiple := round(cycles / other)) <= _HARMONICS and abs(cycles - multiple * other) < 0.5


def _highest_peak(phases: np.ndarray, residuals: np.ndarray, most: float) -> tuple[float, float]:
    """Schuster's periodogram by an FFT of finely binned `phases` in [0, 1]: the cycles at its peak, and its power.

    The power of white noise is exponential with mean 1.
    """
    bins = 2 ** math.ceil(math.log2(_BINS_PER_CYCLE * max(most, 1)))
    binned = np.bincount(np.rint(phases * bins).astype(int), residuals)
    power = np.abs(np.fft.rfft(binned, _OVERSAMPLING * bins)[: int(_OVERSAMPLING * most) + 2]) ** 2
    top = _OVERSAMPLING + int(power[_OVERSAMPLING:-1].argmax()) if len(power) > _OVERSAMPLING + 1 else 0
    if not top or not power[top] > 0:
        return 0.0, 0.0
    before, peak, after = power[top - 1 : top + 2]
    offset = (after - before) / (2 * (2 * peak - before - after)) if peak > max(before, after) else 0.0
    return (top + offset) / _OVERSAMPLING, peak / (residuals @ residuals)
